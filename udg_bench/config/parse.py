"""Parse option values, from the command line or from Python."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from udg_bench.config.schema import parse_value
from udg_bench.errors import UserError

MAX_SEED = 2**31 - 1
MAX_SHOTS = 1_000_000
Several = str | int | float | Iterable[Any] | None


def names(value: Several, what: str) -> tuple[str, ...]:
    """Split comma-separated strings into unique names."""
    parts = (part.strip() for text in domains(value, what) for part in text.split(","))
    return tuple(dict.fromkeys(part for part in parts if part))


def domains(value: Several, what: str) -> tuple[str, ...]:
    """Keep each string whole: a domain name may contain a comma, so it is split once the names are known."""
    if value is None:
        return ()
    found = tuple(text.strip() for text in literals(value) if text.replace(",", "").strip())
    if not found:
        raise UserError(f"The list of {what} is empty.")
    return found


def devices(value: Several) -> tuple[str, ...]:
    """Split a list of devices, keeping repeats such as cpu,cpu."""
    return tuple(name.strip() for text in domains(value, "devices") for name in text.split(",") if name.strip())


def literals(value: Several) -> tuple[str, ...]:
    """Return each value as text, without splitting or stripping it."""
    return tuple(map(str, value if isinstance(value, Iterable) and not isinstance(value, str) else [value]))


def files(value: str | Path | Iterable[str | Path]) -> tuple[str | Path, ...]:
    return (value,) if isinstance(value, str | Path) else tuple(value)


def _whole_numbers(value: Several, what: str, allowed: range, rule: str, example: str) -> tuple[int, ...]:
    texts = names(value, what)
    for text in texts:
        if not text.isdecimal() or len(text) > 10 or int(text) not in allowed:
            raise UserError(f"{rule}, not {text!r}. Example: {example}.")
    return tuple(dict.fromkeys(map(int, texts)))


def seeds(value: Several) -> tuple[int, ...]:
    rule = f"A seed is a whole number from 0 to {MAX_SEED}"
    return _whole_numbers(value, "seeds", range(MAX_SEED + 1), rule, "--seeds 0,1,2")


def shots(value: Several) -> tuple[int, ...]:
    rule = f"Shots are whole numbers from 1 to {MAX_SHOTS:,}"
    return _whole_numbers(value, "shots", range(1, MAX_SHOTS + 1), rule, "--shots 1,3")


def marks(value: Several) -> tuple[int, ...]:
    """Parse `--score-at`, dropping 100, which is always scored."""
    texts = [text.removesuffix("%") for text in names(value, "percentages for --score-at")]
    rule = "--score-at takes whole percentages from 1 to 100"
    found = _whole_numbers(texts, "percentages for --score-at", range(1, 101), rule, "--score-at 25,50")
    return tuple(sorted(set(found) - {100}))


def percents(value: Several) -> tuple[float, ...]:
    found = []
    for text in names(value, "fractions"):
        try:
            percent = float(text.removesuffix("%"))
        except ValueError:
            percent = math.nan
        if not 0 < percent <= 100:
            raise UserError(f"A label fraction is a percentage above 0 and at most 100, not {text!r}.")
        if percent < 1 and not text.endswith("%"):
            raise UserError(f"Fractions are in percent, so {text} is ambiguous. Write {100 * percent:g}% or {text}%.")
        found.append(percent)
    return tuple(found)


def overrides(
    given: Mapping[str, Any] | Iterable[str], option: str = "--set", example: str = "budget.epochs=20"
) -> dict[str, Any]:
    """Parse `key=value` strings, or copy a mapping."""
    if isinstance(given, Mapping):
        return dict(given)
    found: dict[str, Any] = {}
    for assignment in [given] if isinstance(given, str) else given:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise UserError(f"{option} takes key=value, such as {option} {example}, not {assignment!r}.")
        value = parse_value(text)
        if found.setdefault(key, value) is not value and found[key] != value:
            raise UserError(f"{option} gives {key} two values: {found[key]!r} and {value!r}.")
    return found


def sbatch(given: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    """Parse `--slurm` into submitit's parameters."""
    options = {}
    for name, value in overrides(given, "--slurm", "time=600").items():
        key = name.replace("-", "_")
        is_count = key in ("time", "nodes", "ntasks_per_node", "signal_delay_s", "array_parallelism")
        if is_count and (type(value) is not int or value < 1):
            unit = " of minutes" if key == "time" else ""
            raise UserError(f"--slurm {key} takes a whole number{unit}, not {value!r}.")
        if isinstance(value, list):
            value = ",".join(map(str, value))
        options[key] = [str(value)] if key in ("setup", "teardown") else value
    return options
