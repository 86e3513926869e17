"""What a user asks for, checked as far as it can be without torch."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from udg_bench.config import parse_value
from udg_bench.errors import UserError

MAX_SEED = 2**31 - 1
Several = str | int | float | Iterable[Any] | None


@dataclass(frozen=True)
class Request:
    methods: tuple[str, ...]
    protocol: str
    preset: str | None = None
    seeds: tuple[int, ...] = (0,)
    targets: tuple[str, ...] = ()
    percents: tuple[float, ...] = ()
    evaluator: str | None = None
    backbone: str | None = None
    init: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    data: str | Path | None = None
    cache: str | Path | None = None
    results: str | Path | None = None
    plugins: tuple[str | Path, ...] = ()
    device: str = "auto"
    skip_unreadable: bool = False
    missing: bool = False
    accept_old_code: bool = False
    dry_run: bool = False


def names(value: Several, what: str) -> tuple[str, ...]:
    """A comma-separated text or a collection, without repeats."""
    if value is None:
        return ()
    parts = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    found = tuple(dict.fromkeys(filter(None, (str(part).strip() for part in parts))))
    if not found:
        raise UserError(f"The list of {what} is empty.")
    return found


def seeds(value: Several) -> tuple[int, ...]:
    given = names(value, "seeds") or ("0",)
    for text in given:
        if not text.isdecimal() or len(text) > 10 or int(text) > MAX_SEED:
            raise UserError(f"A seed is a whole number from 0 to {MAX_SEED}, not {text!r}. Example: --seeds 0,1,2.")
    return tuple(dict.fromkeys(map(int, given)))


def percents(value: Several) -> tuple[float, ...]:
    found = []
    for text in names(value, "fractions"):
        try:
            percent = float(text.removesuffix("%"))
        except ValueError:
            percent = math.nan
        if not 0 < percent <= 100:
            raise UserError(f"A label fraction is a percentage above 0 and at most 100, not {text!r}.")
        found.append(percent)
    return tuple(found)


def overrides(assignments: Iterable[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise UserError(f"--set takes key=value, such as --set budget.epochs=20, not {assignment!r}.")
        if found.setdefault(key, value := parse_value(text)) is not value and found[key] != value:
            raise UserError(f"--set gives {key} two values: {found[key]!r} and {value!r}.")
    return found
