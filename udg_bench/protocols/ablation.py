"""The grid of an ablation."""

from dataclasses import dataclass, field
from typing import Any

from udg_bench.config.recipes import Axis, Protocol
from udg_bench.errors import UserError


@dataclass(frozen=True)
class Point:
    """One cell of the grid: its settings, and where a table puts it. A plain run has one empty point."""

    overrides: dict[str, Any] = field(default_factory=dict)
    place: dict[str, Any] | None = None


def _along(axis: Axis | None, protocol: str) -> list[tuple[dict[str, Any], str]]:
    if axis is None:
        return [({}, "")]
    labels = axis.labels or tuple(map(str, axis.values))
    if not axis.values or len(set(labels)) != len(labels) or len(labels) != len(axis.values):
        raise UserError(
            f"In {protocol}, the ablation of {axis.key} needs distinct values, and a label for each or none."
        )
    return [({axis.key: value}, label) for value, label in zip(axis.values, labels, strict=True)]


def points(protocol: Protocol) -> list[Point]:
    if protocol.ablation is None:
        return [Point()]
    rows, columns = protocol.ablation.rows, protocol.ablation.columns
    keys = [axis.key for axis in (rows, columns) if axis]
    if not keys or len(set(keys)) < len(keys):
        raise UserError(f"The ablation in {protocol.name} needs rows, columns or both, with a key of its own for each.")
    title = (rows.title or rows.key) if rows else ""
    return [
        Point(across | down, {"keys": keys, "title": title, "row": row, "column": column})
        for down, row in _along(rows, protocol.name)
        for across, column in _along(columns, protocol.name)
    ]
