"""Do the intervals cover the truth, and are equal methods called different? A seeded simulation.

    python benchmarks/interval_coverage.py [--repeats 4000]

A method gets an image right if a sum of normal terms is positive: the method's skill; the image's difficulty, for all
methods and for this one; the seed's luck, for all methods and for this one, on all targets and on this one; and noise.
With several draws of labels, each draw has luck too, for all methods and for this one, and noise of its own.
The truth is known in closed form. Scores go through the cells, intervals and ranking that the tables use.
"""

import argparse
import sys
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.optimize import brentq

from udg_bench.report.ranking import rank
from udg_bench.report.table import AVERAGE, Group, Panel, Row, Table, TableCell

TARGETS = {"a": 400, "b": 500, "c": 600, "d": 1000}  # images
# The deviations of one method's own terms: a seed's luck, an image's difficulty, and noise.
WORLDS = {
    "seeds dominate": (0.15, 0.5, 0.6),
    "seeds and images alike": (0.03, 0.7, 0.4),
    "images dominate": (0.003, 0.8, 0.1),
}
SHARED_LUCK, SHARED_DIFFICULTY = 0.1, 1.0
DRAW_LUCK = 0.1  # of one draw of labels, where a seed has several
# How much luck each of twelve methods has, since a table's test pools the noise of its rows.
STEADINESS = {"alike": 1, "from half to double": 2 ** np.linspace(-1, 1, 12), "one has triple": [3] + [1] * 11}


@dataclass
class Scored:
    """What a cell reads of a record."""

    target: str
    seed: int
    total: int
    draw_bits: list[bytes]
    test_sha256: str


def accuracy(skill, world, draws=1):
    luck, difficulty, noise = world
    deviations = [SHARED_LUCK, SHARED_DIFFICULTY, luck, luck, difficulty, noise]
    if draws > 1:
        deviations += [DRAW_LUCK, DRAW_LUCK]
    return 100 * NormalDist().cdf(skill / np.linalg.norm(deviations))


def simulated(rng, skills, world, seeds, unsteady=1, draws=1):
    """A row for each skill, and the hits by target, as rows by seeds by draws by images.

    `unsteady` multiplies each row's luck.
    """
    luck, difficulty, noise = world
    luck = luck * np.reshape(unsteady, (-1, 1, 1, 1))
    k = len(skills)
    rows = [Row(str(i), "", "", {}) for i in range(k)]
    base = np.reshape(skills, (k, 1, 1, 1)) + rng.normal(0, SHARED_LUCK, (seeds, 1, 1))
    base = base + rng.normal(0, luck, (k, seeds, 1, 1))
    hits = {}
    for target, n in TARGETS.items():
        images = rng.normal(0, SHARED_DIFFICULTY, n) + rng.normal(0, difficulty, (k, 1, 1, n))
        sums = base + rng.normal(0, luck, (k, seeds, 1, 1)) + images + rng.normal(0, noise, (k, seeds, draws, n))
        if draws > 1:
            sums += rng.normal(0, DRAW_LUCK, (seeds, draws, 1)) + rng.normal(0, DRAW_LUCK, (k, seeds, draws, 1))
        hits[target] = sums > 0
        for row, own in zip(rows, hits[target], strict=True):
            bits = np.packbits(own, axis=2)
            records = [Scored(target, seed, n, list(map(bytes, bits[seed])), target) for seed in range(seeds)]
            by_seed = dict(enumerate((100 * own.mean(axis=(1, 2))).tolist()))
            row.cells[target] = TableCell(by_seed, records, {target: 1})
    for row in rows:
        cells = list(row.cells.values())
        means = {seed: sum(cell.by_seed[seed] for cell in cells) / len(cells) for seed in range(seeds)}
        records = [record for cell in cells for record in cell.records]
        row.cells[AVERAGE] = TableCell(means, records, dict.fromkeys(TARGETS, 1 / len(TARGETS)))
    return rows, hits


