"""The interface through which long work reports its progress, and the formatting of numbers and names."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from udg_bench.store.records import Planned, Record

Advance = Callable[[int, str], None]  # takes the amount done so far, and a remark such as the loss
RESUMED = "resumed"  # the remark for work that an earlier run did
UPPER_BOUND = "an upper bound"
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Progress:
    """Receives messages and progress. This base class is silent."""

    def note(self, message: str) -> None:
        """Report information."""

    def warn(self, message: str) -> None:
        """Report something that may make a result differ from what the user expects."""

    def scored(self, records: Sequence["Record"], planned: Sequence["Planned"]) -> None:
        """Report a finished part of the run's table, while other parts are still running."""

    @contextmanager
    def task(self, title: str, total: int, quiet: bool = False) -> Iterator[Advance]:
        """Track a task of known size. A `quiet` task leaves no line behind."""
        yield lambda done, remark: None


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def join_names(names: Sequence[str], most: int = 5) -> str:
    """Join names as in `a, b and c`."""
    *first, last = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return f"{', '.join(first)} and {last}" if first else last


def format_duration(seconds: float) -> str:
    for unit, length, limit in (("s", 1, 90), ("min", 60, 90), ("h", 3600, 48)):
        if seconds / length < limit:
            return f"{max(seconds / length, 1):.{int(unit == 'h')}f} {unit}"
    return f"{seconds / 86400:,.0f} days"


def format_tflop(tflop: float) -> str:
    rounded = float(f"{tflop:.3g}")
    return f"{rounded:,.0f} TFLOP" if rounded >= 100 else f"{rounded:g} TFLOP"


def format_size(size: int) -> str:
    for unit, length in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= length:
            return f"{size / length:,.1f} {unit}"
    return f"{size} B"


def one_line(text: str) -> str:
    """Replace line breaks, terminal escapes, bidirectional overrides and undecodable bytes with spaces."""
    return _UNPRINTABLE.sub(" ", text)


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def row_name(method: str, variant: Mapping[str, Any]) -> str:
    """Return a method's name with the overrides that make it a variant."""
    changes = ", ".join(f"{key}={value_text(value)}" for key, value in variant.items())
    return method + (f" [{changes}]" if changes else "")


def tuned(rule: str, trials: int) -> str:
    """Return the phrase that follows the name of a tuned row."""
    text = f"tuned ({rule}, {plural(trials, 'trial')})"
    return f"{text}, {UPPER_BOUND}" if rule == "oracle" else text
