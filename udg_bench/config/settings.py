"""Every setting that `--set` can change, apart from each method's and each evaluator's own `Config`."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from udg_bench.config.schema import Count, Natural, Positive, Share, TomlTable, Weight, defaults
from udg_bench.errors import UserError
from udg_bench.hashing import plain

MAX_IMAGE_SIZE = 1024
Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # the mean and the deviation of each colour
NORMALIZATIONS: dict[str, Statistics] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "half": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "none": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
}
Beta = Annotated[float, Field(ge=0, le=0.999999)]
Schedule = Literal["cosine", "step", "constant"]  # "step": a tenth of the rate after 70% of the steps, and again at 90%
# Records and cache keys always state these settings. They state any other only where it is not at its default, so
# a new setting or section leaves old keys and old rows as they were. Its default must be what runs did without it.
_ALWAYS_STATED = {
    "backbone": {"name", "init", "image_size", "oversample", "pooling", "heads", "normalization"},
    "budget": {"batch_per_domain", "epochs", "steps"},
    "optimizer": {"name", "lr", "lr_batch", "weight_decay", "betas", "momentum", "warmup", "schedule"},
    "labels": {"split"},
    "linear": {"c"},
    "finetune": {"epochs", "min_steps", "batch", "lr_scratch", "lr_imported", "weight_decay", "warmup", "min_crop"},
}


def stated(section: str, settings: Any) -> TomlTable:
    """One section's dataclass, as records and cache keys hold it."""
    always, usual = _ALWAYS_STATED.get(section, ()), plain(defaults(type(settings)))
    return {k: value for k, value in plain(settings).items() if k in always or k not in usual or value != usual[k]}


def _colours(values: tuple[float, ...] | float) -> tuple[float, ...]:
    listed = values if isinstance(values, tuple) else (values,)
    return listed * 3 if len(listed) == 1 else listed


def check_statistics(mean: tuple[float, ...], std: tuple[float, ...], what: str) -> None:
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise UserError(f"{what} take one number or three each, and a deviation is above 0.")
    if max(mean) > 1 or max(std) > 10:
        raise UserError(f"{what} are for images in [0, 1]. Divide values on the scale of 0 to 255 by 255.")


@dataclass(frozen=True)
class Backbone:
    name: str
    init: str
    image_size: Annotated[int, Field(ge=8, le=MAX_IMAGE_SIZE)]
    # Side of the cached image that training crops are cut from, as a multiple of image_size.
    oversample: Annotated[float, Field(ge=1, le=2)] = 1.0
    # "auto": the mean of patch tokens from scratch, and the weights' own when imported.
    pooling: Literal["auto", "mean", "token"] = "auto"
    # Attention heads, which a weight file does not show. 0: the architecture's or the file's.
    heads: Annotated[int, Field(ge=0, le=128)] = 0
    # Input mean and deviation. "auto": what the weights expect, or from scratch ImageNet's. "half": 0.5 and 0.5.
    normalization: Literal["auto", "imagenet", "half", "none"] = "auto"
    # What evaluators pool by, if not as pretraining did. It changes no pretraining, so one serves both.
    scored_pooling: Literal["same", "mean", "token"] = "same"
    # Any other normalisation of images in [0, 1]: a number for each of red, green and blue, or one for all.
    mean: tuple[float, ...] | float | None = None
    std: tuple[float, ...] | float | None = None
    norm_eps: Positive | None = None  # of a ViT's LayerNorms, in place of the architecture's or the file's

    def __post_init__(self) -> None:
        if (self.mean is None) != (self.std is None):
            raise UserError("Set both backbone.mean and backbone.std, or neither.")
        if self.mean is not None and self.normalization != "auto":
            raise UserError("Set either backbone.normalization, or backbone.mean and backbone.std.")
        if self.mean is not None and self.std is not None:
            check_statistics(_colours(self.mean), _colours(self.std), "backbone.mean and backbone.std")

    @property
    def statistics(self) -> Statistics | None:
        """The mean and the deviation, if these settings decide them."""
        if self.mean is not None and self.std is not None:
            return _colours(self.mean), _colours(self.std)
        return NORMALIZATIONS.get(self.normalization)

    @property
    def decoded_size(self) -> int:
        return round(self.image_size * self.oversample)


@dataclass(frozen=True)
class Budget:
    """The batch, for each domain or in all; and the length, in epochs, steps or work. Setting one clears the others."""

    batch_per_domain: Annotated[int, Field(ge=2, le=65536)] | None = None
    epochs: Positive | None = None
    steps: Count | None = None
    batch: Annotated[int, Field(ge=2, le=1 << 20)] | None = None  # domains share it equally, so it is rounded
    tflop: Positive | None = None  # counted work, from which each method's steps follow

    def __post_init__(self) -> None:
        if [self.epochs, self.steps, self.tflop].count(None) != 2:
            raise UserError("Set one of budget.epochs, budget.steps and budget.tflop, not several.")
        if (self.batch_per_domain is None) == (self.batch is None):
            raise UserError("Set either budget.batch_per_domain or budget.batch, not both.")

    def per_domain(self, n_domains: int) -> int:
        return self.batch_per_domain or max(2, round((self.batch or 0) / n_domains))

    def total_steps(self, n_images: int, n_domains: int) -> int:
        """An epoch is as many images as the sources hold."""
        return self.steps or math.ceil((self.epochs or 0) * n_images / (self.per_domain(n_domains) * n_domains))


@dataclass(frozen=True)
class Optimizer:
    """Linear warm-up, then the schedule. Biases, norms and tokens get no weight decay."""

    name: Literal["adamw", "adam", "sgd", "lars"] = "adamw"
    lr: Positive = 1e-3
    # `lr` is meant per this many images and scales with the batch. 0: it is taken literally.
    lr_batch: Natural = 0
    weight_decay: Weight = 0.05
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    momentum: Beta = 0.9
    warmup: Share = 0.04  # of all steps
    schedule: Schedule = "cosine"
    # For weights that are already good. The encoder waits this share of the steps while new heads and decoders
    # train, then follows a schedule of its own over the rest, at `encoder_rate` times `lr`.
    heads_first: Annotated[float, Field(ge=0, le=0.99)] = 0.0
    encoder_rate: Positive = 1.0

    def peak_lr(self, batch_size: int) -> float:
        return self.lr * batch_size / self.lr_batch if self.lr_batch else self.lr


@dataclass(frozen=True)
class Labels:
    split: Literal["train", "val"] = "train"
    draws: Annotated[int, Field(ge=1, le=100)] = 1  # of the labels, whose scores a frozen evaluator averages


@dataclass(frozen=True)
class Settings:
    backbone: Backbone
    budget: Budget
    optimizer: Optimizer = field(default_factory=Optimizer)
    labels: Labels = field(default_factory=Labels)
