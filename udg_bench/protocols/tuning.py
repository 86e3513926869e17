"""Model selection rules and hyperparameter search spaces.

Each hyperparameter is drawn from Latin hypercubes, or from shuffles of a list, seeded by its name. So trial k does not
depend on the number of trials, the data or the other hyperparameters, and is at the same place in each method's range.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any

from udg_bench.config.recipes import Dimension
from udg_bench.errors import UserError
from udg_bench.hashing import digest
from udg_bench.progress import value_text
from udg_bench.protocols.kinds import Cell

SOURCE, LEAVE_ONE_OUT, ORACLE = RULES = ("source", "leave-one-out", "oracle")
MAX_TRIALS = 100
TRIAL_SEED = 0  # trials use this seed, whichever seeds the winner is scored with
HELD_OUT_SHARE = 0.2  # of each class in each source's train split


@dataclass(frozen=True)
class Fold:
    """One evaluation of a trial: on the target of `cell`, or on held-out labels of its sources."""

    cell: Cell
    holds_out: bool = False


def folds(rule: str, cell: Cell) -> list[Fold]:
    if rule != LEAVE_ONE_OUT:
        return [Fold(cell, holds_out=rule == SOURCE)]
    if cell.target in cell.sources or not cell.test_splits:
        raise UserError("--select leave-one-out is for cross-domain protocols. Use --select source.")
    if len(cell.labeled) < 2:
        raise UserError(f"--select leave-one-out needs two labeled sources, and {cell.target} has one.")

    def without(domain: str) -> Cell:
        sources, labeled = (tuple(d for d in domains if d != domain) for domains in (cell.sources, cell.labeled))
        return replace(cell, sources=sources, labeled=labeled, target=domain, test_splits=("train",))

    return [Fold(without(domain)) for domain in cell.labeled]


def score(by_fold: Sequence[float | None]) -> float | None:
    """Return a trial's mean accuracy, or None if any fold diverged."""
    found = [accuracy for accuracy in by_fold if accuracy is not None]
    return fmean(found) if len(found) == len(by_fold) else None


def winner(scores: Sequence[float | None]) -> int | None:
    """Return the index of the best trial. The earliest wins a tie, and that favors the default."""
    scored = {index: round(value, 9) for index, value in enumerate(scores) if value is not None}
    return max(scored, key=scored.__getitem__, default=None)


# For a method that declares no search space.
_DEFAULT_SEARCH = {
    "optimizer.lr": Dimension(times=(0.2, 5)),
    "optimizer.weight_decay": Dimension(times=(0.2, 5)),
    "optimizer.encoder_rate": Dimension(times=(0.01, 100), range=(1e-6, 1), init="imported"),
}
# Every row searches these, so that a control has no hyperparameter to tune that a method lacks.
_EVALUATOR_SEARCH = {
    "linear.c": Dimension(times=(0.03, 30)),
    "finetune.lr_scratch": Dimension(times=(0.2, 5), init="scratch"),
    "finetune.lr_imported": Dimension(times=(0.1, 10), init="imported"),
    "knn.k": Dimension(range=(1, 32), log=True),
    "knn.temperature": Dimension(times=(0.3, 3)),
    "retrieval.metric": Dimension(values=("cosine", "correlation")),
}
_BLOCK = 8  # each block of trials covers a range evenly; the first block includes the default
_EDGE = 1 / (_BLOCK - 1)  # the fraction of a range, at either end, that counts as its edge


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    log: bool = False
    from_one: bool = False  # the scale applies to 1 - value
    whole: bool = False

    def _scaled(self, value: float) -> float:
        value = 1 - value if self.from_one else value
        return (math.log(value) if value > 0 else -math.inf) if self.log else value

    def at(self, position: float) -> float:
        """Return the value at a position in [0, 1], to three digits so that it can be typed into `--set`."""
        scaled = (1 - position) * self._scaled(self.low) + position * self._scaled(self.high)
        value = math.exp(scaled) if self.log else scaled
        if self.whole:
            return round(value)
        return min(max(round(1 - _rounded(value), 12) if self.from_one else _rounded(value), self.low), self.high)

    def draw(self, key: str, default: Any, index: int) -> float:
        block, place = divmod(index, _BLOCK)
        return self.at(_positions(key, block)[place])

    def extremes(self) -> Sequence[float]:
        """Return values just inside the ends, since a setting may exclude the ends themselves."""
        return self.at(1e-3), self.at(1 - 1e-3)

    def is_edge(self, value: Any) -> bool:
        if value is None:
            return False
        low, high = self._scaled(self.low), self._scaled(self.high)
        return not _EDGE < (self._scaled(value) - low) / (high - low) < 1 - _EDGE


