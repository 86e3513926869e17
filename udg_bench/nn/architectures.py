"""Backbone names: what timm knows about them, and building an encoder from one."""

import re
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import PretrainedCfg, is_model_in_modules, split_model_name_tag
from torch import nn

from udg_bench.config.settings import Backbone
from udg_bench.errors import UserError, unknown
from udg_bench.nn.conv_stem import ARCHITECTURE
from udg_bench.nn.encoder import EncoderSpec

_VIT_MODULES = ("vision_transformer", "deit")
_SIZED_VIT = re.compile(
    r"vitc?_w(?P<embed_dim>[1-9]\d*)_d(?P<depth>[1-9]\d*)_h(?P<num_heads>[1-9]\d*)_p(?P<patch_size>[1-9]\d*)"
)


def sized_vit_name(width: int, depth: int, heads: int, patch: int) -> str:
    return f"vit_w{width}_d{depth}_h{heads}_p{patch}"


def is_sized_vit(name: str) -> bool:
    """Return whether the name spells out a ViT's size, as `vit_w32_d2_h2_p8` does. `vitc` has a conv stem."""
    return _SIZED_VIT.fullmatch(name) is not None


def strip_tag(name: str) -> str:
    """Drop the pretrained tag: `resnet18.a1_in1k` becomes `resnet18`."""
    return str(split_model_name_tag(name)[0])


def is_timm_model(name: str) -> bool:
    """Return whether timm has this architecture, and its tag if the name has one."""
    architecture = strip_tag(name)
    return timm.is_model(architecture) and name in (architecture, *tagged_names(architecture))


def tagged_names(architecture: str) -> list[str]:
    """List the architecture's full names, one for each set of pretrained weights."""
    return list(timm.list_models(f"{architecture}.*", include_tags=True))


def check_name(name: str) -> None:
    if not (is_sized_vit(name) or is_timm_model(name)):
        architecture = strip_tag(name)
        known = (tagged_names(architecture) or [architecture]) if timm.is_model(architecture) else timm.list_models()
        raise unknown("backbone", name, known)


def is_plain_vit(name: str) -> bool:
    """Return whether the model has square patches, one width and global attention, as patch masking needs."""
    return is_sized_vit(name) or bool(is_model_in_modules(strip_tag(name), _VIT_MODULES))


def is_resnet(name: str) -> bool:
    return bool(is_model_in_modules(strip_tag(name), ("resnet",)))


def family(name: str) -> Literal["vit", "resnet"]:
    """Return the section of a recipe that applies to this backbone.

    The SGD and LARS recipes of `resnet` were made for convolutions with BatchNorm. Networks with attention or
    LayerNorm, ConvNeXt among them, are trained with AdamW by their authors, and use `vit`.
    """
    check_name(name)
    if is_plain_vit(name) or is_resnet(name):
        return "resnet" if is_resnet(name) else "vit"
    return family_of(_meta_model(strip_tag(name)))


def family_of(backbone: nn.Module) -> Literal["vit", "resnet"]:
    layers = list(backbone.modules())
    transformer_like = any(isinstance(layer, nn.LayerNorm) or "Attention" in type(layer).__name__ for layer in layers)
    return "resnet" if any(isinstance(layer, nn.BatchNorm2d) for layer in layers) and not transformer_like else "vit"


def default_pooling(name: str) -> str:
    """Return the architecture's default `global_pool`."""
    if is_sized_vit(name) or is_resnet(name):
        return "token" if is_sized_vit(name) else "avg"
    pooling = getattr(_meta_model(strip_tag(name)), "global_pool", None)
    return pooling if isinstance(pooling, str) else "avg"


def timm_config(name: str) -> PretrainedCfg:
    """Return timm's pretrained config. A name without a tag gets that of the default weights."""
    return timm.get_pretrained_cfg(name) or PretrainedCfg()


def native_size(name: str) -> int:
    """Return the model's default image size. A sized ViT has none, and gets 4 x 4 patches."""
    sized = _SIZED_VIT.fullmatch(name)
    if sized:
        return max(8, 4 * int(sized["patch_size"]))
    return int(timm_config(name).input_size[-1])


@cache
def _meta_model(architecture: str) -> nn.Module:
    with torch.device("meta"):
        model: nn.Module = timm.create_model(architecture, num_classes=0)
    return model


def specify(
    name: str,
    settings: Backbone,
    model_args: dict[str, Any] | None = None,
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN,
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD,
    norm_eps: float | None = None,
) -> EncoderSpec:
    """Describe an encoder. `model_args` are the timm arguments of loaded weights, which the settings override."""
    check_name(name)
    mean, std = settings.statistics or (mean, std)
    if settings.norm_eps and not is_plain_vit(name):
        raise UserError(f"backbone.norm_eps sets the LayerNorms of a plain ViT, and {name} is not one.")
    resolve = _vit_arguments if is_plain_vit(name) else _timm_arguments
    architecture, arguments = resolve(name, settings, dict(model_args or {}))
    spec = EncoderSpec(name, architecture, arguments, settings.image_size, mean, std, settings.norm_eps or norm_eps)
    asked = {settings.pooling, settings.scored_pooling} - {"auto", "same", spec.pooling}
    if asked and not (is_plain_vit(name) and spec.pooling in ("mean", "token")):
        raise UserError(
            f"{name} uses {spec.pooling} pooling, and offers no "
            f"{'class token' if 'token' in asked else 'mean'} instead. "
            "Leave backbone.pooling at auto and backbone.scored_pooling at same."
        )
    return with_pooling(spec, settings.pooling)


def _vit_arguments(name: str, settings: Backbone, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    architecture = strip_tag(name)
    sized = _SIZED_VIT.fullmatch(name)
    if sized:
        architecture = "vit_tiny_patch16_224"
        arguments |= {key: int(value) for key, value in sized.groupdict().items()}
        if name.startswith("vitc"):
            architecture, arguments = ARCHITECTURE, {"mlp_ratio": 2, **arguments}
        if arguments["embed_dim"] > 2048 or arguments["depth"] > 64:
            raise UserError(f"The backbone {name!r} exceeds the limits of width 2048 and depth 64.")
    # With fc_norm off, the mean is taken after the final norm that the weights were trained with.
    pooling = "token" if "distilled" in name else "avg"  # a distilled DeiT always averages its two tokens
    arguments = {"global_pool": pooling, "fc_norm": False, **arguments, "img_size": settings.image_size}
    if settings.heads:
        arguments["num_heads"] = settings.heads
    return architecture, arguments


def _timm_arguments(name: str, settings: Backbone, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if settings.heads:
        raise UserError(f"backbone.heads sets the attention heads of a plain ViT, and {name} is not one.")
    pooling = arguments.pop("global_pool", None) or default_pooling(name) or "avg"
    if not pooling == default_pooling(name) == "avg":
        arguments["global_pool"] = pooling
    if timm_config(strip_tag(name)).fixed_input_size:
        arguments["img_size"] = settings.image_size
    return strip_tag(name), arguments


def with_pooling(spec: EncoderSpec, pooling: str) -> EncoderSpec:
    """Switch the pooling to `mean` or `token`. Any other value leaves the spec unchanged."""
    if pooling not in ("mean", "token") or pooling == spec.pooling:
        return spec
    return replace(spec, arguments={**spec.arguments, "global_pool": "avg" if pooling == "mean" else "token"})
