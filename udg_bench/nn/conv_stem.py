from typing import Any

import timm
import torch
from timm.layers import PatchEmbed
from torch import Tensor, nn

ARCHITECTURE = "udg_bench_vitc"  # `EncoderSpec.architecture` of a ViT with a convolutional stem


class ConvStem(nn.Sequential):
    """3 x 3 convolutions that each halve the resolution and double the channels, down to one token per patch."""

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
        features: Tensor = super().forward(images.contiguous(memory_format=torch.channels_last))  # type: ignore[no-untyped-call]
        return features


class _StemEmbed(PatchEmbed):
    def __init__(self, *, embed_dim: int, **arguments: Any) -> None:
        super().__init__(embed_dim=embed_dim, **arguments)
        self.proj: Any = ConvStem(self.patch_size[0], embed_dim)


def conv_stem_vit(**arguments: Any) -> nn.Module:
    """Build timm's ViT with a convolutional stem, which learns much more from a few thousand images.

    From Xiao et al., "Early Convolutions Help Transformers See Better", NeurIPS 2021. Departures: the last
    convolution has the ViT's width, so no 1 x 1 convolution follows it, and the MLPs are half as wide.
    """
    model: nn.Module = timm.create_model("vit_tiny_patch16_224", embed_layer=_StemEmbed, **arguments)
    return model
