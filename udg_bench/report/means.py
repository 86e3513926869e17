"""Tables that average the main scores of several panels: over datasets, or over label budgets.

The mean is taken seed by seed, so it has an interval and can be tested like any other column.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from udg_bench.errors import UserError, listing
from udg_bench.progress import join_names
from udg_bench.report.names import drop_ambiguous_names, name_rows
from udg_bench.report.notes import marks
from udg_bench.report.row_identity import grouped
from udg_bench.report.table import (
    DATASETS_AXIS,
    GAIN,
    LABELS_AXIS,
    MEAN,
    Group,
    MissingCells,
    Panel,
    Row,
    Table,
    TableCell,
)

_DATA_OPTIONS = ("allow-seen-target", "skip-unreadable", "unlabeled", "literal-names")  # specific to a dataset


class _Part(NamedTuple):
    """A row in one of the panels that are averaged."""

    column: str
    group: Group
    row: Row
    score: TableCell | None  # None if the row is incomplete


def over_datasets(tables: Sequence[Table], protocols: Sequence[str], results: str) -> list[Table]:
    """Return a table for each preset at which all the protocols were run with their own sources and labels."""
    usable = [table for name in protocols for table in tables if table.protocol == name and table.is_as_published]
    for table in usable:
        if table.is_ablation:
            raise UserError(f"--average cannot take {table.protocol}: an ablation is a grid without a single score.")
    by_preset = grouped(usable, lambda table: table.preset)
    whole = [own for own in by_preset if {table.protocol for table in own} == set(protocols)]
    if not whole:
        presets = {name: sorted({table.preset for table in usable if table.protocol == name}) for name in protocols}
        found = listing([f"{name}: {', '.join(own) or 'no records'}" for name, own in presets.items()])
        raise UserError(
            f"--average needs records of each protocol at one preset, without --sources or --labels:{found}"
        )
    means = [_mean_table(own, results) for own in whole if len(own) > 1]
    if not means:
        raise UserError("--average takes two or more protocols, such as pacs-cross,office-31-cross.")
    drop_ambiguous_names(means)
    return means


def _mean_table(tables: Sequence[Table], results: str) -> Table:
    for versions in grouped(tables, lambda table: (table.protocol, table.data_name)):
        if len(versions) > 1:
            raise UserError(
                f"--average cannot choose among {len(versions)} versions of {versions[0].protocol}. Give it a results "
                f"folder that holds only one:{listing([table.title for table in versions])}"
            )
    by_column = {table.task: table for table in tables}
    task = f"mean of {join_names(list(by_column), len(by_column))}"
    protocols = ",".join(dict.fromkeys(table.protocol for table in tables))
    mean = Table(protocols, tables[0].preset, "", f"{task}, preset {tables[0].preset}", [], [], task=task)
    _set_columns(mean, by_column, DATASETS_AXIS)
    placed = [(table, panel) for table in tables for panel in table.panels]
    for alike in grouped(placed, lambda pair: (pair[1].labels, pair[1].evaluator)):
        groups = _groups({table.task: (table, panel) for table, panel in alike}, mean.targets)
        mean.panels.append(replace(alike[0][1], groups=groups))
    mean.panels.sort(key=lambda panel: panel.order)
    for row in mean.rows:
        row.missing += [_not_run_on(table, row, results) for table in tables if table.task not in row.parts]
    name_rows(mean)
    return mean


def _not_run_on(table: Table, row: Row, results: str) -> MissingCells:
    """Return the cells that would give a row its score on the dataset of `table`."""
    own, there = row.plainest.record, table.measured_rows[0].plainest.record
    options = own.options and {key: value for key, value in own.options.items() if key not in _DATA_OPTIONS}
    if options is not None:
        options |= {key: value for key, value in (there.options or {}).items() if key in _DATA_OPTIONS[1:]}
    changes = {"protocol": there.protocol, "protocol_definition": there.protocol_definition, "options": options}
    return MissingCells(own.model_copy(update=changes), table.targets, row.seeds, results, skip_recorded=False)


def usual_label_budgets(table: Table) -> Iterator[list[Panel]]:
    """Yield, for each evaluator, the panels of the set of label budgets at which most of its rows were scored."""
    if table.is_ablation or table.mean_over:
        return
    counted = [panel for panel in table.panels if panel.measured and not panel.label_list]
    for panels in grouped(counted, lambda panel: (panel.evaluator, panel.shots is None)):
        rows = [(panel, row) for panel in panels for group in panel.measured for row in group.rows if row.complete]
        same_rows = grouped(rows, lambda pair: (pair[1].plainest.group, pair[1].plainest.row))
        counts = Counter(tuple(panel.labels for panel, _ in own) for own in same_rows if len(own) > 1)
        if counts:
            usual = max(counts, key=lambda amounts: (counts[amounts], len(amounts)))
            yield [panel for panel in panels if panel.labels in usual]


def over_labels(table: Table, panels: Sequence[Panel]) -> Table:
    """Return a table with one panel: the mean of panels that share an evaluator."""
    mean = replace(table, panels=[], metrics=[], notes=[], published_notes={}, comparisons=0)
    _set_columns(mean, {panel.amount: table for panel in panels}, LABELS_AXIS)
    groups = _groups({panel.amount: (table, panel) for panel in panels}, mean.targets)
    for group in groups:
        group.rows = [row for row in group.rows if row.cells]
    labels = f"mean of {join_names(mean.targets, len(panels))}"
    if panels[0].fraction:
        labels += " of labels"
    mean.panels = [Panel(None, panels[0].evaluator, mean_of=labels, groups=[group for group in groups if group.rows])]
    return mean


def _set_columns(mean: Table, by_column: Mapping[str, Table], over: str) -> None:
    mean.mean_over = over
    mean.targets = list(by_column)
    mean.columns = [*by_column, MEAN, GAIN]
    mean.chance = {
        column: table.chance[table.main] for column, table in by_column.items() if table.main in table.chance
    }
    if len(mean.chance) == len(by_column):
        mean.chance[MEAN] = fmean(mean.chance.values())


def _groups(by_column: Mapping[str, tuple[Table, Panel]], columns: Sequence[str]) -> list[Group]:
    """Join rows across columns, but only where all their settings and their code agree."""
    parts = [
        _Part(column, group, row, row.cells[table.main] if row.complete else None)
        for column, (table, panel) in by_column.items()
        for group in panel.measured
        for row in group.rows
        if row.results
    ]
    groups = []
    for in_group in grouped(parts, lambda part: part.row.plainest.group):
        rows = [_row(own, columns) for own in grouped(in_group, lambda part: part.row.plainest.row)]
        fullest = max((part.group for part in in_group), key=lambda group: len(group.setting))
        groups.append(replace(fullest, rows=rows, compares_weights=False))
    return groups


def _row(parts: Sequence[_Part], columns: Sequence[str]) -> Row:
    """Build a row from the seeds that all its columns share, so that the columns average to its mean."""
    scores = {part.column: part.score for part in parts if part.score}
    seeds = _common_seeds(list(scores.values())) if len(scores) == len(columns) else []
    results = [result for part in parts for result in part.row.results if result.seed in seeds or not seeds]
    row = replace(
        min((part.row for part in parts), key=lambda row: len(row.plainest.variant)),
        cells={column: _at_seeds(cell, seeds or cell.by_seed) for column, cell in scores.items()},
        marks=marks([result.record for result in results]),
        seeds=tuple(sorted({result.seed for result in results})),
        rank=None,
        complete=bool(seeds),
        results=results,
        replaced=sum(part.row.replaced for part in parts),
        missing=[cells for part in parts for cells in part.row.missing],
        parts={part.column: part.row for part in parts},
    )
    if seeds:
        row.cells[MEAN] = _mean(list(scores.values()), seeds)
        gains = [part.row.cells[GAIN] for part in parts if GAIN in part.row.cells]
        if len(gains) == len(columns) and _common_seeds(gains):
            row.cells[GAIN] = _mean(gains, _common_seeds(gains))
    return row


def _common_seeds(cells: Sequence[TableCell]) -> list[int]:
    return sorted(set.intersection(*(set(cell.by_seed) for cell in cells)))


def _at_seeds(cell: TableCell, seeds: Collection[int]) -> TableCell:
    """Return an unranked copy of a cell, restricted to some seeds."""
    return TableCell(
        by_seed={seed: cell.by_seed[seed] for seed in seeds},
        records=[record for record in cell.records if record.seed in seeds],
        weights=cell.weights,
        control=cell.control,
        limits=cell.limits,
    )


def _mean(cells: Sequence[TableCell], seeds: Sequence[int]) -> TableCell:
    parts = [_at_seeds(cell, seeds) for cell in cells]
    return TableCell(
        by_seed={seed: fmean(part.by_seed[seed] for part in parts) for seed in seeds},
        records=[record for part in parts for record in part.records],
        limits=parts[0].limits,
        parts=parts,
    )
