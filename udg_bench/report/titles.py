"""What readers call methods, backbones and public weights. Commands and records use ids."""

import re
from collections.abc import Iterable
from functools import cache

from udg_bench.config import lookup
from udg_bench.config.recipes import MethodTable
from udg_bench.store.records import Record

_LETTERS = {"tiny": "Ti", "small": "S", "base": "B", "large": "L", "huge": "H", "giant": "g"}
_SIZE = f"(?P<size>{'|'.join(_LETTERS)})"
_MODELS = {
    r"resnet-?(?P<depth>\d+)": "ResNet-{depth}",
    rf"deit[-_]{_SIZE}[-_]patch16[-_]224": "DeiT-{size}",
    rf"dinov2-{_SIZE}": "DINOv2-{size}",
    rf"vit_{_SIZE}_patch14_dinov2": "DINOv2-{size}",
    rf"vit_{_SIZE}_patch(?P<patch>\d+)_224": "ViT-{size}/{patch}",
}
_USUAL_VITS = {(192, 12, 3): "Ti", (384, 12, 6): "S", (768, 12, 12): "B", (1024, 24, 16): "L"}  # width, depth, heads
_PUBLISHERS = ("facebook", "microsoft", "timm")  # anyone else's `dinov2-small` may be other weights


@cache
def shipped_recipes() -> dict[str, MethodTable]:
    return {name: recipe.table for name, recipe in lookup.built_in_methods().items()}


def method_titles(records: Iterable[Record]) -> dict[str, str]:
    """Each method's title, by its newest record. A user's method goes by its id if another has that title too."""
    shipped = {name: recipe.title for name, recipe in shipped_recipes().items()}
    own = {record.method: record.facts.title.strip() for record in records if record.method not in shipped}
    titles = dict(shipped)
    for method, title in own.items():
        others = [text.casefold() for pair in (shipped | own).items() if pair[0] != method for text in pair]
        titles[method] = title if title and title.casefold() not in others else method
    return titles


def method_of(printed: str) -> str:
    """The id of the built-in method that a paper prints under this name, or else that name."""
    for name, recipe in shipped_recipes().items():
        if printed.casefold() in (name, recipe.title.casefold()):
            return name
    return printed


def _model_title(name: str) -> str:
    """The usual name of a model such as `resnet18.a1_in1k`. It is empty for one that has none."""
    for pattern, title in _MODELS.items():
        found = re.fullmatch(rf"{pattern}(\.\w+)?", name)
        if found:
            return title.format(**{key: _LETTERS.get(value, value) for key, value in found.groupdict().items()})
    return ""


def backbone_title(name: str) -> str:
    """A backbone in words, which keep all that tells it from another."""
    sized = re.fullmatch(r"vit(c?)_w(\d+)_d(\d+)_h(\d+)_p(\d+)", name)
    if not sized:
        title = _model_title(name)
        return f"{title} ({name})" if title else name
    width, depth, heads, patch = map(int, sized.groups()[1:])
    if not sized[1] and (width, depth, heads) in _USUAL_VITS:
        return f"ViT-{_USUAL_VITS[width, depth, heads]}/{patch}"
    family = "ViT on a convolutional stem" if sized[1] else "ViT"
    return f"{family} (width {width}, depth {depth}, heads {heads}, patch {patch})"


def init_title(init: str) -> str:
    return "from ImageNet" if init == "imagenet" else f"from {init.removeprefix('hf-hub:')}"


def weights_title(backbone: str, init: str) -> str:
    """A short name for imported weights, such as DINOv2-S."""
    if init == "imagenet":
        return _model_title(backbone) or backbone
    kind, _, source = init.partition(":")
    if kind != "hf-hub":
        return source.rpartition("@")[0] or source or init
    publisher, _, model = source.partition("/")
    if publisher in _PUBLISHERS:
        return _model_title(model) or source
    return source
