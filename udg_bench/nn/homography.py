import math

import torch
from torch import Tensor
from torch.nn import functional as F

NOISE = 10  # uniform random numbers per homography


def random_homography(noise: Tensor, scale: float, shift: float) -> Tensor:
    """Turn uniform noise (B, 10) into homographies (B, 3, 3) of the square [-1, 1]^2.

    The corners are scaled by 1 +- `scale`, rotated by a multiple of 90 degrees, and each moved
    by up to `shift` of the side.
    """
    # (-1, -1), (1, -1), (1, 1), (-1, 1), computed on the device: a copy from the host would synchronize.
    index = torch.arange(4, device=noise.device)
    corners = (2 * torch.stack([index % 3 > 0, index > 1], dim=1) - 1).to(noise).expand(len(noise), 4, 2)
    zoom = 1 + scale * (2 * noise[:, 0] - 1)
    angle = (4 * noise[:, 1]).floor() * math.pi / 2
    rotation = torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)
    moved = zoom[:, None, None] * corners @ rotation + 2 * shift * (2 * noise[:, 2:].view(-1, 4, 2) - 1)
    # A corner p that moves to (u, v) gives two equations, linear in the eight unknown terms.
    p = F.pad(corners, (0, 1), value=1)
    u, v = moved.split(1, dim=2)
    for_u = torch.cat([p, torch.zeros_like(p), -u * corners], dim=2)
    for_v = torch.cat([torch.zeros_like(p), p, -v * corners], dim=2)
    terms = torch.linalg.solve_ex(torch.cat([for_u, for_v], dim=1), torch.cat([u, v], dim=1)).result
    return F.pad(terms[..., 0], (0, 1), value=1).view(-1, 3, 3)


def warp(images: Tensor, homography: Tensor) -> Tensor:
    """Move the pixel at p to H p. Pixels from outside the image are gray."""
    side = images.shape[-1]
    centers = (2 * torch.arange(side, device=images.device) + 1) / side - 1
    x, y = torch.meshgrid(centers, centers, indexing="xy")
    points = torch.stack([x, y, torch.ones_like(x)], dim=2).view(1, -1, 3)
    origins = points @ torch.linalg.inv_ex(homography).inverse.mT
    grid = (origins[..., :2] / origins[..., 2:].clamp(min=1e-6)).view(-1, side, side, 2)
    return F.grid_sample(images - 0.5, grid, align_corners=False).add_(0.5)
