"""Tables whose columns are the main scores of other panels, with their mean: over data sets, or over amounts of labels.

The mean is taken seed by seed, so it has an interval and can be tested like any other column.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from udg_bench.errors import UserError, listing
from udg_bench.progress import enumerated
from udg_bench.report.holes import Hole
from udg_bench.report.notes import marks
from udg_bench.report.row_identity import Result, grouped
from udg_bench.report.row_names import allow_short_names, name_rows
from udg_bench.report.table import DATA_SETS, GAIN, LABELS, MEAN, Group, Panel, Row, Table, TableCell


class _Part(NamedTuple):
    """A row in one of the panels that are averaged."""

    column: str
    group: Group
    row: Row
    score: TableCell | None  # none if the row has a hole


def over_data_sets(tables: Sequence[Table], protocols: Sequence[str], results: str) -> list[Table]:
    """A table for each preset at which all these protocols were run, with their own sources and labels."""
    usable = [table for name in protocols for table in tables if table.protocol == name and table.is_as_published]
    for table in usable:
        if table.is_ablation:
            raise UserError(f"--average cannot take {table.protocol}: an ablation is a grid, with no one score.")
    by_preset = grouped(usable, lambda table: table.preset)
    whole = [own for own in by_preset if {table.protocol for table in own} == set(protocols)]
    if not whole:
        presets = {name: sorted({table.preset for table in usable if table.protocol == name}) for name in protocols}
        found = listing([f"{name}: {', '.join(own) or 'no records'}" for name, own in presets.items()])
        raise UserError(
            f"--average needs records of each protocol at one preset, without --sources or --labels:{found}"
        )
    means = [_of_data_sets(own, results) for own in whole if len(own) > 1]
    if not means:
        raise UserError("--average takes two or more protocols, such as pacs-cross,office-31-cross.")
    allow_short_names(means)
    return means


def _of_data_sets(tables: Sequence[Table], results: str) -> Table:
    for versions in grouped(tables, lambda table: (table.protocol, table.data_name)):
        if len(versions) > 1:
            raise UserError(
                f"--average cannot choose among {len(versions)} versions of {versions[0].protocol}. Give it a results "
                f"folder that holds only one:{listing([table.title for table in versions])}"
            )
    by_column = {table.task: table for table in tables}
    task = f"mean of {enumerated(list(by_column), len(by_column))}"
    protocols = ",".join(dict.fromkeys(table.protocol for table in tables))
    mean = Table(protocols, tables[0].preset, "", f"{task}, preset {tables[0].preset}", [], [], task=task)
    _give_columns(mean, by_column, DATA_SETS)
    placed = [(table, panel) for table in tables for panel in table.panels]
    for alike in grouped(placed, lambda pair: (pair[1].labels, pair[1].evaluator)):
        groups = _groups({table.task: (table, panel) for table, panel in alike}, mean.targets)
        mean.panels.append(replace(alike[0][1], groups=groups))
    mean.panels.sort(key=lambda panel: panel.order)
    for row in mean.rows:
        row.holes += [_not_run_on(table, row, results) for table in tables if table.task not in row.parts]
    name_rows(mean)
    return mean


def _not_run_on(table: Table, row: Row, results: str) -> Hole:
    """The row's own settings and seeds, on the data set of a table that lacks it."""
    there = next(result.record for other in table.rows for result in other.results)
    of_data_set = {
        "protocol": there.protocol,
        "protocol_definition": there.protocol_definition,
        "n_skipped": there.n_skipped,
        "target_seen": None,
    }
    like = Result(row.plainest.record.model_copy(update=of_data_set))
    return Hole(like, table.targets, row.seeds, results, missing=False)


def usual_amounts(table: Table) -> Iterator[list[Panel]]:
    """For each evaluator, the panels of those several amounts of labels at which most of its rows were scored."""
    if table.is_ablation or table.mean_over:
        return
    counted = [panel for panel in table.panels if panel.measured and not panel.label_list]
    for panels in grouped(counted, lambda panel: (panel.evaluator, panel.shots is None)):
        rows = [(panel, row) for panel in panels for group in panel.measured for row in group.rows if row.complete]
        same_rows = grouped(rows, lambda pair: (pair[1].plainest.ranking, pair[1].plainest.row))
        counts = Counter(tuple(panel.labels for panel, _ in own) for own in same_rows if len(own) > 1)
        if counts:
            usual = max(counts, key=lambda amounts: (counts[amounts], len(amounts)))
            yield [panel for panel in panels if panel.labels in usual]


def over_labels(table: Table, panels: Sequence[Panel]) -> Table:
    """A table of one panel, from panels that share their evaluator. Rows keep the names that they have."""
    mean = replace(table, panels=[], metrics=[], notes=[], published_notes={}, comparisons=0)
    _give_columns(mean, {panel.amount: table for panel in panels}, LABELS)
    groups = _groups({panel.amount: (table, panel) for panel in panels}, mean.targets)
    for group in groups:
        group.rows = [row for row in group.rows if row.cells]
    labels = f"mean of {enumerated(mean.targets, len(panels))}"
    if panels[0].fraction:
        labels += " of labels"
    mean.panels = [Panel(None, panels[0].evaluator, mean_of=labels, groups=[group for group in groups if group.rows])]
    return mean


def _give_columns(mean: Table, by_column: Mapping[str, Table], over: str) -> None:
    mean.mean_over = over
    mean.targets = list(by_column)
    mean.columns = [*by_column, MEAN, GAIN]
    mean.chance = {
        column: table.chance[table.main] for column, table in by_column.items() if table.main in table.chance
    }
    if len(mean.chance) == len(by_column):
        mean.chance[MEAN] = fmean(mean.chance.values())


def _groups(by_column: Mapping[str, tuple[Table, Panel]], columns: Sequence[str]) -> list[Group]:
    """Rows are joined only where all their settings and their code agree, as the targets of one row are."""
    parts = [
        _Part(column, group, row, row.cells[table.main] if row.complete else None)
        for column, (table, panel) in by_column.items()
        for group in panel.measured
        for row in group.rows
        if row.results
    ]
    groups = []
    for in_group in grouped(parts, lambda part: part.row.plainest.ranking):
        rows = [_row(own, columns) for own in grouped(in_group, lambda part: part.row.plainest.row)]
        fullest = max((part.group for part in in_group), key=lambda group: len(group.setting))
        groups.append(replace(fullest, rows=rows))
    return groups


def _row(parts: Sequence[_Part], columns: Sequence[str]) -> Row:
    """A row that has a mean shows only the seeds that all its columns have, so that its numbers add up."""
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
        holes=[hole for part in parts for hole in part.row.holes],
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
    """A copy that has not been ranked."""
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
