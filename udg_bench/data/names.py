"""The one spelling of a domain, class or column name, and the spellings that look like slips."""

import re
import unicodedata

_STRAY_MARKS = "_.,;:!?'\"`\N{ACUTE ACCENT}\N{RIGHT SINGLE QUOTATION MARK}/\\()[]"  # unlike + in c++, or # in c#
_SHORTEST_WORD = 5  # letters; shorter words differ by one too often, as cat and car do


def canonical(name: str) -> str:
    """`Art Painting`, `art-painting` and `art_painting` are one name."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def bare(name: str) -> str:
    """A canonical name without accents, invisible characters, stray marks at its ends, or gaps beside letters."""
    visible = "".join(c for c in unicodedata.normalize("NFKD", name) if unicodedata.category(c) != "Cf")
    unaccented = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", visible) if len(name) > 2 else visible
    return re.sub(r"(?<=\D)_|_(?=\D)", "", unaccented.strip(_STRAY_MARKS)) or name


def is_slip(one: str, other: str) -> bool:
    """Whether two canonical names differ as a typing error or a plural would make them.

    Names that count, such as site_1 and site_2 or camera_a and camera_b, do not.
    """
    short, long = sorted((bare(one), bare(other)), key=len)
    if short == long or (len(short) > 2 and short[-1].isalpha() and long in (short + "s", short + "es")):
        return True
    if len(long) < _SHORTEST_WORD or len(long) - len(short) > 1 or _differ_in_a_short_word(one, other):
        return False
    start = next((i for i in range(len(short)) if short[i] != long[i]), len(short))
    if not (short[start : start + 1] + long[start]).isalpha():
        return False
    if len(short) < len(long):
        return short[start:] == long[start + 1 :]
    swapped = short[start : start + 2] == long[start : start + 2][::-1] and short[start + 2 :] == long[start + 2 :]
    replaced = 0 < start < len(long) - 1 and short[start + 1 :] == long[start + 1 :]
    return swapped or replaced


def _differ_in_a_short_word(one: str, other: str) -> bool:
    words = set(one.split("_")) ^ set(other.split("_"))
    return all(len(word) < _SHORTEST_WORD for word in words)
