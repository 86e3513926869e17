"""The `run` command that reproduces a table row, from the options that its records store."""

import json
import shlex
from collections.abc import Sequence
from functools import cache
from typing import Any

from udg_bench.config import lookup
from udg_bench.config.recipes import Sizes
from udg_bench.config.resolve import resolve, with_protocol
from udg_bench.config.schema import TomlTable, build, dotted, parse_value
from udg_bench.config.settings import COLUMN_KEYS, RECIPE_PREFIXES
from udg_bench.hashing import plain
from udg_bench.progress import value_text
from udg_bench.report.row_identity import CONTROLS, Result
from udg_bench.store.migrations import recorded_options
from udg_bench.store.records import Record

_methods, _protocols, _presets = cache(lookup.built_in_methods), cache(lookup.protocols), cache(lookup.presets)
_preset_chain = cache(lookup.preset_chain)


def weights_file(init: str) -> str | None:
    """Return the file name in a record's `init`, which has the form `file:NAME@DIGEST`."""
    return init.removeprefix("file:").rpartition("@")[0] if init.startswith("file:") else None


def obstacle(record: Record) -> str:
    """Return why no `run` command can reproduce a record, or an empty string."""
    if record.init.startswith(("module:", "features:")):
        return "Its encoder was given to `evaluate`, so no `run` command can compute it."
    if record.preset not in _presets():
        return f"The preset {record.preset} no longer exists, but `udg-bench rerun` repeats this record."
    if record.method not in _methods():
        return ""
    current = _methods()[record.method].table.version_at(record.settings.get("optimizer", {}).get("heads_first", 0))
    if current != record.facts.version:
        return f"It is version {record.facts.version} of {record.method}, and this udg-bench runs version {current}."
    return ""


def current_defaults(record: Record) -> TomlTable:
    """Return the settings that a record's preset, protocol and built-in recipe give today."""
    if record.preset not in _presets():
        return {}
    if record.protocol in _protocols():
        changes = _protocols()[record.protocol].presets.get(record.preset)
    else:
        changes = build(Sizes, record.protocol_definition.presets.get(record.preset, {}))
    recipe = _methods()[record.method].table if record.method in _methods() else None
    family = "resnet" if str(record.encoder.get("architecture")).startswith("resnet") else "vit"
    return dict(plain(dotted(resolve(with_protocol(_preset_chain(record.preset), changes), recipe, family, {}))))


def _differences_from_defaults(record: Record) -> TomlTable:
    """Return the settings of a record that differ from today's defaults, which may have changed since it was made."""
    sections = ["backbone", "budget", "labels", record.evaluator]
    if record.method in _methods() and record.method not in CONTROLS:
        sections += ["method", "optimizer"]
    settings = dotted({section: record.settings.get(section, {}) for section in sections})
    if record.at_own_size:
        del settings["backbone.image_size"]
    defaults = current_defaults(record)
    return {key: value for key, value in settings.items() if value is not None and defaults.get(key, value) != value}


def has_former_size(record: Record) -> bool:
    """Return whether a record has the image size that its preset had in an earlier release."""
    changed = _differences_from_defaults(record).keys() - record.variant.keys()
    return "backbone.image_size" in changed and changed.isdisjoint(COLUMN_KEYS)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)


def _set_value(value: Any) -> str:
    """Format a value for `--set`. Text that would parse as a number or a list needs TOML's quotes."""
    return value_text(value) if isinstance(value, str) and value and parse_value(value) == value else _toml(value)


def _percent(fraction: float) -> str:
    number = f"{100 * fraction:.12g}"
    return f"{number}%" if fraction < 0.01 else number


def domain_lists(names: Sequence[str], record: Record) -> list[str]:
    """Return the values of `--targets` or `--sources`: one list, or one name each if any domain has a comma."""
    if any("," in name for name in (*names, *record.sources, record.target)):
        return list(names)
    return [",".join(names)]


def row_options(result: Result, method: str = "", fractions: Sequence[float] | None = None) -> dict[str, Any]:
    """Return a row's options by flag, without targets and seeds. `method` and `fractions` replace the result's own."""
    record = result.record
    options = recorded_options(record)
    overrides = _differences_from_defaults(record) | options.pop("set", {})
    backbone, init = (overrides.pop(key, None) for key in COLUMN_KEYS)
    if (backbone or init) and record.init != "scratch" and not record.at_own_size:
        overrides["backbone.image_size"] = record.settings["backbone"]["image_size"]  # or they would run at their own
    overrides = {
        k: v for k, v in overrides.items() if k not in result.varied and not (method and k.startswith(RECIPE_PREFIXES))
    }
    if fractions is None:
        fractions = [record.label_fraction] if record.label_fraction else []
    return {
        "method": method or record.method,
        "name": not method and record.name,
        "protocol": record.protocol if record.protocol in _protocols() else f"{record.protocol}.toml",
        "preset": record.preset,
        "backbone": backbone and "backbone.name" not in result.varied and record.backbone,
        "init": init and "backbone.init" not in result.varied and (weights_file(record.init) or record.init),
        "sources": record.sources_chosen and domain_lists(record.sources, record),
        "pretrain-data": record.pretrain_data and record.pretrain_data.name,
        "set": [f"{key}={_set_value(value)}" for key, value in overrides.items()],
        "score-at": record.progress < 100 and record.progress,
        "tune": record.tuning and record.tuning.trials,
        "select": record.tuning and record.tuning.rule,
        "evaluator": record.evaluator,
        "fractions": ",".join(map(_percent, fractions)),
        "shots": record.shots,
        **options,
    }


def format_command(command: str, options: dict[str, Any]) -> str:
    """Join options into a shell command. A list repeats its flag, True is a switch, and a false value is left out."""
    words = ["udg-bench", command]
    for flag, value in options.items():
        for item in value if isinstance(value, list) else [value] if value else []:
            words += [f"--{flag}"] if item is True else [f"--{flag}", str(item)]
    return shlex.join(words)


def row_command(result: Result, method: str = "", fractions: Sequence[float] | None = None) -> str:
    return format_command("run", row_options(result, method, fractions))
