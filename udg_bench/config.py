"""Strict conversion of TOML tables into frozen dataclasses."""

import codecs
import dataclasses
import math
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from udg_bench.errors import UserError, unknown

T = TypeVar("T")
Table = dict[str, Any]

MAX_TEXT_BYTES = 1 << 20
RECIPE_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Range:
    """Bounds of a setting, as in `Annotated[float, Range(0, 1)]`. `strict` excludes both ends."""

    low: float
    high: float = math.inf
    strict: bool = False

    def __contains__(self, value: float) -> bool:
        return self.low < value < self.high if self.strict else self.low <= value <= self.high

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"above {self.low:g}" if self.strict else f"at least {self.low:g}"
        return f"{'strictly ' if self.strict else ''}between {self.low:g} and {self.high:g}"


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Width = Annotated[int, Range(1, 16384)]
Depth = Annotated[int, Range(1, 64)]
Positive = Annotated[float, Range(0, strict=True)]
Weight = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
Proper = Annotated[float, Range(0, 1, strict=True)]

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def dotted(sections: Mapping[str, Table]) -> Table:
    """Settings by their full keys, such as `budget.epochs`."""
    return {f"{section}.{key}": value for section, table in sections.items() for key, value in table.items()}


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """A text file, whichever encoding and line ends its editor chose."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            raw = file.read((size or max_bytes) + 1) if size <= max_bytes else b""  # a pipe has no size
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if max(size, len(raw)) > max_bytes:
        raise UserError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_recipe(path: Path) -> Table:
    """A method, protocol or preset file, with its format version checked and removed."""
    try:
        table = tomllib.loads(read_text(path).replace("\N{NO-BREAK SPACE}", " "))  # pasted from a web page
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    version = table.pop("schema_version", 1)
    if str(version) != str(RECIPE_VERSION):
        raise UserError(
            f"{path} has schema_version {version!r}; this udg-bench reads version {RECIPE_VERSION}. Upgrade udg-bench."
        )
    return table


def parse_value(text: str) -> Any:
    """A command-line value: TOML where it parses, else a number or plain text."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (int, float, lambda value: tomllib.loads(f"value = {value}")["value"]):
        try:
            return parse(text)
        except ValueError:
            continue
    return [parse_value(part) for part in text.strip("()[]").split(",")] if "," in text else text


def field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def build(cls: type[T], table: Mapping[str, Any], prefix: str = "") -> T:
    """An instance of a dataclass. Unknown keys, wrong types and values out of range are errors."""
    shape: Any = cls
    names = field_names(cls)
    for key in table:
        if key not in names:
            raise unknown("setting", prefix + key, [prefix + name for name in names])
    for field in dataclasses.fields(shape):
        if field.name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"The setting {prefix}{field.name} is missing.")
    hints = get_type_hints(cls, include_extras=True)
    return cls(**{key: _convert(hints[key], value, prefix + key) for key, value in table.items()})


def _convert(hint: Any, value: Any, key: str) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        value = _convert(args[0], value, key)
        for bounds in args[1:]:
            if isinstance(bounds, Range) and value not in bounds:
                raise UserError(f"{key} must be {bounds}, not {value!r}.")
        return value
    if origin is Literal:
        if value not in args:
            raise unknown(key, str(value), map(str, args))
        return value
    if origin is tuple:
        any_length = args[-1] is Ellipsis
        if not isinstance(value, list | tuple) or not (any_length or len(value) == len(args)):
            raise UserError(f"{key} must be a list{'' if any_length else f' of {len(args)} values'}, not {value!r}.")
        return tuple(_convert(args[0 if any_length else i], item, key) for i, item in enumerate(value))
    if origin is dict or (isinstance(hint, type) and dataclasses.is_dataclass(hint)):
        if not isinstance(value, Mapping):
            raise UserError(f"{key} must be a table, not {value!r}.")
        if origin is dict:
            return {name: _convert(args[1], item, f"{key}.{name}") for name, item in value.items()}
        return build(hint, value, f"{key}.")
    if type(None) in args:
        kinds = [kind for kind in args if kind is not type(None)]
        return None if value is None else _convert(kinds[0] if len(kinds) == 1 else Any, value, key)
    if hint in _KINDS:
        if hint is float and type(value) is int and abs(value) < 1e300:
            value = float(value)
        elif hint is int and type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not hint or (hint is float and not math.isfinite(value)):
            raise UserError(f"{key} must be {_KINDS[hint]}, not {value!r}.")
    return value
