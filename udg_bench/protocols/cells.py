"""A cell of a results table: its domains, label budget and evaluator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from udg_bench.data.names import canonical
from udg_bench.errors import unknown


@dataclass(frozen=True)
class Amount:
    """A label budget: a fraction, a number of shots, or with neither, the images that a file lists."""

    fraction: float | None = None
    shots: int | None = None  # per class and labeled domain

    def __str__(self) -> str:
        if self.shots:
            return "1 shot" if self.shots == 1 else f"{self.shots} shots"
        return f"{100 * self.fraction:g}%" if self.fraction else "the listed labels"


@dataclass(frozen=True)
class Cell:
    sources: tuple[str, ...]  # domains for pretraining
    labelled: tuple[str, ...]  # domains that supply labels
    target: str
    test_splits: tuple[str, ...]  # the target's splits; empty for the development slice
    amount: Amount
    evaluator: str
    is_held_out: bool = True  # whether the test set is excluded from pretraining


def chosen(what: str, texts: Iterable[str], known: Sequence[str]) -> tuple[str, ...]:
    """Parse comma-separated names, and return them in the order of `known`.

    A known name may itself contain commas, in which case the longest match is taken.
    """
    wanted = set()
    for text in texts:
        pieces = text.split(",")
        while pieces:
            prefixes = [",".join(pieces[:count]).strip() for count in range(len(pieces), 0, -1)]
            spellings = [spelling for prefix in prefixes for spelling in (prefix, canonical(prefix))]
            name = next((spelling for spelling in spellings if spelling in known), canonical(pieces[0]))
            if name and name not in known:
                raise unknown(what, name, known)
            wanted.add(name)
            del pieces[: name.count(",") + 1]
    return tuple(name for name in known if name in wanted)
