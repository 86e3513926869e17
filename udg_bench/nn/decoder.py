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
    """Initialize a linear layer as MAE and MoCo v3 do."""
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def transformer(width: int, depth: int, heads: int, mlp_ratio: float = 4.0, norm_eps: float = 1e-6) -> nn.Sequential:
    """Build ViT blocks with torch's default initialization."""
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
        """Return the masked patches' features (B, M, width), before the pixel head."""
        prefix, seen = self.project(tokens).split([tokens.shape[1] - visible.shape[1], visible.shape[1]], dim=1)
        # Attention is permutation-equivariant, so the tokens need not be unshuffled.
        prefix = prefix + self.prefix_position
        seen = seen + F.embedding(visible, self.positions)
        tokens = torch.cat([prefix, seen, self.mask_token + F.embedding(masked, self.positions)], dim=1)
        *blocks, last = self.blocks
        for block in blocks:
            tokens = block(tokens)
        features: Tensor = self.norm(outputs_at(last, tokens, slice(-masked.shape[1], None)))
        return features

    def forward(self, tokens: Tensor, visible: Tensor, masked: Tensor) -> Tensor:
        """Map tokens (B, prefix + V, D) and patch indices (B, V), (B, M) to pixels (B, M, 3 * patch * patch)."""
        pixels: Tensor = self.head(self.features(tokens, visible, masked))
        return pixels


@dataclass(frozen=True)
class StoredDecoder:
    """A pretrained decoder that came with the initial weights. Copies of the encoder share it."""

    network: Decoder  # with position embeddings for its pretraining image size
    sizes: dict[str, int]  # keyed by the names of MAE's settings
    normalize_patches: bool  # whether it was trained on normalized patches
    label: str  # `stored@` and a digest of its weights and configuration

    def __deepcopy__(self, memo: object) -> "StoredDecoder":
        return self

    def to_train(self, encoder: Encoder, normalize_patches: bool) -> Decoder:
        """Return a copy for the encoder's image size. The head is reinitialized if the pixel target differs."""
        decoder = copy.deepcopy(self.network)
        decoder.positions = resample(decoder.positions[None], 0, encoder.grid)[0].contiguous()
        if normalize_patches != self.normalize_patches:
            xavier_init(decoder.head)
        return decoder
