"""The evaluator interface, and the metrics computed from an evaluator's predictions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from udg_bench.config.settings import NoSettings
from udg_bench.data.pixels import ImageRows
from udg_bench.engine.device import Device
from udg_bench.engine.loop import Checkpointer, Logger
from udg_bench.nn.encoder import Encoder
from udg_bench.progress import Advance
from udg_bench.store.records import pack

Classes = NDArray[np.int64]


@dataclass(frozen=True)
class Validation:
    """Labeled images from the source domains' validation splits."""

    images: ImageRows
    labels: Classes


@dataclass(frozen=True)
class FineTuning:
    """The encoder and training context passed to an evaluator that fine-tunes."""

    encoder: Encoder
    imported: bool  # whether the initial weights were pretrained elsewhere
    device: Device
    advance: Advance = lambda done, remark: None
    checkpoint: Checkpointer = field(default_factory=Checkpointer)
    logger: Logger = field(default_factory=Logger)
    validation: Validation | None = None  # only if the evaluator `needs_validation`
    compile: bool = False  # whether `--compile` was given


class Evaluator(ABC):
    """A classifier with `fit` and `predict`.

    Inputs are frozen features (N, width), or uint8 images (N, 3, S, S) if the evaluator `trains` the encoder.
    """

    Config: ClassVar[Any] = NoSettings  # a frozen dataclass; set its fields with `--set <name>.<field>=...`
    version: ClassVar[int] = 1  # increment when the same settings give different scores
    trains: ClassVar[bool] = False
    seeded: ClassVar[bool] = False  # whether the seed matters beyond the draw of labels
    cached: ClassVar[bool] = True  # false if its behavior depends on more than its source, as a closure's does

    def __init__(self, config: Any, n_classes: int, seed: int = 0, training: FineTuning | None = None) -> None:
        self.config, self.n_classes, self.seed, self.training = config, n_classes, seed, training

    @classmethod
    def version_for(cls, n_classes: int, varies_evenly: bool) -> int:
        """Return the version for one task, so that a change to some tasks keeps the other tasks' records valid."""
        return cls.version

    @staticmethod
    def steps(config: Any, n_labels: int) -> int:
        """Return the number of training steps."""
        return 0

    @staticmethod
    def needs_validation(config: Any) -> bool:
        """Return whether training selects a checkpoint by source validation accuracy."""
        return False

    @abstractmethod
    def fit(self, inputs: Any, labels: Classes) -> None:
        """Fit the classifier on the labeled images."""

    @abstractmethod
    def predict(self, inputs: Any) -> Classes:
        """Return the predicted class index of each image."""

    def metrics(self, inputs: Any, labels: Classes) -> dict[str, float]:
        """Return additional metrics on the target, to store in the record."""
        return {}


_AVERAGED = ("accuracy", "balanced_accuracy", "held_out_accuracy", "source_val_accuracy", "train_accuracy")


def accuracy(hits: NDArray[np.bool_]) -> float | None:
    return 100 * int(hits.sum()) / len(hits) if len(hits) else None


def accuracy_fields(
    predicted: Classes, truth: Classes, classes: Sequence[str], held_out: Sequence[bool]
) -> dict[str, Any]:
    """Compute a record's accuracy fields. Classes absent from the target do not count in the balanced accuracy."""
    hits = predicted == truth
    held_out_hits = hits[list(held_out)]
    correct, totals = np.bincount(truth[hits], minlength=len(classes)), np.bincount(truth, minlength=len(classes))
    per_class = {name: [int(correct[i]), int(totals[i])] for i, name in enumerate(classes) if totals[i]}
    return {
        "correct": int(hits.sum()),
        "accuracy": accuracy(hits),
        "balanced_accuracy": fmean(100 * right / total for right, total in per_class.values()),
        "per_class": per_class,
        "hits": pack(hits.tolist()),
        "held_out_correct": int(held_out_hits.sum()),
        "held_out_total": len(held_out_hits),
        "held_out_accuracy": accuracy(held_out_hits),
    }


def average_draws(draws: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Average the accuracies and metrics over label draws. Counts are the first draw's."""
    first, *others = draws
    averaged = first | {"draws": [draw["accuracy"] for draw in draws]}
    if not others:
        return averaged
    for key in _AVERAGED:
        values = [draw[key] for draw in draws]
        averaged[key] = None if None in values else fmean(values)
    averaged["metrics"] = {key: fmean(draw["metrics"][key] for draw in draws) for key in first["metrics"]}
    return averaged | {"later_hits": [draw["hits"] for draw in others]}
