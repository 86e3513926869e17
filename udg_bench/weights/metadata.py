"""What weights leave open. A run stops with one message that lists every flag to add.

What tensors do not show, as a file gives it: the architecture, heads, pooling, normalisation and image size.

Which weights a run asks for, and what it has decided about them.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from udg_bench.config.settings import Backbone
from udg_bench.errors import UserError
from udg_bench.hashing import plain
from udg_bench.nn.architectures import is_known, is_plain_vit, is_sized, own_pooling, timm_config, untagged
from udg_bench.nn.encoder import EncoderSpec, ProjectedSpec


@dataclass(frozen=True)
class Wish:
    settings: Backbone
    named: bool  # the user chose the backbone. Otherwise weights that name their own decide
    sized: bool  # the settings' image size stands. Otherwise the weights run at their own

    @cached_property
    def part(self) -> str | None:
        """What follows the # of `FILE#PART`. A file may have a # in its own name."""
        _, mark, part = self.settings.init.rpartition("#")
        return part if mark and not Path(self.settings.init).expanduser().exists() else None

    @property
    def source(self) -> str:
        """`--init` without its part."""
        return self.settings.init if self.part is None else self.settings.init.rpartition("#")[0]

    @property
    def plain_settings(self) -> Backbone:
        """Without the user's changes to the network."""
        return Backbone(self.settings.name, self.settings.init, self.settings.image_size)


FACTS = ("heads", "pooling", "normalization", "image_size")
AS_A_MODULE = "To score such a network, build it yourself and give it to udg_bench.evaluate."
_SIZE_ARGUMENTS = ("embed_dim", "depth", "patch_size")
# A file may not set these timm arguments: they reach outside it, or make something that gives no feature vector.
_FORBIDDEN_ARGUMENTS = {*inspect.signature(timm.create_model).parameters, "features_only", "out_indices"}
_IGNORED_ARGUMENTS = ("img_size", "in_chans", "num_classes", "drop_rate", "drop_path_rate")


@dataclass
class Description:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)  # for timm
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    norm_eps: float | None = None
    image_size: int | None = None
    sources: dict[str, str] = field(default_factory=dict)  # where each fact comes from, for the plan
    unknown: set[str] = field(default_factory=set)  # the facts that the user must state; their values here are void
    likely_heads: tuple[int, ...] = ()  # to offer, if the heads are unknown


def saved_by_us(spec: EncoderSpec, source: str) -> Description:
    if isinstance(spec, ProjectedSpec):
        raise UserError(
            f"{source} ends in a projection head, and --init takes a backbone alone. "
            "Use the encoder of a run without method.scored=projection."
        )
    return Description(
        name=spec.name,
        arguments=_checked(spec.arguments),
        mean=spec.mean,
        std=spec.std,
        norm_eps=spec.norm_eps,
        image_size=spec.image_size,
        sources=dict.fromkeys(FACTS, "saved with the weights"),
    )


def from_timm_config(config: dict[str, Any]) -> Description:
    pretrained = config.get("pretrained_cfg", config)
    name = config["architecture"]
    if is_known(f"{name}.{pretrained.get('tag')}"):
        name += f".{pretrained['tag']}"
    described = _timm_model(name, pretrained, config.get("model_args") or {}, "from config.json")
    pooling = config.get("global_pool")
    if pooling and "global_pool" not in described.arguments:
        described.arguments["global_pool"] = pooling
        if is_plain_vit(name) and pooling != own_pooling(name):  # timm wrote this one, and would load the other
            described.unknown.add("pooling")
    return described


def from_timm_training(entries: dict[str, Any]) -> Description | None:
    """None unless timm's training script wrote the checkpoint. It trains with the data settings of its model."""
    written = (entries.get(key) for key in ("args/model", "arch"))
    names = [name.rpartition("timm/")[2] for name in written if isinstance(name, str)]  # hf-hub:timm/NAME too
    name = next(filter(is_known, names), None)
    if name is None or "arch" not in entries or (name == untagged(name) and "args/mean" not in entries):
        return None
    pretrained = vars(timm_config(name)).copy()
    pretrained |= {key: entries[f"args/{key}"] for key in ("mean", "std", "input_size") if entries.get(f"args/{key}")}
    start = "args/model_kwargs/"
    arguments = {key.removeprefix(start): value for key, value in entries.items() if key.startswith(start)}
    for key, argument in (("gp", "global_pool"), ("img_size", "img_size"), ("in_chans", "in_chans")):
        if entries.get(f"args/{key}"):
            arguments.setdefault(argument, entries[f"args/{key}"])
    return _timm_model(name, pretrained, arguments, f"as timm trained {name}")


def from_tag(name: str) -> Description:
    """For a name such as `resnet18.a1_in1k`, whose tag says how timm's weights of that name were trained."""
    return _timm_model(name, vars(timm_config(name)), {}, f"from the tag of {name}")


