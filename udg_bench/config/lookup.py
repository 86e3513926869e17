"""Look up methods, protocols and presets by name, users' own included. Only a plugin imports torch here."""

import filecmp
import importlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from udg_bench.config import plugins
from udg_bench.config.plugins import Registration
from udg_bench.config.recipes import RETIRED_PRESETS, MethodRecipe, MethodTable, Preset, Protocol
from udg_bench.config.registry import Registry
from udg_bench.config.resolve import inherited_table
from udg_bench.config.schema import build, parse_value, read_recipe
from udg_bench.data.datasets import DATASETS
from udg_bench.errors import UserError, unknown
from udg_bench.hashing import PACKAGE

T = TypeVar("T")
ENTRY_POINT_GROUP = "udg_bench.methods"
_DEFAULT_PROTOCOLS = {
    "cross": ("cross-domain", "each domain in turn is the unseen target"),
    "in-domain": ("in-domain", "pretrain on all domains, and score each on its own held-out images"),
}


def shipped(folder: str) -> list[Path]:
    """List the built-in TOML files. They are inside the package in a wheel, and beside it in a checkout."""
    packaged = sorted((PACKAGE / "shipped" / folder).glob("*.toml"))
    return packaged or sorted((PACKAGE.parent / folder).glob("*.toml"))


def _read_named(cls: type[T], path: Path) -> T:
    return build(cls, {**read_recipe(path), "name": path.stem})


def presets() -> Registry[Preset]:
    return Registry.of_files("preset", shipped("protocols/presets"), partial(_read_named, Preset))


def preset_chain(name: str) -> list[Preset]:
    """Return the presets that `name` extends, followed by the preset itself."""
    preset = presets()[name]
    return [*(preset_chain(preset.extends) if preset.extends else []), preset]


def _check_presets(names: Iterable[str | None]) -> None:
    for name in names:
        if name and name not in presets() and name not in RETIRED_PRESETS:
            raise unknown("preset", name, presets())


def protocols() -> Registry[Protocol]:
    """Return the built-in protocols. Every dataset has a default `-cross` and `-in-domain` one."""

    def default(dataset: str, suffix: str) -> Protocol:
        kind, summary = _DEFAULT_PROTOCOLS[suffix]
        name, description = f"{dataset}-{suffix}", f"{dataset}: {summary}."
        return build(Protocol, {"name": name, "description": description, "kind": kind, "dataset": dataset})

    loaders = {f"{name}-{end}": partial(default, name, end) for name in DATASETS for end in _DEFAULT_PROTOCOLS}
    loaders |= {path.stem: partial(_read_named, Protocol, path) for path in shipped("protocols")}
    return Registry("protocol", dict(sorted(loaders.items())))


def protocol(name: str | Path | Protocol) -> Protocol:
    """Return a built-in protocol, or read one from a user's TOML file."""
    if isinstance(name, Protocol):
        return name
    path, built_in = Path(name).expanduser(), protocols()
    if str(name) in built_in or not (path.suffix.lower() == ".toml" or path.is_file()):
        return built_in[str(name)]
    table = read_recipe(path)
    try:
        if isinstance(table.get("fractions"), list):
            table["fractions"] = _percentages(table["fractions"])
        custom = build(Protocol, {"name": path.stem, **table})
        if custom.dataset not in DATASETS:
            raise unknown("dataset", custom.dataset, DATASETS)
        _check_presets([*custom.presets, custom.preset])
        if custom.name in [file.stem for file in shipped("protocols")] and built_in[custom.name] != custom:
            raise UserError(f"{custom.name} is a built-in protocol, and their records would mix. Rename the file.")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if not custom.data:
        return custom
    return replace(custom, data=str(path.parent / Path(custom.data.replace("\\", "/")).expanduser()))


def _percentages(fractions: list[Any]) -> list[Any]:
    """Parse numbers and strings such as "0.5%". A number above 1 shows that the whole list is in percent."""
    numbers = [value for value in fractions if isinstance(value, int | float)]
    if numbers and 0 < min(numbers) < 1 and max(numbers) <= 1:
        least = min(numbers)
        raise UserError(
            f'Fractions are in percent, so {least:g} is ambiguous. Write "{100 * least:g}%" or "{least:g}%".'
        )
    return [parse_value(value[:-1]) if str(value).endswith("%") else value for value in fractions]


def read_method(path: Path, built_in: bool = False) -> MethodRecipe:
    table = read_recipe(path)
    try:
        plugins.check_name(path.stem)
        cls = table.pop("class", None)
        if not isinstance(cls, str) or not all(cls.rpartition(":")):
            raise UserError('Add a line such as class = "my_file.py:MyMethod" or class = "my.module:MyMethod".')
        return MethodRecipe(path.stem, build(MethodTable, table), cls, path, "built-in" if built_in else "recipe")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def built_in_methods() -> Registry[MethodRecipe]:
    return Registry.of_files("method", shipped("methods"), partial(read_method, built_in=True))


def method_class(name: str) -> type[Any]:
    """Return the class of a built-in method. A subclass of it inherits the method's recipe."""
    return plugins.load_class(built_in_methods()[name])


