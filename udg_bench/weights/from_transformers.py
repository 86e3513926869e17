"""Turning a transformers model into an encoder.

Methods that mask patches need timm's ViT, and all methods of a run must start from the same encoder. So the weights
move to timm where it has the same network and gives the same features. Any other model stays in transformers.
"""

import hashlib
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from udg_bench.config.settings import Backbone
from udg_bench.errors import UserError, describe
from udg_bench.hashing import plain
from udg_bench.nn.architectures import is_sized_vit, is_timm_model, sized_vit_name
from udg_bench.nn.backbones import TRANSFORMERS, network_config, pooled_features, pooling_of
from udg_bench.nn.decoder import Decoder, StoredDecoder
from udg_bench.nn.encoder import Encoder, EncoderSpec
from udg_bench.nn.patches import random_mask, rows_of
from udg_bench.weights.checkpoint import build_template, extra_key_choices, ignored_note, is_ignorable, match_part
from udg_bench.weights.conversion import convert_decoder_keys
from udg_bench.weights.metadata import (
    USE_EVALUATE,
    ModelConfig,
    WeightsRequest,
    check_complete,
    from_spec,
    with_backbone,
)
from udg_bench.weights.transformers_folder import load_folder

_VITS = ("vit", "vit_mae", "vit_msn", "dinov2", "dinov2_with_registers", "clip_vision_model")
_RESNETS = {  # by stage depths and block type
    ((2, 2, 2, 2), "basic"): "resnet18",
    ((3, 4, 6, 3), "basic"): "resnet34",
    ((2, 2, 2, 2), "bottleneck"): "resnet26",
    ((3, 4, 6, 3), "bottleneck"): "resnet50",
    ((3, 4, 23, 3), "bottleneck"): "resnet101",
    ((3, 8, 36, 3), "bottleneck"): "resnet152",
}
_TOLERANCE = 1e-4  # relative error of a converted network's output


def load_transformers(folder: Path, request: WeightsRequest) -> tuple[Encoder, ModelConfig, list[str]]:
    """Return the encoder, its config and notes for the plan."""
    if request.part not in (None, "."):
        raise UserError(f"{request.source} is a transformers model, whose only part is {request.source}#.")
    loaded = load_folder(folder, request.source)
    model, config = loaded.model, loaded.config
    keys = [key.removeprefix("module.") for key in loaded.unused_keys]
    unused = {key.partition(".")[0] for key in keys}
    unknown = {key.partition(".")[0] for key in keys if not (is_ignorable(key) or key.endswith(".mask_token"))}
    check_complete(request, config, extra_key_choices(unknown, request.source, ".") if request.part is None else {})

    settings = request.settings_for(config)
    encoder = _convert_to_timm(model, config, settings, request) or _wrap(model, config, settings, request)
    if loaded.decoder is not None and encoder.is_vit and request.part is None:
        encoder.stored_decoder = _convert_decoder(loaded.decoder, encoder)
    decoder = encoder.stored_decoder

    note = f"{len(model.state_dict())} tensors from transformers' {type(model).__name__}"
    if loaded.has_adapter:
        note += " with its adapter merged in"
    note += " (run by transformers)" if encoder.spec.is_transformers else " (converted to timm, with equal features)"
    if not decoder:
        return encoder, config, [note + ignored_note(unused)]
    sizes = "{decoder_width} wide and {decoder_depth} deep, with {decoder_heads} heads".format(**decoder.sizes)
    target = "normalized patches" if decoder.normalize_patches else "plain pixels"
    return encoder, config, [note + ignored_note(unused - {"decoder"}), f"decoder: {sizes}, for {target}"]


def load_exported(path: Path, request: WeightsRequest) -> tuple[Encoder, ModelConfig, list[str]]:
    """Load a transformers encoder that udg-bench saved."""
    saved = Encoder.load(path)
    config = from_spec(saved.spec, request.source)
    encoder = _wrap(saved.backbone.model, config, request.settings_for(config), request)
    return encoder, config, [f"{len(encoder.weights())} tensors (run by transformers)"]


@torch.no_grad()
def _sample_features(model: Any, size: int, source: str) -> tuple[Tensor, Tensor]:
    """Return two fixed normalized images and the model's features of them."""
    coarse = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    images = F.interpolate(coarse, size=size, mode="bilinear")
    try:
        return images, pooled_features(model, images)
    except Exception as error:  # not a vision model, no pooled output, or a fixed input size
        raise UserError(
            f"transformers' {type(model).__name__} in {source} gives no feature vector for an image of {size} pixels "
            f"({describe(error)}). {USE_EVALUATE}"
        ) from None


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


def _wrap(model: Any, config: ModelConfig, settings: Backbone, request: WeightsRequest) -> Encoder:
    """Build an encoder that runs the model in transformers."""
    _, features = _sample_features(model, settings.image_size, request.source)
    width, pooling = features.shape[1], pooling_of(model)
    name = f"{model.config.model_type.removesuffix('_vision_model')}_w{width}"
    if request.named and settings.name != name:
        raise UserError(f"{request.source} holds {name}, not {settings.name}. Leave out --backbone.")
    changed = [key for key in ("heads", "norm_eps") if getattr(settings, key)]
    changed += [key for key in ("pooling", "scored_pooling") if getattr(settings, key) not in ("auto", "same", pooling)]
    if changed:
        raise UserError(f"transformers runs {request.source} as it is configured. Leave out backbone.{changed[0]}.")
    mean, std = settings.statistics or (config.mean, config.std)
    arguments = {"config": plain(network_config(model.config.to_dict())), "width": width, "global_pool": pooling}
    with torch.random.fork_rng(devices=[]):
        encoder = Encoder(EncoderSpec(name, TRANSFORMERS, arguments, settings.image_size, mean, std))
    encoder.backbone.model.load_state_dict(model.state_dict())
    return encoder


