import torch
from torch import Tensor, nn
from torch.nn import functional as F

_CANNY_LOW, _CANNY_HIGH = 0.1, 0.2  # scikit-image's thresholds, on Sobel's scale
_HYSTERESIS_STEPS = 8  # pixels that a strong edge grows along weak ones; a fixed count avoids a device sync


def canny(images: Tensor, sigma: float) -> Tensor:
    """Return binary Canny edge maps (B, 1, S, S) of images (B, 3, S, S) in [0, 1]."""
    gray = images.mean(dim=1, keepdim=True)
    radius = min(round(4 * sigma), images.shape[-1] - 1)
    kernel = torch.softmax(-0.5 * (torch.arange(-radius, radius + 1, device=images.device) / sigma) ** 2, dim=0)
    smooth = F.conv2d(F.pad(gray, [radius] * 4, mode="reflect"), kernel.view(1, 1, -1, 1))
    padded = F.pad(F.conv2d(smooth, kernel.view(1, 1, 1, -1)), [1] * 4, mode="replicate")
    across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    dx = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    dy = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    strength = torch.hypot(dx, dy)
    weak = F.pad((_is_local_maximum(strength, dx, dy) & (strength >= _CANNY_LOW))[..., 1:-1, 1:-1], [1] * 4)
    edges = weak & (strength >= _CANNY_HIGH)
    for _ in range(_HYSTERESIS_STEPS):
        wide = F.pad(edges, [1] * 4)
        wide = wide[..., :-2] | wide[..., 1:-1] | wide[..., 2:]
        edges = weak & (wide[..., :-2, :] | wide[..., 1:-1, :] | wide[..., 2:, :])
    return edges.float()


def _is_local_maximum(strength: Tensor, dx: Tensor, dy: Tensor) -> Tensor:
    """Non-maximum suppression: compare each pixel with its two neighbors along the gradient."""
    padded, side = F.pad(strength, [1] * 4), strength.shape[-1]

    def shifted(rows: int, columns: int) -> Tensor:
        return padded[..., 1 + rows : 1 + rows + side, 1 + columns : 1 + columns + side]

    steep, falling = dy.abs() > dx.abs(), dx * dy >= 0
    slope = torch.minimum(dx.abs(), dy.abs()) / torch.maximum(dx.abs(), dy.abs()).clamp(min=1e-12)
    ridge = torch.ones_like(steep)
    for s in (1, -1):
        straight = torch.where(steep, shifted(s, 0), shifted(0, s))
        diagonal = torch.where(falling, shifted(s, s), torch.where(steep, shifted(s, -s), shifted(-s, s)))
        ridge &= strength >= torch.lerp(straight, diagonal, slope)
    return ridge


class EdgeNetwork(nn.Module):
    """HED (Xie and Tu, 2015): VGG stages with fused side outputs. Five stages of width 64 are VGG-16."""

    def __init__(self, width: int, stages: int) -> None:
        super().__init__()
        widths = [3, *(width << min(stage, 3) for stage in range(stages))]
        self.stages, self.sides = nn.ModuleList(), nn.ModuleList(nn.Conv2d(w, 1, 1) for w in widths[1:])
        for stage in range(stages):
            layers: list[nn.Module] = [nn.MaxPool2d(2, ceil_mode=True)] if stage else []
            for depth in range(2 if stage < 2 else 3):
                convolution = nn.Conv2d(widths[stage + bool(depth)], widths[stage + 1], 3, padding=1)
                nn.init.kaiming_normal_(convolution.weight)
                layers += [convolution, nn.ReLU()]
            self.stages.append(nn.Sequential(*layers))
        self.fuse = nn.Conv2d(stages, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Map images (B, 3, S, S) to edge maps (B, 1, S, S), both in [0, 1]."""
        features, maps = (2 * images - 1).contiguous(memory_format=torch.channels_last), []
        for stage, side in zip(self.stages, self.sides, strict=True):
            features = stage(features)
            maps.append(F.interpolate(side(features), images.shape[-2:], mode="bilinear"))
        return torch.sigmoid(self.fuse(torch.cat(maps, dim=1)).float())