def percentile_interval(rng, hits, resamples=400):
    """The plain paired bootstrap, for comparison."""
    means = np.zeros(resamples)
    seeds = len(hits["a"][0])
    picked = rng.multinomial(seeds, np.full(seeds, 1 / seeds), resamples) / seeds
    for first, second in hits.values():
        gaps = (first.astype(float) - second).mean(axis=1)
        means += (
            np.take_along_axis(picked @ gaps, rng.integers(0, gaps.shape[1], (resamples, gaps.shape[1])), 1)
        ).mean(1)
    return np.percentile(100 * means / len(hits), [2.5, 97.5])


def coverage(world, seeds, repeats, bootstraps=0, draws=1):
    """In per cent: of the tables' interval, of Student's over seeds alone, and of the bootstrap's percentiles."""
    rng, truth = np.random.default_rng([seeds, 0]), accuracy(0.1, world, draws) - accuracy(0, world, draws)
    found = [], [], []
    for repeat in range(repeats):
        (first, second), hits = simulated(rng, [0.1, 0], world, seeds, draws=draws)
        gap = first.cells[AVERAGE].minus(second.cells[AVERAGE])
        found[0].append(gap.interval())
        found[1].append(type(gap)(gap.seeds).interval())
        if repeat < bootstraps:
            found[2].append(percentile_interval(rng, hits))
    return [100 * np.mean([bool(own is not None and own[0] <= truth <= own[1]) for own in of]) for of in found if of]


def ranked(rng, skills, world, seeds, panels, unsteady=1):
    table = Table("simulated", "", "", "", [*TARGETS, AVERAGE], list(TARGETS))
    groups = (Group(simulated(rng, skills, world, seeds, unsteady)[0]) for _ in range(panels))
    table.panels = [Panel(1, "linear", groups=[group]) for group in groups]
    rank(table)
    return table


def false_alarms(world, seeds, repeats, methods, panels, unsteady=1):
    """The per cent of tables of equal methods in which any cell is told from the best.

    At a skill of 0 every method scores 50, however unsteady it is.
    """
    rng = np.random.default_rng([seeds, methods])
    tables = (ranked(rng, [0] * methods, world, seeds, panels, unsteady) for _ in range(repeats))
    return 100 * np.mean([any(c.tied is False for row in table.rows for c in row.cells.values()) for table in tables])


def detections(world, seeds, repeats, methods, panels, points):
    """The per cent of rows whose average is told from that of one method that is so many points better."""
    rng = np.random.default_rng([seeds, methods])
    lead = brentq(lambda skill: accuracy(skill, world) - 50 - points, 0, 5)
    tables = (ranked(rng, [lead] + [0] * (methods - 1), world, seeds, panels) for _ in range(repeats))
    return 100 * np.mean([row.cells[AVERAGE].tied is False for t in tables for row in t.rows if row.name != "0"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=4000)
    repeats, missed = parser.parse_args().repeats, False
    print("| Noise | Seeds | Covered | With 10 draws | By seeds alone | By percentiles | False alarm | With 6 rows |")
    print("|---|---|---|---|---|---|---|---|")
    for name, world in WORLDS.items():
        for seeds in (3, 5):
            covered = coverage(world, seeds, repeats, repeats // 8)
            covered.insert(1, coverage(world, seeds, repeats // 2, draws=10)[0])
            alarms = [false_alarms(world, seeds, repeats, 2, 1), false_alarms(world, seeds, repeats // 4, 6, 2)]
            missed |= min(covered[:2]) < 93 or max(alarms) > 5
            print(f"| {name} | {seeds} | {' | '.join(f'{value:.1f}' for value in [*covered, *alarms])} |", flush=True)
    print(f"\n| Noise, 12 rows, 4 panels, 3 seeds | False alarm: {' | '.join(STEADINESS)} | 5 points found | 10 |")
    print("|---|---|---|---|---|---|")
    for name, world in WORLDS.items():
        alarms = [false_alarms(world, 3, repeats // 8, 12, 4, unsteady) for unsteady in STEADINESS.values()]
        found = [detections(world, 3, repeats // 40, 12, 4, points) for points in (5, 10)]
        missed |= max(alarms) > 5
        print(f"| {name} | {' | '.join(f'{value:.1f}' for value in [*alarms, *found])} |", flush=True)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
