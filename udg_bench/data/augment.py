"""Random views of a batch. Parameters are drawn on the host; pixels stay on their device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from udg_bench.config.settings import MAX_IMAGE_SIZE
from udg_bench.data import transforms as image_ops
from udg_bench.data.sampler import Draws, send
from udg_bench.data.transforms import OPERATIONS
from udg_bench.errors import UserError

_CROP_TRIES = 10
_JITTERS = (image_ops.brightness, image_ops.contrast, image_ops.saturation, image_ops.hue)


@dataclass(frozen=True)
class View:
    """One augmentation pipeline: a crop, then the operations from `flip` to `rand_augment` in that order."""

    min_crop: float = 0.2  # minimum share of the area in a crop; 1 keeps the whole image
    flip: float = 0.5  # a probability, as are jitter, grey, blur and solarize
    jitter: float = 0.0
    jitter_strength: tuple[float, float, float, float] = (0.4, 0.4, 0.4, 0.1)  # brightness, contrast, saturation, hue
    grey: float = 0.0
    blur: float = 0.0
    solarize: float = 0.0
    rand_augment: int = 0  # number of RandAugment operations, drawn with replacement
    size: int | None = None  # output size in pixels, if it differs from the encoder's
    max_crop: float = 1.0  # maximum share of the area in a crop

    def __post_init__(self) -> None:
        for name in ("min_crop", "max_crop", "flip", "jitter", "grey", "blur", "solarize"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise UserError(f"A View's {name} must be a number between 0 and 1, not {value!r}.")
        if self.min_crop > self.max_crop or self.max_crop == 0:
            raise UserError(
                f"A View's max_crop ({self.max_crop:g}) must be above 0 and at least its min_crop ({self.min_crop:g})."
            )
        count = cast(object, self.rand_augment)
        if not (isinstance(count, Integral) and int(count) >= 0):
            raise UserError(f"A View's rand_augment must be a whole number of operations, not {count!r}.")
        side: object = self.size
        if side is not None and not (isinstance(side, Integral) and 2 <= int(side) <= MAX_IMAGE_SIZE):
            raise UserError(f"A View's size must be a whole number of pixels from 2 to {MAX_IMAGE_SIZE}, not {side!r}.")

    def __call__(self, images: Tensor, size: int, draws: Draws) -> Tensor:
        """Augment (B, 3, S, S) images in [0, 1]. The output's side is the view's own size, or else `size`."""
        boxes = send(crop_boxes(images.shape[-1], self.min_crop, draws, self.max_crop), images.device)
        flips = send(draws.uniform() < self.flip, images.device)
        return self.recolour(image_ops.resized_crop(images, boxes, flips, self.size or size), draws, size)

    def recolour(self, images: Tensor, draws: Draws, full_size: int | None = None) -> Tensor:
        """Apply everything but the crop and flip, in place. Small crops get the blur radius of `full_size`."""
        size = full_size or images.shape[-1]
        if self.jitter:
            chosen, order = draws.uniform() < self.jitter, draws.uniform(4).argsort(dim=1)
            amounts = draws.uniform(4, low=-1) * torch.tensor(self.jitter_strength)
            amounts[:, :3] = (1 + amounts[:, :3]).clamp(min=0)
            for turn in range(4):
                for i, operation in enumerate(_JITTERS):
                    _apply(operation, images, chosen & (order[:, turn] == i), amounts[:, i])
        if self.grey:
            _apply(lambda x: image_ops.grey(x).expand_as(x), images, draws.uniform() < self.grey)
        if self.blur:
            # The published range of 0.1 to 2 pixels is for 224-pixel images.
            sigma = draws.uniform(low=0.1, high=2.0) * size / 224
            radius = min(math.ceil(3 * 2.0 * size / 224), images.shape[-1] - 1)
            _apply(lambda x, s: image_ops.gaussian_blur(x, s, radius), images, draws.uniform() < self.blur, sigma)
        if self.solarize:
            _apply(image_ops.solarize, images, draws.uniform() < self.solarize)
        for _ in range(self.rand_augment):
            choice, noise = (draws.uniform() * len(OPERATIONS)).long(), draws.uniform(2)
            for i, change in enumerate(OPERATIONS.values()):
                _apply(change, images, choice == i, noise)
        return images


def whole(images: Tensor, size: int) -> Tensor:
    """Resize square images without cropping."""
    if images.shape[-1] == size:
        return images
    return F.interpolate(images, size, mode="bicubic", antialias=True).clamp_(0, 1)


def _apply(operation: Callable[..., Tensor], images: Tensor, chosen: Tensor, *parameters: Tensor) -> None:
    rows = chosen.nonzero()[:, 0]
    if len(rows):
        values = [send(parameter[rows], images.device) for parameter in parameters]
        rows = send(rows, images.device)
        images[rows] = operation(images.index_select(0, rows), *values)  # torch 2.6 has no `index_copy_` on mps


def crop_boxes(side: int, min_crop: float, draws: Draws, max_crop: float = 1.0) -> Tensor:
    """Draw (B, 4) boxes as torchvision's `RandomResizedCrop` does: the first try that fits, or the largest square."""
    area = side * side * draws.uniform(_CROP_TRIES, low=min_crop, high=max_crop)
    ratio = draws.uniform(_CROP_TRIES, low=math.log(3 / 4), high=math.log(4 / 3)).exp()
    tries = torch.stack([area / ratio, area * ratio], dim=2).sqrt().round().clamp(min=1)  # (B, tries, 2)
    fits = (tries <= side).all(dim=2) & (min_crop < 1)
    first = tries[torch.arange(len(tries)), fits.int().argmax(dim=1)]
    extent = torch.where(fits.any(dim=1, keepdim=True), first, max(1, round(side * math.sqrt(max_crop))))
    corner = (draws.uniform(2) * (side - extent + 1)).floor().minimum(side - extent)
    return torch.cat([corner, extent], dim=1)