class Plugins:
    """Users' methods and evaluators: from `./methods/*.toml`, installed packages, plugin files and this program.

    Anything that cannot be loaded is described in `problems`, and the rest still works.
    """

    def __init__(self, files: Iterable[str | Path] = ()) -> None:
        self.problems: list[str] = []
        self._clashes: dict[tuple[str, str], str] = {}  # error messages, by kind and name
        self._added: list[Registration] = []
        self._installed: list[Registration] = []
        for path in sorted(Path("methods").glob("[!.]*.toml")):
            self._load_recipe(path)
        packages = self._load_packages()
        modules = [self._load_file(path) for path in {Path(file).resolve(): Path(file) for file in files}.values()]
        modules += [name for name in plugins.REGISTERED if not name.startswith(plugins.FILE_MODULE)]
        for module in modules:
            for entry in plugins.REGISTERED.get(module, []):
                self._add(entry, installed=module.partition(".")[0] in packages)
        self._built_in = built_in_methods()
        self._recipes = self.extend(self._built_in)
        self.methods = Registry("method", {name: partial(self._with_inheritance, name) for name in self._recipes})

    def extend(self, built_in: Registry[T]) -> Registry[T]:
        """Return a registry of the built-in items and the users' items of the same kind."""
        kind, owners = built_in.kind, dict.fromkeys(built_in, "udg-bench")
        loaders = {name: partial(built_in.__getitem__, name) for name in built_in}
        for entry in (entry for entry in self._added if entry.kind == kind):
            name, owner = entry.name, str(entry.file or "this program")
            if name not in owners:
                loaders[name], owners[name] = partial(getattr, entry, "item"), owner
                continue
            clash = f"The {kind} name {name!r} is defined twice: by {owners[name]} and by {owner}."
            if name in built_in and any(entry is other for other in self._installed):
                self.problems.append(f"{clash} The built-in one keeps the name.")
            else:  # the author of the second would mistake the first one's scores for their own
                self.problems.append(clash)
                self._clashes[kind, name] = clash
        return Registry(kind, loaders)

    def choose(self, registry: Registry[T], names: Iterable[str]) -> dict[str, T]:
        """Look up names, or `all`, in an extended registry. An error also lists the problems that may explain it."""
        wanted: list[str] = []
        for name in names:
            wanted += self.usable_methods() if name == "all" and registry is self.methods else [name]
        try:
            for name in wanted:
                if (registry.kind, name) in self._clashes:
                    raise UserError(f"{self._clashes[registry.kind, name]} Rename one of them.")
            return {name: registry[name] for name in wanted}
        except UserError as error:
            causes = [problem for problem in self.problems if problem not in str(error)]
            raise UserError("\n".join([*causes, str(error)])) from None

    def usable_methods(self) -> dict[str, MethodRecipe]:
        """Return every method with a valid recipe, and add the others to `problems`."""
        usable = {}
        for name in self.methods:
            try:
                usable[name] = self.methods[name]
            except UserError as error:
                self.problems.append(f"{error} It is left out.")
        return usable

    def _with_inheritance(self, name: str) -> MethodRecipe:
        """Load a user's class, whose bases determine the recipe that it inherits."""
        recipe = self._recipes[name]
        if recipe.origin == "built-in":
            return recipe
        try:
            cls = plugins.load_class(recipe)
        except UserError:
            return recipe  # a run that needs the class reports the error
        if not isinstance(cls, type):
            return recipe
        in_files = [entry.item for entry in self._added if entry.kind == "method" and entry.item.origin == "recipe"]
        table = inherited_table(recipe, cls, [*self._built_in.values()], in_files)
        return replace(recipe, implementation=cls, table=table)

    def _add(self, entry: Registration, installed: bool = False) -> None:
        if entry.kind == "method":
            try:
                _check_presets(entry.item.table.presets)
            except UserError as error:
                self.problems.append(f"Skipped the method {entry.name!r}: {error}")
                return
            if installed:
                entry = replace(entry, item=replace(entry.item, origin="package"))
        self._added.append(entry)
        if installed:
            self._installed.append(entry)

    def _load_recipe(self, path: Path) -> None:
        built_in = next((file for file in shipped("methods") if file.stem == path.stem), None)
        if built_in and path.is_file() and filecmp.cmp(built_in, path, shallow=False):
            return  # the working directory is a checkout
        try:
            self._add(Registration("method", path.stem, "", read_method(path), path))
        except UserError as error:
            self.problems.append(f"Skipped a recipe. {error}")

    def _load_packages(self) -> set[str]:
        """Import the entry points, and return their top-level packages."""
        packages = set()
        for entry in entry_points(group=ENTRY_POINT_GROUP):
            try:
                importlib.import_module(entry.module)
                packages.add(entry.module.partition(".")[0])
            except (Exception, SystemExit) as error:
                plugins.REGISTERED.pop(entry.module, None)
                self.problems.append(f"Skipped the installed plugin {entry.name!r}: {plugins.located(error)}.")
        return packages

    def _load_file(self, path: Path) -> str:
        """Run a plugin file and return its module name, or "" if it fails."""
        try:
            name = plugins.run_file(path).__name__
        except (Exception, SystemExit) as error:
            self.problems.append(f"Skipped the plugin {path}: {plugins.located(error)}.")
            return ""
        if not plugins.REGISTERED.get(name):
            self.problems.append(
                f"The plugin {path} registers no method or evaluator: use @register_method or @register_evaluator."
            )
        return name