def _timm_model(name: str, pretrained: dict[str, Any], arguments: dict[str, Any], source: str) -> Description:
    channels, *sides = pretrained.get("input_size") or (3, None, None)
    channels = arguments.get("in_chans") or channels
    if channels != 3:
        count = "one channel" if channels == 1 else f"{channels} channels"
        raise UserError(f"These weights take images of {count}, and udg-bench gives RGB. {AS_A_MODULE}")
    size = arguments.get("img_size")
    if size:
        sides = list(size) if isinstance(size, list | tuple) else [size, size]
    if sides[0] != sides[1] and timm_config(untagged(name)).fixed_input_size:
        raise UserError(
            f"These weights are for images of {sides[0]} x {sides[1]}, and udg-bench gives squares. {AS_A_MODULE}"
        )
    described = Description(name, _checked(arguments), triple(pretrained["mean"]), triple(pretrained["std"]))
    described.sources = dict.fromkeys(FACTS, source)
    if sides[0] and sides[0] == sides[1]:
        described.image_size = int(sides[0])
    else:
        described.unknown.add("image_size")
    notes = [pretrained.get("notes"), timm_config(name).notes if name != untagged(name) else ""]
    if "natively QuickGELU" in str(notes) and "quickgelu" not in name:
        described.arguments.setdefault("act_layer", "quick_gelu")
    return described


def renamed(described: Description, named: str, source: str) -> Description:
    """For a user who gave `--backbone` too. Two architectures may share every shape and still differ."""
    same_names = [untagged(described.name)]
    if described.arguments.get("act_layer") == "quick_gelu":
        same_names.append(same_names[0].replace("_clip_", "_clip_quickgelu_"))
    if untagged(named) in same_names:
        return described
    if is_sized(named) or not is_plain_vit(named) or not is_sized(described.name):  # only a sized name says it all
        raise UserError(f"{source} holds {described.name}, not {named}. Leave out --backbone.")
    arguments = {key: value for key, value in described.arguments.items() if key not in _SIZE_ARGUMENTS}
    return replace(described, name=named, arguments=arguments)


def triple(values: Any) -> tuple[float, ...]:
    """A mean or a deviation for each colour, from one number or three."""
    red, green, blue = values if isinstance(values, list | tuple) and len(values) != 1 else 3 * [values]
    return tuple(float(value[0] if isinstance(value, list | tuple) else value) for value in (red, green, blue))


def _checked(arguments: dict[str, Any]) -> dict[str, Any]:
    forbidden = sorted(key for key in arguments if key in _FORBIDDEN_ARGUMENTS or key.startswith("pretrained"))
    if forbidden:
        raise UserError(f"The weights' configuration sets {forbidden[0]}, which udg-bench refuses. {AS_A_MODULE}")
    return {key: plain(value) for key, value in arguments.items() if key not in _IGNORED_ARGUMENTS}


@dataclass(frozen=True)
class Question:
    text: str
    answers: Sequence[str]  # each is flags that work as they stand


def stop_if_open(source: str, questions: Sequence[Question]) -> None:
    if not questions:
        return
    lines = [f"The weights {source} leave open what their features depend on. Give one line of flags for each point."]
    for question in questions:
        lines.append(f"  {question.text}")
        lines += [f"    {answer}" for answer in question.answers]
    raise UserError("\n".join(lines))


def open_facts(described: Description, settings: Backbone, sized: bool) -> list[Question]:
    """Of the facts that neither the weights nor the user give. `sized` says that the image size is decided."""
    unknown = described.unknown - stated_facts(settings, sized)
    questions = {
        "heads": Question(
            "The number of attention heads. A ViT-S has 6 in timm and DINO, and 12 in MoCo v3 and solo-learn:",
            [f"--set backbone.heads={count}" for count in described.likely_heads],
        ),
        "pooling": Question(
            "The pooling: the class token, or the mean of the patch tokens:",
            ["--set backbone.pooling=token", "--set backbone.pooling=mean"],
        ),
        "normalization": Question(
            "The input's mean and deviation in training: ImageNet's, 0.5 and 0.5, none, or any other numbers:",
            [
                *(f"--set backbone.normalization={name}" for name in ("imagenet", "half", "none")),
                "--set backbone.mean=0.4,0.4,0.4 --set backbone.std=0.2,0.2,0.2",
            ],
        ),
        "norm_eps": Question(
            "LayerNorm's epsilon, which is layer_norm_eps in the model's config.json. transformers' default is:",
            ["--set backbone.norm_eps=1e-12"],
        ),
        "image_size": Question(
            "The side of the images that they were trained on, such as:", ["--set backbone.image_size=224"]
        ),
    }
    return [question for fact, question in questions.items() if fact in unknown]


def stated_facts(settings: Backbone, sized: bool) -> set[str]:
    """Those that the settings decide, whatever the weights say."""
    is_stated = {
        "heads": settings.heads != 0,
        "pooling": settings.pooling != "auto",
        "normalization": settings.statistics is not None,
        "norm_eps": settings.norm_eps is not None,
        "image_size": sized,
    }
    return {fact for fact in is_stated if is_stated[fact]}