@dataclass(frozen=True)
class Values:
    values: tuple[Any, ...]

    def draw(self, key: str, default: Any, index: int) -> Any:
        """Try each value once before repeating any. The default counts as tried."""
        first = [default, *(value for value in self.values if value != default)]
        turn, place = divmod(index - len(first), len(self.values)) if index >= len(first) else (-1, index - 1)
        return sorted(first[1:] if turn < 0 else self.values, key=lambda value: digest([key, turn, value]))[place]

    def extremes(self) -> Sequence[Any]:
        return self.values

    def is_edge(self, value: Any) -> bool:
        """Return whether the value is the lowest or highest of three or more numbers."""
        ordered = len(self.values) > 2 and all(map(_is_number, (value, *self.values)))
        return ordered and not min(self.values) < value < max(self.values)


Space = dict[str, Interval | Values]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def dimensions(
    declared: Mapping[str, Dimension] | None, sections: Collection[str], imported: bool, fixed: Collection[str]
) -> dict[str, Dimension]:
    """Select the dimensions that are in `sections`, suit the initial weights and are not `fixed`."""
    own = _DEFAULT_SEARCH if declared is None else declared
    return {
        key: dimension
        for key, dimension in {**own, **_EVALUATOR_SEARCH, **own}.items()
        if key.partition(".")[0] in sections
        and dimension.init in (None, "imported" if imported else "scratch")
        and key not in fixed
    }


def resolve(wanted: Mapping[str, Dimension], defaults: Mapping[str, Any]) -> Space:
    """Turn dimensions into intervals and lists. Drop any that only holds its default, such as multiples of 0."""
    space: Space = {}
    for key, dimension in wanted.items():
        one = _resolved(key, dimension, defaults[key])
        if isinstance(one, Values) or one.low < one.high:
            space[key] = one
        elif not one.low == one.high == defaults[key]:
            raise UserError(f"{key} is {value_text(defaults[key])}, and its range leaves no values to choose from.")
    return space


def _resolved(key: str, dimension: Dimension, default: Any) -> Interval | Values:
    if dimension.values:
        return Values(dimension.values)
    if not (default is None or _is_number(default)):
        raise UserError(f"{key} is not a number, so it takes values, not a range or times.")
    low, high = dimension.range or (-math.inf, math.inf)
    if dimension.times:
        base = (1 - default if dimension.from_one else default) if _is_number(default) else -1
        if base < 0:
            raise UserError(f"{key} is {value_text(default)}, which `times` cannot multiply. Give a range or values.")
        ends = [_rounded(factor * base) for factor in dimension.times]
        ends = [round(1 - end, 12) for end in reversed(ends)] if dimension.from_one else ends
        low, high = max(low, ends[0]), min(high, ends[1])
    whole = type(default) is int
    if whole:
        low, high = math.ceil(low), math.floor(high)
    return Interval(low, high, dimension.log or bool(dimension.times), dimension.from_one, whole)


@cache
def _positions(key: str, block: int) -> Sequence[float]:
    from scipy.stats.qmc import LatinHypercube  # slow to import

    sampler = LatinHypercube(1, seed=int(digest([key, block])[:8], 16))
    first = [math.nan] if block == 0 else []
    return first + [float(point) for (point,) in sampler.random(_BLOCK - len(first))]


def trial_settings(space: Space, defaults: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Return the hyperparameters of a trial. Index 0 gives the defaults."""
    return {key: one.draw(key, defaults[key], index) if index else defaults[key] for key, one in space.items()}
