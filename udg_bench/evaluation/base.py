"""The numbers that a record takes from one set of predictions.

What an evaluator is: `fit` on the labelled images, then `predict`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from udg_bench.data.pixels import ImageRows
from udg_bench.engine.device import Device
from udg_bench.engine.loop import Checkpointer, Logger, never
from udg_bench.nn.encoder import Encoder
from udg_bench.progress import Advance
from udg_bench.store.records import pack

Classes = NDArray[np.int64]


@dataclass(frozen=True)
class Validation:
    """The sources' validation images, with their classes."""

    images: ImageRows
    labels: Classes


@dataclass(frozen=True)
class FineTuning:
    """What an evaluator that trains the encoder is given beside its images."""

    encoder: Encoder
    imported: bool  # whether the run began with imported weights
    device: Device
    advance: Advance = lambda done, remark: None
    checkpoint: Checkpointer = field(default_factory=Checkpointer)
    logger: Logger = field(default_factory=Logger)
    is_over: Callable[[int], bool] = never  # see `Task`
    validation: Validation | None = None  # only if the evaluator `needs_validation`


class Evaluator(ABC):
    """Its inputs are frozen features (N, width), or uint8 images (N, 3, S, S) if it `trains` the encoder."""

    @dataclass(frozen=True)
    class _NoSettings:
        pass

    Config: ClassVar[Any] = _NoSettings  # a frozen dataclass; `--set <name>.<field>=...` reaches it
    version: ClassVar[int] = 1  # raised when the same settings come to give other numbers
    trains: ClassVar[bool] = False
    seeded: ClassVar[bool] = False  # whether the seed matters beyond the draw of labels
    cached: ClassVar[bool] = True  # false where its source does not show all that it does

    def __init__(self, config: Any, n_classes: int, seed: int = 0, training: FineTuning | None = None) -> None:
        self.config, self.n_classes, self.seed, self.training = config, n_classes, seed, training

    @classmethod
    def version_for(cls, n_classes: int) -> int:
        """For a change that moved the numbers of only some tasks, so that the records of the others keep their rows."""
        return cls.version

    @staticmethod
    def steps(config: Any, n_labels: int) -> int:
        """Of its training."""
        return 0

    @staticmethod
    def needs_validation(config: Any) -> bool:
        """Whether its training chooses a step by the sources' validation images."""
        return False

    @abstractmethod
    def fit(self, inputs: Any, labels: Classes) -> None:
        """Learn from the labelled images."""

    @abstractmethod
    def predict(self, inputs: Any) -> Classes:
        """A class for each image."""

    def metrics(self, inputs: Any, labels: Classes) -> dict[str, float]:
        """Numbers for the record beside the accuracy, from the target's images and classes."""
        return {}


_AVERAGED = ("accuracy", "balanced_accuracy", "held_out_accuracy", "source_val_accuracy", "train_accuracy")


def accuracy(hits: NDArray[np.bool_]) -> float | None:
    return 100 * int(hits.sum()) / len(hits) if len(hits) else None


def measures(predicted: Classes, truth: Classes, classes: Sequence[str], held_out: Sequence[bool]) -> dict[str, Any]:
    """A class that the target lacks counts neither in `per_class` nor in the balanced accuracy."""
    hits = predicted == truth
    own, counts = hits[list(held_out)], (np.bincount(found, minlength=len(classes)) for found in (truth[hits], truth))
    per_class = {name: [int(right), int(total)] for name, right, total in zip(classes, *counts, strict=True) if total}
    return {
        "correct": int(hits.sum()),
        "accuracy": accuracy(hits),
        "balanced_accuracy": fmean(100 * right / total for right, total in per_class.values()),
        "per_class": per_class,
        "hits": pack(hits.tolist()),
        "held_out_correct": int(own.sum()),
        "held_out_total": len(own),
        "held_out_accuracy": accuracy(own),
    }


def over_draws(draws: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """From the measures of each draw of labels: the mean of every accuracy and metric, and the first draw's counts."""
    first, *others = draws
    found = first | {"draws": [draw["accuracy"] for draw in draws]}
    if not others:
        return found
    for key in _AVERAGED:
        values = [draw[key] for draw in draws]
        found[key] = None if None in values else fmean(values)
    found["metrics"] = {key: fmean(draw["metrics"][key] for draw in draws) for key in first["metrics"]}
    return found | {"later_hits": [draw["hits"] for draw in others]}
