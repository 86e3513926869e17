"""The difference between two rows, paired by seed and by image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import NamedTuple

from udg_bench.errors import UserError, listing, unknown
from udg_bench.progress import plural
from udg_bench.report.notes import SAW_TARGET
from udg_bench.report.row_identity import grouped
from udg_bench.report.selection import aliases
from udg_bench.report.stats import MAX_SEEDS, Estimate, Interval, corrected, span
from udg_bench.report.table import AVERAGE, OVERALL, Group, Panel, Row, Table


@dataclass(frozen=True)
class Difference:
    column: str
    a: float  # the means over the seeds that both have
    b: float
    seeds: tuple[int, ...]
    difference: float
    interval: Interval | None
    verdict: str  # by the corrected interval
    corrected_interval: Interval | None
    noise: str  # what the intervals cover: seeds, images or both
    seeds_to_settle: int | None  # in all, if the gap is open and some number would


@dataclass(frozen=True)
class Comparison:
    title: str
    protocol: str
    preset: str
    label_fraction: float | None
    evaluator: str
    a: str
    b: str
    caveat: str  # how the two differ beside their method
    differences: list[Difference]
    conclusion: str
    labels: str
    comparisons: int  # that the correction counts: all that one call gives


class Member(NamedTuple):
    table: Table
    panel: Panel
    group: Group
    row: Row


def verdict(gap: Estimate, alpha: float, a: str, b: str) -> str:
    if gap.seeds.n == 1:
        return "cannot tell from one seed"
    if not gap.is_testable:
        return "cannot tell: every seed gives the same difference"
    return ("cannot tell them apart", f"{a} is better", f"{b} is better")[gap.sign(alpha)]


def compare(tables: Sequence[Table], a: str, b: str) -> list[Comparison]:
    """Wherever both rows had the same task, labels and evaluator."""
    if a == b:
        raise UserError(
            f"Name two different rows, not {a!r} twice. Rows that share a name go by NAME@BACKBONE or NAME@INIT."
        )
    panels = [(table, panel) for table in tables if not table.is_ablation for panel in table.panels]
    members = [Member(t, panel, group, row) for t, panel in panels for group in panel.measured for row in group.rows]
    a, b = (_known(name, [member.row for member in members]) for name in (a, b))
    pairs = _pairs(members, a, b)
    if not pairs:
        raise UserError(
            f"{a} and {b} have no protocol, data, labels and evaluator in common. An evaluator whose code was edited "
            "between two runs counts as another."
        )
    gaps = [dict(_gaps(*pair)) for pair in pairs]
    main = sum(pair[0].table.main in own for pair, own in zip(pairs, gaps, strict=True))
    counts = main, sum(map(len, gaps)) - main
    return [_comparison(*pair, own, (a, b), counts) for pair, own in zip(pairs, gaps, strict=True)]


def _known(name: str, rows: Sequence[Row]) -> str:
    """A method that has no untuned row, and was tuned in one way only, also goes by its bare name."""
    tuned = {row.name for row in rows if row.name == f"{name}, {row.results[0].tuned}"}
    if any(name in aliases(row) for row in rows if row.name not in tuned):
        return name
    versions = sorted({row.name for row in rows if row.name.startswith(f"{name} (")})
    if versions:
        raise UserError(f"{name} has several rows, of other code or settings. Name one:{listing(versions)}")
    if len(tuned) != 1:
        raise unknown("row", name, sorted({row.name for row in rows}))
    return tuned.pop()


def _pairs(members: Sequence[Member], a: str, b: str) -> list[tuple[Member, Member]]:
    """Rows of one group are preferred to rows of two, and rows of one preset to rows of two."""
    pairs = []
    for alike in grouped(members, lambda m: (m.table.task_identity, m.panel.title, m.row.results[0].code.evaluator)):
        sides = ([member for member in alike if name in aliases(member.row)] for name in (a, b))
        pairs += [(first, second) for first, second in product(*sides) if first.row is not second.row]
    near = [pair for pair in pairs if pair[0].table is pair[1].table] or pairs
    in_panels = grouped(near, lambda pair: id(pair[0].panel))
    return [pair for own in in_panels for pair in [p for p in own if p[0].group is p[1].group] or own]


def _gaps(first: Member, second: Member) -> Iterator[tuple[str, Estimate]]:
    a, b = first.row.cells, second.row.cells
    for column in (*first.table.targets, OVERALL, AVERAGE):
        gap = a[column].minus(b[column]) if column in a and column in b else None
        if gap:
            yield column, gap


def _noise(gap: Estimate, n_seeds: int) -> str:
    if not gap.images:
        return "seeds"
    return "seeds and images" if n_seeds > 1 else "images"


def _comparison(
    first: Member, second: Member, gaps: dict[str, Estimate], names: tuple[str, str], counts: tuple[int, int]
) -> Comparison:
    (table, panel, group, _), alphas = first, corrected(*counts)
    differences = []
    for column, gap in gaps.items():
        own, other = (member.row.cells[column].by_seed for member in (first, second))
        seeds, alpha = tuple(sorted(own.keys() & other.keys())), alphas[column != table.main]
        differences.append(
            Difference(
                column,
                fmean(own[seed] for seed in seeds),
                fmean(other[seed] for seed in seeds),
                seeds,
                gap.seeds.mean,
                gap.interval(),
                verdict(gap, alpha, *names),
                gap.interval(alpha),
                _noise(gap, len(seeds)),
                gap.seeds_to_settle(alpha) if gap.is_testable and not gap.sign(alpha) else None,
            )
        )
    sides, alike = list(zip(names, (first, second), strict=True)), group is second.group
    setups = [member.group.setup for member in (first, second)]
    if table is not second.table:
        setups = [f"preset {member.table.preset}, {member.group.setup}" for member in (first, second)]
    holed = [name for name, member in sides if not member.row.complete]
    caveats = [] if alike else [f"They differ in more than the method: {setups[0]} against {setups[1]}."]
    caveats += [f"{name} was pretrained on the target." for name, member in sides if SAW_TARGET in member.row.marks]
    caveats += [f"{name} was tuned on the target: an upper bound." for name, m in sides if m.row.is_upper_bound]
    if table.main in gaps:
        conclusion = _conclusion(gaps[table.main], alphas[0], *names)
    elif holed:
        conclusion = (
            f"There is no overall difference: {holed[0]} has a hole. `udg-bench leaderboard` says how to fill it."
        )
    else:
        conclusion = "They have no seed in common, so nothing can be paired."
    title = f"{table.title}, {panel.title}"
    if alike:
        title += f", {group.setup}"
    where = table.protocol, table.preset, panel.fraction, panel.evaluator
    return Comparison(title, *where, *names, " ".join(caveats), differences, conclusion, panel.labels, sum(counts))


def _conclusion(gap: Estimate, alpha: float, a: str, b: str) -> str:
    opening, interval = f"The data cannot tell {a} and {b} apart", gap.interval(alpha)
    if gap.seeds.n == 1:
        return f"{opening}: there is only one seed, which cannot speak for seed noise. Run more with --seeds."
    if interval is None:
        return f"{opening}: the seeds do not differ."
    sign = gap.sign(alpha)
    if sign:
        (winner, loser), (least, most) = (a, b)[::sign], sorted(map(abs, interval))
        return f"{winner} is better than {loser}, by {least:.1f} to {most:.1f} points."
    needed = gap.seeds_to_settle(alpha)
    if needed:
        outlook = f"If the gap is as measured, about {needed:,} seeds in all would settle it."
    elif gap.images and Estimate(replace(gap.seeds, std=0), gap.images).seeds_to_settle(alpha) is None:
        outlook = "More seeds would not settle it: the gap is within the noise of these test images."
    else:
        outlook = f"Even {MAX_SEEDS:,} seeds would not settle so small a gap."
    return f"{opening}: {plural(gap.seeds.n, 'seed')} allow any difference from {span(interval)} points. {outlook}"
