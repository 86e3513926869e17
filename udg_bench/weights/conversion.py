"""Converting other libraries' state dicts to timm's keys and to the requested image size."""

import inspect
import math
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import timm
import torch
from torch import Tensor

from udg_bench.nn.encoder import Encoder
from udg_bench.nn.patches import resample

StateDict = dict[str, Tensor]

# Each table lists (pattern, replacement) pairs, which are applied in order.
_TRANSFORMERS_VIT = (
    (r"^embeddings\.(cls_token|mask_token|register_tokens)", r"\1"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^layernorm\.", "norm."),
    (r"^(?:encoder\.layer|layers)\.", "blocks."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.(?:output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
)
_TRANSFORMERS_DECODER = (
    (r"^decoder_embed\.", "project."),
    (r"^decoder_layers\.", "blocks."),
    (r"^decoder_norm\.", "norm."),
    (r"^decoder_pred\.", "head."),
)
_TRANSFORMERS_CLIP = (
    (r"^embeddings\.class_embedding", "cls_token"),
    (r"^embeddings\.position_embedding\.weight", "pos_embed"),
    (r"^embeddings\.patch_embedding", "patch_embed.proj"),
    (r"^pre_layrnorm\.", "norm_pre."),
    (r"^post_layernorm\.", "norm."),
    (r"^(?:encoder\.)?layers\.", "blocks."),
    (r"\.layer_norm(\d)\.", r".norm\1."),
    (r"\.self_attn\.out_proj\.", ".attn.proj."),
    (r"\.self_attn\.([qkv])_proj\.", r".attn.\1."),
)
_TRANSFORMERS_RESNET = (
    (r"^embedder\.embedder\.convolution\.", "conv1."),
    (r"^embedder\.embedder\.normalization\.", "bn1."),
    (r"^encoder\.stages\.(\d+)\.layers\.", lambda match: f"layer{int(match[1]) + 1}."),
    (r"\.layer\.(\d)\.convolution\.", lambda match: f".conv{int(match[1]) + 1}."),
    (r"\.layer\.(\d)\.normalization\.", lambda match: f".bn{int(match[1]) + 1}."),
    (r"\.shortcut\.convolution\.", ".downsample.0."),
    (r"\.shortcut\.normalization\.", ".downsample.1."),
)
_DINOV2 = (
    (r"^blocks\.\d+\.(\d+)\.", r"blocks.\1."),  # its training code groups the blocks in chunks
    (r"\.mlp\.w12\.", ".mlp.fc1."),
    (r"\.mlp\.w3\.", ".mlp.fc2."),
)


def is_transformers_vit(tensors: StateDict) -> bool:
    return "embeddings.patch_embeddings.projection.weight" in tensors


def convert_keys(tensors: StateDict, template: Encoder, antialias: bool) -> tuple[StateDict, int | None]:
    """Rename tensors to the keys of `template`, and resize a ViT's position embeddings. Unknown keys are kept.

    Also returns the patches per side of the original position embeddings, if there are any.
    """
    antialias = antialias and not any(key.startswith("embeddings.") for key in tensors)  # transformers uses none
    if is_transformers_vit(tensors):
        tensors = _fuse_qkv(_rename(tensors, _TRANSFORMERS_VIT))
    elif {"embeddings.class_embedding", "embeddings.position_embedding.weight"} <= tensors.keys():
        tensors = _fuse_qkv(_rename(tensors, _TRANSFORMERS_CLIP))
        tensors |= {"cls_token": tensors["cls_token"].view(1, 1, -1), "pos_embed": tensors["pos_embed"][None]}
    elif "embedder.embedder.convolution.weight" in tensors:
        tensors = _rename(tensors, _TRANSFORMERS_RESNET)
    if template.is_vit:
        return _resize_positions(_rename(tensors, _DINOV2), template, antialias)
    # `nn.Sequential(*model.children())`, as in lightly's examples, replaces the layers' names with numbers.
    children = enumerate(template.backbone.named_children())
    numbered = [(rf"^{number}\.", f"{name}.") for number, (name, child) in children if child.state_dict()]
    return _rename(tensors, numbered), None


def convert_decoder_keys(tensors: StateDict) -> StateDict:
    """Rename the tensors of transformers' MAE decoder to the keys of `Decoder`."""
    return _fuse_qkv(_rename(tensors, (*_TRANSFORMERS_DECODER, *_TRANSFORMERS_VIT)))


def convert_with_timm(tensors: StateDict, template: Encoder) -> StateDict:
    """Apply timm's checkpoint filter, which renames the authors' keys and resizes position tables, or return {}."""
    module = sys.modules[timm.models.model_entrypoint(template.spec.architecture).__module__]
    convert = getattr(module, "checkpoint_filter_fn", None) or getattr(module, "_filter_fn", None)
    stems = {value.shape for value in template.backbone.state_dict().values() if is_stem(value)}
    # timm would also resample the stem to another patch size, which would make it a different network.
    if convert is None or not stems <= {value.shape for value in tensors.values()}:
        return {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns about timm's indexing
            converted = convert(*(dict(tensors), template.backbone)[: len(inspect.signature(convert).parameters)])
    except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
        return {}  # the tensors belong to another model
    return {name: value for name, value in converted.items() if not value.is_meta}


def is_stem(tensor: Tensor) -> bool:
    """Return whether this is the weight of a convolution over RGB pixels."""
    return tensor.ndim == 4 and tensor.shape[1] == 3


def _rename(tensors: StateDict, rules: Iterable[tuple[str, Any]]) -> StateDict:
    for pattern, replacement in rules:
        renamed = {re.sub(pattern, replacement, name): value for name, value in tensors.items()}
        tensors = renamed if len(renamed) == len(tensors) else tensors  # no tensor may overwrite another
    return tensors


def _fuse_qkv(tensors: StateDict) -> StateDict:
    tensors = dict(tensors)
    for name in [name for name in tensors if ".attn.q." in name]:
        parts = [name.replace(".q.", f".{part}.") for part in "qkv"]
        if all(part in tensors and tensors[part].shape == tensors[name].shape for part in parts):
            tensors[name.replace(".q.", ".qkv.")] = torch.cat([tensors.pop(part) for part in parts])
    return tensors


def _resize_positions(tensors: StateDict, template: Encoder, antialias: bool) -> tuple[StateDict, int | None]:
    tensors, vit = dict(tensors), template.backbone
    positions, token = tensors.get("pos_embed"), tensors.get("cls_token")
    if vit.pos_embed is None or positions is None or positions.ndim != 3:
        return tensors, None
    registers = "register_tokens" in tensors and vit.reg_token is not None and vit.no_embed_class
    if registers and token is not None and token.shape == positions[:, :1].shape:
        # DINOv2 gives the class token a position and the registers none. timm gives neither one.
        tensors["reg_token"] = tensors.pop("register_tokens")
        tensors["cls_token"], positions = token.float() + positions[:, :1], positions[:, 1:]
    n_prefix = vit.pos_embed.shape[1] - template.grid**2
    # DINOv2 with registers always uses antialiasing, in its authors' code and in transformers.
    tensors["pos_embed"] = resample(positions, n_prefix, template.grid, antialias or registers)
    return tensors, math.isqrt(max(0, positions.shape[1] - n_prefix))
