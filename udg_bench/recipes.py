"""The three kinds of recipe: methods, protocols and presets."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from udg_bench.config import Range
from udg_bench.settings import Evaluator

Percent = Annotated[float, Range(0, 100)]


@dataclass(frozen=True)
class Layer:
    """What a method may set. The protocol and the preset own the rest."""

    method: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Facts:
    """What `list` shows about a method, and what its records carry."""

    title: str = ""
    citation: str = ""
    needs_vit: bool = False
    uses_domains: bool = False
    reconstructed: bool = False  # some of it is our guess, not checked against a paper or its code


@dataclass(frozen=True)
class MethodTable(Facts, Layer):
    """A method's recipe as it is written."""

    evaluator: Evaluator | None = None  # for a method that is defined by one, as ERM is
    vit: Layer = field(default_factory=Layer)
    resnet: Layer = field(default_factory=Layer)
    presets: dict[str, Layer] = field(default_factory=dict)


@dataclass(frozen=True)
class MethodRecipe:
    name: str
    table: MethodTable
    implementation: str | type  # the class, or "module:Class", or "file.py:Class" beside the recipe
    file: Path | None  # the recipe, or the plug-in that registered it
    origin: Literal["built-in", "recipe", "plugin", "package"]


@dataclass(frozen=True)
class Protocol:
    name: str
    description: str
    kind: Literal["cross-domain", "in-domain", "development"]
    dataset: Literal["pacs", "demo"]
    domains: tuple[str, ...]
    fractions: tuple[Percent, ...]
    finetune_from: Percent | None = None  # below it, and without it, the linear probe
    preset: str | None = None  # taken when the user names none


@dataclass(frozen=True)
class Preset:
    name: str
    description: str
    extends: str | None = None  # its settings apply first, and so do methods' settings for it
    keep_records: bool = True  # in ./results, when the user names no folder
    backbone: dict[str, Any] = field(default_factory=dict)
    budget: dict[str, Any] = field(default_factory=dict)
    finetune: dict[str, Any] = field(default_factory=dict)


DATASETS = {
    "pacs": "PACS (Li et al., ICCV 2017): 9,991 images of 7 classes in 4 domains, with the official split.",
    "demo": "Synthetic: 5 shapes drawn in 4 styles, generated on first use.",
}
