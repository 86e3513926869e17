"""From the methods that a spec names to rows with every setting decided.

Whether a masked autoencoder starts from the decoder of the initial weights.

The answer becomes the setting `method.decoder_init`, which holds the decoder's digest. So cache keys, records and
the rows of tables tell the two kinds of run apart as they do for any setting.

A method and its evaluators as classes with their settings: one row of a table.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, get_type_hints

from udg_bench.config.lookup import Plugins
from udg_bench.config.plugins import load_class, located
from udg_bench.config.recipes import MethodRecipe, MethodTable, Preset, Protocol
from udg_bench.config.resolve import resolve, sections_of, users_layers
from udg_bench.config.schema import Portable, TomlTable, build, dotted, field_names
from udg_bench.config.settings import Backbone, Optimizer, Settings, stated
from udg_bench.errors import UserError, unknown
from udg_bench.evaluation.base import Evaluator
from udg_bench.evaluation.evaluators import EVALUATORS
from udg_bench.hashing import plain
from udg_bench.methods.base import Method
from udg_bench.methods.mae import MAE
from udg_bench.methods.no_pretrain import NoPretrain
from udg_bench.nn.decoder import StoredDecoder
from udg_bench.progress import Progress
from udg_bench.runner.identity import Code, code_of
from udg_bench.runner.spec import RunSpec
from udg_bench.weights.initialization import Initialization
from udg_bench.weights.metadata import Wish

IN_COLUMNS = ("backbone.name", "backbone.init")  # tables show them apart from a row's variant
Files = tuple[str | Path, ...]


@dataclass(frozen=True, eq=False)
class Configured(Portable):
    """A method or an evaluator with its settings. Another process finds its class again by name."""

    name: str
    plugins: Files
    values: TomlTable  # for its Config

    def _find(self, plugins: Plugins) -> Any:
        return plugins.extend(EVALUATORS)[self.name]

    @cached_property
    def cls(self) -> Any:
        return self._find(Plugins(self.plugins))

    @cached_property
    def config(self) -> Any:
        return build(self.cls.Config, self.values, f"{self.name}.")

    @cached_property
    def code(self) -> Code:
        return code_of(self.cls, is_in_files=getattr(self.cls, "cached", True))

    def changed(self, values: TomlTable, **fields: Any) -> Self:
        """It keeps the class that was loaded."""
        other = dataclasses.replace(self, values=self.values | values, **fields)
        vars(other).update(cls=self.cls, code=self.code)
        return other

    @property
    def is_built_in(self) -> bool:
        """Its class, whichever recipe names it."""
        return bool(self.cls.__module__.startswith("udg_bench."))


@dataclass(frozen=True, eq=False)
class ResolvedMethod(Configured):
    """A method with every setting decided: one row of a table."""

    table: MethodTable
    settings: Settings
    evaluators: dict[str, Configured]
    overridden: tuple[str, ...]  # the keys that make it a variant
    trial: int = 0  # its number in a search
    untried: "ResolvedMethod | None" = None  # the row whose search it belongs to
    is_control: bool = False  # the frozen initial weights, which the run added to what was asked for

    def _find(self, plugins: Plugins) -> Any:
        return method_class(plugins.methods[self.name])

    @cached_property
    def config(self) -> Any:
        return build(self.cls.Config, self.values, "method.")

    @cached_property
    def code(self) -> Code:
        return code_of(self.cls)

    @property
    def pretrains(self) -> bool:
        return pretrains(self.cls)

    @property
    def title(self) -> str:
        return f"{self.name} (trial {self.trial})" if self.trial else self.name

    def tried(self, trial: int, settings: TomlTable) -> "ResolvedMethod":
        """With some settings of the method, its optimiser and its evaluators changed. They make no variant."""
        changes = sections_of(settings)
        optimizer = build(Optimizer, vars(self.settings.optimizer) | changes.get("optimizer", {}), "optimizer.")
        row = self.changed(
            changes.get("method", {}),
            settings=dataclasses.replace(self.settings, optimizer=optimizer),
            evaluators={k: one.changed(changes[k]) if k in changes else one for k, one in self.evaluators.items()},
            trial=trial,
            untried=self,
        )
        row.all_settings()
        return row

    def _sections(self) -> dict[str, Any]:
        return vars(self.settings) | {name: evaluator.config for name, evaluator in self.evaluators.items()}

    def all_settings(self) -> TomlTable:
        """By their full keys."""
        return dotted(plain({"method": self.config, **self._sections()}))

    def stated(self) -> dict[str, TomlTable]:
        """By section, as records hold them."""
        sections = {name: stated(name, section) for name, section in self._sections().items()}
        return {"method": plain(self.config), **{name: values for name, values in sections.items() if values}}

    @cached_property
    def variant(self) -> TomlTable:
        values = self.all_settings()
        return {key: values[key] for key in self.overridden}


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


def qualified(overrides: Mapping[str, Any], configs: Iterable[tuple[str, Any]]) -> TomlTable:
    """Overrides by their full keys, given each section's dataclass. A key without a section is the method's own."""
    sections = [*get_type_hints(Settings).items(), *configs]
    known = dict.fromkeys(f"{section}.{key}" for section, cls in sections for key in field_names(cls))
    found: TomlTable = {}
    for key, value in overrides.items():
        full = key if "." in key else f"method.{key}"
        if full not in known:
            error = unknown("setting", key, known)
            raise UserError(f"{str(error).partition(' Choose from')[0]} `udg-bench settings METHOD` lists them.")
        if found.setdefault(full, value) is not value:
            raise UserError(f"{full} is set twice.")
    return found


def resolve_backbone(presets: Sequence[Preset], overrides: Mapping[str, Any]) -> Backbone:
    return build(Backbone, resolve(presets, None, "", overrides)["backbone"], "backbone.")


def wished_weights(presets: Sequence[Preset], overrides: Mapping[str, Any]) -> Wish:
    """A preset's image size is for the preset's own weights. Others run at their own, unless the user sets one."""
    settings = resolve_backbone(presets, overrides)
    shipped = resolve([preset for preset in presets if preset.name], None, "", {}).get("backbone", {})
    is_presets_own = (settings.name, settings.init) == (shipped.get("name"), shipped.get("init"))
    set_by_protocol = any("image_size" in preset.backbone for preset in presets if not preset.name)
    sized = is_presets_own or set_by_protocol or "backbone.image_size" in overrides or settings.init == "scratch"
    return Wish(settings, named="backbone.name" in overrides, sized=sized)


@dataclass(frozen=True)
class Resolver:
    """Without presets, no recipe adds to the overrides either."""

    presets: Sequence[Preset]
    evaluators: Mapping[str, type[Evaluator]]
    plugins: Files = ()

    def row(
        self, recipe: MethodRecipe, cls: type[Method], family: str, overrides: TomlTable, fixed: TomlTable
    ) -> ResolvedMethod:
        """Overrides that mean nothing to this method leave its row plain, and so does all that is `fixed`."""
        table = recipe.table
        applied = {
            key: value
            for key, value in overrides.items()
            if (not key.startswith("method.") or key.removeprefix("method.") in field_names(cls.Config))
            and (not key.startswith("optimizer.") or pretrains(cls))
        }
        merged = resolve(self.presets, table if self.presets else None, family, applied | fixed)
        evaluators = {name: Configured(name, self.plugins, merged.pop(name, {})) for name in self.evaluators}
        for name, evaluator in evaluators.items():
            vars(evaluator)["cls"] = self.evaluators[name]
        values, overridden = merged.pop("method", {}), tuple(sorted(set(applied) - set(IN_COLUMNS)))
        try:
            row = ResolvedMethod(
                recipe.name, self.plugins, values, table, build(Settings, merged), evaluators, overridden
            )
            vars(row)["cls"] = cls
            row.all_settings()
        except UserError as error:
            raise UserError(f"{recipe.name}: {error}") from None
        except Exception as error:
            raise UserError(
                f"The Config of {recipe.name} cannot be built from plain values: {located(error)}."
            ) from error
        return row


_KEY = "decoder_init"


def with_decoder(
    row: ResolvedMethod, init: Initialization, presets: Sequence[Preset], varied: Collection[str]
) -> ResolvedMethod:
    """The row with its decoder settled. What the plan says of that joins the notes on the weights.

    A preset's sizes are for a new decoder, so they give way to those of the stored one. A user's do not.
    `varied` are the full keys of an ablation. Without presets the row's settings are a record's, and all of them stand.
    """
    if not issubclass(row.cls, MAE):
        return row
    if presets:
        own = users_layers(row.table, init.family, [preset.name for preset in presets])
        chosen = {*row.overridden, *(f"method.{key}" for layer in own for key in layer.method)}
    else:
        chosen = set(row.all_settings())
    stored = init.stored_decoder
    asked = row.config.decoder_init
    if asked != "new" and asked.partition("@")[0] != "stored":
        raise UserError(f"{row.name}: method.{_KEY} is new or stored, not {asked!r}.")
    obstacle = _obstacle(row, stored, chosen, varied)
    if obstacle and asked != "new":
        raise UserError(f"{row.name} cannot start from a stored decoder: {obstacle}. Add --set method.{_KEY}=new.")
    if stored is None:
        return row
    if obstacle:
        init.notes.append(f"{row.name} starts from a new decoder, since {obstacle}")
        return row

    values: TomlTable = {_KEY: stored.label, **stored.sizes}
    note = f"{row.name} starts from the stored decoder"
    if row.config.normalize_patches and not stored.normalize_patches and "method.normalize_patches" not in chosen:
        values["normalize_patches"] = False
        note += ", and so predicts plain pixels as that did"
    elif row.config.normalize_patches != stored.normalize_patches:
        note += f", with a new last layer, since it predicts {_target(row.config.normalize_patches)}"
    init.notes.append(note)
    return row.changed(values)


def _target(normalize_patches: bool) -> str:
    return "normalised patches" if normalize_patches else "plain pixels"


def _obstacle(
    row: ResolvedMethod, stored: StoredDecoder | None, chosen: Collection[str], varied: Collection[str]
) -> str:
    """Why the row cannot start from the stored decoder, or nothing."""
    asked = row.config.decoder_init
    if stored is None:
        return "the initial weights hold none that udg-bench can take"
    if asked == "new" and f"method.{_KEY}" in chosen:
        return f"method.{_KEY} is new"
    if asked not in ("new", "stored", stored.label):
        return f"the initial weights hold {stored.label}, not {asked}"
    if not row.cls.takes_stored_decoder:
        return "its decoder is of its own design"
    for key, size in stored.sizes.items():
        if f"method.{key}" in varied:
            return f"the ablation varies method.{key}, and all its rows must start alike"
        if f"method.{key}" in chosen and getattr(row.config, key) != size:
            return f"method.{key} is {getattr(row.config, key)}, and the stored one has {size}"
    return ""


CONTROL = "no-pretrain"


class Rows:
    def __init__(
        self, spec: RunSpec, presets: Sequence[Preset], progress: Progress, protocol: Protocol | None = None
    ) -> None:
        self._spec, self._progress = spec, progress
        self._inits: dict[Wish, Initialization] = {}
        self._warned: set[str] = set()
        plugins = Plugins(spec.plugins)
        known, recipes = plugins.extend(EVALUATORS), plugins.choose(plugins.methods, spec.methods).values()
        self.evaluator_names = tuple(known)
        protocols_own = protocol.evaluator if protocol else None
        named = filter(None, [spec.evaluator or protocols_own, *(recipe.table.evaluator for recipe in recipes)])
        evaluators = dict(EVALUATORS.items()) | plugins.choose(
            known, [*named, *(e for p in presets for e in p.evaluators)]
        )
        for problem in plugins.problems:
            progress.warn(problem)
        self._resolver = Resolver(() if spec.verbatim else presets, evaluators, spec.plugins)
        self._methods = []
        for recipe in recipes:
            try:
                self._methods.append((recipe, method_class(recipe)))
            except UserError as error:
                self.leave_out(recipe.name, str(error))
        self._control = None
        if spec.with_control and protocol and not protocol.ablation and presets[-1].control:
            self._control = plugins.methods[CONTROL]
        self._configs = [(name, cls.Config) for name, cls in evaluators.items()]
        self._configs += [("method", cls.Config) for _, cls in self._methods]
        self._overrides = qualified(spec.overrides, self._configs)
        for key, flag, value in zip(IN_COLUMNS, ("--backbone", "--init"), (spec.backbone, spec.init), strict=True):
            if value is not None and self._overrides.setdefault(key, value) != value:
                raise UserError(f"{flag} and --set {key} disagree.")

    def resolve(self, ablated: Mapping[str, Any] | None = None) -> tuple[Initialization, list[ResolvedMethod]]:
        """The rows at one point of an ablation, and the encoder that they all begin with."""
        varied = qualified(ablated or {}, self._configs)
        fixed = sorted(set(varied) & set(self._overrides))
        if fixed:
            raise UserError(f"{self._spec.protocol} varies {fixed[0]}, so it cannot also be set.")
        overrides, rows = self._overrides | varied, []
        init = self._initialization(overrides)
        # The weights' own size is the backbone's, as their name is, and makes no variant. Nor does the preset's.
        size = {"backbone.image_size": init.spec.image_size} if init.has_weights else {}
        if init.imported and "backbone.image_size" not in varied and self._sets_the_presets_size(overrides):
            del overrides["backbone.image_size"]
        for recipe, cls in self._methods:
            if recipe.table.needs_vit and not init.is_vit:
                self.leave_out(recipe.name, f"{recipe.name} needs a ViT, and {init.spec.name} is no plain ViT.")
                continue
            row = self._resolver.row(recipe, cls, init.family, overrides, size)
            row = with_decoder(row, init, self._resolver.presets, varied)
            lacking = sorted(set(varied) - {*row.variant, *IN_COLUMNS})
            if lacking:
                self.leave_out(row.name, f"{self._spec.protocol} varies {lacking[0]}, which {row.name} lacks.")
                continue
            rows.append(row)
            if self._spec.evaluator and row.table.evaluator not in (None, self._spec.evaluator):
                self._warn(f"{row.name} is defined by its evaluator, {row.table.evaluator}, and keeps it.")
        idle = sorted(set(overrides) - {*(key for row in rows for key in row.variant), *IN_COLUMNS})
        if idle:
            raise UserError(f"{idle[0]} has no effect on {', '.join(row.name for row in rows) or 'any method'}.")
        if self._spec.verbatim:
            return init, [row.changed({}, overridden=()) for row in rows]
        lacks_control = any(row.pretrains for row in rows) and all(row.name != CONTROL for row in rows)
        if self._control and lacks_control and init.imported:
            control = self._resolver.row(self._control, method_class(self._control), init.family, overrides, size)
            rows.append(control.changed({}, is_control=True))
        return init, rows

    def _sets_the_presets_size(self, overrides: Mapping[str, Any]) -> bool:
        if "backbone.image_size" not in overrides or not self._resolver.presets:
            return False
        return bool(overrides["backbone.image_size"] == resolve_backbone(self._resolver.presets, {}).image_size)

    def _initialization(self, overrides: Mapping[str, Any]) -> Initialization:
        given = self._spec.given
        if given:
            idle = [key for key in overrides if key.startswith(("backbone.", "budget.")) and "oversample" not in key]
            if idle:
                raise UserError(f"{idle[0]} has no effect on an encoder that is scored as it is given.")
            return given
        wish = wished_weights(self._resolver.presets, overrides)
        if wish not in self._inits:
            self._inits[wish] = Initialization(wish)
        return self._inits[wish]

    def leave_out(self, method: str, problem: str) -> None:
        """A method that the user named is an error; one that `all` brought in is a warning."""
        if method in self._spec.methods:
            raise UserError(problem)
        self._warn(f"{problem} It is left out.")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._progress.warn(message)
