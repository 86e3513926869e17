"""What a state dict does not show: the architecture, attention heads, pooling, normalization and image size.

Each of these comes from the weights' config or from the user. Otherwise the run stops and lists the flags to add.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from udg_bench.config.settings import MAX_IMAGE_SIZE, Backbone
from udg_bench.errors import UserError
from udg_bench.hashing import plain
from udg_bench.nn.architectures import (
    default_pooling,
    is_plain_vit,
    is_sized_vit,
    is_timm_model,
    native_size,
    strip_tag,
    timm_config,
)
from udg_bench.nn.encoder import Encoder, EncoderSpec, ProjectedSpec

USE_EVALUATE = "To score this network, build it yourself and pass it to udg_bench.evaluate."
_PROPERTIES = ("heads", "pooling", "normalization", "image_size")
# A config may not set these timm arguments: they read other files, or build a model that gives no feature vector.
_FORBIDDEN_ARGUMENTS = {*inspect.signature(timm.create_model).parameters, "features_only", "out_indices"}
_IGNORED_ARGUMENTS = ("img_size", "in_chans", "num_classes", "drop_rate", "drop_path_rate")


@dataclass
class ModelConfig:
    """A model's properties, as its weight files give them."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)  # for timm.create_model
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    norm_eps: float | None = None
    image_size: int | None = None
    sources: dict[str, str] = field(default_factory=dict)  # where each property comes from, for the plan
    unknown: set[str] = field(default_factory=set)  # properties that the user must set; their values are placeholders
    likely_heads: tuple[int, ...] = ()  # suggested if `heads` is unknown


@dataclass(frozen=True)
class WeightsRequest:
    """The initial weights that a run asks for."""

    settings: Backbone
    named: bool  # the user chose the backbone; otherwise the weights' config may
    sized: bool  # `settings.image_size` applies; otherwise the weights run at their native size
    antialias: bool  # resize position embeddings with antialiasing, as timm does

    @cached_property
    def part(self) -> str | None:
        """The PART of `FILE#PART`. A # in the name of an existing file is not a separator."""
        _, separator, part = self.settings.init.rpartition("#")
        return part if separator and not Path(self.settings.init).expanduser().exists() else None

    @property
    def source(self) -> str:
        """The FILE of `FILE#PART`."""
        return self.settings.init if self.part is None else self.settings.init.rpartition("#")[0]

    @property
    def explicit(self) -> set[str]:
        """The properties that the settings override."""
        is_set = {
            "heads": self.settings.heads != 0,
            "pooling": self.settings.pooling != "auto",
            "normalization": self.settings.statistics is not None,
            "norm_eps": self.settings.norm_eps is not None,
            "image_size": self.sized,
        }
        return {name for name in is_set if is_set[name]}

    def settings_for(self, config: ModelConfig) -> Backbone:
        """Return the settings with the image size at which these weights run."""
        if self.sized:
            return self.settings
        size = config.image_size or native_size(config.name)
        if size > MAX_IMAGE_SIZE:
            raise UserError(
                f"These weights are for images of {size} pixels, above the limit of {MAX_IMAGE_SIZE}. "
                "Give a size with --set backbone.image_size=N."
            )
        return replace(self.settings, image_size=size)


def from_spec(spec: EncoderSpec, source: str) -> ModelConfig:
    """Read the config of an encoder that udg-bench saved."""
    if isinstance(spec, ProjectedSpec):
        raise UserError(
            f"{source} ends in a projection head, and --init takes a backbone alone. "
            "Use the encoder of a run without method.scored=projection."
        )
    arguments, sources = _safe_arguments(spec.arguments), dict.fromkeys(_PROPERTIES, "saved with the weights")
    return ModelConfig(spec.name, arguments, spec.mean, spec.std, spec.norm_eps, spec.image_size, sources)


def from_timm_json(table: dict[str, Any]) -> ModelConfig:
    """Read timm's config.json."""
    pretrained = table.get("pretrained_cfg", table)
    name = table["architecture"]
    if is_timm_model(f"{name}.{pretrained.get('tag')}"):
        name += f".{pretrained['tag']}"
    config = from_pretrained_cfg(name, pretrained, table.get("model_args") or {}, "from config.json")
    pooling = table.get("global_pool")
    if pooling and "global_pool" not in config.arguments:
        config.arguments["global_pool"] = pooling
        if is_plain_vit(name) and pooling != default_pooling(name):  # timm saved one, and would load the other
            config.unknown.add("pooling")
    return config


def from_timm_training(entries: dict[str, Any]) -> ModelConfig | None:
    """Read the arguments in a checkpoint of timm's training script, or return None for any other checkpoint."""
    saved = (entries.get(key) for key in ("args/model", "arch"))
    names = [name.rpartition("timm/")[2] for name in saved if isinstance(name, str)]  # also hf-hub:timm/NAME
    name = next(filter(is_timm_model, names), None)
    if name is None or "arch" not in entries or (name == strip_tag(name) and "args/mean" not in entries):
        return None
    pretrained = vars(timm_config(name)).copy()
    pretrained |= {key: entries[f"args/{key}"] for key in ("mean", "std", "input_size") if entries.get(f"args/{key}")}
    prefix = "args/model_kwargs/"
    arguments = {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}
    for key, argument in (("gp", "global_pool"), ("img_size", "img_size"), ("in_chans", "in_chans")):
        if entries.get(f"args/{key}"):
            arguments.setdefault(argument, entries[f"args/{key}"])
    return from_pretrained_cfg(name, pretrained, arguments, f"as timm trained {name}")


