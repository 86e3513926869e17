"""A transformer's last block, computed only for the tokens whose outputs are used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.nn.encoder import Encoder


def outputs_at(block: Any, tokens: Tensor, wanted: slice) -> Tensor:
    """`block(tokens)[:, wanted]` for a plain block. The other tokens supply only keys and values."""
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


def _is_plain(block: Any) -> bool:
    """Whether it is timm's usual block, without random drops, and with an attention of two linear layers alone."""
    if type(block) is not Block or type(block.attn) is not Attention or block.attn.qkv.bias is None:
        return False
    others = [layer for name, layer in block.attn.named_children() if name not in ("qkv", "proj")]
    others += [block.drop_path1, block.drop_path2, *(m for m in block.mlp.modules() if isinstance(m, nn.Dropout))]
    return all(isinstance(layer, nn.Identity) or (isinstance(layer, nn.Dropout) and not layer.p) for layer in others)


class _ClassToken(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor) -> Tensor:
        return outputs_at(self.block, tokens, slice(0, 1))


@contextmanager
def class_token_only(encoder: Encoder) -> Iterator[None]:
    """Meanwhile, a ViT that pools by its class token leaves the patches out of its last block.

    A user's own module runs as it is, since it may have hooks that read or change those outputs.
    """
    vit = encoder.backbone
    is_timms_vit = type(encoder) is Encoder and type(vit) is VisionTransformer
    if not (is_timms_vit and vit.global_pool == "token" and _is_plain(vit.blocks[-1])):
        yield
        return
    last = vit.blocks[-1]
    vit.blocks[-1] = _ClassToken(last)
    try:
        yield
    finally:
        vit.blocks[-1] = last
