"""Cutting images into patches, and choosing which the encoder sees.

Position embeddings of a square grid of patches.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from udg_bench.errors import UserError


def sincos(grid: int, width: int) -> Tensor:
    """(grid * grid, width): sines and cosines of the row and the column, as in MAE and MoCo v3."""
    quarter = math.ceil(width / 4)
    angles = torch.arange(grid)[:, None] * 10000.0 ** (-torch.arange(quarter) / quarter)
    line = torch.cat([angles.sin(), angles.cos()], dim=1)  # (grid, width / 2)
    return torch.cat([line.repeat(grid, 1), line.repeat_interleave(grid, dim=0)], dim=1)[:, :width]


def interpolate(positions: Tensor, grid: int) -> Tensor:
    """(old * old, D) to (grid * grid, D), bicubically.

    It is a product of matrices, because the gradient of `F.interpolate` is not deterministic on a GPU.
    """
    old = math.isqrt(len(positions))
    line = F.interpolate(torch.eye(old)[None, None], size=(grid, old), mode="bicubic")[0, 0]  # (grid, old)
    return torch.kron(line, line).to(positions) @ positions


def resample(positions: Tensor, n_prefix: int, grid: int, antialias: bool = False) -> Tensor:
    """(1, n_prefix + old * old, D) to another grid. The class token's position is untouched."""
    prefix, patches = positions[:, :n_prefix], positions[:, n_prefix:]
    old = math.isqrt(patches.shape[1])
    if old == grid or old * old != patches.shape[1]:
        return positions
    plane = patches.float().unflatten(1, (old, old)).permute(0, 3, 1, 2)
    plane = F.interpolate(plane, size=(grid, grid), mode="bicubic", antialias=antialias)  # as DINO and transformers do
    return torch.cat([prefix.float(), plane.flatten(2).mT], dim=1)


def patchify(images: Tensor, patch: int) -> Tensor:
    """(B, 3, H, W) to (B, patches in reading order, 3 * patch * patch)."""
    batch, channels, height, width = images.shape
    tiles = images.reshape(batch, channels, height // patch, patch, width // patch, patch)
    return tiles.permute(0, 2, 4, 1, 3, 5).reshape(batch, -1, channels * patch * patch)


def unpatchify(patches: Tensor, patch: int) -> Tensor:
    """The inverse of `patchify`, for square images."""
    grid = math.isqrt(patches.shape[1])
    tiles = patches.reshape(-1, grid, grid, 3, patch, patch)
    return tiles.permute(0, 3, 1, 4, 2, 5).reshape(-1, 3, grid * patch, grid * patch)


def count_visible(n_patches: int, mask_ratio: float, key: str = "mask_ratio") -> int:
    count = int(n_patches * (1 - mask_ratio) + 1e-9)
    if not 0 < count < n_patches:
        raise UserError(
            f"method.{key} = {mask_ratio} leaves {count} of {n_patches} patches visible; "
            "at least one must be visible and one masked."
        )
    return count


def random_mask(noise: Tensor, n_visible: int) -> tuple[Tensor, Tensor]:
    """From uniform noise (B, patches), the indices of the visible patches and of the masked ones."""
    order = noise.argsort(dim=1)
    return order[:, :n_visible], order[:, n_visible:]


def rows_of(tokens: Tensor, chosen: Tensor) -> Tensor:
    """From (B, patches, D), the (B, M, D) that `chosen` (B, M) lists."""
    rows = chosen + tokens.shape[1] * torch.arange(len(chosen), device=chosen.device)[:, None]
    return F.embedding(rows, tokens.flatten(0, 1))  # it copies whole rows, which `gather` does not


def chosen_patches(images: Tensor, chosen: Tensor, patch: int) -> Tensor:
    """(B, M, 3 * patch * patch): the patches that `chosen` (B, M) lists."""
    return rows_of(patchify(images, patch), chosen)


def blanked(images: Tensor, visible: Tensor, patch: int) -> Tensor:
    """Square images with zeros in place of every patch that `visible` (B, V) does not list."""
    grid = images.shape[-1] // patch
    shown = visible.new_zeros(len(images), grid**2, dtype=torch.bool).scatter_(1, visible, True)
    pixels = shown.view(-1, 1, grid, 1, grid, 1).expand(-1, -1, -1, patch, -1, patch)
    return images.where(pixels.reshape(-1, 1, *images.shape[2:]), 0)