@torch.no_grad()
def _convert_to_timm(model: Any, config: ModelConfig, settings: Backbone, request: WeightsRequest) -> Encoder | None:
    """Return the model as a timm encoder, or None unless that gives the same features."""
    equivalent = _timm_equivalent(model.config.to_dict(), config)
    if equivalent is None:
        return None
    if request.named and settings.name != equivalent.name:
        if not is_timm_model(settings.name) and not is_sized_vit(settings.name):
            return None
        equivalent = with_backbone(equivalent, settings.name, request.source)
    defaults = Backbone(settings.name, settings.init, settings.image_size)  # compare without the user's changes
    part = match_part(model.state_dict(), "", build_template(equivalent, defaults), antialias=False)
    if not part.fits:
        return None
    encoder = part.load(equivalent, defaults)
    images, expected = _sample_features(model, settings.image_size, request.source)
    if not _is_close(encoder.eval().backbone(images), expected):
        return None
    return encoder.train() if settings == defaults else part.load(equivalent, settings)


def _timm_equivalent(table: dict[str, Any], config: ModelConfig) -> ModelConfig | None:
    kind = table["model_type"]
    if kind == "resnet":
        name = _RESNETS.get((tuple(table["depths"]), table["layer_type"]))
        return replace(config, name=name) if name else None
    if kind not in _VITS or table["hidden_act"] not in ("gelu", "quick_gelu"):
        return None
    width, heads, eps = table["hidden_size"], table["num_attention_heads"], float(table["layer_norm_eps"])
    arguments = {"num_heads": heads, "qkv_bias": table.get("qkv_bias", True), "global_pool": "token"}
    if kind.startswith("dinov2"):
        arguments |= {"mlp_ratio": table["mlp_ratio"], "init_values": 1.0}
    else:
        arguments["mlp_ratio"] = table["intermediate_size"] / width
    if kind == "dinov2_with_registers":
        arguments |= {"reg_tokens": table["num_register_tokens"], "no_embed_class": True}
    if kind == "clip_vision_model":
        arguments["pre_norm"] = True
    if table["hidden_act"] == "quick_gelu":
        arguments["act_layer"] = "quick_gelu"
    name = sized_vit_name(width, table["num_hidden_layers"], heads, table["patch_size"])
    return replace(config, name=name, arguments=arguments, norm_eps=None if eps == 1e-6 else eps)  # timm's default


@torch.no_grad()
def _convert_decoder(original: Any, encoder: Encoder) -> StoredDecoder | None:
    """Convert the decoder of transformers' MAE, or return None unless that gives the same pixels."""
    config = original.config
    width = config.decoder_hidden_size
    depth = config.decoder_num_hidden_layers
    heads = config.decoder_num_attention_heads
    if not depth or width % heads:
        return None
    mlp_ratio = (config.decoder_intermediate_size + 0.5) / width  # timm rounds the product down
    with torch.random.fork_rng(devices=[]):
        decoder = Decoder(encoder, width, depth, heads, mlp_ratio, config.layer_norm_eps)
    tensors = convert_decoder_keys(original.state_dict())
    positions = tensors.pop("decoder_pos_embed")[0]
    decoder.prefix_position, decoder.positions = positions[0].clone(), positions[1:].clone()
    for key in ("head.weight", "head.bias"):
        tensors[key] = _channels_first(tensors[key], dim=0)
    if tensors.keys() != decoder.state_dict().keys():
        return None
    decoder.load_state_dict(tensors)

    generator, n_patches = torch.Generator().manual_seed(0), len(decoder.positions)
    visible, masked = random_mask(torch.rand(1, n_patches, generator=generator), math.ceil(n_patches / 4))
    tokens = torch.randn(1, 1 + visible.shape[1], encoder.width, generator=generator)
    unshuffle = torch.cat([visible, masked], dim=1).argsort(dim=1)
    expected = _channels_first(rows_of(original(tokens, unshuffle).logits, masked), dim=2)
    if not _is_close(decoder(tokens, visible, masked), expected):
        return None

    hasher = hashlib.sha256(f"{heads} {config.layer_norm_eps} {config.norm_pix_loss}".encode())
    for tensor in (positions, *decoder.state_dict().values()):
        hasher.update(tensor.numpy().tobytes())
    sizes = {"decoder_width": width, "decoder_depth": depth, "decoder_heads": heads}
    return StoredDecoder(decoder, sizes, config.norm_pix_loss, f"stored@{hasher.hexdigest()[:8]}")


def _channels_first(values: Tensor, dim: int) -> Tensor:
    """Reorder a flattened patch from transformers' (pixel, channel) to our (channel, pixel)."""
    by_pixel: Tensor = values.unflatten(dim, (-1, 3))
    return by_pixel.transpose(dim, dim + 1).flatten(dim, dim + 1)
