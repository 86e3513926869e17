"""Patches of a ViT: position embeddings, patchifying and masking."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from udg_bench.errors import UserError


def sincos(grid: int, width: int) -> Tensor:
    """Return the 2D sine-cosine position embeddings (grid * grid, width) of MAE and MoCo v3."""
    quarter = math.ceil(width / 4)
    angles = torch.arange(grid)[:, None] * 10000.0 ** (-torch.arange(quarter) / quarter)
    line = torch.cat([angles.sin(), angles.cos()], dim=1)  # (grid, width / 2)
    return torch.cat([line.repeat(grid, 1), line.repeat_interleave(grid, dim=0)], dim=1)[:, :width]


def interpolate(positions: Tensor, grid: int) -> Tensor:
    """Resize position embeddings (old * old, D) to (grid * grid, D) bicubically, during training.

    This is a matrix product because the gradient of `F.interpolate` is not deterministic on a GPU.
    """
    old = math.isqrt(len(positions))
    identity = torch.eye(old, device=positions.device)
    line = F.interpolate(identity[None, None], size=(grid, old), mode="bicubic")[0, 0]  # (grid, old)
    return torch.kron(line, line).to(positions) @ positions


def resample(positions: Tensor, n_prefix: int, grid: int, antialias: bool = False) -> Tensor:
    """Resize loaded position embeddings (1, n_prefix + old * old, D) to another grid, keeping the prefix.

    timm resamples with antialiasing, and transformers without.
    """
    prefix, patches = positions[:, :n_prefix], positions[:, n_prefix:]
    old = math.isqrt(patches.shape[1])
    if old == grid or old * old != patches.shape[1]:
        return positions
    plane = patches.float().unflatten(1, (old, old)).permute(0, 3, 1, 2)
    plane = F.interpolate(plane, size=(grid, grid), mode="bicubic", antialias=antialias)
    return torch.cat([prefix.float(), plane.flatten(2).mT], dim=1)


def patchify(images: Tensor, patch: int) -> Tensor:
    """Split images (B, 3, H, W) into patches (B, N, 3 * patch * patch) in row-major order."""
    batch, channels, height, width = images.shape
    tiles = images.reshape(batch, channels, height // patch, patch, width // patch, patch)
    return tiles.permute(0, 2, 4, 1, 3, 5).reshape(batch, -1, channels * patch * patch)


def unpatchify(patches: Tensor, patch: int) -> Tensor:
    """Invert `patchify` for square images."""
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
    """Turn uniform noise (B, N) into the indices of the visible and the masked patches."""
    order = noise.argsort(dim=1)
    return order[:, :n_visible], order[:, n_visible:]


def rows_of(tokens: Tensor, chosen: Tensor) -> Tensor:
    """Select tokens (B, M, D) from (B, N, D) by the indices `chosen` (B, M)."""
    rows = chosen + tokens.shape[1] * torch.arange(len(chosen), device=chosen.device)[:, None]
    return F.embedding(rows, tokens.flatten(0, 1))  # copies whole rows, unlike `gather`


def zero_masked_patches(images: Tensor, visible: Tensor, patch: int) -> Tensor:
    """Zero every patch of square images that is not among the indices `visible` (B, V)."""
    grid = images.shape[-1] // patch
    shown = visible.new_zeros(len(images), grid**2, dtype=torch.bool).scatter_(1, visible, True)
    pixels = shown.view(-1, 1, grid, 1, grid, 1).expand(-1, -1, -1, patch, -1, patch)
    return images.where(pixels.reshape(-1, 1, *images.shape[2:]), 0)
