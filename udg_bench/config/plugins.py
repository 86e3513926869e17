"""Register and load users' code: plugin files, installed packages and the classes that recipes name."""

import importlib
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from udg_bench.config.recipes import MethodRecipe, MethodTable
from udg_bench.config.schema import build
from udg_bench.errors import UserError, describe
from udg_bench.hashing import PACKAGE, digest

C = TypeVar("C", bound=type)

FILE_MODULE = "udg_bench_plugin_"  # prefix of the module name that a plugin file runs under
_LIBRARIES = ("udg_bench", "torch", "timm", "lightly", "numpy", "importlib")
_INSTALL_FOLDERS = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib", "purelib", "platlib")]


@dataclass(frozen=True)
class Registration:
    kind: str  # "method" or "evaluator"
    name: str
    defined_as: str  # the name of the class or function
    item: Any = field(compare=False)  # a MethodRecipe, or an evaluator class
    file: Path | None = field(compare=False)


REGISTERED: dict[str, list[Registration]] = {}  # by the name of the registering module
SOURCES: dict[Path, bytes] = {}  # plugin files and their helper files, as they were loaded


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9._+-]{0,63}", name) or name == "all":
        raise UserError(
            f"Invalid method name {name!r}. Use up to 64 lowercase letters, digits and - _ . +, such as 'my-method'."
        )


def register_method(name: str, **recipe: Any) -> Callable[[C], C]:
    """Return a class decorator that makes a `Method` available as `--method name`.

    The keywords are recipe keys, such as `title`, `citation`, `needs_vit`, `uses_domains`, `optimizer={"lr": 1e-3}`
    and `presets={"small": {"method": {...}}}`. A subclass of a registered method inherits its recipe, and these keys
    override it at every preset.
    """
    check_name(name)
    search = recipe.get("search")
    for key, values in search.items() if isinstance(search, dict) else ():
        if not isinstance(key, str) or isinstance(values, tuple):  # a pair could mean two values or a range
            raise UserError(f"search takes a list or a dict for each setting's name, not {key!r}: {values!r:.100}.")
    table = build(MethodTable, recipe)
    caller = sys._getframe(1).f_globals

    def decorate(cls: C) -> C:
        register("method", name, MethodRecipe(name, table, cls, None, "plugin"), cls.__name__, caller)
        return cls

    return decorate


def register(kind: str, name: str, item: Any, defined_as: str, caller: Mapping[str, Any]) -> None:
    """Add a registration. `caller` holds the globals of the user's module."""
    file = caller.get("__file__")
    new = Registration(kind, name, defined_as, item, Path(file).resolve() if file else None)
    entries = REGISTERED.setdefault(caller.get("__name__", ""), [])
    entries[:] = [*(entry for entry in entries if entry != new), new]  # a notebook cell may run again


def plugin_files(cls: type) -> list[Path]:
    """Return the plugin and helper files that registered a class."""
    entries = (entry for module in REGISTERED.values() for entry in module)
    files = (entry.file for entry in entries if getattr(entry.item, "implementation", entry.item) is cls)
    return [file for file in files if file in SOURCES]


def source_file(module: object) -> Path | None:
    """Return a module's `.py` file, if it has one."""
    name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return _resolved(os.path.abspath(name)) if isinstance(name, str) and name.endswith(".py") else None  # noqa: PTH100


@cache
def _resolved(path: str) -> Path:
    return Path(path).resolve()


def is_installed(file: Path) -> bool:
    """Return whether a file belongs to udg-bench, the standard library or an installed package."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return in_packages or any(file.is_relative_to(folder) for folder in (PACKAGE, *_INSTALL_FOLDERS))


def located(error: BaseException) -> str:
    """Describe an exception on one line, with the last line of the user's code in its traceback."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    libraries = [sys.modules[name].__path__[0] + os.sep for name in _LIBRARIES if name in sys.modules]
    frames = traceback.extract_tb(error.__traceback__)
    frames_outside = [frame for frame in frames if not frame.filename.startswith((*libraries, "<frozen"))]
    user_frames = [frame for frame in frames_outside if not is_installed(Path(frame.filename))]
    # An installed plugin is in site-packages too, and is the first package that we called.
    user_frames = user_frames or [frame for frame in frames_outside[:1] if "-packages" in frame.filename]
    text = str(error).rstrip(".") if isinstance(error, UserError) else describe(error)
    return f"{text} ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else text


def run_file(path: Path) -> ModuleType:
    """Run a Python file as a new module, with fresh copies of its helper files."""
    if not path.is_file():
        raise UserError("no such file")
    path = path.resolve()
    _unload_helpers(path.parent)
    module = ModuleType(FILE_MODULE + digest(str(path))[:12])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look up their module
    REGISTERED.pop(module.__name__, None)
    SOURCES[path] = path.read_bytes()
    with _importing_from(path.parent):
        exec(compile(SOURCES[path], str(path), "exec", dont_inherit=True), module.__dict__)
    return module


def _unload_helpers(folder: Path) -> None:
    """Unload the helpers that `folder` provides. After any edit unload all, since they may refer to each other."""
    edited = [file for file, source in SOURCES.items() if not file.is_file() or file.read_bytes() != source]
    for name, module in list(sys.modules.items()):
        if source_file(module) in SOURCES and not name.startswith((FILE_MODULE, "__main__")):
            package = name.partition(".")[0]
            if edited or (folder / f"{package}.py").exists() or (folder / package).is_dir():
                del sys.modules[name]
    for file in edited:
        del SOURCES[file]
        with suppress(OSError):  # cached bytecode misses an edit made within the same second
            Path(cache_from_source(str(file))).unlink()
    for name in list(REGISTERED) if edited else ():
        if name not in sys.modules and any(entry.file for entry in REGISTERED[name]):
            del REGISTERED[name]


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Put `folder` first on the import path, and add the user's files that get imported to `SOURCES`."""
    before, dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = dont_write_bytecode
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # for imports inside functions
        for name in set(sys.modules) - before:
            file = source_file(sys.modules[name])
            if file and file.is_file() and not is_installed(file):
                SOURCES[file] = file.read_bytes()


def class_file(recipe: MethodRecipe) -> Path | None:
    """Return the file of a recipe whose class is given as `file.py:Class`."""
    location = str(recipe.implementation).rpartition(":")[0]
    return recipe.file.parent / location.replace("\\", "/") if location.endswith(".py") and recipe.file else None


def load_class(recipe: MethodRecipe) -> type:
    if not isinstance(recipe.implementation, str):
        return recipe.implementation
    location, _, name = recipe.implementation.rpartition(":")
    file = class_file(recipe)
    try:
        module = run_file(file) if file else importlib.import_module(location)
        cls: type = getattr(module, name)
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot load {recipe.implementation!r}, named in {recipe.file}: {located(error)}.") from error
    return cls
