from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.nn.encoder import Encoder


def outputs_at(block: Any, tokens: Tensor, wanted: slice) -> Tensor:
    """Compute `block(tokens)[:, wanted]` for a standard block. Other tokens only supply keys and values."""
    attention, width = block.attn, tokens.shape[2]
    weights, biases = attention.qkv.weight.tensor_split([width]), attention.qkv.bias.tensor_split([width])
    normed = block.norm1(tokens)
    queries = F.linear(normed[:, wanted].contiguous(), weights[0], biases[0])
    keys, values = F.linear(normed, weights[1], biases[1]).chunk(2, dim=2)
    q, k, v = (part.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for part in (queries, keys, values))
    attended = attention.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
    tokens = tokens[:, wanted] + block.ls1(attended)
    outputs: Tensor = tokens + block.ls2(block.mlp(block.norm2(tokens)))
    return outputs


def _is_standard_block(block: Any) -> bool:
    """Return whether this is timm's default block, with no dropout and no extra attention layers."""
    if type(block) is not Block or type(block.attn) is not Attention or block.attn.qkv.bias is None:
        return False
    others = [layer for name, layer in block.attn.named_children() if name not in ("qkv", "proj")]
    others += [block.drop_path1, block.drop_path2, *(m for m in block.mlp.modules() if isinstance(m, nn.Dropout))]
    return all(isinstance(layer, nn.Identity) or (isinstance(layer, nn.Dropout) and not layer.p) for layer in others)


class _ClassTokenBlock(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor) -> Tensor:
        return outputs_at(self.block, tokens, slice(0, 1))


@contextmanager
def class_token_only(encoder: Encoder) -> Iterator[None]:
    """Skip the patch tokens in the last block of a ViT that pools by its class token.

    A user's module is left alone, because its hooks may read or change those outputs.
    """
    vit = encoder.backbone
    is_timm_vit = type(encoder) is Encoder and type(vit) is VisionTransformer
    if not (is_timm_vit and vit.global_pool == "token" and _is_standard_block(vit.blocks[-1])):
        yield
        return
    last = vit.blocks[-1]
    vit.blocks[-1] = _ClassTokenBlock(last)
    try:
        yield
    finally:
        vit.blocks[-1] = last
