"""The scores that rows lack, and the `run` commands that compute them."""

import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from udg_bench.report.commands import domain_lists, obstacle, row_command
from udg_bench.report.row_identity import Result, grouped


@dataclass(frozen=True)
class Hole:
    """What a row lacks at one amount of labels."""

    like: Result  # a result with the row's settings
    targets: Sequence[str]
    seeds: Collection[int]
    results: str  # the folder, if not the default one
    missing: bool  # whether the command may skip cells that have a record
    method: str = ""  # if not that of `like`

    def command(self, fractions: Sequence[float]) -> str:
        words = [word for text in domain_lists(self.targets, self.like.record) for word in ("--targets", text)]
        words += ["--seeds", ",".join(map(str, sorted(self.seeds)))]
        if self.results:
            words += ["--results", self.results]
        if self.missing:
            words.append("--missing")
        return f"{row_command(self.like, self.method, fractions)} {shlex.join(words)}"


def fill_commands(holes: Iterable[Hole]) -> list[str]:
    """Holes that differ only in their fraction of labels share a command."""
    fillable = [hole for hole in holes if not obstacle(hole.like.record)]
    commands = []
    for alike in grouped(fillable, lambda hole: hole.command(fractions=[])):
        fractions = {hole.like.record.label_fraction for hole in alike if hole.like.record.label_fraction}
        commands.append(alike[0].command(sorted(fractions)))
    return commands
