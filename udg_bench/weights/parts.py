"""Finding a backbone in a checkpoint by the names and shapes of its tensors, under any prefix and at any depth."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from udg_bench.nn.encoder import Encoder
from udg_bench.weights.layouts import (
    WRAPPERS,
    Tensors,
    converted_by_timm,
    is_stem,
    is_transformers_vit,
    translated,
)

# timm's conversion of a model's tensors must not see these.
_HEAD_WORDS = re.compile(
    r"head|^fc|classif|linear|pooler|pre_logits|proj|predict|prototype|decoder|mask_token|queue|cent(er|re)|loss"
    r"|optim"
)


@dataclass
class Part:
    """The tensors under one prefix, set against those that a backbone needs."""

    prefix: str  # containers end in a slash, as in `state_dict/module.encoder_q.`
    tensors: Tensors = field(default_factory=dict)  # those that fit, under timm's names
    missing: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)  # inside the backbone, so they would change the features
    taken: set[str] = field(default_factory=set)  # the file's names of all the tensors inside the backbone
    classifiers: set[str] = field(default_factory=set)  # those of the architecture, which are among them and unused
    grid: int | None = None  # the patches along a side that a ViT has positions for
    fc_norm: bool = False  # a fine-tuned MAE normalises after taking the mean
    from_transformers: bool = False  # a ViT in that library's layout
    converted: bool = False  # by timm's own function for the model

    @property
    def path(self) -> str:
        """What users call the part. The top level is `.`"""
        return self.prefix.rstrip("./") or "."

    @property
    def fits(self) -> bool:
        return not (self.missing or self.misshapen or self.left_over)

    @property
    def matched(self) -> int:
        return sum(not _is_counter(name) for name in self.tensors)

    def faults(self) -> str:
        faults = {"missing": self.missing, "of another shape": self.misshapen, "left over": self.left_over}
        counts = ", ".join(f"{len(names)} {fault} (first: {names[0]})" for fault, names in faults.items() if names)
        return f"{self.matched} of {self.matched + len(self.missing) + len(self.misshapen)} tensors match, {counts}"


def find_parts(stored: Mapping[str, Tensor], template: Encoder) -> list[Part]:
    """Every place where a backbone may begin, those that fit best first. `template` has the backbone's layers."""
    parts = []
    for prefix in _prefixes(stored, template):
        stored_as = {
            WRAPPERS.sub("", name.removeprefix(prefix).replace("/", ".")): name
            for name in stored
            if name.startswith(prefix)
        }
        under = {name: stored[original] for name, original in stored_as.items()}
        tensors, grid = translated(under, template)
        part = Part(prefix, from_transformers=is_transformers_vit(under), grid=grid)
        outside = _compare(part, tensors, template)
        headless = _without_heads(under, template)
        converted = None if part.fits else converted_by_timm(headless, template)
        if converted:
            other = Part(prefix, converted=True)
            other_outside = _compare(other, converted, template)
            if other.fits or other.matched > part.matched:
                part, outside = other, other_outside | {name: under[name] for name in under.keys() - headless.keys()}
        # A renamed tensor is still the same object.
        outside_ids = set(map(id, outside.values()))
        part.taken = {stored_as[name] for name, value in under.items() if id(value) not in outside_ids}
        parts.append(part)
    return sorted(parts, key=lambda part: (not part.fits, -part.matched, len(part.path), part.path))


def _prefixes(stored: Mapping[str, Tensor], template: Encoder) -> set[str]:
    """All that comes before the backbone's first or last tensor, or before any layer that reads pixels."""
    wanted = list(template.backbone.named_parameters())
    prefixes = {""}
    for name, value in stored.items():
        for anchor, parameter in (wanted[0], wanted[-1]):
            if name.endswith(anchor) and value.shape == parameter.shape:
                prefixes.add(name.removesuffix(anchor))
        if is_stem(value):
            prefixes |= {name[: found.end()] for found in re.finditer(r"[./]", name)}
    return prefixes


def _without_heads(tensors: Tensors, template: Encoder) -> Tensors:
    own = dict(template.backbone.named_children())
    return {name: value for name, value in tensors.items() if _top(name) in own or not _HEAD_WORDS.search(_top(name))}


def _compare(part: Part, given: Tensors, template: Encoder) -> Tensors:
    """Fills the part in, and returns the tensors that lie outside the backbone."""
    wanted = template.backbone.state_dict()
    if template.is_vit and "fc_norm.weight" in given and "norm.weight" not in given:
        part.fc_norm, wanted = True, {re.sub(r"^norm\.", "fc_norm.", name): value for name, value in wanted.items()}
    for name, value in wanted.items():
        if name not in given:
            part.missing += [] if _is_counter(name) else [name]
        elif given[name].shape != value.shape:
            part.misshapen.append(f"{name} is {tuple(given[name].shape)}, not {tuple(value.shape)}")
        else:
            part.tensors[name] = given[name]
    computed = dict(template.backbone.named_buffers())  # older versions of timm saved these too
    inside, classifiers = _layout(template)
    outside = {}
    for name, value in given.items():
        if name in wanted or name in computed:
            continue
        # A ViT would put such a tensor among its tokens: registers, prompts, a distillation token.
        token = template.is_vit and "." not in name and value.ndim == 3 and value.shape[::2] == (1, template.width)
        if (_top(name) in inside and not name.startswith(classifiers)) or (token and not _HEAD_WORDS.search(name)):
            part.left_over.append(name)
        elif name.startswith(classifiers):
            part.classifiers.add(next(own[:-1] for own in classifiers if name.startswith(own)))
        else:
            outside[name] = value
    return outside


def _layout(template: Encoder) -> tuple[set[str], tuple[str, ...]]:
    """The first words of the backbone's own names, unused options included, and the prefixes of its classifiers."""
    backbone = template.backbone
    named = backbone.pretrained_cfg.get("classifier") or ()
    classifiers = [named] if isinstance(named, str) else named
    options = {*dict(backbone.named_children()), *(name for name, value in vars(backbone).items() if value is None)}
    inside = (options - set(map(_top, classifiers))) | set(map(_top, backbone.state_dict()))
    return inside, tuple(f"{name}." for name in classifiers)


def _top(name: str) -> str:
    return name.partition(".")[0]


def _is_counter(name: str) -> bool:
    """BatchNorm's count of batches changes no feature, and older files lack it."""
    return name.endswith("num_batches_tracked")
