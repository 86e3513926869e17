"""The grid of settings that an ablation tries."""

from dataclasses import dataclass, field

from udg_bench.config.recipes import Axis, Protocol
from udg_bench.config.schema import TomlTable
from udg_bench.config.settings import PRETRAINING_PREFIXES
from udg_bench.errors import UserError


@dataclass(frozen=True)
class Point:
    """The settings and table position of one grid point. A run without an ablation has a single empty point."""

    overrides: TomlTable = field(default_factory=dict)
    place: TomlTable | None = None

    @property
    def outside_pretraining(self) -> TomlTable:
        """The overrides that also affect an encoder that is not pretrained."""
        return {k: v for k, v in self.overrides.items() if "." in k and not k.startswith(PRETRAINING_PREFIXES)}


def points(protocol: Protocol) -> list[Point]:
    if protocol.ablation is None:
        return [Point()]
    rows, columns = protocol.ablation.rows, protocol.ablation.columns
    keys = [axis.key for axis in (rows, columns) if axis]
    if not keys or len(set(keys)) < len(keys):
        raise UserError(f"The ablation in {protocol.name} needs rows, columns or both, with a different key for each.")
    title = (rows.title or rows.key) if rows else ""
    return [
        Point(across | down, {"keys": keys, "title": title, "row": row, "column": column})
        for down, row in _along(rows, protocol.name)
        for across, column in _along(columns, protocol.name)
    ]


def _along(axis: Axis | None, protocol: str) -> list[tuple[TomlTable, str]]:
    """Return the override and the label of each value on an axis."""
    if axis is None:
        return [({}, "")]
    labels = axis.labels or tuple(map(str, axis.values))
    if not axis.values or len(set(labels)) != len(labels) or len(labels) != len(axis.values):
        raise UserError(f"In {protocol}, {axis.key} needs distinct values, and either no labels or one for each.")
    return [({axis.key: value}, label) for value, label in zip(axis.values, labels, strict=True)]
