"""Batched image operations with per-image parameters, and RandAugment's operations.

Images are (B, 3, H, W) floats in [0, 1]. Each basic operation equals torchvision's for the same parameters.
Cropping and blurring are linear and separable, so each is two matrix products.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from udg_bench.data.sampler import send


def _separable(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    batch, channels, height, width = images.shape
    narrowed = images.reshape(batch, channels * height, width) @ columns.mT
    return rows[:, None] @ narrowed.view(batch, channels, height, -1)


def _resampler(start: Tensor, length: Tensor, source: int, size: int) -> Tensor:
    """Return (B, size, source) antialiased bicubic weights that map [start, start + length) to `size` pixels."""
    start, length = start[:, None, None], length[:, None, None]
    scale = length / size
    centers = (torch.arange(size, device=start.device)[:, None] + 0.5) * scale
    # Only a band of the matrix is not zero: the kernel reaches two output pixels each way.
    reach = math.ceil(2 * max(source / size, 1))
    inputs = (centers + 0.5).floor() + torch.arange(-reach, reach, device=start.device)  # (B, size, taps)
    x = ((inputs + 0.5 - centers) / scale.clamp(min=1)).abs_().clamp_(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)  # Keys, a = -0.5
    weights *= (inputs >= 0) & (inputs < length)
    weights /= weights.sum(dim=2, keepdim=True)
    places = (inputs + start).long().clamp_(0, source - 1)
    return weights.new_zeros(len(weights), size, source).scatter_add_(2, places, weights)


def resized_crop(images: Tensor, boxes: Tensor, flip: Tensor, size: int) -> Tensor:
    """Crop, resize and flip. `boxes` is (B, 4): top, left, height and width in pixels. `flip` is (B,) bool."""
    top, left, height, width = boxes.unbind(dim=1)
    rows = _resampler(top, height, images.shape[2], size)
    columns = _resampler(left, width, images.shape[3], size)
    return _separable(images, rows, torch.where(flip[:, None, None], columns.flip(1), columns)).clamp_(0, 1)


def gaussian_blur(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Blur square images, with reflection padding."""
    side = images.shape[-1]
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernel = torch.softmax(-0.5 * (offsets / sigma[:, None]) ** 2, dim=1)  # (B, K)
    pixels = torch.arange(side, device=images.device)
    reflected = (side - 1) - ((side - 1) - (offsets[:, None] + pixels).abs()).abs()  # (K, side)
    taps = (reflected[..., None] == pixels).to(images.dtype)  # (K, side, side)
    matrix = (kernel @ taps.flatten(1)).view(-1, side, side)
    return _separable(images, matrix, matrix).clamp_(0, 1)


