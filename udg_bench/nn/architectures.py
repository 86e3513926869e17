"""From a backbone's name to a description of the encoder."""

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
from udg_bench.nn import conv_stem
from udg_bench.nn.encoder import EncoderSpec

_VIT_MODULES = ("vision_transformer", "deit")
_SIZED_VIT = re.compile(
    r"vitc?_w(?P<embed_dim>[1-9]\d*)_d(?P<depth>[1-9]\d*)_h(?P<num_heads>[1-9]\d*)_p(?P<patch_size>[1-9]\d*)"
)


def sized_vit(width: int, depth: int, heads: int, patch: int) -> str:
    """The name of a plain ViT of any size."""
    return f"vit_w{width}_d{depth}_h{heads}_p{patch}"


def is_sized(name: str) -> bool:
    """Whether the name spells out a ViT's size. `vitc` in place of `vit` gives it a convolutional stem."""
    return _SIZED_VIT.fullmatch(name) is not None


def untagged(name: str) -> str:
    """`resnet18` of `resnet18.a1_in1k`."""
    return str(split_model_name_tag(name)[0])


def is_known(name: str) -> bool:
    """Whether timm has this architecture and, if there is one, this tag."""
    architecture = untagged(name)
    return timm.is_model(architecture) and name in (architecture, *tags(architecture))


def tags(architecture: str) -> list[str]:
    """The architecture's full names, one for each set of pretrained weights."""
    return list(timm.list_models(f"{architecture}.*", include_tags=True))


def check_name(name: str) -> None:
    if not (is_sized(name) or is_known(name)):
        architecture = untagged(name)
        known = (tags(architecture) or [architecture]) if timm.is_model(architecture) else timm.list_models()
        raise unknown("backbone", name, known)


def is_plain_vit(name: str) -> bool:
    """Square patches, one width and global attention: what masking patches needs."""
    return is_sized(name) or bool(is_model_in_modules(untagged(name), _VIT_MODULES))


def is_resnet(name: str) -> bool:
    return bool(is_model_in_modules(untagged(name), ("resnet",)))


def family(name: str) -> Literal["vit", "resnet"]:
    """Which layer of a recipe applies. It does not say that the backbone is a plain ViT.

    The SGD and LARS recipes of `resnet` were made for convolutions with BatchNorm. Networks with attention or
    LayerNorm, ConvNeXt among them, are trained with AdamW by their authors, and take `vit`.
    """
    check_name(name)
    if is_plain_vit(name) or is_resnet(name):
        return "resnet" if is_resnet(name) else "vit"
    return family_of(_outline(untagged(name)))


def family_of(backbone: nn.Module) -> Literal["vit", "resnet"]:
    layers = list(backbone.modules())
    transformer_like = any(isinstance(layer, nn.LayerNorm) or "Attention" in type(layer).__name__ for layer in layers)
    return "resnet" if any(isinstance(layer, nn.BatchNorm2d) for layer in layers) and not transformer_like else "vit"


def own_pooling(name: str) -> str:
    """The architecture's `global_pool`, in timm's words."""
    if is_sized(name) or is_resnet(name):
        return "token" if is_sized(name) else "avg"
    pooling = getattr(_outline(untagged(name)), "global_pool", None)
    return pooling if isinstance(pooling, str) else "avg"


def timm_config(name: str) -> PretrainedCfg:
    """What timm knows of a model's pretrained weights. Without a tag, of the architecture's default weights."""
    return timm.get_pretrained_cfg(name) or PretrainedCfg()


def native_size(name: str) -> int:
    """The side of the images that timm's model was made for. A sized ViT takes any grid of patches."""
    sized = _SIZED_VIT.fullmatch(name)
    if sized:
        return max(8, 4 * int(sized["patch_size"]))
    return int(timm_config(name).input_size[-1])


@cache
def _outline(architecture: str) -> nn.Module:
    """The layers, without memory for their weights."""
    with torch.device("meta"):
        model: nn.Module = timm.create_model(architecture, num_classes=0)
    return model


def specify(
    name: str,
    settings: Backbone,
    own: dict[str, Any] | None = None,
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN,
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD,
    norm_eps: float | None = None,
) -> EncoderSpec:
    """`own` holds the timm arguments that imported weights were trained with; the settings override them."""
    check_name(name)
    mean, std = settings.statistics or (mean, std)
    if settings.norm_eps and not is_plain_vit(name):
        raise UserError(f"backbone.norm_eps sets the LayerNorms of a plain ViT, and {name} is not one.")
    architecture, arguments = (_vit if is_plain_vit(name) else _other)(name, settings, dict(own or {}))
    spec = EncoderSpec(name, architecture, arguments, settings.image_size, mean, std, settings.norm_eps or norm_eps)
    asked = {settings.pooling, settings.scored_pooling} - {"auto", "same", spec.pooling}
    if asked and not (is_plain_vit(name) and spec.pooling in ("mean", "token")):
        raise UserError(
            f"{name} keeps its own pooling, by {spec.pooling}, and offers no "
            f"{'class token' if 'token' in asked else 'mean'} instead. "
            "Leave backbone.pooling at auto and backbone.scored_pooling at same."
        )
    return repooled(spec, settings.pooling)


def _vit(name: str, settings: Backbone, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    architecture = untagged(name)
    sized = _SIZED_VIT.fullmatch(name)
    if sized:
        architecture = "vit_tiny_patch16_224"
        arguments |= {key: int(value) for key, value in sized.groupdict().items()}
        if name.startswith("vitc"):
            architecture, arguments = conv_stem.ARCHITECTURE, {"mlp_ratio": 2, **arguments}
        if arguments["embed_dim"] > 2048 or arguments["depth"] > 64:
            raise UserError(f"The backbone {name!r} is past the limits of width 2048 and depth 64.")
    # With fc_norm off, the mean is taken after the final norm that the weights were trained with.
    pooling = "token" if "distilled" in name else "avg"  # a distilled DeiT always averages its two tokens
    arguments = {"global_pool": pooling, "fc_norm": False, **arguments, "img_size": settings.image_size}
    if settings.heads:
        arguments["num_heads"] = settings.heads
    return architecture, arguments


def _other(name: str, settings: Backbone, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if settings.heads:
        raise UserError(f"backbone.heads sets the attention heads of a plain ViT, and {name} is not one.")
    pooling = arguments.pop("global_pool", None) or own_pooling(name) or "avg"
    if not pooling == own_pooling(name) == "avg":
        arguments["global_pool"] = pooling
    if timm_config(untagged(name)).fixed_input_size:
        arguments["img_size"] = settings.image_size
    return untagged(name), arguments


def repooled(spec: EncoderSpec, pooling: str) -> EncoderSpec:
    """The same network, pooled by `mean` or `token`. Any other word keeps its own pooling."""
    if pooling not in ("mean", "token") or pooling == spec.pooling:
        return spec
    return replace(spec, arguments={**spec.arguments, "global_pool": "avg" if pooling == "mean" else "token"})
