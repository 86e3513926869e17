"""The methods, protocols and presets that a name can mean, with users' own. Only a plug-in imports torch here."""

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
from udg_bench.config.recipes import MethodRecipe, MethodTable, Preset, Protocol
from udg_bench.config.registry import Registry
from udg_bench.config.resolve import Lineage
from udg_bench.config.schema import build, parse_value, read_recipe
from udg_bench.data.datasets import DATASETS
from udg_bench.errors import UserError, unknown
from udg_bench.hashing import PACKAGE

T = TypeVar("T")
ENTRY_POINT_GROUP = "udg_bench.methods"
_USUAL_PROTOCOLS = {
    "cross": ("cross-domain", "each domain in turn is the unseen target"),
    "in-domain": ("in-domain", "pretrain on all domains, and score each on its own held-out images"),
}


def shipped(folder: str) -> list[Path]:
    """Recipes lie inside the package in a wheel, and beside it in a checkout."""
    packaged = sorted((PACKAGE / "shipped" / folder).glob("*.toml"))
    return packaged or sorted((PACKAGE.parent / folder).glob("*.toml"))


def _read_named(cls: type[T], path: Path) -> T:
    return build(cls, {**read_recipe(path), "name": path.stem})


def presets() -> Registry[Preset]:
    return Registry.of_files("preset", shipped("protocols/presets"), partial(_read_named, Preset))


def preset_chain(name: str) -> list[Preset]:
    """A preset after those that it extends."""
    preset = presets()[name]
    return [*(preset_chain(preset.extends) if preset.extends else []), preset]


def protocols() -> Registry[Protocol]:
    """Every data set has a `-cross` and an `-in-domain` protocol, unless a recipe has taken the name."""

    def usual(dataset: str, suffix: str) -> Protocol:
        kind, words = _USUAL_PROTOCOLS[suffix]
        table = {"name": f"{dataset}-{suffix}", "description": f"{dataset}: {words}.", "kind": kind, "dataset": dataset}
        return build(Protocol, table)

    loaders = {f"{name}-{suffix}": partial(usual, name, suffix) for name in DATASETS for suffix in _USUAL_PROTOCOLS}
    loaders |= {path.stem: partial(_read_named, Protocol, path) for path in shipped("protocols")}
    return Registry("protocol", dict(sorted(loaders.items())))


def protocol(name: str | Path | Protocol) -> Protocol:
    """A built-in protocol, or a user's TOML file."""
    if isinstance(name, Protocol):
        return name
    path, built_in = Path(name).expanduser(), protocols()
    name = str(name)
    if name in built_in or not (path.suffix.lower() == ".toml" or path.is_file()):
        return built_in[name]
    table = read_recipe(path)
    try:
        if isinstance(table.get("fractions"), list):
            table["fractions"] = _percents(table["fractions"])
        own = build(Protocol, {"name": path.stem, **table})
        if own.dataset not in DATASETS:
            raise unknown("dataset", own.dataset, DATASETS)
        strange = [preset for preset in (*own.presets, own.preset) if preset and preset not in presets()]
        if strange:
            raise unknown("preset", strange[0], presets())
        if own.name in [file.stem for file in shipped("protocols")] and built_in[own.name] != own:
            raise UserError(f"{own.name} is a built-in protocol, and their records would mix. Rename the file.")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return replace(own, data=str(path.parent / Path(own.data.replace("\\", "/")).expanduser())) if own.data else own


def _percents(fractions: list[Any]) -> list[Any]:
    """Each is a number, or a text such as "0.5%". A number above 1 shows that its whole list is in per cent."""
    numbers = [value for value in fractions if isinstance(value, int | float)]
    if numbers and 0 < min(numbers) < 1 and max(numbers) <= 1:
        least = min(numbers)
        raise UserError(
            f"Fractions are in per cent, and {least:g} could mean two amounts of labels. "
            f'Write "{100 * least:g}%" or "{least:g}%".'
        )
    return [parse_value(one[:-1]) if isinstance(one, str) and one.endswith("%") else one for one in fractions]


def read_method(path: Path, built_in: bool = False) -> MethodRecipe:
    table = read_recipe(path)
    try:
        plugins.check_name(path.stem)
        implementation = table.pop("class", None)
        if not isinstance(implementation, str) or not all(implementation.rpartition(":")):
            raise UserError('It needs a line such as class = "my_file.py:MyMethod" or class = "my.module:MyMethod".')
        origin = "built-in" if built_in else "recipe"
        return MethodRecipe(path.stem, build(MethodTable, table), implementation, path, origin)  # type: ignore[arg-type]
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def built_in_methods() -> Registry[MethodRecipe]:
    return Registry.of_files("method", shipped("methods"), partial(read_method, built_in=True))


def method_class(name: str) -> type[Any]:
    """The class of a built-in method, to subclass. The subclass inherits the method's recipe."""
    return plugins.load_class(built_in_methods()[name])


