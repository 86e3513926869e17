"""Running users' code: plug-in files, installed packages and the classes that recipes name."""

import importlib
import os
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any, TypeVar

from udg_bench.config.loaded import DIGESTED, SOURCES, file_of, is_installed
from udg_bench.config.recipes import MethodRecipe, MethodTable
from udg_bench.config.schema import build
from udg_bench.errors import UserError, describe
from udg_bench.hashing import digest

C = TypeVar("C", bound=type)


@dataclass(frozen=True)
class Registration:
    kind: str  # the `what` of the registry that it joins
    name: str
    defined_as: str  # the name of its class or function
    item: Any = field(compare=False)
    file: Path | None = field(compare=False)


# All that was registered in this process, by the module that did it.
REGISTERED: dict[str, list[Registration]] = {}
FILE_MODULE = "udg_bench_plugin_"
_NEIGHBOURS: dict[str, Path] = {}  # modules that plug-in files imported from their own folders
_LIBRARIES = ("udg_bench", "torch", "timm", "lightly", "numpy", "importlib")


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9._+-]{0,63}", name) or name == "all":
        raise UserError(
            f"{name!r} cannot name a method: use up to 64 lower-case letters, digits and - _ . +, such as 'my-method'."
        )


def register_method(name: str, **recipe: Any) -> Callable[[C], C]:
    """A class decorator that makes a `Method` available as `--method name`.

    The keywords are the keys of a method's recipe, such as `title`, `citation`, `needs_vit`,
    `uses_domains`, `optimizer={"lr": 1e-3}` and `presets={"cpu": {"method": {...}}}`.
    A subclass of a method inherits that method's recipe, and these keys override it at every preset.
    """
    check_name(name)
    _check_search(recipe.get("search"))
    table = build(MethodTable, recipe)
    caller = sys._getframe(1).f_globals

    def add(cls: C) -> C:
        register("method", name, MethodRecipe(name, table, cls, _file(caller), "plugin"), cls.__name__, caller)
        return cls

    return add


def _check_search(search: object) -> None:
    """Python has forms that TOML lacks. A pair could be meant as two values or as a range."""
    for key, tried in search.items() if isinstance(search, dict) else ():
        if not isinstance(key, str) or isinstance(tried, tuple):
            raise UserError(f"search takes a list or a dict for each setting's name, not {key!r}: {tried!r:.100}.")


def register(kind: str, name: str, item: Any, defined_as: str, caller: Mapping[str, Any]) -> None:
    """`caller` holds the globals of the user's module."""
    new = Registration(kind, name, defined_as, item, _file(caller))
    entries = REGISTERED.setdefault(caller.get("__name__", ""), [])
    entries[:] = [*(entry for entry in entries if entry != new), new]  # a notebook's cell may run again


def _file(caller: Mapping[str, Any]) -> Path | None:
    file = caller.get("__file__")
    return Path(file) if file else None


def located(error: BaseException) -> str:
    """An exception on one line, with the last place in the user's own code that it passed."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    packages = [sys.modules[name].__path__[0] + os.sep for name in _LIBRARIES if name in sys.modules]
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith((*packages, "<frozen"))]
    installed = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
    own = [frame for frame in outside if not frame.filename.startswith(installed)]
    # An installed plug-in lies among the libraries, and is the first of them that we called.
    own = own or [frame for frame in outside[:1] if frame.filename.startswith(installed[1:])]
    text = str(error).rstrip(".") if isinstance(error, UserError) else describe(error)
    return f"{text} ({own[-1].filename}, line {own[-1].lineno})" if own else text


def run_file(path: Path) -> types.ModuleType:
    """Run a Python file as a module. It and the files that it imports from beside it are read afresh."""
    if not path.is_file():
        raise UserError("no such file")
    path = path.resolve()
    _forget_edited_imports()
    module = types.ModuleType(FILE_MODULE + digest(str(path))[:12])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    REGISTERED.pop(module.__name__, None)
    SOURCES[path] = [path.read_bytes()]
    with _neighbours_importable(path.parent):
        # Compiled from the bytes, since cached bytecode misses an edit made within the same second.
        exec(compile(SOURCES[path][0], str(path), "exec", dont_inherit=True), module.__dict__)
    return module


def _forget_edited_imports() -> None:
    """Python would go on running the old code of a module that a plug-in imports from any other folder."""
    edited = [file for file, source in DIGESTED.items() if not file.is_file() or file.read_bytes() != source]
    if not edited:
        return
    for name, module in list(sys.modules.items()):
        if file_of(module) in DIGESTED and name not in ("__main__", *REGISTERED) and not name.startswith(FILE_MODULE):
            del sys.modules[name]  # all of them, since one may hold the functions of another
    for file in edited:
        del DIGESTED[file]
        with suppress(OSError):  # its bytecode would miss an edit made within the same second
            Path(cache_from_source(str(file))).unlink()


@contextmanager
def _neighbours_importable(folder: Path) -> Iterator[None]:
    for name, file in list(_NEIGHBOURS.items()):
        if file.is_relative_to(folder) or (folder / f"{name}.py").exists():
            sys.modules.pop(name, None)
            del _NEIGHBOURS[name]
    before, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # for imports inside functions
        for name in set(sys.modules) - before:
            file, top = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""), name.partition(".")[0]
            if top != "udg_bench" and (file == folder / f"{top}.py" or file.is_relative_to(folder / top)):
                _NEIGHBOURS[name] = file
            if file.suffix == ".py" and top != "udg_bench" and file.is_file() and not is_installed(file):
                DIGESTED[file.resolve()] = file.read_bytes()


def class_file(recipe: MethodRecipe) -> Path | None:
    """The file of a recipe that names its class as `file.py:Class`."""
    where = str(recipe.implementation).rpartition(":")[0]
    return recipe.file.parent / where.replace("\\", "/") if where.endswith(".py") and recipe.file else None


def load_class(recipe: MethodRecipe) -> type:
    if not isinstance(recipe.implementation, str):
        return recipe.implementation
    where, _, name = recipe.implementation.rpartition(":")
    file = class_file(recipe)
    try:
        module = run_file(file) if file else importlib.import_module(where)
        found: type = getattr(module, name)
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot load {recipe.implementation!r}, named in {recipe.file}: {located(error)}.") from error
    return found
