"""Base classes of SwAV, DINO, MSN and LeJEPA: two large crops of each image and several small ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, cast

import torch
from pydantic import Field
from torch import Tensor

from udg_bench.config.schema import NonNegative, OpenUnitInterval, UnitInterval, Width
from udg_bench.data.augment import View
from udg_bench.errors import UserError
from udg_bench.methods.base import LoopMethod
from udg_bench.nn.encoder import Encoder
from udg_bench.nn.momentum import MomentumCopy

Crops = Annotated[int, Field(ge=0, le=32)]
PrototypeCount = Annotated[int, Field(ge=2, le=1 << 18)]
Iterations = Annotated[int, Field(ge=0, le=100)]


@dataclass(frozen=True)
class MultiCropConfig:
    """The defaults are DINO's."""

    hidden_width: Width = 2048
    output_width: Width = 256
    min_crop: OpenUnitInterval = 0.4  # of the two large crops
    small_crops: Crops = 8
    # Relative to a large crop's side. A ViT rounds it to whole patches.
    small_size: Annotated[float, Field(ge=0.25, le=1)] = 96 / 224
    small_min_crop: OpenUnitInterval = 0.05
    small_max_crop: UnitInterval = 0.4
    colour: NonNegative = 1.0

    def __post_init__(self) -> None:
        if self.small_min_crop > self.small_max_crop:
            low, high = self.small_min_crop, self.small_max_crop
            raise UserError(f"method.small_min_crop ({low:g}) is above method.small_max_crop ({high:g}).")


@dataclass(frozen=True)
class DistillationConfig(MultiCropConfig):
    momentum: UnitInterval = 0.996  # of the teacher; it rises to 1
    scored: Literal["teacher", "student"] = "teacher"


class MultiCrop(LoopMethod):
    config: MultiCropConfig

    def small_views(self, like: View) -> list[View]:
        config, step = self.config, self.encoder.patch_size if self.encoder.is_vit else 1
        size = step * max(1, round(config.small_size * self.encoder.image_size / step))
        small = replace(like, size=size, min_crop=config.small_min_crop, max_crop=config.small_max_crop)
        return config.small_crops * [small]

    def features(self, views: Sequence[Tensor]) -> Tensor:
        """Encode all views to (V * B, width), in one pass for the large crops and one for the small ones."""
        return torch.cat([self.encoder(torch.cat(list(crops))) for crops in (views[:2], views[2:]) if crops])


class Distillation(MultiCrop):
    """Self-distillation from an exponential moving average of the student. DINO and MSN evaluate the teacher."""

    config: DistillationConfig
    teacher: MomentumCopy

    def encoder_to_score(self) -> Encoder:
        return cast(Encoder, self.teacher.network[0]) if self.config.scored == "teacher" else self.encoder

    def adopt_teacher(self, progress: float) -> None:
        """After the last step, copy the teacher's weights into the encoder, which is the network that is scored."""
        if self.config.scored == "teacher" and progress >= (self.run.steps - 1) / self.run.steps:
            self.encoder.load_state_dict(self.teacher.network[0].state_dict())
