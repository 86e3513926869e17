"""The built-in datasets, each a `Definition` that is imported when it is first used.

`list` and `leaderboard` load them all, so their modules import large libraries only inside functions.
"""

from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from udg_bench.config.registry import Registry

if TYPE_CHECKING:
    from udg_bench.data.definition import Definition

_DEFINITIONS = {
    "camelyon17": "local:CAMELYON17",
    "demo": "synthetic:DEMO",
    "domainnet": "domainnet:DOMAINNET",
    "folder": "local:FOLDER",
    "office-31": "local:OFFICE_31",
    "office-home": "local:OFFICE_HOME",
    "pacs": "pacs:PACS",
    "photo-art-50": "local:PHOTO_ART_50",
    "spectra": "synthetic:SPECTRA",
    "terra-incognita": "local:TERRA_INCOGNITA",
    "vlcs": "local:VLCS",
}
DATASETS: "Registry[Definition]" = Registry(
    "dataset", {name: partial(resolve_name, f"{__name__}.{place}") for name, place in _DEFINITIONS.items()}
)
