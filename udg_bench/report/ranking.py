"""Ranks, significance marks, and the headline that sums them up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import NamedTuple

from udg_bench.config.schema import dotted
from udg_bench.progress import format_tflop, plural
from udg_bench.report.commands import has_former_size
from udg_bench.report.stats import Estimate, PooledNoise, corrected, number
from udg_bench.report.table import DATASETS_AXIS, GAIN, SOURCE_VAL, TIED, UNTESTED, Group, Panel, Row, Table, TableCell

_OFF = ("none", "off", False)  # values that turn a part of a method off; False also equals 0


class _Contest(NamedTuple):
    """The cells that compete for the best score."""

    is_main: bool
    cells: list[TableCell]
    incomplete: list[TableCell]  # from rows with missing cells, which do not compete


def rank(table: Table) -> None:
    """Rank each group and mark its cells.

    The best row is picked after seeing the scores, so the correction counts every pair in every column and panel.
    """
    groups = [group for panel in table.panels for group in panel.measured]
    contests = [contest for group in groups for contest in _contests(table, group)]
    table.comparisons = sum(math.comb(len(contest.cells), 2) for contest in contests)
    main = sum(math.comb(len(contest.cells), 2) for contest in contests if contest.is_main)
    main_alpha, other_alpha = corrected(main, table.comparisons - main)
    contests = [contest for contest in contests if len(contest.cells) > 1]
    for contest in contests:
        top = sorted(set(map(_rounded, contest.cells)), reverse=True)[:2]
        for cell in contest.cells:
            cell.place = top.index(_rounded(cell)) + 1 if _rounded(cell) in top else 0
        _mark_ties(contest.cells, main_alpha if contest.is_main else other_alpha)
    if any(cell.tied is not None for contest in contests for cell in contest.cells):  # otherwise one note says so
        for cell in (cell for contest in contests for cell in (*contest.cells, *contest.incomplete)):
            cell.sign = "" if cell.place == 1 else {True: TIED, None: UNTESTED, False: ""}[cell.tied]
    for group in groups if not table.is_ablation else ():
        _rank_rows(table, group)


def _rounded(cell: TableCell) -> float:
    """Return the value as printed, so that scores that look equal rank equal."""
    return float(number(cell.value))


def _contests(table: Table, group: Group) -> Iterator[_Contest]:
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


def _mark_ties(cells: Sequence[TableCell], alpha: float) -> None:
    """Test each cell that shares two seeds or more with the best."""
    best = max(cells, key=lambda cell: cell.value)

    @cache
    def pooled_noise(*seeds: int) -> PooledNoise | None:
        peers = (cell.by_seed for cell in cells if cell.by_seed.keys() >= set(seeds))
        return PooledNoise.of([[scores[seed] for seed in seeds] for scores in peers])

    def gap_to_best(cell: TableCell) -> Estimate | None:
        gap = best.minus(cell)
        return gap and replace(gap, pooled=pooled_noise(*sorted(best.by_seed.keys() & cell.by_seed.keys())))

    gaps = [None if cell is best else gap_to_best(cell) for cell in cells]
    if any(gap and gap.is_testable for gap in gaps):
        best.tied = True
        for cell, gap in zip(cells, gaps, strict=True):
            if gap and gap.seeds.n > 1:
                cell.tied = gap.sign(alpha) < 1


def _rank_rows(table: Table, group: Group) -> None:
    complete = sorted((row for row in group.rows if row.complete), key=lambda row: -row.cells[table.main].value)

    def place(row: Row, column: str, share_of_ties: float) -> float:
        own, scores = _rounded(row.cells[column]), [_rounded(other.cells[column]) for other in complete]
        return 1 + sum(score > own for score in scores) + share_of_ties * (scores.count(own) - 1)

    for row in complete if len(complete) > 1 else ():
        row.rank = int(place(row, table.main, 0))
        if table.mean_over == DATASETS_AXIS:  # here equal scores share the mean of their places
            row.mean_rank = fmean(place(row, column, 0.5) for column in table.targets)
    if not table.chosen_rows:
        group.rows = [*complete, *(row for row in group.rows if not row.complete)]


class _Entry(NamedTuple):
    name: str
    row: Row
    cell: TableCell

    @property
    def score(self) -> str:
        return f"{number(self.cell.value)}%"


def _entries(table: Table, group: Group) -> list[_Entry]:
    """Return a group's ranked rows, or the cells of an ablation's grid, best first."""
    if not table.is_ablation:
        entries = [_Entry(row.title, row, row.cells[table.main]) for row in group.rows if row.complete]
    else:
        entries = []
        for row in group.rows if all(row.complete for row in group.rows) else ():
            down = row.title if row.title[:1].isalpha() else f"{table.row_heading} {row.title}".strip()
            for column, cell in row.cells.items():
                across = f"{down} / {table.heading(column)}" if len(group.rows) > 1 else table.heading(column)
                entries.append(_Entry(across if len(table.columns) > 1 else down, row, cell))
    return sorted(entries, key=lambda entry: -entry.cell.value)


def main_group(table: Table, panel: Panel) -> Group | None:
    """Return the group that the headline is about: the largest that is finished, current and not an upper bound."""

    def priority(group: Group) -> tuple[float, ...]:
        entries, first = _entries(table, group), group.first
        is_plain = first.record.progress == 100, not first.is_upper_bound, not has_former_size(first.record)
        return bool(entries), *is_plain, len(entries), -len(group.changes), entries[0].cell.value if entries else 0

    return max(panel.measured, key=priority, default=None)


def headline(table: Table, panel: Panel) -> list[str]:
    """Return at most two sentences: who leads and whether significantly, and the gain over the control."""
    group = main_group(table, panel)
    entries = _entries(table, group) if group else []
    if not group or not entries:
        return ["No row is complete, so none is ranked."] if group else []
    default = next((entry for entry in entries if entry.cell.is_default), None)
    if default and len(entries) > 1:
        return _ablation_headline(default, entries)
    leader, *rivals = entries
    if any(result.record.target_seen and not result.undetected_copies for result in leader.row.results):
        leader = leader._replace(name=f"{leader.name}, which saw the target,")
    if leader.row.is_control:
        return [_lead(leader, rivals)]
    control = next((entry for entry in rivals if entry.row.is_control), None)
    lead = _lead(leader, [entry for entry in rivals if entry is not control])
    gain = leader.cell.minus(group.control) if group.control else None
    if GAIN in leader.row.cells:
        gain = leader.row.cells[GAIN].estimate
    if not gain and group.controls:  # one for each setting of an ablation, which the notes give
        return [lead]
    if not gain:
        missing = "erm" if panel.evaluator == "finetune" else "no-pretrain"
        return [lead, f"Its gain is unknown without a matching {missing} run."]
    control_name = control.name.replace("No pretraining", "no pretraining") if control else "no pretraining"
    if control and float(number(gain.seeds.mean)) < 0:  # means use all of a row's seeds, and gains only shared ones
        shared = plural(gain.seeds.n, "shared seed")
        return [
            f"{leader.name} has the highest mean, {leader.score}, only because its seeds differ from the control's.",
            f"On their {shared}, its gain over {control_name} is {gain.text()}.",
        ]
    # The leader was picked after the fact, so the table's corrected test overrules the gain's own interval.
    is_overruled = control is not None and bool(control.cell.tied) and gain.sign() != 0
    verdict = "not significant after correction" if is_overruled else _verdict(gain)
    return [lead, f"Its gain over {control_name} is {gain.text()}: {verdict}."]


def _verdict(gap: Estimate) -> str:
    if not gap.is_testable:
        return "one seed, untested" if gap.seeds.n == 1 else "the same for every seed"
    return "significant" if gap.sign() else "not significant"


def _lead(leader: _Entry, rivals: Sequence[_Entry]) -> str:
    if not rivals:
        return f"{leader.name} scores {leader.score}."
    if rivals[0].score == leader.score:
        return f"{leader.name} ties with {rivals[0].name} at {leader.score}."
    # The best rival that is not known to be worse.
    rival = next((entry for entry in rivals if entry.cell.tied is not False), rivals[0])
    opening, other = f"{leader.name} leads with {leader.score}", f"{rival.name} with {rival.score}"
    if rival.cell.tied is None:
        return f"{opening}; these seeds cannot test its lead over {other}."
    if rival.cell.tied:
        return f"{opening} but is not significantly ahead of {other}."
    return f"{opening}, significantly ahead of {other}."


def _ablation_headline(default: _Entry, entries: Sequence[_Entry]) -> list[str]:
    """Compare the method's own setting with the part turned off, or else with the best alternative."""
    own = default.cell.records[0]
    keys = default.row.results[0].varied - default.row.results[0].searched

    def priority(entry: _Entry) -> tuple[bool, bool, bool]:
        theirs = dotted(entry.cell.records[0].settings)
        changed = [theirs.get(key) for key in keys if theirs.get(key) != dotted(own.settings).get(key)]
        return len(changed) == 1, any(value in _OFF for value in changed), entry.row is default.row

    other = max((entry for entry in entries if entry is not default), key=priority)
    sentences = [f"The default, {default.name}, scores {default.score}."]
    gap = default.cell.minus(other.cell)
    if gap:
        sentences.append(f"Its gain over {other.name} is {gap.text()}: {_verdict(gap)}.")
    return sentences


def compute_headline(table: Table, panel: Panel) -> str:
    """Say which method gives the most for its compute, from equal-compute runs if there are any."""
    main = main_group(table, panel)
    if not main or table.is_ablation:
        return ""
    for group in panel.measured:
        budget = group.first.record.settings["budget"].get("tflop")
        methods = [entry for entry in _entries(table, group) if not entry.row.is_control]
        if budget and len(methods) > 1 and group.first.conditions == main.first.conditions:
            return f"At equal compute ({format_tflop(budget)}), {_lead(methods[0], methods[1:])}"
    rates = [(row.cells[GAIN].value / row.tflop, row) for row in main.rows if row.tflop and GAIN in row.cells]
    if len(rates) < 2:
        return ""
    rate, row = max(rates, key=lambda pair: pair[0])
    if rate <= 0:
        return "No method gains anything for its compute."
    gain = row.cells[GAIN].estimate.text()
    return f"Per unit of compute, {row.title} gains most: {gain} points for {format_tflop(row.tflop or 0)}."
