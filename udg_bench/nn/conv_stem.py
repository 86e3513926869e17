"""A ViT whose patches are embedded by convolutions: Xiao et al., "Early Convolutions Help Transformers See Better",
NeurIPS 2021. It learns much more than a plain ViT from a few thousand images.

Departures: the last convolution has the ViT's width, so no 1 x 1 one follows it, and the MLPs are half as wide.
"""

from typing import Any

import timm
import torch
from timm.layers import PatchEmbed
from torch import Tensor, nn

ARCHITECTURE = "udg_bench_vitc"  # timm has no such model


class ConvStem(nn.Sequential):
    """Convolutions of 3 x 3 that each halve the side and double the channels, down to one position for each patch."""

    def __init__(self, patch: int, width: int) -> None:
        stages = patch.bit_length() - 1
        if not stages or patch != 1 << stages or width % (patch // 2):
            raise ValueError(f"the patch size ({patch}) must be a power of 2 whose half divides the width ({width})")
        widths = [3, *(width >> stage for stage in reversed(range(stages)))]
        layers: list[nn.Module] = []
        for stage in range(stages):
            convolution = nn.Conv2d(widths[stage], widths[stage + 1], 3, stride=2, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(widths[stage + 1]), nn.ReLU(inplace=True)]
        super().__init__(*layers)

    def forward(self, images: Tensor) -> Tensor:
        cells: Tensor = super().forward(images.contiguous(memory_format=torch.channels_last))  # type: ignore[no-untyped-call]
        return cells


class _StemEmbed(PatchEmbed):
    def __init__(self, *, embed_dim: int, **arguments: Any) -> None:
        super().__init__(embed_dim=embed_dim, **arguments)
        self.proj: Any = ConvStem(self.patch_size[0], embed_dim)


def conv_stem_vit(**arguments: Any) -> nn.Module:
    """Takes the arguments of timm's ViT."""
    model: nn.Module = timm.create_model("vit_tiny_patch16_224", embed_layer=_StemEmbed, **arguments)
    return model
