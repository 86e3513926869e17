"""The decoder of a masked autoencoder."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.errors import UserError
from udg_bench.nn.encoder import Encoder
from udg_bench.nn.last_block import outputs_at
from udg_bench.nn.patches import resample, sincos


def xavier_init(module: nn.Module) -> None:
    """How MAE and MoCo v3 initialise a transformer's linear layers."""
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def transformer(width: int, depth: int, heads: int, mlp_ratio: float = 4.0, norm_eps: float = 1e-6) -> nn.Sequential:
    """A ViT's blocks, with torch's initial weights."""
    norm: Any = partial(nn.LayerNorm, eps=norm_eps)
    return nn.Sequential(*(Block(width, heads, mlp_ratio, qkv_bias=True, norm_layer=norm) for _ in range(depth)))


class Decoder(nn.Module):
    """Predicts the pixels of masked patches from the encoder's tokens."""

    positions: Tensor
    prefix_position: Tensor  # zero, unless a stored decoder has learned one

    def __init__(
        self, encoder: Encoder, width: int, depth: int, heads: int, mlp_ratio: float = 4.0, norm_eps: float = 1e-6
    ) -> None:
        super().__init__()
        if width % heads:
            raise UserError(f"method.decoder_width ({width}) must be a multiple of method.decoder_heads ({heads}).")
        self.project = nn.Linear(encoder.width, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.blocks = transformer(width, depth, heads, mlp_ratio, norm_eps)
        self.norm = nn.LayerNorm(width, eps=norm_eps)
        self.head = nn.Linear(width, 3 * encoder.patch_size**2)
        self.register_buffer("positions", sincos(encoder.grid, width), persistent=False)
        self.register_buffer("prefix_position", torch.zeros(width), persistent=False)
        self.apply(xavier_init)

    def features(self, tokens: Tensor, visible: Tensor, masked: Tensor) -> Tensor:
        """(B, M, width): what the head turns into pixels."""
        prefix, seen = self.project(tokens).split([tokens.shape[1] - visible.shape[1], visible.shape[1]], dim=1)
        # Attention ignores the order of tokens, so they need not be put back in reading order.
        prefix = prefix + self.prefix_position
        seen = seen + F.embedding(visible, self.positions)
        tokens = torch.cat([prefix, seen, self.mask_token + F.embedding(masked, self.positions)], dim=1)
        *blocks, last = self.blocks
        for block in blocks:
            tokens = block(tokens)
        features: Tensor = self.norm(outputs_at(last, tokens, slice(-masked.shape[1], None)))
        return features

    def forward(self, tokens: Tensor, visible: Tensor, masked: Tensor) -> Tensor:
        """Tokens (B, prefix + V, D) and patch indices (B, V), (B, M) to pixels (B, M, 3 * patch * patch)."""
        pixels: Tensor = self.head(self.features(tokens, visible, masked))
        return pixels


@dataclass(frozen=True)
class StoredDecoder:
    """A trained decoder that came with the initial weights. Copies of their encoder share it."""

    network: Decoder  # with the positions of the image size that it was trained at
    sizes: dict[str, int]  # by the names of a masked autoencoder's settings
    normalize_patches: bool  # what it was trained to predict
    label: str  # `stored@` and a digest of all that it computes with

    def __deepcopy__(self, memo: object) -> "StoredDecoder":
        return self

    def to_train(self, encoder: Encoder, normalize_patches: bool) -> Decoder:
        """A copy for the encoder's image size. If it is to predict the other kind of pixels, its last layer is new."""
        decoder = copy.deepcopy(self.network)
        decoder.positions = resample(decoder.positions[None], 0, encoder.grid)[0].contiguous()
        if normalize_patches != self.normalize_patches:
            xavier_init(decoder.head)
        return decoder
