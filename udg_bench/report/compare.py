"""The difference between two rows, paired by seed and by test image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import NamedTuple

from udg_bench.errors import UserError, listing, unknown
from udg_bench.progress import plural
from udg_bench.report.names import aliases, conditions
from udg_bench.report.notes import SAW_TARGET, footnotes
from udg_bench.report.row_identity import grouped
from udg_bench.report.stats import MAX_SEEDS, Estimate, Interval, corrected, span
from udg_bench.report.table import AVERAGE, OVERALL, Group, Panel, Row, Table


@dataclass(frozen=True)
class Difference:
    column: str
    a: float  # a and b are means over the seeds that both rows have
    b: float
    seeds: tuple[int, ...]
    difference: float
    interval: Interval | None  # 95%, uncorrected
    verdict: str  # by the corrected interval
    corrected_interval: Interval | None
    corrected_level: float  # its confidence level, in percent
    noise: str  # what the intervals cover: seeds, images or both
    seeds_to_settle: int | None  # the total that would probably make the difference significant


@dataclass(frozen=True)
class Comparison:
    title: str
    protocol: str
    preset: str
    label_fraction: float | None
    evaluator: str  # the evaluator of a
    a: str
    b: str
    caveat: str  # how the rows differ besides their method
    differences: list[Difference]
    conclusion: str
    labels: str
    comparisons: int  # how many the correction counts: all that one call returns


class _Side(NamedTuple):
    table: Table
    panel: Panel
    group: Group
    row: Row

    def matches(self, name: str) -> bool:
        evaluator, names = self.panel.evaluator, aliases(self.row)
        return name == evaluator or name in names or name.removesuffix(f"@{evaluator}") in names


def compare(tables: Sequence[Table], a: str, b: str) -> list[Comparison]:
    """Compare two rows wherever they share a task and labels. A name is a row, `ROW@EVALUATOR`, or an evaluator."""
    if a == b:
        raise UserError(f"Name two different rows, not {a!r} twice. Use NAME@BACKBONE, NAME@INIT or NAME@EVALUATOR.")
    panels = [(table, panel) for table in tables if not table.is_ablation for panel in table.panels]
    sides = [_Side(t, panel, group, row) for t, panel in panels for group in panel.measured for row in group.rows]
    a, b = _resolve(a, sides), _resolve(b, sides)
    pairs = _pairs(sides, a, b)
    if not pairs:
        raise UserError(
            f"{a} and {b} have no protocol, data, labels and evaluator in common. To compare evaluators, name both, as "
            "in mae@linear mae@finetune. An evaluator whose code was edited between two runs counts as another."
        )
    gaps = [_gaps(*pair) for pair in pairs]
    main = sum(pair[0].table.main in own for pair, own in zip(pairs, gaps, strict=True))
    counts = main, sum(map(len, gaps)) - main
    return [_comparison(*pair, own, (a, b), counts) for pair, own in zip(pairs, gaps, strict=True)]


def _resolve(name: str, sides: Sequence[_Side]) -> str:
    """Check a name. A method with no untuned row and one kind of tuning also goes by its bare name."""
    rows = [side.row for side in sides]
    tuned = {r.name for r in rows if r.plainest.tuning and r.name == f"{name}, {conditions(r.plainest)[0]}"}
    if any(side.matches(name) for side in sides if side.row.name not in tuned):
        return name
    versions = sorted({row.name for row in rows if row.name.startswith(f"{name} (")})
    if versions:
        raise UserError(f"{name} has several rows, with different code or settings. Name one:{listing(versions)}")
    if len(tuned) != 1:
        raise unknown("row", name, sorted({row.name for row in rows}))
    return tuned.pop()


def _is_like_for_like(first: _Side, second: _Side) -> bool:
    if first.panel.evaluator == second.panel.evaluator:
        return first.group is second.group
    same_setup = first.row.plainest.group_but_evaluator == second.row.plainest.group_but_evaluator
    return same_setup and first.table is second.table


def _pairs(sides: Sequence[_Side], a: str, b: str) -> list[tuple[_Side, _Side]]:
    """Pair the rows that have these names, preferring pairs from one preset, and then pairs from one group."""
    evaluators = {side.panel.evaluator for side in sides}
    across_evaluators = all(name.rpartition("@")[2] in evaluators for name in (a, b))

    def is_comparable(first: _Side, second: _Side) -> bool:
        if first.row is second.row:
            return False
        if first.panel.evaluator == second.panel.evaluator:
            return first.row.plainest.has_same_evaluator_code(second.row.plainest)
        if {a, b} & evaluators:  # a bare evaluator stands for the same row under that evaluator
            is_same = first.row.name == second.row.name or (first.row.is_control and second.row.is_control)
            return across_evaluators and is_same and _is_like_for_like(first, second)
        return across_evaluators

    pairs = []
    for alike in grouped(sides, lambda side: (side.table.task_identity, side.panel.labels)):
        firsts, seconds = ([side for side in alike if side.matches(name)] for name in (a, b))
        pairs += [(first, second) for first, second in product(firsts, seconds) if is_comparable(first, second)]
    pairs = [pair for pair in pairs if pair[0].table is pair[1].table] or pairs
    position = {id(side.row): number for number, side in enumerate(sides)}
    by_panel = grouped(sorted(pairs, key=lambda pair: position[id(pair[0].row)]), lambda pair: id(pair[0].panel))
    return [pair for own in by_panel for pair in [p for p in own if _is_like_for_like(*p)] or own]


def _gaps(first: _Side, second: _Side) -> dict[str, Estimate]:
    a, b = first.row.cells, second.row.cells
    gaps = {c: a[c].minus(b[c]) for c in (*first.table.targets, OVERALL, AVERAGE) if c in a and c in b}
    return {column: gap for column, gap in gaps.items() if gap}


def _difference(column: str, rows: Sequence[Row], gap: Estimate, alpha: float, names: Sequence[str]) -> Difference:
    a, b = (row.cells[column].by_seed for row in rows)
    seeds = tuple(sorted(a.keys() & b.keys()))
    verdict = "untested"
    if gap.is_testable:
        verdict = {1: f"{names[0]} is better", -1: f"{names[1]} is better", 0: "not significant"}[gap.sign(alpha)]
    noise = "seeds"
    if gap.images:
        noise = "seeds and images" if len(seeds) > 1 else "images"
    return Difference(
        column=column,
        a=fmean(a[seed] for seed in seeds),
        b=fmean(b[seed] for seed in seeds),
        seeds=seeds,
        difference=gap.seeds.mean,
        interval=gap.interval(),
        verdict=verdict,
        corrected_interval=gap.interval(alpha),
        corrected_level=100 * (1 - alpha),
        noise=noise,
        seeds_to_settle=gap.seeds_to_settle(alpha) if gap.is_testable and not gap.sign(alpha) else None,
    )


def _comparison(
    first: _Side, second: _Side, gaps: dict[str, Estimate], names: tuple[str, str], counts: tuple[int, int]
) -> Comparison:
    table, panel, sides = first.table, first.panel, (first, second)
    a, b = (f"{s.row.title}@{n}" if n == s.panel.evaluator else n for n, s in zip(names, sides, strict=True))
    rows, alphas = (first.row, second.row), corrected(*counts)
    differences = [_difference(c, rows, gap, alphas[c != table.main], (a, b)) for c, gap in gaps.items()]

    title, caveats = f"{table.title}, {panel.title}", []
    if panel.evaluator != second.panel.evaluator:
        title += f" against {second.panel.evaluator_title}"
    if _is_like_for_like(first, second):
        title += f", {first.group.setup}"
    else:
        setups = [
            s.group.setup if table is second.table else f"preset {s.table.preset}, {s.group.setup}" for s in sides
        ]
        caveats.append(f"They differ in more than the method: {setups[0]} against {setups[1]}.")
    for name, row in zip((a, b), rows, strict=True):
        caveats += [f"{name}:{note[1:]}" for note in footnotes([row]) if note[0] == SAW_TARGET]
        if row.is_upper_bound:
            caveats.append(f"{name} was tuned on the target, so its score is an upper bound.")

    if table.main in gaps:
        conclusion = _conclusion(gaps[table.main], alphas[0], a, b)
    elif first.row.complete and second.row.complete:
        conclusion = "They have no seed in common, so nothing can be paired."
    else:
        incomplete = b if first.row.complete else a
        conclusion = f"{incomplete} has missing cells. `udg-bench leaderboard` prints the commands that fill them."
    where = table.protocol, table.preset, panel.fraction, panel.evaluator
    return Comparison(title, *where, a, b, " ".join(caveats), differences, conclusion, panel.labels, sum(counts))


def _conclusion(gap: Estimate, alpha: float, a: str, b: str) -> str:
    interval, sign = gap.interval(alpha), gap.sign(alpha)
    if gap.seeds.n == 1:
        return "The difference cannot be tested with only one seed. Run more with --seeds."
    if interval is None:
        return "The difference cannot be tested, because the seeds do not differ."
    if sign:
        (winner, loser), (least, most) = (a, b)[::sign], sorted(map(abs, interval))
        return f"{winner} is better than {loser}, by {least:.1f} to {most:.1f} points."
    needed = gap.seeds_to_settle(alpha)
    if needed:
        outlook = f"If it is as measured, about {needed:,} seeds in all would settle it."
    elif gap.images and Estimate(replace(gap.seeds, std=0), gap.images).seeds_to_settle(alpha) is None:
        outlook = "More seeds would not settle it, because the test set is too small."
    else:
        outlook = f"Even {MAX_SEEDS:,} seeds would not settle it."
    return f"The difference is not significant: {span(interval)} over {plural(gap.seeds.n, 'seed')}. {outlook}"
