"""The two names of a row, and the setting of a group.

A row's `name` is its id, which holds all that made it. Its `title` is for readers, and leaves out what the heading of
its group says.
"""

from collections.abc import Collection, Sequence
from typing import Any

from udg_bench.progress import UPPER_BOUND, row_name, value_text
from udg_bench.report.reference import REFERENCE
from udg_bench.report.row_identity import CONTROLS, NAMED_IN_COLUMNS, Result, differences, grouped
from udg_bench.report.table import Group, Table
from udg_bench.report.titles import weights_title

_RECIPE = ("method.", "optimizer.")


def name_rows(table: Table) -> None:
    """Names every measured row and group. A row has one title at every amount of labels."""
    placed = [(panel, group) for panel in table.panels for group in panel.measured]
    for alike in grouped(placed, lambda pair: (pair[0].evaluator, pair[1].rows[0].plainest.ranking)):
        same_rows = grouped((row for _, group in alike for row in group.rows), lambda row: row.plainest.row)
        results = [min((row.plainest for row in rows), key=lambda result: len(result.variant)) for rows in same_rows]
        common = _common_overrides(results)
        titles = told_apart(results, [row_title(result, common) for result in results])
        short_ids = told_apart(results, [_under_heading(result.record.method, result, common) for result in results])
        for rows, title, short_id in zip(same_rows, titles, short_ids, strict=True):
            for row in rows:
                row.title, row.short_id = title, short_id
        changes = group_overrides(results) | common
        for _, group in alike:
            group.changes = changes
    for panel in table.panels:
        panel.groups = described(panel.groups)
        for group in panel.groups:
            group.rows.sort(key=lambda row: row.plainest.name)
            results = [row.plainest for row in group.rows]
            for row, name in zip(group.rows, told_apart(results, [result.name for result in results]), strict=True):
                row.name = name


def allow_short_names(tables: Sequence[Table]) -> None:
    """Lets users call a row by its title, or by its short id, unless that is another row's id."""
    rows = [row for table in tables for row in table.rows]
    ids = {row.name for row in rows}
    for row in rows:
        row.short_names = [name for name in (row.title, row.short_id) if name and name not in ids]


def row_title(result: Result, in_heading: Collection[str] = ()) -> str:
    record = result.record
    title = result.method_title
    if result.is_imported_control:
        weights = weights_title(record.backbone, record.init)
        title = f"{weights}, frozen" if result.is_frozen else f"{weights}, no pretraining"
    return _under_heading(title, result, in_heading)


def _under_heading(method: str, result: Result, in_heading: Collection[str]) -> str:
    own = {key: value for key, value in _own_overrides(result).items() if key not in in_heading}
    parts = [result.record.name or row_name(method, own), *result.code_remarks]
    if result.is_upper_bound:
        parts.append(UPPER_BOUND)
    return ", ".join(parts)


def told_apart(results: Sequence[Result], names: Sequence[str]) -> list[str]:
    """The names of some rows, given a result of each. Where two are equal, they gain what differs."""
    taken = {name for result, name in zip(results, names, strict=True) if not result.reference}
    distinct = list(names)
    for position, result in enumerate(results):
        if result.reference and names[position] in taken:
            distinct[position] += REFERENCE
    for positions in grouped(range(len(results)), lambda position: distinct[position]):
        if len(positions) == 1:
            continue
        alike = [results[position] for position in positions]
        extras = differences([result.own for result in alike])
        if len({result.record.method for result in alike}) > 1:  # under one --name
            extras = [result.record.method for result in alike]
        for position, extra in zip(positions, extras, strict=True):
            distinct[position] += f" ({extra or 'other settings'})"
    return distinct


def _own_overrides(result: Result) -> dict[str, Any]:
    """The `--set` keys in which the rows of one group may differ. A control uses no recipe."""
    own = {}
    for key, value in result.variant.items():
        is_used_recipe = key.startswith(_RECIPE) and result.record.method not in CONTROLS
        if is_used_recipe or (key in result.searched_by_any and not key.startswith(_RECIPE)):
            own[key] = value
    return own


def _common_overrides(results: Sequence[Result]) -> dict[str, Any]:
    """The changes to their recipes that all the pretrained rows have."""
    every = [_own_overrides(result) for result in results if result.record.method not in CONTROLS]
    first = every[0] if every else {}
    return {
        key: value
        for key, value in first.items()
        if key.startswith(_RECIPE) and all(key in own and own[key] == value for own in every)
    }


def group_overrides(results: Sequence[Result]) -> dict[str, Any]:
    """The `--set` keys that hold for every row of a group, beside those that its setup names anyway."""
    sections = ("backbone.", "budget.", "labels.", f"{results[0].record.evaluator}.")
    return {
        key: value
        for result in results
        for key, value in result.variant.items()
        if key.startswith(sections) and key not in (*NAMED_IN_COLUMNS, "backbone.image_size", *result.searched_by_any)
    }


def described(groups: Sequence[Group]) -> list[Group]:
    """A panel's groups in order, each with its changes and with whatever else sets it apart from its neighbours."""

    def first(position: int) -> Result:
        return next(row.plainest for row in groups[position].rows if row.results)

    def kind(position: int) -> tuple[str, str, str, str, str]:
        record = first(position).record
        data = record.pretrain_data
        pretrained = f"pretrained on {data.name} ({data.sha256[:6]})" if data else ""
        return record.backbone, record.init, pretrained, first(position).tuned, first(position).unfinished

    order = sorted(range(len(groups)), key=lambda position: (kind(position), sorted(first(position).shared)))
    for alike in grouped(order, kind):
        common = frozenset.intersection(*(first(position).shared for position in alike))
        for position in alike:
            own = {key: value for key, value in first(position).shared - common if key not in NAMED_IN_COLUMNS}
            own |= {key: value_text(value) for key, value in groups[position].changes.items()}
            parts = [*(f"{key}={value}" for key, value in sorted(own.items())), *kind(position)[2:]]
            groups[position].setting = ", ".join(filter(None, parts))
    return [groups[position] for position in order]
