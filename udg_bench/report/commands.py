"""The `run` command that gives a row of a table."""

import json
import shlex
from collections.abc import Sequence
from functools import cache
from typing import Any, get_type_hints

from udg_bench.config import lookup
from udg_bench.config.recipes import MethodTable, Sizes
from udg_bench.config.resolve import resolve, with_protocol
from udg_bench.config.schema import TomlTable, build, defaults, dotted, parse_value
from udg_bench.config.settings import Settings
from udg_bench.hashing import plain
from udg_bench.progress import value_text
from udg_bench.report.row_identity import CONTROLS, NAMED_IN_COLUMNS, Result
from udg_bench.store.records import Record

_RECIPE = ("method.", "optimizer.")
# Evaluators import torch, so these defaults are repeated here. A record states any other only where it was changed.
EVALUATOR_DEFAULTS = {
    "linear.c": 0.1,
    "finetune.weight_decay": 0.05,
    "finetune.warmup": 0.1,
    "finetune.min_crop": 0.7,
    "finetune.optimizer": "adamw",
    "finetune.momentum": 0.9,
    "finetune.schedule": "cosine",
    "finetune.layer_decay": 1.0,
    "finetune.jitter": 0.0,
    "finetune.grey": 0.0,
    "finetune.select": "last",
    "finetune.checks": 10,
}
_shipped_methods, _shipped_protocols = cache(lookup.built_in_methods), cache(lookup.protocols)


def is_shipped(method: str) -> bool:
    return method in _shipped_methods()


def weights_file(init: str) -> str | None:
    """The name of the file in a record's `init`, which is `file:NAME@DIGEST`."""
    return init.removeprefix("file:").rpartition("@")[0] if init.startswith("file:") else None


def obstacle(record: Record) -> str:
    """Why no `run` command gives this record's row, if none does."""
    if record.init.startswith(("module:", "features:")):
        return "Its encoder was given to `evaluate`, so no `run` command can compute it."
    today = _shipped_methods()[record.method].table.version if is_shipped(record.method) else record.facts.version
    if today != record.facts.version:
        return f"It is version {record.facts.version} of {record.method}, and this udg-bench runs version {today}."
    return ""


@cache
def _setting_defaults() -> TomlTable:
    return dict(plain(dotted({section: defaults(cls) for section, cls in get_type_hints(Settings).items()})))


@cache
def _preset_chain(name: str) -> list[Any]:
    return lookup.preset_chain(name) if name in lookup.presets() else []


def _today(record: Record, family: str) -> TomlTable:
    """What the preset, the protocol and the method's recipe would set if the command set nothing."""
    recipe = _shipped_methods()[record.method].table if is_shipped(record.method) else MethodTable()
    if record.protocol in _shipped_protocols():
        changes = _shipped_protocols()[record.protocol].presets.get(record.preset)
    else:
        changes = build(Sizes, record.protocol_definition.presets.get(record.preset, {}))
    chain = _preset_chain(record.preset)
    presets = with_protocol(chain, changes) if chain else []
    return dict(plain(dotted(resolve(presets, recipe, family, {}))))


def _departures(result: Result) -> TomlTable:
    """The record's settings that a plain command would not give. A plug-in's recipe is unknown, so all of its are."""
    record = result.record
    pretrains = record.method not in CONTROLS and (is_shipped(record.method) or record.pretraining.steps)
    sections = ["backbone", "budget", "labels", record.evaluator, "method"]
    if pretrains:
        sections.append("optimizer")
    usual = _setting_defaults() | EVALUATOR_DEFAULTS | dotted({"method": record.method_defaults})
    had = {key: value for key, value in (usual | dotted(record.settings)).items() if key.partition(".")[0] in sections}
    # The name of an architecture does not always show which of a recipe's two layers it gets.
    architecture = str(record.encoder.get("architecture"))
    families = [] if architecture.startswith("resnet") else ["vit"]
    if not architecture.startswith(("vit_", "deit")):
        families.append("resnet")
    todays = [usual | _today(record, family) for family in families]

    def departs(key: str) -> bool:
        unknown = not is_shipped(record.method) and key.startswith(_RECIPE)
        # A shipped method's own defaults change only with its version.
        otherwise = had[key] if key.startswith("method.") else None
        return unknown or any(today.get(key, otherwise) != had[key] for today in todays)

    return {key: value for key, value in had.items() if value is not None and key not in result.varied and departs(key)}


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)


def _assigned(value: Any) -> str:
    """Text that would read as a number or a list needs TOML's quotes."""
    return value_text(value) if isinstance(value, str) and value and parse_value(value) == value else _toml(value)


def _percent(fraction: float) -> str:
    number = f"{100 * fraction:.12g}"
    return f"{number}%" if fraction < 0.01 else number


def domain_lists(names: Sequence[str], record: Record) -> list[str]:
    """One list, unless a domain of the data set has a comma in its name. Then each takes an option of its own."""
    if any("," in name for name in (*names, *record.sources, record.target)):
        return list(names)
    return [",".join(names)]


def row_command(result: Result, method: str = "", fractions: Sequence[float] | None = None) -> str:
    """Without its targets and seeds. `method` and `fractions` replace the result's own.

    Records hold no paths, only files' names.
    """
    record, changes = result.record, result.variant | _departures(result)
    changes = {key: value for key, value in changes.items() if not (method and key.startswith(_RECIPE))}
    protocol = record.protocol if record.protocol in _shipped_protocols() else f"{record.protocol}.toml"
    if fractions is None:
        fractions = [record.label_fraction] if record.label_fraction else []
    backbone, init = (changes.pop(key, None) for key in NAMED_IN_COLUMNS)
    if record.at_own_size:
        changes.pop("backbone.image_size", None)
    elif (backbone or init) and record.init != "scratch" and "backbone.image_size" not in result.varied:
        changes["backbone.image_size"] = record.settings["backbone"]["image_size"]  # or they would run at their own
    options = [
        ("method", method or record.method),
        ("name", not method and record.name),
        ("protocol", protocol),
        ("preset", record.preset),
        ("backbone", backbone and record.backbone),
        ("init", init and (weights_file(record.init) or record.init)),
        *(("sources", record.sources_chosen and text) for text in domain_lists(record.sources, record)),
        ("pretrain-data", record.pretrain_data and record.pretrain_data.name),
        *(("set", f"{key}={_assigned(value)}") for key, value in changes.items()),
        ("score-at", record.progress < 100 and record.progress),
        ("tune", record.tuning and record.tuning.trials),
        ("select", record.tuning and record.tuning.rule),
        ("evaluator", record.evaluator),
        ("fractions", ",".join(map(_percent, fractions))),
        ("shots", record.shots),
        ("labels", record.label_list and record.label_list.name),
    ]
    words = [word for option, value in options if value for word in (f"--{option}", str(value))]
    if record.n_skipped:
        words.append("--skip-unreadable")
    if record.target_seen:
        words.append("--allow-seen-target")
    return shlex.join(["udg-bench", "run", *words])
