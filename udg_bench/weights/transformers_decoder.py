"""The decoder of transformers' MAE as one of ours, provided that it then gives transformers' pixels."""

import hashlib
import math
from typing import Any

import torch
from torch import Tensor

from udg_bench.nn.decoder import Decoder, StoredDecoder
from udg_bench.nn.encoder import Encoder
from udg_bench.nn.patches import random_mask, rows_of
from udg_bench.weights.layouts import translated_decoder

_TOLERANCE = 1e-4  # of the distance from transformers' pixels, as a share of their length


def converted_decoder(theirs: Any, encoder: Encoder) -> StoredDecoder | None:
    """None for a decoder that ours cannot be, such as one with another activation."""
    config = theirs.config
    width = config.decoder_hidden_size
    depth = config.decoder_num_hidden_layers
    heads = config.decoder_num_attention_heads
    if not depth or width % heads:
        return None
    mlp_ratio = (config.decoder_intermediate_size + 0.5) / width  # timm rounds the product down
    with torch.random.fork_rng(devices=[]):
        ours = Decoder(encoder, width, depth, heads, mlp_ratio, config.layer_norm_eps)
    tensors = translated_decoder(theirs.state_dict())
    positions = tensors.pop("decoder_pos_embed")[0]
    ours.prefix_position, ours.positions = positions[0].clone(), positions[1:].clone()
    for name in ("head.weight", "head.bias"):
        tensors[name] = _by_colour(tensors[name], dim=0)
    if tensors.keys() != ours.state_dict().keys():
        return None
    ours.load_state_dict(tensors)
    if not _agree(ours, theirs):
        return None

    hasher = hashlib.sha256(f"{heads} {config.layer_norm_eps} {config.norm_pix_loss}".encode())
    for tensor in (positions, *ours.state_dict().values()):
        hasher.update(tensor.numpy().tobytes())
    return StoredDecoder(
        network=ours,
        sizes={"decoder_width": width, "decoder_depth": depth, "decoder_heads": heads},
        normalize_patches=config.norm_pix_loss,
        label=f"stored@{hasher.hexdigest()[:8]}",
    )


def _by_colour(values: Tensor, dim: int) -> Tensor:
    """transformers lists a patch pixel by pixel, and we list it colour by colour."""
    by_pixel: Tensor = values.unflatten(dim, (-1, 3))
    return by_pixel.transpose(dim, dim + 1).flatten(dim, dim + 1)


@torch.no_grad()
def _agree(ours: Decoder, theirs: Any) -> bool:
    """Whether they give the same pixels for random tokens under a random mask."""
    generator, n_patches = torch.Generator().manual_seed(0), len(ours.positions)
    visible, masked = random_mask(torch.rand(1, n_patches, generator=generator), math.ceil(n_patches / 4))
    tokens = torch.randn(1, 1 + visible.shape[1], ours.project.in_features, generator=generator)
    reading_order = torch.cat([visible, masked], dim=1).argsort(dim=1)
    expected = _by_colour(rows_of(theirs(tokens, reading_order).logits, masked), dim=2)
    return bool((ours(tokens, visible, masked) - expected).norm() <= _TOLERANCE * expected.norm())
