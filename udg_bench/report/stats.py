"""Means and confidence intervals that account for both seed variance and test-set sampling."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from statistics import NormalDist, fmean
from typing import NamedTuple

ALPHA = 0.05
_EXTRA_DEGREES = 4  # the most degrees of freedom that other rows may add to a pair's
MAX_SEEDS = 1000  # that `seeds_to_settle` considers
_POWER = 0.8
_MAIN_SHARE = 0.8  # of ALPHA, for the columns that rows are ranked by
_ROUNDING = 1e-9  # a standard deviation below this counts as zero
Interval = tuple[float, float]
# The possible range of an accuracy, of a difference of accuracies, and of a metric with an unknown scale.
ACCURACY, DIFFERENCE, UNBOUNDED = (0.0, 100.0), (-100.0, 100.0), (-math.inf, math.inf)


@dataclass(frozen=True)
class Summary:
    mean: float
    std: float | None  # the sample standard deviation; None for one value
    n: int

    @staticmethod
    def of(values: Collection[float]) -> "Summary":
        n, mean = len(values), math.fsum(values) / len(values)
        return Summary(mean, math.sqrt(math.fsum((x - mean) ** 2 for x in values) / (n - 1)) if n > 1 else None, n)

    def text(self) -> str:
        return number(self.mean) + (f" ± {self.std:.1f}" if self.std is not None else "")


class Scoring(NamedTuple):
    """One score on a set of test images, as a term of a mean. A set of images is a bit mask."""

    test: str  # the digest of the images
    images: int
    seed: int
    weight: float  # in its seed's mean, in points
    correct: int
    subtracted: int = 0  # the images that the other row of a pair classified correctly

    def covariance(self, other: "Scoring") -> float:
        """Return the per-image covariance of two scores on the same test set."""
        both_differ = (self.correct ^ self.subtracted) & (other.correct ^ other.subtracted)
        opposed = both_differ & (self.correct ^ other.correct)
        return (both_differ.bit_count() - 2 * opposed.bit_count()) / self.images - self.mean * other.mean

    @property
    def mean(self) -> float:
        return (self.correct.bit_count() - self.subtracted.bit_count()) / self.images


@dataclass(frozen=True)
class ImageNoise:
    """The variance of a mean under a bootstrap of the test images, in the limit of infinite resamples.

    Targets are resampled independently. All seeds, and both rows of a pair, share the same resample.
    """

    total: float
    shared: float  # the part common to all seeds, which the variance between seeds does not include

    @staticmethod
    def of(scorings: Iterable[Scoring], seeds: int) -> "ImageNoise":
        """Combine the terms of a mean. A seed that scores the same images several times still counts once."""
        by_test: dict[str, list[Scoring]] = {}
        for scoring in scorings:
            by_test.setdefault(scoring.test, []).append(scoring)
        within_seeds = between_seeds = 0.0
        for alike in by_test.values():
            for first, second in combinations_with_replacement(alike, 2):
                term = first.weight * second.weight * first.covariance(second) / first.images
                if first is second:
                    within_seeds += term
                elif first.seed == second.seed:
                    within_seeds += 2 * term
                else:
                    between_seeds += 2 * term
        total = (within_seeds + between_seeds) / seeds**2
        shared = between_seeds / (seeds * (seeds - 1)) if seeds > 1 else total
        return ImageNoise(max(total, 0), max(shared, 0))


@dataclass(frozen=True)
class PooledNoise:
    """The standard deviation over seeds of a difference between two rows, pooled over all rows of a column.

    This is the error term of an ANOVA with seeds as blocks. Methods differ in variance, so the other rows add only a
    few degrees of freedom. With all of theirs, a noisy row whose seeds agree by luck would be called significantly
    different too often (benchmarks/interval_coverage.py).
    """

    std: float
    degrees: int

    @staticmethod
    def of(rows: Sequence[Sequence[float]]) -> "PooledNoise | None":
        """Pool rows that have scores for the same seeds."""
        centered = [[score - mean for score in row] for row, mean in zip(rows, map(fmean, rows), strict=True)]
        shared = [fmean(seed) for seed in zip(*centered, strict=True)]
        k, n, total = len(rows), len(shared), math.fsum(math.dist(row, shared) ** 2 for row in centered)
        if math.sqrt(total) < _ROUNDING:
            return None
        degrees = (k - 1) * (n - 1)
        return PooledNoise(math.sqrt(2 * total / degrees), min(degrees, n - 1 + _EXTRA_DEGREES))


@dataclass(frozen=True)
class Estimate:
    """A score, or a paired difference of two. Without `images`, its interval is Student's over the seeds."""

    seeds: Summary
    images: ImageNoise | None = None
    pooled: PooledNoise | None = None  # gives its degrees of freedom, and its standard deviation if that is larger
    limits: Interval = UNBOUNDED  # with few seeds, Student's interval exceeds the possible range

    def _half_width(self, alpha: float, n: int) -> float:
        """Give each variance the quantile of its own degrees of freedom (Banerjee's rule).

        A bootstrap's percentiles would be far too narrow, since three seeds resample into just ten sets.
        """
        normal, images = _normal(1 - alpha / 2), self.images or ImageNoise(0, 0)
        pooled = self.pooled or PooledNoise(0, n - 1)
        std = max(self.seeds.std or 0, pooled.std)
        of_seeds = _student(pooled.degrees, 1 - alpha / 2) ** 2 * std**2 / n if std else 0
        least = images.shared + (images.total - images.shared) * self.seeds.n / n  # seeds may agree by luck
        return math.sqrt(max(of_seeds + normal**2 * images.shared, normal**2 * least))

    def interval(self, alpha: float = ALPHA) -> Interval | None:
        """Return the interval, or None if nothing varies. With one seed it covers only the test images."""
        own = (self.seeds.std or 0) + math.sqrt(self.images.total if self.images else 0)
        if own < _ROUNDING and not self.pooled:
            return None
        half = self._half_width(alpha, self.seeds.n)
        return max(self.seeds.mean - half, self.limits[0]), min(self.seeds.mean + half, self.limits[1])

    @property
    def is_testable(self) -> bool:
        return self.seeds.n > 1 and self.interval() is not None

    def sign(self, alpha: float = ALPHA) -> int:
        """Return 1 or -1 if the mean is significantly above or below zero, and otherwise 0."""
        interval = self.interval(alpha) if self.seeds.n > 1 else None
        return (interval[0] > 0) - (interval[1] < 0) if interval else 0

    def seeds_to_settle(self, alpha: float = ALPHA) -> int | None:
        """Return the total number of seeds that gives 80% power, if the mean and variance are as measured."""
        for n in range(self.seeds.n + 1, MAX_SEEDS + 1):
            margin = _normal(_POWER) * (self.seeds.std or 0) / math.sqrt(n)
            if self._half_width(alpha, n) + margin < abs(self.seeds.mean):
                return n
        return None

    def text(self) -> str:
        """Format a difference with its 95% interval, as in `+1.7 [-1.6, +5.1]`."""
        interval = self.interval() if self.is_testable else None
        return number(self.seeds.mean, signed=True) + (f" {span(interval)}" if interval else "")


def corrected(main: int, others: int) -> tuple[float, float]:
    """Return the alpha of each main comparison and of each other one, by a weighted Bonferroni correction."""
    share = _MAIN_SHARE if main and others else float(bool(main))
    return ALPHA * share / max(main, 1), ALPHA * (1 - share) / max(others, 1)


@cache
def _normal(probability: float) -> float:
    return NormalDist().inv_cdf(probability)


@cache
def _student(degrees: int, probability: float) -> float:
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(degrees, probability))


def number(value: float, signed: bool = False) -> str:
    return f"{value:+z.1f}" if signed else f"{value:z.1f}"


def span(interval: Interval) -> str:
    return f"[{number(interval[0], signed=True)}, {number(interval[1], signed=True)}]"
