"""Read text and TOML files, and validate tables against frozen dataclasses with pydantic."""

import dataclasses
import json
import os
import tomllib
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from udg_bench.errors import UserError, unknown

T = TypeVar("T")
TomlTable = dict[str, Any]

MAX_TEXT_BYTES = 1 << 20
RECIPE_VERSION = 1

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Width = Annotated[int, Field(ge=1, le=16384)]
Depth = Annotated[int, Field(ge=1, le=64)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
OpenUnitInterval = Annotated[float, Field(gt=0, lt=1)]

# The expected type, by the first word of pydantic's error type.
_EXPECTED_TYPES = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "bool": "true or false",
    "string": "text",
    "tuple": "a list",
    "list": "a list",
    "dict": "a table",
    "dataclass": "a table",
}
_BOUNDS = {
    "greater_than": "above",
    "greater_than_equal": "at least",
    "less_than": "below",
    "less_than_equal": "at most",
}


def dotted(sections: Mapping[str, TomlTable]) -> TomlTable:
    """Flatten sections into dotted keys, such as `budget.epochs`."""
    return {f"{section}.{key}": value for section, table in sections.items() for key, value in table.items()}


def read_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            raw = file.read((size or max_bytes) + 1) if size <= max_bytes else b""  # a pipe has no size
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if max(size, len(raw)) > max_bytes:
        raise UserError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
    return raw


def decode_file(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> tuple[str, str]:
    """Return a file's text, with Unix line endings, and its encoding. ASCII and UTF-8 with a BOM count as "utf-8"."""
    import chardet

    raw = read_bytes(path, max_bytes)
    encoding = (chardet.detect(raw, max_bytes=max_bytes)["encoding"] or "").lower()
    try:
        text = raw.decode(encoding)
    except (LookupError, UnicodeError):
        raise UserError(f"{path} is not a text file. Save it as UTF-8.") from None
    text = text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").replace("\r", "\n")
    return text, "utf-8" if encoding in ("ascii", "utf-8-sig") else encoding


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    return decode_file(path, max_bytes)[0]


def read_recipe(path: Path) -> TomlTable:
    """Read a TOML file, and check and remove its `schema_version`."""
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
    """Parse a command-line value as a Boolean, a number, TOML, a comma-separated list or plain text."""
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


def defaults(cls: Any) -> TomlTable:
    """Return the default of each dataclass field that has one."""
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(cls)
        if not (field.default is field.default_factory is dataclasses.MISSING)
    }


def is_scalar(cls: Any, name: str) -> bool:
    """Return whether a dataclass field holds a single number, string or Boolean."""
    hint = _without_none(get_type_hints(cls)[name])
    return hint in (int, float, str, bool) or get_origin(hint) is Literal


@cache
def _adapter(cls: Any) -> Any:
    config = ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)
    return TypeAdapter(tuple[cls], config=config)  # pydantic takes no config for a bare dataclass


def build(cls: type[T], table: Mapping[str, Any], prefix: str = "") -> T:
    """Build a dataclass from a table. Unknown keys, wrong types and values out of range raise `UserError`."""
    hints = get_type_hints(cls)
    given = dict(table)
    for key, value in table.items():
        try:
            json.dumps(value)
        except TypeError:
            raise UserError(f"{prefix}{key} takes plain values: numbers, true, false, text and lists.") from None
        if _without_none(hints.get(key)) is int and isinstance(value, float) and value.is_integer():
            given[key] = int(value)  # such as 1e3
    try:
        # In pydantic's strict mode for JSON, a list passes as a tuple, and neither "3" nor true passes as a number.
        built: T = _adapter(cast("Any", cls)).validate_json(json.dumps([given]), strict=True)[0]
    except ValidationError as error:
        raise _user_error(cls, error.errors()[0], prefix) from None
    return built


def _user_error(cls: Any, detail: Mapping[str, Any], prefix: str) -> Exception:
    """Reword a pydantic error for someone who wrote a recipe or typed `--set`."""
    kind, value, hint, names = detail["type"], detail["input"], cls, list[str]()
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, Exception):  # raised by the dataclass itself
        return cause
    for part in detail["loc"][1:]:
        hint = _without_none(hint)
        if dataclasses.is_dataclass(hint) and kind == "unexpected_keyword_argument" and part not in field_names(hint):
            keys = [prefix + ".".join([*names, name]) for name in (part, *field_names(hint))]
            return unknown("setting", keys[0], keys[1:])
        if get_origin(hint) is tuple and kind == "missing":
            break
        if dataclasses.is_dataclass(hint) or get_origin(hint) is dict:
            names.append(str(part))
            hint = get_args(hint)[1] if get_origin(hint) is dict else get_type_hints(hint).get(part)
    key, hint = prefix + ".".join(names), _without_none(hint)
    if get_origin(hint) is tuple and kind in ("missing", "too_long", "tuple_type") and ... not in get_args(hint):
        return UserError(f"{key} must be a list of {len(get_args(hint))} values, not {value!r}.")
    if kind == "missing":
        return UserError(f"The setting {key} is missing.")
    if kind == "literal_error" and get_origin(hint) is not tuple:
        return unknown(key, str(value), map(str, get_args(hint)))
    if kind in _BOUNDS:
        (bound,) = detail["ctx"].values()
        return UserError(f"{key} must be {_BOUNDS[kind]} {bound:g}, not {value!r}.")
    wanted = _EXPECTED_TYPES.get(kind.partition("_")[0])
    if wanted:
        return UserError(f"{key} must be {wanted}, not {value!r}.")
    return UserError(f"{key or 'A setting'} is invalid: {detail['msg']}.")


def _without_none(hint: Any) -> Any:
    return get_args(hint)[0] if get_args(hint)[1:] == (type(None),) else hint


class Portable:
    """Pickles without its cached properties: a plugin's class cannot be pickled by name, and weights are large."""

    def __getstate__(self) -> dict[str, Any]:
        cached = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}
