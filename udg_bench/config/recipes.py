"""The three kinds of recipe: methods, protocols and presets."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from udg_bench.config.schema import Count, Positive, build, field_names
from udg_bench.errors import UserError

Percent = Annotated[float, Field(ge=0, le=100)]
_FORMS = "a list of values, or a table such as { range = [low, high] }"
_MAX_VALUES = 100
_NOT_SEARCHED = ("backbone.", "budget.", "labels.")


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
    version: Count = 1  # raised when the same settings come to give other numbers; each version is a row of its own


@dataclass(frozen=True)
class Dimension:
    """What a search tries for one setting: `values`, a `range`, or `times` its default, kept within any `range`."""

    values: tuple[Any, ...] = ()
    range: tuple[float, float] | None = None
    times: tuple[Positive, Positive] | None = None  # always on a log scale
    log: bool = False
    from_one: bool = False  # `times` multiplies the distance below 1, as suits a momentum
    init: Literal["scratch", "imported"] | None = None  # it is searched only from such weights

    @staticmethod
    def read(key: str, written: Any) -> "Dimension":
        """A list stands for `values`."""
        if not isinstance(written, list | dict):  # a pair could be meant as two values or as a range
            raise UserError(f"search.{key} takes {_FORMS}, not {written!r:.100}.")
        found = build(Dimension, written if isinstance(written, dict) else {"values": written}, f"search.{key}.")
        try:
            json.dumps(found.values, allow_nan=False)
        except (TypeError, ValueError):
            raise UserError(f"search.{key} takes plain values: finite numbers, true, false, text and lists.") from None
        problems = {
            "is the preset's or the protocol's to set, and no search may change it": key.startswith(_NOT_SEARCHED),
            "takes either values, or a range or times": bool(found.values) == bool(found.range or found.times),
            "must go from low to high": any(ends[0] >= ends[1] for ends in (found.range, found.times) if ends),
            "needs a range above 0 for its log scale": found.log and not (found.times or min(found.range or [0]) > 0),
            f"may list up to {_MAX_VALUES} values": len(found.values) > _MAX_VALUES,
            "needs times for from_one": found.from_one and not found.times,
        }
        problem = next(filter(problems.get, problems), None)
        if problem:
            raise UserError(f"search.{key} {problem}.")
        return found


@dataclass(frozen=True)
class MethodTable(Facts, Layer):
    """A method's recipe as it is written."""

    url: str = ""  # of a built-in method's paper, for the leaderboard's page. Records do not carry it
    # Declared where `check-method` says that it runs on several processes. A run then does not try that again.
    data_parallel: bool = False
    evaluator: str | None = None  # for a method that is defined by one, as ERM is
    vit: Layer = field(default_factory=Layer)
    resnet: Layer = field(default_factory=Layer)
    presets: dict[str, Layer] = field(default_factory=dict)
    search: dict[str, Any] | None = None  # what `--tune` varies; without it, the optimiser's settings

    def __post_init__(self) -> None:
        self.dimensions()

    def dimensions(self) -> dict[str, Dimension] | None:
        """`search` by full keys. TOML nests a dotted key unless it is quoted, and a bare key is the method's own."""
        written: dict[str, Any] = {}
        for key, value in (self.search or {}).items():
            is_section = isinstance(value, dict) and (key == "method" or not set(value) & set(field_names(Dimension)))
            if "." not in key and is_section and value:
                own = {f"{key}.{name}": inner for name, inner in value.items()}
            else:
                own = {key if "." in key else f"method.{key}": value}
            twice = own.keys() & written.keys()
            if twice:
                raise UserError(f"search.{min(twice)} is given twice.")
            written |= own
        return None if self.search is None else {key: Dimension.read(key, value) for key, value in written.items()}


@dataclass(frozen=True)
class MethodRecipe:
    name: str
    table: MethodTable
    implementation: str | type  # the class, or "module:Class", or "file.py:Class" beside the recipe
    file: Path | None  # the recipe, or the plug-in that registered it
    origin: Literal["built-in", "recipe", "plugin", "package"]


@dataclass(frozen=True)
class Axis:
    """One setting of an ablation, and the values that it takes."""

    key: str
    values: tuple[Any, ...]
    labels: tuple[str, ...] = ()  # the table's names for the values
    title: str = ""


@dataclass(frozen=True)
class Ablation:
    rows: Axis | None = None
    columns: Axis | None = None


@dataclass(frozen=True)
class Sizes:
    """What a preset sets, and a protocol may change in it."""

    backbone: dict[str, Any] = field(default_factory=dict)
    budget: dict[str, Any] = field(default_factory=dict)
    finetune: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Preset(Sizes):
    name: str
    description: str = ""
    extends: str | None = None  # its settings apply first, and so do methods' settings for it
    evaluators: tuple[str, ...] = ()  # each scores every cell, unless the user or the protocol names one
    keep_records: bool = True  # in ./results, when the user names no folder
    control: bool = False  # a printed table gets a row of the frozen initial weights, unasked
    optimizer: dict[str, Any] = field(default_factory=dict)  # for the keys that a method's recipe leaves open
    labels: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Protocol:
    name: str
    description: str = ""
    kind: Literal["cross-domain", "in-domain", "development", "development-across"] = "cross-domain"
    dataset: str = "folder"
    data: str | None = None  # as --data, relative to the protocol's file
    sources: tuple[str, ...] = ()  # none: every domain but the target
    targets: tuple[str, ...] = ()  # none: every other domain. --targets replaces them
    classes: tuple[str, ...] = ()  # none: all
    fractions: tuple[Percent, ...] = ()  # none: 1, 5, 10 and 100 across domains, and otherwise 100
    finetune_from: Percent | None = None  # not set: 10 across domains, and otherwise never
    evaluator: str | None = None  # for every fraction
    method: str | None = None  # taken when the user names none
    preset: str | None = None  # likewise
    presets: dict[str, Sizes] = field(default_factory=dict)  # what this protocol changes in a preset
    ablation: Ablation | None = None
