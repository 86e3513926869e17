"""How long work tells a user what it is doing. This base class is silent.

Short phrases for the terminal.
"""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

UPPER_BOUND = "an upper bound"
_UNSHOWABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def enumerated(names: Sequence[str], most: int = 5) -> str:
    """Such as `a, b and c`."""
    *first, last = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return f"{', '.join(first)} and {last}" if first else last


def duration(seconds: float) -> str:
    for unit, length, limit in (("s", 1, 90), ("min", 60, 90), ("h", 3600, 48)):
        if seconds / length < limit:
            return f"{max(seconds / length, 1):.{int(unit == 'h')}f} {unit}"
    return f"{seconds / 86400:,.0f} days"


def work(tflop: float) -> str:
    """To three digits."""
    rounded = float(f"{tflop:.3g}")
    return f"{rounded:,.0f} TFLOP" if rounded >= 100 else f"{rounded:g} TFLOP"


def size_text(size: int) -> str:
    for unit, length in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= length:
            return f"{size / length:,.1f} {unit}"
    return f"{size} B"


def one_line(text: str) -> str:
    """Without line breaks, terminal escapes, marks that reverse the text, and bytes that were no characters."""
    return _UNSHOWABLE.sub(" ", text)


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def row_name(method: str, variant: Mapping[str, Any]) -> str:
    """The method, with the overrides that make it a variant."""
    changes = ", ".join(f"{key}={value_text(value)}" for key, value in variant.items())
    return method + (f" [{changes}]" if changes else "")


def tuned(rule: str, trials: int) -> str:
    """What follows the name of a row whose settings a search chose."""
    text = f"tuned ({rule}, {plural(trials, 'trial')})"
    return f"{text}, {UPPER_BOUND}" if rule == "oracle" else text


if TYPE_CHECKING:
    from udg_bench.store.records import Planned, Record

# Called with the amount done so far and a remark, such as the loss.
Advance = Callable[[int, str], None]
RESUMED = "resumed"  # the remark for what an earlier run had done


@dataclass(frozen=True)
class Stretch:
    """One training, as it was estimated."""

    task: str  # its title in the progress
    kind: Hashable  # trainings of one kind are equally fast
    steps: int
    step_seconds: float


class Progress:
    def note(self, message: str) -> None:
        """Something worth knowing."""

    def warn(self, message: str) -> None:
        """Something that may make a result differ from what the user expects."""

    def expect(self, trainings: Sequence[Stretch], other: float, jobs: int = 1) -> None:
        """What the run is estimated to take: its trainings and the seconds of all else, so many `jobs` at once."""

    def scored(self, records: Sequence["Record"], planned: Sequence["Planned"]) -> None:
        """A part of the run's table is complete, and others are still to come."""

    @contextmanager
    def task(self, title: str, total: int, quiet: bool = False) -> Iterator[Advance]:
        """A piece of work of a known size. A `quiet` one leaves no line behind."""
        yield lambda done, remark: None
