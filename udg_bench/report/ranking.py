"""Ranks, and which cells cannot be told from the best of their group."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

from udg_bench.report.stats import Estimate, PooledNoise, corrected, number
from udg_bench.report.table import DATA_SETS, GAIN, SOURCE_VAL, TIED, UNTESTED, Group, Row, Table, TableCell


@dataclass(frozen=True)
class _Contest:
    is_main: bool
    cells: list[TableCell]
    bystanders: list[TableCell]  # of rows that have a hole


def rank(table: Table) -> None:
    """The best is picked after the fact, so every pair in a column counts as a comparison, in every panel."""
    groups = [group for panel in table.panels for group in panel.measured]
    contests = [contest for group in groups for contest in _contests(table, group)]
    pairs = [(contest.is_main, math.comb(len(contest.cells), 2)) for contest in contests]
    main = sum(count for is_main, count in pairs if is_main)
    table.comparisons = sum(count for _, count in pairs)
    main_alpha, other_alpha = corrected(main, table.comparisons - main)
    for contest in contests:
        _mark_places(contest.cells)
        mark_ties(contest.cells, main_alpha if contest.is_main else other_alpha)
    if any(cell.tied is not None for contest in contests for cell in contest.cells):  # or one note speaks for all
        for contest in contests:
            _give_signs(contest)
    for group in groups if not table.is_ablation else ():
        _rank_rows(table, group)


def _contests(table: Table, group: Group) -> Iterator[_Contest]:
    """A row with a hole competes in no column. The cells of a whole grid compete with each other."""
    if table.is_ablation:
        if all(row.complete for row in group.rows):
            yield _Contest(True, [cell for row in group.rows for cell in row.cells.values()], [])
        return
    for column in table.columns:
        is_shown = column in (table.main, *(table.chosen_columns or [column]))
        if is_shown and column not in (GAIN, SOURCE_VAL, *table.metrics):
            rows = [row for row in group.rows if column in row.cells]
            cells = [row.cells[column] for row in rows if row.complete]
            yield _Contest(column == table.main, cells, [row.cells[column] for row in rows if not row.complete])


def _give_signs(contest: _Contest) -> None:
    """Where there is a best, only a score that it beats is left without a sign."""
    if len(contest.cells) < 2:
        return
    for cell in (*contest.cells, *contest.bystanders):
        if cell.place != 1:
            cell.sign = {True: TIED, None: UNTESTED, False: ""}[cell.tied]


def _mark_places(cells: Sequence[TableCell]) -> None:
    """By the numbers as shown, so that two that look equal are marked alike."""
    shown = [float(number(cell.value)) for cell in cells]
    top = sorted(set(shown), reverse=True)[:2] if len(cells) > 1 else []
    for cell, value in zip(cells, shown, strict=True):
        cell.place = top.index(value) + 1 if value in top else 0


def mark_ties(cells: Sequence[TableCell], alpha: float) -> None:
    """A cell needs two seeds in common with the best. The best is marked only if another cell can be tested."""
    best = max(cells, key=lambda cell: cell.value, default=TableCell())

    @cache
    def noise(*seeds: int) -> PooledNoise | None:
        """Of the cells that have all these seeds."""
        peers = (cell.by_seed for cell in cells if cell.by_seed.keys() >= set(seeds))
        return PooledNoise.of([[scores[seed] for seed in seeds] for scores in peers])

    def behind(cell: TableCell) -> Estimate | None:
        gap = best.minus(cell)
        return gap and replace(gap, pooled=noise(*sorted(best.by_seed.keys() & cell.by_seed.keys())))

    gaps = [None if cell is best else behind(cell) for cell in cells]
    if any(gap and gap.is_testable for gap in gaps):
        best.tied = True
        for cell, gap in zip(cells, gaps, strict=True):
            if gap and gap.seeds.n > 1:
                cell.tied = gap.sign(alpha) < 1


def _rank_rows(table: Table, group: Group) -> None:
    complete = sorted((row for row in group.rows if row.complete), key=lambda row: -row.cells[table.main].value)
    scores = [float(number(row.cells[table.main].value)) for row in complete]
    for row, score in zip(complete, scores, strict=True):
        row.rank = scores.index(score) + 1 if len(complete) > 1 else None
    if table.mean_over == DATA_SETS and len(complete) > 1:
        for row in complete:
            row.mean_rank = fmean(_shared_rank(row, complete, column) for column in table.targets)
    if not table.chosen_rows:
        group.rows = [*complete, *(row for row in group.rows if not row.complete)]


def _shared_rank(row: Row, rows: Sequence[Row], column: str) -> float:
    """A row's place in a column. Scores that look equal share the mean of their places."""
    own = float(number(row.cells[column].value))
    scores = [float(number(other.cells[column].value)) for other in rows]
    return sum(score > own for score in scores) + (scores.count(own) + 1) / 2
