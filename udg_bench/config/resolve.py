"""Layering a row's settings: the preset, the protocol's changes to it, the method's recipe, and then `--set`.

A subclass of a method inherits that method's recipe, and what it states itself wins at every preset.
"""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from udg_bench.config import plugins
from udg_bench.config.loaded import file_of
from udg_bench.config.recipes import Dimension, Layer, MethodRecipe, MethodTable, Preset, Sizes
from udg_bench.config.schema import TomlTable, defaults, field_names
from udg_bench.errors import UserError


@dataclass(frozen=True, kw_only=True)
class InheritedTable(MethodTable):
    """Its layers and its `search` are the subclass's own. Its other keys include the parent's."""

    parent: MethodTable
    adds_to_search: bool  # otherwise a `search` of its own replaces the parent's

    def dimensions(self) -> dict[str, Dimension] | None:
        own, inherited = super().dimensions(), self.parent.dimensions()
        if own is None:
            return inherited
        if own and inherited and self.adds_to_search:
            return inherited | own
        return own


def recipe_layers(table: MethodTable, family: str, presets: Sequence[str]) -> list[Layer]:
    """The layers that apply to one family of backbones at a chain of presets. A later one overrides an earlier."""
    inherited = recipe_layers(table.parent, family, presets) if isinstance(table, InheritedTable) else []
    return [*inherited, *_own_layers(table, family, presets)]


def users_layers(table: MethodTable, family: str, presets: Sequence[str]) -> list[Layer]:
    """The `recipe_layers` that subclasses put on top of the first recipe of their line."""
    if not isinstance(table, InheritedTable):
        return []
    return [*users_layers(table.parent, family, presets), *_own_layers(table, family, presets)]


def _own_layers(table: MethodTable, family: str, presets: Sequence[str]) -> list[Layer]:
    return [table, getattr(table, family), *(table.presets[name] for name in presets if name in table.presets)]


@dataclass(frozen=True)
class Lineage:
    """The recipes that a class may inherit, beside those that were registered in this process."""

    built_in: Sequence[MethodRecipe]
    in_files: Sequence[MethodRecipe]  # the user's TOML files

    def table(self, recipe: MethodRecipe, cls: type) -> MethodTable:
        """The table of a user's recipe for `cls`, on top of that of the nearest base that has a recipe."""
        for base in cls.__mro__:
            built_in = [other for other in self.built_in if _is_of(other, base)]
            if built_in:
                return _on_top(recipe, cls, built_in[0].table, base)
            # A user's other recipes for the very same class are alternatives to this one.
            users = self._users_recipes(base) if base is not cls else []
            if len(users) > 1:
                raise UserError(
                    f"The method {recipe.name!r} would inherit the recipe of {base.__name__}, which has several: "
                    f"{', '.join(other.name for other in users)}. Give each of those a subclass of its own."
                )
            if users:
                return _on_top(recipe, cls, self.table(users[0], base), base)
        return recipe.table

    def _users_recipes(self, cls: type) -> list[MethodRecipe]:
        registrations = [found for module in plugins.REGISTERED.values() for found in module]
        registered = [found.item for found in registrations if found.kind == "method" and _is_of(found.item, cls)]
        return registered or [recipe for recipe in self.in_files if _is_of(recipe, cls)]


def _is_of(recipe: MethodRecipe, cls: type) -> bool:
    """Whether a recipe names this class. Nothing is loaded to find out."""
    if not isinstance(recipe.implementation, str):
        return recipe.implementation is cls
    where, _, name = recipe.implementation.rpartition(":")
    if name != cls.__qualname__:
        return False
    file = plugins.class_file(recipe)
    return file.resolve() == file_of(sys.modules.get(cls.__module__)) if file else where == cls.__module__


