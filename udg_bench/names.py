"""The one spelling of a domain, class or column name."""

import re
import unicodedata


def canonical(name: str) -> str:
    """`Art Painting`, `art-painting` and `art_painting` are one name."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
