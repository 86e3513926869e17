"""Layering the settings: the preset, then the method's recipe, then the user's overrides."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_type_hints

from udg_bench.config import Table, build, field_names
from udg_bench.errors import UserError, unknown
from udg_bench.hashing import plain
from udg_bench.methods.base import Method
from udg_bench.methods.no_pretrain import NoPretrain
from udg_bench.plugins import load_class, located
from udg_bench.recipes import Layer, MethodRecipe, Preset
from udg_bench.runner.code import method_code
from udg_bench.settings import Backbone, Settings

SECTIONS = {name: field_names(cls) for name, cls in get_type_hints(Settings).items()}
_EXCLUSIVE = {"epochs", "steps"}  # of the budget


@dataclass(frozen=True)
class Row:
    """A method with every setting decided: one row of a table."""

    recipe: MethodRecipe
    cls: type[Method]
    config: Any
    settings: Settings
    variant: dict[str, Any]
    code: str  # the digest of its source

    @property
    def pretrains(self) -> bool:
        return pretrains(self.cls)

    @property
    def is_built_in(self) -> bool:
        """Its class, whichever recipe names it."""
        return self.cls.__module__.startswith("udg_bench.")


def pretrains(cls: type[Method]) -> bool:
    return cls.pretrain is not NoPretrain.pretrain or cls.build is not Method.build


def method_class(recipe: MethodRecipe) -> type[Method]:
    cls = load_class(recipe)
    if not (isinstance(cls, type) and issubclass(cls, Method)):
        raise UserError(f"The method {recipe.name!r} is not a subclass of udg_bench.LoopMethod or udg_bench.Method.")
    if cls.__abstractmethods__:
        raise UserError(f"The method {recipe.name!r} must define {', '.join(sorted(cls.__abstractmethods__))}.")
    if not (isinstance(cls.Config, type) and dataclasses.is_dataclass(cls.Config)):
        raise UserError(f"The Config of the method {recipe.name!r} must be a dataclass.")
    if cls.embed is not Method.embed:
        raise UserError(
            f"The method {recipe.name!r} overrides embed, but evaluators score the encoder that pretrain returns. "
            "Remove the override, so that what it embeds is what gets scored."
        )
    return cls


def qualified(overrides: Mapping[str, Any], classes: Iterable[type[Method]]) -> dict[str, Any]:
    """Overrides by their full keys. A key without a section is the method's own."""
    known = [f"{section}.{key}" for section, keys in SECTIONS.items() for key in keys]
    known += [f"method.{key}" for cls in classes for key in field_names(cls.Config)]
    found: dict[str, Any] = {}
    for key, value in overrides.items():
        full = key if "." in key else f"method.{key}"
        if full not in known:
            error = unknown("setting", key, dict.fromkeys(known))
            raise UserError(f"{str(error).partition(' Choose from')[0]} `udg-bench settings METHOD` lists them.")
        if found.setdefault(full, value) is not value:
            raise UserError(f"{full} is set twice.")
    return found


def _merged(layers: Iterable[Mapping[str, Table]]) -> dict[str, Table]:
    merged: dict[str, Table] = {}
    for layer in layers:
        for section, values in layer.items():
            earlier = merged.get(section, {})
            if section == "budget" and _EXCLUSIVE & set(values):
                earlier = {key: value for key, value in earlier.items() if key not in _EXCLUSIVE}
            merged[section] = {**earlier, **values}
    return merged


def _preset_layers(presets: Sequence[Preset]) -> list[dict[str, Table]]:
    return [
        {section: getattr(p, section) for section in ("backbone", "budget", "finetune", "optimizer")} for p in presets
    ]


def _override_layer(overrides: Mapping[str, Any]) -> dict[str, Table]:
    layer: dict[str, Table] = {}
    for key, value in overrides.items():
        section, _, name = key.partition(".")
        layer.setdefault(section, {})[name] = value
    return layer


def resolve_backbone(presets: Sequence[Preset], overrides: Mapping[str, Any]) -> Backbone:
    return build(Backbone, _merged([*_preset_layers(presets), _override_layer(overrides)])["backbone"], "backbone.")


def resolve_row(
    recipe: MethodRecipe, cls: type[Method], presets: Sequence[Preset], family: str, overrides: Mapping[str, Any]
) -> Row:
    """Overrides that mean nothing to this method leave its row plain."""
    table = recipe.table
    own: list[Layer] = [
        table,
        getattr(table, family),
        *(table.presets[p.name] for p in presets if p.name in table.presets),
    ]
    applied = {
        key: value
        for key, value in overrides.items()
        if (not key.startswith("method.") or key.removeprefix("method.") in field_names(cls.Config))
        and (not key.startswith("optimizer.") or pretrains(cls))
    }
    recipe_layers = [{"method": layer.method, "optimizer": layer.optimizer} for layer in own]
    merged = _merged([*_preset_layers(presets), *recipe_layers, _override_layer(applied)])
    try:
        config = build(cls.Config, merged.pop("method"), "method.")
        settings = build(Settings, merged)
        values = {"method": plain(config), **plain(settings)}
    except UserError as error:
        raise UserError(f"{recipe.name}: {error}") from None
    except Exception as error:
        raise UserError(f"The Config of {recipe.name} cannot be built from plain values: {located(error)}.") from error
    # The backbone and its weights are columns of their own in every table.
    keys = sorted(set(applied) - {"backbone.name", "backbone.init"})
    variant = {key: values[key.partition(".")[0]][key.partition(".")[2]] for key in keys}
    return Row(recipe, cls, config, settings, variant, method_code(cls))
