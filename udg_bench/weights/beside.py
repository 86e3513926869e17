"""Accounting for the tensors that lie beside a backbone.

Heads, decoders, queues and the state of a training change no feature, and are left. Anything else might.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from udg_bench.weights.parts import Part

_LEFT = re.compile(
    r"\b(\w*heads?|fc|\w*classifiers?|linear|pooler|pre logits|aux logits|proj|project(ors?|ions?)|predict(ors?|ions?)"
    r"|prototypes?|\w*decoders?|discriminator|text model|mask token|logit (scale|bias)"
    r"|queues?|bank|cent(er|re)|loss|criterion"
    r"|opt|optim|optimi[sz]ers?|schedulers?|scaler|rng|callbacks|loops)\b"
)
# Either of these outweighs a word above: the first in a tensor's first name, and the second anywhere in its path.
_BEFORE_THE_BACKBONE = re.compile(r"\b(in|input|pixel|patch|stem|norm|normali[sz]\w*|mean|std|token proj)\b")
_CHANGES_THE_BACKBONE = re.compile(r"\b(lora|adapt[eo]rs?|prompts?|ema|swa|shadow|averaged)\b")
_WRAPPERS = ("module", "_orig_mod")


@dataclass(frozen=True)
class Beside:
    left: list[str]  # the first names of what changes no feature
    unknown: list[str]


def beside_parts(stored: Mapping[str, Tensor], parts: Sequence[Part]) -> Beside:
    """`parts` are the backbone, its copies and the networks that a convention ranks below it."""
    inside = {name for part in parts for name in part.taken}
    paths = [_steps(part.prefix) for part in parts]
    others = {name: _steps(name) for name in stored if name not in inside}
    # A head's name counts from where its path leaves a backbone's, as `head` in `teacher/head.mlp.0.weight`.
    remainders = {name: [_after(path, steps) for path in paths] for name, steps in others.items()}
    left: dict[str, str] = {}
    for name, candidates in remainders.items():
        for steps in candidates:
            if _is_left(steps) or (stored[name].numel() == 1 and not _is_suspect(steps)):  # such as an epoch
                left.setdefault(name, steps[0])
    # DomainBed keeps its classifier under two names.
    heads = [stored[name] for name in left if stored[name].numel() > 1]
    unknown = [name for name in others if name not in left and not _is_among(stored[name], heads)]
    return Beside(sorted(set(left.values())), sorted({min(remainders[name], key=len)[0] for name in unknown}))


def beside_names(names: Iterable[str]) -> Beside:
    """Of tensors that a library did not load, by their names from the top."""
    paths = [_steps(name) for name in names]
    left = [steps for steps in paths if _is_left(steps) or steps[-1] == "mask_token"]
    return Beside(sorted({steps[0] for steps in left}), sorted({steps[0] for steps in paths if steps not in left}))


def few(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _steps(path: str) -> list[str]:
    return [step for step in re.split(r"[./]", path) if step and step not in _WRAPPERS]


def _after(path: list[str], steps: list[str]) -> list[str]:
    shared = 0
    while shared < min(len(path), len(steps) - 1) and path[shared] == steps[shared]:
        shared += 1
    return steps[shared:] or [""]


def _words(*names: str) -> str:
    return " ".join(word.lower() for name in names for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))


def _is_suspect(steps: list[str]) -> bool:
    first = _words(steps[0])
    feeds_it = _BEFORE_THE_BACKBONE.search(first) and not first.startswith(("decoder", "head"))
    return bool(feeds_it or _CHANGES_THE_BACKBONE.search(_words(*steps).replace("lo ra", "lora")))


def _is_left(steps: list[str]) -> bool:
    return bool(_LEFT.search(_words(steps[0]))) and not _is_suspect(steps)


def _is_among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return bool(tensor.any()) and any(other.dtype == tensor.dtype and torch.equal(other, tensor) for other in others)