class Plugins:
    """What users add: `./methods/*.toml`, installed packages, plug-in files, and what this program registered.

    What cannot be loaded is described in `problems`, and the rest still works.
    """

    def __init__(self, files: Iterable[str | Path] = ()) -> None:
        self.problems: list[str] = []
        self._contested: dict[tuple[str, str], str] = {}
        self._added = [found for path in sorted(Path("methods").glob("[!.]*.toml")) for found in self._recipe(path)]
        self._installed: list[Registration] = []
        packages = self._load_packages()
        modules = [self._load_file(path) for path in {Path(file).resolve(): Path(file) for file in files}.values()]
        for module in [*modules, *(name for name in plugins.REGISTERED if not name.startswith(plugins.FILE_MODULE))]:
            for found in plugins.REGISTERED.get(module, []):
                if module.partition(".")[0] in packages:
                    found = (
                        replace(found, item=replace(found.item, origin="package")) if found.kind == "method" else found
                    )
                    self._installed.append(found)
                self._added.append(found)
        self._added = [found for found in self._added if found.kind != "method" or self._knows_presets(found.item)]
        self._built_in = built_in_methods()
        self._written = self.extend(self._built_in)
        self.methods = Registry("method", {name: partial(self._with_inherited, name) for name in self._written})

    def _with_inherited(self, name: str) -> MethodRecipe:
        """A user's class is loaded here, since its bases say which recipe it inherits."""
        recipe = self._written[name]
        if recipe.origin == "built-in":
            return recipe
        try:
            cls = plugins.load_class(recipe)
        except UserError:
            return recipe  # a run that needs the class says why it cannot be loaded
        if not isinstance(cls, type):
            return recipe
        in_files = [found.item for found in self._added if found.kind == "method" and found.item.origin == "recipe"]
        return replace(recipe, implementation=cls, table=Lineage(self._built_in.values(), in_files).table(recipe, cls))

    def usable_methods(self) -> dict[str, MethodRecipe]:
        """Every method whose recipe is sound. The others join `problems`."""
        usable = {}
        for name in self.methods:
            try:
                usable[name] = self.methods[name]
            except UserError as error:
                self.problems.append(f"{error} It is left out.")
        return usable

    def extend(self, built_in: Registry[T]) -> Registry[T]:
        """A copy with the users' own."""
        known, kind, owners = built_in.copy(), built_in.what, dict[str, str]()
        for found in (found for found in self._added if found.kind == kind):
            name, place = found.name, str(found.file or "this program")
            clash = f"The {kind} name {name!r} is defined twice: by {owners.get(name, 'udg-bench')} and by {place}."
            if name not in owners and name not in built_in:
                known[name], owners[name] = found.item, place
            elif name not in owners and any(found is other for other in self._installed):
                self.problems.append(f"{clash} The built-in one keeps the name.")
            else:  # a user who wrote the second one would take the first one's numbers for their own
                self.problems.append(clash)
                self._contested[kind, name] = clash
        return known

    def choose(self, known: Registry[T], names: Iterable[str]) -> dict[str, T]:
        """Of an extended registry, some names or `all`. An error also names the problems that may explain it."""
        wanted: list[str] = []
        for asked in names:
            wanted += self.usable_methods() if asked == "all" and known is self.methods else [asked]
        try:
            clashes = [self._contested[known.what, name] for name in wanted if (known.what, name) in self._contested]
            if clashes:
                raise UserError(f"{clashes[0]} Rename one, so that it is clear which you mean.")
            return {name: known[name] for name in wanted}
        except UserError as error:
            causes = [problem for problem in self.problems if problem not in str(error)]
            raise UserError("\n".join([*causes, str(error)])) from None

    def _knows_presets(self, recipe: MethodRecipe) -> bool:
        strange = [name for name in recipe.table.presets if name not in presets()]
        if strange:
            self.problems.append(f"Skipped the method {recipe.name!r}: {unknown('preset', strange[0], presets())}")
        return not strange

    def _recipe(self, path: Path) -> list[Registration]:
        own = next((file for file in shipped("methods") if file.stem == path.stem), None)
        if own and path.is_file() and filecmp.cmp(own, path, shallow=False):
            return []  # the working folder is a checkout
        try:
            return [Registration("method", path.stem, "", read_method(path), path)]
        except UserError as error:
            self.problems.append(f"Skipped a recipe. {error}")
            return []

    def _load_packages(self) -> set[str]:
        packages = set()
        for entry in entry_points(group=ENTRY_POINT_GROUP):
            try:
                importlib.import_module(entry.module)
                packages.add(entry.module.partition(".")[0])
            except (Exception, SystemExit) as error:
                plugins.REGISTERED.pop(entry.module, None)
                self.problems.append(f"Skipped the installed plug-in {entry.name!r}: {plugins.located(error)}.")
        return packages

    def _load_file(self, path: Path) -> str:
        """The name of the file's module, or "" if it is broken."""
        try:
            name = plugins.run_file(path).__name__
        except (Exception, SystemExit) as error:
            self.problems.append(f"Skipped the plug-in {path}: {plugins.located(error)}.")
            return ""
        if not plugins.REGISTERED.get(name):
            self.problems.append(
                f"The plug-in {path} registers no method or evaluator: use @register_method or @register_evaluator."
            )
        return name