def grey(images: Tensor) -> Tensor:
    """Return the luma, (B, 1, H, W)."""
    red, green, blue = images.split(1, dim=1)
    return torch.mul(red, 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return (images * factor.view(-1, 1, 1, 1)).clamp_(0, 1)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    mean = grey(images).mean(dim=(2, 3), keepdim=True)
    return (images - mean).mul_(factor.view(-1, 1, 1, 1)).add_(mean).clamp_(0, 1)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    luma = grey(images)
    return (images - luma).mul_(factor.view(-1, 1, 1, 1)).add_(luma).clamp_(0, 1)


def hue(images: Tensor, shift: Tensor) -> Tensor:
    """Rotate the hue by `shift`, in turns of the color wheel."""
    red, green, blue = images.split(1, dim=1)
    top = images.amax(dim=1, keepdim=True)
    chroma = top - images.amin(dim=1, keepdim=True)
    angle = torch.where(
        top == red, green - blue, torch.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    sixths = angle / chroma.clamp(min=1e-12) + 6 * shift.view(-1, 1, 1, 1)
    # A channel is at its top within a sixth of a turn of its own hue, and at its bottom from two sixths on.
    away = sixths - torch.arange(0, 6, 2, device=images.device).view(1, 3, 1, 1)
    away = away.sub_((away / 6).round_(), alpha=6).abs_()
    return top - away.sub_(1).clamp_(0, 1).mul_(chroma)


def solarize(images: Tensor) -> Tensor:
    return torch.minimum(images, 1 - images)


# RandAugment's sixteen operations (Cubuk et al., 2020) at magnitude 9 of 30, as DomCLP applies them.
# Each takes images (B, 3, S, S) and uniform noise (B, 2). Lengths scale with the image size.
Operation = Callable[[Tensor, Tensor], Tensor]
_ENHANCE, _DEGREES, _SHEAR, _SHIFT, _CUTOUT = 0.64, 9.0, 0.09, 30 / 224, 12 / 224


def _affine(matrix: Callable[[float], list[list[float]]]) -> Operation:
    """Build an affine operation with black fill. `matrix(sign)` maps output to input coordinates in [-1, 1]."""

    def transform(images: Tensor, noise: Tensor) -> Tensor:
        both = send(torch.tensor([matrix(1.0), matrix(-1.0)]), images.device)
        grid = F.affine_grid(both[(noise[:, 0] < 0.5).long()], list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, mode="nearest", align_corners=False)

    return transform


def _rotation(sign: float) -> list[list[float]]:
    cos, sin = math.cos(math.radians(_DEGREES)), sign * math.sin(math.radians(_DEGREES))
    return [[cos, -sin, 0], [sin, cos, 0]]


def _enhanced(operation: Operation) -> Operation:
    return lambda images, noise: operation(images, torch.full_like(noise[:, 0], _ENHANCE))


def _cutout(images: Tensor, noise: Tensor) -> Tensor:
    places = (torch.arange(images.shape[-1], device=images.device) + 0.5) / images.shape[-1]
    rows, columns = ((places - noise[..., None]).abs() < _CUTOUT / 2).unbind(dim=1)
    return images.masked_fill((rows[:, :, None] & columns[:, None, :])[:, None], 0.47)


def _autocontrast(images: Tensor, noise: Tensor) -> Tensor:
    low, high = images.amin(dim=(2, 3), keepdim=True), images.amax(dim=(2, 3), keepdim=True)
    return torch.where(high - low > 1e-6, (images - low) / (high - low).clamp(min=1e-6), images)


def _equalize(images: Tensor, noise: Tensor) -> Tensor:
    """Equalize each channel's 256-level histogram, as Pillow does."""
    levels = (255 * images).round().long().flatten(2)
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add_(2, levels, torch.ones_like(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(dim=2, keepdim=True))) // 255
    table = ((counts.cumsum(dim=2) - counts + step // 2) // step.clamp(min=1)).clamp(max=255)
    return torch.where(step > 0, table.gather(2, levels), levels).view_as(images) / 255


def _sharpness(images: Tensor, noise: Tensor) -> Tensor:
    """Blend with a copy smoothed by Pillow's 3 x 3 kernel. Border pixels are unchanged."""
    inner = images[..., 1:-1, 1:-1]
    smooth = (9 * F.avg_pool2d(images, 3, stride=1) + 4 * inner) / 13
    return images + F.pad((1 - _ENHANCE) * (smooth - inner), [1] * 4)


OPERATIONS: dict[str, Operation] = {
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "invert": lambda images, noise: 1 - images,
    "rotate": _affine(_rotation),
    "posterize": lambda images, noise: (images >= 0.5) * (128 / 255),  # one bit is left
    "solarize": lambda images, noise: torch.where(images < 0.3, images, 1 - images),
    "solarize-add": lambda images, noise: solarize((images + 33 / 255).clamp(max=1)),
    "colour": _enhanced(saturation),
    "contrast": _enhanced(contrast),
    "brightness": _enhanced(brightness),
    "sharpness": _sharpness,
    "shear-x": _affine(lambda sign: [[1, sign * _SHEAR, sign * _SHEAR], [0, 1, 0]]),
    "shear-y": _affine(lambda sign: [[1, 0, 0], [sign * _SHEAR, 1, sign * _SHEAR]]),
    "cutout": _cutout,
    "shift-x": _affine(lambda sign: [[1, 0, 2 * sign * _SHIFT], [0, 1, 0]]),
    "shift-y": _affine(lambda sign: [[1, 0, 0], [0, 1, 2 * sign * _SHIFT]]),
}
