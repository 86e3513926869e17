"""A cell of a protocol: its domains, its amount of labels and its evaluator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from udg_bench.data.names import canonical
from udg_bench.errors import unknown


@dataclass(frozen=True)
class Amount:
    """How many labels a classifier gets. With neither field, they are those that a file lists."""

    fraction: float | None = None
    shots: int | None = None  # for each class and labelled domain

    def __str__(self) -> str:
        if self.shots:
            return "1 shot" if self.shots == 1 else f"{self.shots} shots"
        return f"{100 * self.fraction:g}%" if self.fraction else "the listed labels"


@dataclass(frozen=True)
class Cell:
    sources: tuple[str, ...]  # what pretraining sees
    labelled: tuple[str, ...]  # whose labels the classifier may use
    target: str
    test_splits: tuple[str, ...]  # of the target; none for the development slice
    amount: Amount
    evaluator: str
    is_held_out: bool = True  # whether pretraining is kept from the scored images


def chosen(what: str, texts: Iterable[str], known: Sequence[str]) -> tuple[str, ...]:
    """In the data set's order, so that the order of a list changes nothing.

    A text may list several names with commas. Where a name holds a comma itself, the longest that fits is meant.
    """
    wanted = set()
    for text in texts:
        pieces = text.split(",")
        while pieces:
            runs = (canonical(",".join(pieces[:count])) for count in range(len(pieces), 0, -1))
            name = next((run for run in runs if run in known), canonical(pieces[0]))
            if name and name not in known:
                raise unknown(what, name, known)
            wanted.add(name)
            del pieces[: name.count(",") + 1]
    return tuple(name for name in known if name in wanted)