def from_pretrained_cfg(name: str, pretrained: dict[str, Any], arguments: dict[str, Any], source: str) -> ModelConfig:
    channels, *sides = pretrained.get("input_size") or (3, None, None)
    size = arguments.get("img_size")
    if size:
        sides = list(size) if isinstance(size, list | tuple) else [size, size]
    is_fixed = timm_config(strip_tag(name)).fixed_input_size
    check_input_shape(arguments.get("in_chans") or channels, sides if is_fixed else None)

    mean, std = per_channel(pretrained["mean"]), per_channel(pretrained["std"])
    config = ModelConfig(name, _safe_arguments(arguments), mean, std, sources=dict.fromkeys(_PROPERTIES, source))
    if sides[0] and sides[0] == sides[1]:
        config.image_size = int(sides[0])
    else:
        config.unknown.add("image_size")
    notes = [pretrained.get("notes"), timm_config(name).notes if name != strip_tag(name) else ""]
    if "natively QuickGELU" in str(notes) and "quickgelu" not in name:
        config.arguments.setdefault("act_layer", "quick_gelu")
    return config


def check_input_shape(channels: int, size: Any) -> None:
    """Refuse a model for anything but square RGB images. `size` is None, a side, or (height, width)."""
    if channels != 3:
        count = "one channel" if channels == 1 else f"{channels} channels"
        raise UserError(f"These weights take images of {count}, not RGB. {USE_EVALUATE}")
    if isinstance(size, list | tuple) and size[0] != size[1]:
        raise UserError(f"These weights take images of {size[0]} x {size[1]}, not squares. {USE_EVALUATE}")


def with_backbone(config: ModelConfig, backbone: str, source: str) -> ModelConfig:
    """Check `--backbone` against the config. Two architectures can have the same shapes and still differ."""
    same_names = [strip_tag(config.name)]
    if config.arguments.get("act_layer") == "quick_gelu":
        same_names.append(same_names[0].replace("_clip_", "_clip_quickgelu_"))
    if strip_tag(backbone) in same_names:
        return config
    # Only a sized ViT's config spells out every argument, so only it can take a timm name instead.
    if is_sized_vit(backbone) or not is_plain_vit(backbone) or not is_sized_vit(config.name):
        raise UserError(f"{source} holds {config.name}, not {backbone}. Leave out --backbone.")
    sizes = ("embed_dim", "depth", "patch_size")
    return replace(config, name=backbone, arguments={k: v for k, v in config.arguments.items() if k not in sizes})


def per_channel(values: Any) -> tuple[float, ...]:
    """Expand one number or three into a value for each RGB channel."""
    red, green, blue = values if isinstance(values, list | tuple) and len(values) != 1 else 3 * [values]
    return tuple(float(value[0] if isinstance(value, list | tuple) else value) for value in (red, green, blue))


def _safe_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    forbidden = sorted(key for key in arguments if key in _FORBIDDEN_ARGUMENTS or key.startswith("pretrained"))
    if forbidden:
        raise UserError(f"The weights' config sets {forbidden[0]}, which is not allowed. {USE_EVALUATE}")
    return {key: plain(value) for key, value in arguments.items() if key not in _IGNORED_ARGUMENTS}


def check_complete(request: WeightsRequest, config: ModelConfig, part_choices: dict[str, list[str]]) -> None:
    """Raise one error that lists every flag still needed. `part_choices` maps a heading to its alternative flags."""
    alternatives: dict[str, tuple[str, Sequence[object]]] = {
        "heads": ("Attention heads (ViT-S has 6 in timm and DINO, 12 in MoCo v3 and solo-learn)", config.likely_heads),
        "pooling": ("Pooling (the class token, or the mean of the patch tokens)", ["token", "mean"]),
        "normalization": (
            "Input normalization in training (for other values, set backbone.mean=R,G,B and backbone.std=R,G,B)",
            ["imagenet", "half", "none"],
        ),
        "norm_eps": ("LayerNorm epsilon (layer_norm_eps in the model's config.json), by default", ["1e-12"]),
        "image_size": ("Image size in training, for example", [224]),
    }
    choices = dict(part_choices)
    for name, (heading, values) in alternatives.items():
        if name in config.unknown - request.explicit:
            choices[heading] = [f"--set backbone.{name}={value}" for value in values]
    if choices:
        lines = [f"The weights {request.source} are ambiguous. Add one line of flags from each group."]
        for heading, flags in choices.items():
            lines += [f"  {heading}:", *(f"    {flag}" for flag in flags)]
        raise UserError("\n".join(lines))


def config_notes(encoder: Encoder, config: ModelConfig, request: WeightsRequest) -> list[str]:
    """Describe each property and where it came from, for the plan."""
    spec = encoder.spec
    values = {"heads": str(encoder.heads)} if encoder.is_vit and encoder.heads else {}
    values["pooling"] = "class token" if spec.pooling == "token" else spec.pooling
    values["normalization"] = describe_normalization(spec.mean, spec.std)
    values["image_size"] = f"{spec.image_size} px"
    sources = dict.fromkeys(values, "the architecture's default") | config.sources
    sources |= dict.fromkeys(request.explicit, "from the settings")
    if request.sized and config.image_size not in (None, spec.image_size):
        sources["image_size"] += f"; pretrained at {config.image_size}"
    return [f"{name.replace('_', ' ')}: {value} ({sources[name]})" for name, value in values.items()]


def describe_normalization(mean: tuple[float, ...], std: tuple[float, ...]) -> str:
    if (mean, std) == (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD):
        return "ImageNet mean and std"
    means, stds = ("/".join(f"{x:.4g}" for x in (xs if len(set(xs)) > 1 else xs[:1])) for xs in (mean, std))
    return f"mean {means}, std {stds}"