def _on_top(recipe: MethodRecipe, cls: type, parent: MethodTable, base: type) -> InheritedTable:
    own = recipe.table
    return replace(
        InheritedTable(**vars(own), parent=parent, adds_to_search=cls is not base),
        method=_changed_defaults(recipe.name, cls, base) | own.method,
        needs_vit=own.needs_vit or parent.needs_vit,
        uses_domains=own.uses_domains or parent.uses_domains,
        reconstructed=own.reconstructed or parent.reconstructed,
        evaluator=own.evaluator or parent.evaluator,
        version=own.version + parent.version - 1,  # a new version of the parent changes the subclass's numbers too
    )


def _changed_defaults(name: str, cls: Any, base: Any) -> dict[str, Any]:
    """The parent's settings that the subclass's Config gives another default. The parent's presets must not undo it."""
    own, inherited = getattr(cls, "Config", None), getattr(base, "Config", None)
    if own is inherited or not (dataclasses.is_dataclass(own) and dataclasses.is_dataclass(inherited)):
        return {}
    lacking = [key for key in field_names(inherited) if key not in field_names(own)]
    if lacking:
        raise UserError(
            f"The Config of the method {name!r} lacks {lacking[0]}, a setting of its parent. "
            f"Derive it from the parent's, as in `class Config({base.__name__}.Config)`."
        )
    written = [key for key in vars(own) if not key.startswith("_") and not callable(getattr(own, key))]
    fields = vars(own).get("__annotations__", {}) if "__dataclass_fields__" in vars(own) else {}
    ignored = [key for key in written if key not in fields and key in field_names(inherited)]
    if ignored:
        raise UserError(
            f"The Config of the method {name!r} gives {ignored[0]} a value that Python would ignore. "
            f"Put @dataclass(frozen=True) above the class, and give {ignored[0]} its type."
        )
    usual = defaults(inherited)
    return {key: value for key, value in defaults(own).items() if key in usual and value != usual[key]}


# Of the budget. Setting one of a group clears the others.
_ALTERNATIVES = ({"epochs", "steps", "tflop"}, {"batch_per_domain", "batch"})
# Of the optimiser. They would keep random weights from learning, so from scratch only the user can set them.
_FOR_GOOD_WEIGHTS = ("heads_first", "encoder_rate")


def with_protocol(presets: Sequence[Preset], changes: Sizes | None) -> list[Preset]:
    """A preset's chain, and then a protocol's changes to it as a preset without a name."""
    if changes is None:
        return list(presets)
    last = presets[-1]
    return [*presets, Preset(**vars(changes), name="", keep_records=last.keep_records, control=last.control)]


def resolve(
    presets: Sequence[Preset], recipe: MethodTable | None, family: str, overrides: Mapping[str, Any]
) -> dict[str, TomlTable]:
    """Every setting that some layer states, by section. `family` is the backbone's: vit or resnet."""
    layers = [
        {name: getattr(preset, name) for name in (*field_names(Sizes), "optimizer", "labels")} for preset in presets
    ]
    if recipe:
        for layer in recipe_layers(recipe, family, [preset.name for preset in presets]):
            layers.append({"method": layer.method, "optimizer": layer.optimizer})
    layers.append(sections_of(overrides))

    merged: dict[str, TomlTable] = {}
    for sections in layers:
        for section, values in sections.items():
            earlier = merged.get(section, {})
            for group in _ALTERNATIVES:
                if section == "budget" and group & values.keys():
                    earlier = {key: value for key, value in earlier.items() if key not in group}
            merged[section] = earlier | values
    if merged.get("backbone", {}).get("init") == "scratch":
        for key in _FOR_GOOD_WEIGHTS:
            if f"optimizer.{key}" not in overrides:
                merged.get("optimizer", {}).pop(key, None)
    return merged


def sections_of(settings: Mapping[str, Any]) -> dict[str, TomlTable]:
    """From full keys, such as `budget.epochs`, to a table for each section."""
    sections: dict[str, TomlTable] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    return sections
