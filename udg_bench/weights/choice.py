"""Choosing among the parts of a checkpoint that fit the backbone."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from udg_bench.errors import UserError, listing
from udg_bench.weights.beside import beside_parts, few
from udg_bench.weights.metadata import Question
from udg_bench.weights.parts import Part

# Words in the path of the part that wins (none: any other part), words in that of the part that loses, and why.
_CONVENTIONS: tuple[tuple[set[str], set[str], str], ...] = (
    ({"teacher"}, {"student"}, "DINO scores the teacher"),
    ({"q", "query", "encoder", "backbone"}, {"k", "key"}, "MoCo scores the query encoder"),
    (set(), {"momentum"}, "a momentum copy is not scored"),
    ({"online"}, {"target"}, "BYOL scores the online network"),
)
Network = list[Part]  # one network is often saved under several names


@dataclass(frozen=True)
class Choice:
    part: Part  # where there are questions, one of those that the user may choose
    reason: str = ""
    left_aside: list[str] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)


def choose(stored: Mapping[str, Tensor], fitting: list[Part], source: str, asked: str | None) -> Choice:
    """Among the parts of `stored` that fit. `asked` is what followed the # of `--init`: the rest is then ignored."""
    networks = _networks(fitting if asked is None else _named(fitting, source, asked))
    reasons = [next(filter(None, (_beats(rival, network) for rival in networks)), "") for network in networks]
    unbeaten = [network[0] for network, reason in zip(networks, reasons, strict=True) if not reason]
    if len(unbeaten) != 1:
        text = f"Which of {len(networks)} different networks is meant, in place of your --init:"
        return Choice(networks[0][0], questions=[Question(text, [option(source, own[0].path) for own in networks])])

    (part,) = unbeaten
    if asked is not None:
        return Choice(part, "as --init asks; the rest of the file is ignored")
    beside = beside_parts(stored, [copy for network in networks for copy in network])
    if beside.unknown:
        return Choice(part, questions=[ignoring(beside.unknown, source, part.path)])
    left_aside = sorted({*beside.left, *part.classifiers})
    others = ", ".join(network[0].path for network in networks if network[0] is not part)
    return Choice(part, f"not {others}, since {next(filter(None, reasons))}" if others else "", left_aside)


def ignoring(unknown: list[str], source: str, path: str) -> Question:
    text = (
        f"Beside the backbone are tensors under {few(unknown)}. If the features depend on them, give your module to "
        "udg_bench.evaluate. To ignore them, give in place of your --init:"
    )
    return Question(text, [option(source, path)])


def option(source: str, path: str) -> str:
    return f"--init {shlex.quote(f'{source}#{path}')}"


def _networks(parts: list[Part]) -> list[Network]:
    networks: list[Network] = []
    for part in parts:
        same = next((copies for copies in networks if _equal(copies[0], part)), None)
        if same:
            same.append(part)
        else:
            networks.append([part])
    return networks


def _named(parts: list[Part], source: str, asked: str) -> list[Part]:
    """By the whole path, or by some of its steps: `student` names `student/module.backbone`."""

    def steps(path: str) -> str:
        return "." + path.replace("/", ".").strip(".") + "."

    exact = [part for part in parts if part.path == asked] or [p for p in parts if steps(p.path) == steps(asked)]
    named = exact or [part for part in parts if steps(asked) in steps(part.path)]
    if not named:
        options = [option(source, part.path) for part in parts]
        raise UserError(f"No part {asked!r} of {source} fits the backbone. These do:{listing(options)}")
    return named


def _equal(one: Part, other: Part) -> bool:
    return one.tensors.keys() == other.tensors.keys() and all(
        torch.equal(value.float(), other.tensors[name].float()) for name, value in one.tensors.items()
    )


def _beats(winner: Network, loser: Network) -> str:
    """The convention that prefers one network to the other, if there is one."""
    won, lost = ({part.prefix.rpartition("/")[0] for part in parts} for parts in (winner, loser))
    if any(container.endswith("state_dict") and f"{container}_ema" in won - lost for container in lost):
        return "timm scores the averaged weights"
    ours, theirs = (
        {word for part in parts for word in re.findall(r"[a-z]+", part.path.lower())} for parts in (winner, loser)
    )
    for winning, losing, reason in _CONVENTIONS:
        if losing & (theirs - ours) and (not winning or winning & ours):
            return reason
    return ""
