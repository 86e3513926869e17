"""The decoder of a masked autoencoder."""

from functools import partial

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from udg_bench.errors import UserError
from udg_bench.nn.encoder import Encoder
from udg_bench.nn.positions import sincos


def xavier_init(module: nn.Module) -> None:
    """How MAE and MoCo v3 initialise a transformer's linear layers."""
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


class Decoder(nn.Module):
    """Predicts the pixels of masked patches from the encoder's tokens."""

    positions: Tensor

    def __init__(self, encoder: Encoder, width: int, depth: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise UserError(f"method.decoder_width ({width}) must be a multiple of method.decoder_heads ({heads}).")
        norm = partial(nn.LayerNorm, eps=1e-6)
        self.project = nn.Linear(encoder.width, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.blocks = nn.Sequential(*(Block(width, heads, qkv_bias=True, norm_layer=norm) for _ in range(depth)))  # type: ignore[arg-type]
        self.norm = norm(width)
        self.head = nn.Linear(width, 3 * encoder.patch_size**2)
        self.register_buffer("positions", sincos(encoder.grid, width), persistent=False)
        self.apply(xavier_init)

    def forward(self, tokens: Tensor, visible: Tensor, masked: Tensor) -> Tensor:
        """Tokens (B, prefix + V, D) and patch indices (B, V), (B, M) to pixels (B, M, 3 * patch * patch)."""
        prefix, seen = self.project(tokens).split([tokens.shape[1] - visible.shape[1], visible.shape[1]], dim=1)
        # Attention ignores the order of tokens, so they need not be put back in reading order.
        tokens = torch.cat([prefix, seen + self.positions[visible], self.mask_token + self.positions[masked]], dim=1)
        pixels: Tensor = self.head(self.norm(self.blocks(tokens)[:, -masked.shape[1] :]))
        return pixels
