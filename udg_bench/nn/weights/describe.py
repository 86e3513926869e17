"""What imported tensors do not show: architecture, heads, pooling, epsilon and normalisation."""

from dataclasses import dataclass, field
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import split_model_name_tag

from udg_bench.errors import UserError
from udg_bench.nn.architectures import family, is_sized, sized_vit
from udg_bench.nn.encoder import saved_spec
from udg_bench.nn.weights.files import WeightFiles, is_safetensors
from udg_bench.nn.weights.layouts import Found
from udg_bench.settings import Backbone

_SIZE_ARGUMENTS = ("embed_dim", "depth", "patch_size")
# The timm arguments that a config file may set. Others, such as checkpoint_path, reach outside the file.
_KNOWN_ARGUMENTS = (*_SIZE_ARGUMENTS, "num_heads", "mlp_ratio", "qkv_bias", "init_values", "global_pool", "fc_norm")
_IGNORED_ARGUMENTS = ("img_size", "in_chans", "num_classes", "drop_rate", "drop_path_rate")
_VIT_SMALL_WIDTH, _MOCO_SMALL_HEADS = 384, 12


@dataclass
class Description:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    norm_eps: float | None = None


def describe_weights(
    files: WeightFiles, checkpoint: dict[str, Any], found: Found, settings: Backbone, named: bool
) -> Description:
    """`named` says that the user chose the backbone. Otherwise weights that name their own decide."""
    try:
        if is_safetensors(files.weights) and (spec := saved_spec(files.weights)):
            described = Description(spec.name, _known(spec.arguments), spec.mean, spec.std, spec.norm_eps)
        elif found.origin == "transformers":
            described = _from_transformers(files)
        elif "architecture" in files.config:
            described = _from_timm(files.config)
        else:
            described = _from_tensors(checkpoint, found, settings)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"The configuration of {files.weights} is incomplete or malformed: {error!r}.") from None
    if named and split_model_name_tag(settings.name)[0] != split_model_name_tag(described.name)[0]:
        # Two architectures may share every shape and still differ, so only a full description may be renamed.
        if is_sized(settings.name) or not is_sized(described.name):
            raise UserError(f"{files.weights} holds {described.name}, not {settings.name}. Leave out --backbone.")
        described.name = settings.name
        described.arguments = {key: value for key, value in described.arguments.items() if key not in _SIZE_ARGUMENTS}
    if family(described.name) == "resnet":
        described.arguments = {}
        return described
    fc_norm = "fc_norm.weight" in found.tensors  # fine-tuned MAE normalises after taking the mean
    described.arguments["fc_norm"] = fc_norm
    if "global_pool" not in described.arguments:
        described.arguments["global_pool"] = "avg" if fc_norm else _own_pooling(described.name)
    if (pooling := described.arguments["global_pool"]) not in ("avg", "token"):
        raise UserError(f"{described.name} pools by {pooling!r}; udg-bench supports the class token and the mean.")
    return described


def _known(arguments: dict[str, Any]) -> dict[str, Any]:
    if others := sorted(set(arguments) - {*_KNOWN_ARGUMENTS, *_IGNORED_ARGUMENTS}):
        raise UserError(f"The weights' configuration sets {', '.join(others)}, which udg-bench does not support.")
    return {key: value for key, value in arguments.items() if key in _KNOWN_ARGUMENTS}


def _own_pooling(name: str) -> str:
    if is_sized(name):
        return "token"
    with torch.device("meta"):
        return str(timm.create_model(split_model_name_tag(name)[0]).global_pool)


def _triple(values: Any) -> tuple[float, ...]:
    red, green, blue = values if isinstance(values, list | tuple) and len(values) != 1 else 3 * [values]
    return tuple(float(value[0] if isinstance(value, list) else value) for value in (red, green, blue))


def _from_timm(config: dict[str, Any]) -> Description:
    pretrained = config.get("pretrained_cfg", config)
    name = config["architecture"] + (f".{pretrained['tag']}" if pretrained.get("tag") else "")
    if name not in timm.list_models(name, include_tags=True):
        name = config["architecture"]
    arguments = _known(config.get("model_args", {}))
    if config.get("global_pool"):
        arguments.setdefault("global_pool", config["global_pool"])
    return Description(name, arguments, _triple(pretrained["mean"]), _triple(pretrained["std"]))


def _from_transformers(files: WeightFiles) -> Description:
    config, kind = files.config, files.config.get("model_type")
    if not config:
        raise UserError(f"{files.weights} was saved by transformers: keep its config.json beside it, under that name.")
    if kind not in ("vit", "dinov2") or config.get("hidden_act", "gelu") != "gelu" or config.get("use_swiglu_ffn"):
        raise UserError(f"Of transformers' models, udg-bench imports ViT and DINOv2 with GELU, not this {kind!r}.")
    width = config["hidden_size"]
    name = sized_vit(width, config["num_hidden_layers"], config["num_attention_heads"], config["patch_size"])
    arguments = {"num_heads": config["num_attention_heads"], "qkv_bias": config.get("qkv_bias", True)}
    arguments["global_pool"] = "token"
    if kind == "dinov2":
        arguments |= {"mlp_ratio": config.get("mlp_ratio", 4), "init_values": 1.0}
        mean, std, eps = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, config.get("layer_norm_eps", 1e-6)
    else:
        arguments["mlp_ratio"] = config["intermediate_size"] / width
        mean, std, eps = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), config.get("layer_norm_eps", 1e-12)
    if not files.preprocessor.get("do_normalize", True):
        mean, std = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
    else:
        mean, std = files.preprocessor.get("image_mean", mean), files.preprocessor.get("image_std", std)
    return Description(name, arguments, _triple(mean), _triple(std), None if eps == 1e-6 else float(eps))


def _from_tensors(checkpoint: dict[str, Any], found: Found, settings: Backbone) -> Description:
    """A bare checkpoint: the backbone is the user's word, and the rest follows from who saved it."""
    described = Description(settings.name)
    family(settings.name)
    if (found.origin == "timm" or split_model_name_tag(settings.name)[1]) and not is_sized(settings.name):
        # timm trains with the architecture's default statistics unless its arguments say otherwise.
        arguments = checkpoint.get("args") if found.origin == "timm" else None
        defaults = timm.get_pretrained_cfg(settings.name) if found.origin in ("", "timm") else None
        described.mean = _triple(getattr(arguments, "mean", None) or getattr(defaults, "mean", described.mean))
        described.std = _triple(getattr(arguments, "std", None) or getattr(defaults, "std", described.std))
    token = found.tensors.get("cls_token")
    if token is not None and token.shape[-1] == _VIT_SMALL_WIDTH and not settings.heads and not is_sized(settings.name):
        if found.origin in ("moco-v3", "solo-learn"):
            described.arguments["num_heads"] = _MOCO_SMALL_HEADS
        elif found.origin == "lightning":
            raise UserError(
                "The weights do not show how many attention heads this ViT-S has. "
                "Add --set backbone.heads=6 (timm, lightly, DINO) or --set backbone.heads=12 (solo-learn, MoCo v3)."
            )
    return described
