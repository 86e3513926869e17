"""From a backbone's name to a description of the encoder."""

import re
from dataclasses import replace
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import is_model_in_modules, split_model_name_tag

from udg_bench.errors import UserError, unknown
from udg_bench.nn.encoder import EncoderSpec
from udg_bench.settings import Backbone

_NORMALIZATIONS = {"imagenet": (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD), "half": ((0.5,) * 3, (0.5,) * 3)}
_VIT_MODULES = ("vision_transformer", "deit")
_SIZED_VIT = re.compile(
    r"vit_w(?P<embed_dim>[1-9]\d*)_d(?P<depth>[1-9]\d*)_h(?P<num_heads>[1-9]\d*)_p(?P<patch_size>[1-9]\d*)"
)


def sized_vit(width: int, depth: int, heads: int, patch: int) -> str:
    """The name of a plain ViT of any size."""
    return f"vit_w{width}_d{depth}_h{heads}_p{patch}"


def is_sized(name: str) -> bool:
    return _SIZED_VIT.fullmatch(name) is not None


def family(name: str) -> str:
    """`vit` or `resnet`. Any other backbone is an error."""
    if is_sized(name):
        return "vit"
    architecture, tag = split_model_name_tag(name)
    if not timm.is_model(architecture):
        raise unknown("backbone", name, timm.list_models(module=[*_VIT_MODULES, "resnet"]))
    if tag and name not in (tagged := timm.list_models(f"{architecture}.*", include_tags=True)):
        raise unknown("backbone", name, tagged or [architecture])
    if is_model_in_modules(architecture, _VIT_MODULES):
        return "vit"
    if is_model_in_modules(architecture, ("resnet",)):
        return "resnet"
    raise UserError(f"The backbone {name!r} is neither a plain ViT nor a ResNet, the two kinds that udg-bench runs.")


def specify(
    name: str,
    settings: Backbone,
    own: dict[str, Any] | None = None,
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN,
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD,
    norm_eps: float | None = None,
) -> EncoderSpec:
    """`own` holds the timm arguments that imported weights were trained with; the settings override them."""
    architecture, arguments = split_model_name_tag(name)[0], dict(own or {})
    if settings.normalization != "auto":
        mean, std = _NORMALIZATIONS[settings.normalization]
    if family(name) == "resnet":
        if "token" in (settings.pooling, settings.scored_pooling) or settings.heads:
            raise UserError(f"{name} is a ResNet: it has no class token to pool and no attention heads.")
        return EncoderSpec(name, architecture, arguments, settings.image_size, mean, std)
    if sized := _SIZED_VIT.fullmatch(name):
        architecture = "vit_tiny_patch16_224"
        arguments |= {key: int(value) for key, value in sized.groupdict().items()}
        if arguments["embed_dim"] > 2048 or arguments["depth"] > 64:
            raise UserError(f"The backbone {name!r} is past the limits of width 2048 and depth 64.")
    # With fc_norm off, the mean is taken after the final norm that the weights were trained with.
    arguments = {"global_pool": "avg", "fc_norm": False, **arguments, "img_size": settings.image_size}
    if settings.heads:
        arguments["num_heads"] = settings.heads
    return repooled(
        EncoderSpec(name, architecture, arguments, settings.image_size, mean, std, norm_eps), settings.pooling
    )


def repooled(spec: EncoderSpec, pooling: str) -> EncoderSpec:
    """The same network, pooled by `mean` or `token`. Any other word keeps its own pooling."""
    if pooling not in ("mean", "token") or pooling == spec.pooling:
        return spec
    return replace(spec, arguments={**spec.arguments, "global_pool": "avg" if pooling == "mean" else "token"})
