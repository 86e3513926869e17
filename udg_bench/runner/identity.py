"""Identify the code of a method or an evaluator, for cache keys and table rows.

The identity is a digest of the source files that are not as shipped: a user's own files, and edited built-in ones. It
is empty for shipped code, which is known by its declared version alone. If the source is unknown, as in a notebook,
the identity is random, so nothing is reused.
"""

import ast
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType
from typing import Any

from udg_bench.config.plugins import SOURCES, is_installed, plugin_files, source_file
from udg_bench.errors import UserError
from udg_bench.hashing import IMPORTED_AT, PACKAGE, digest, source_digest

PINS = PACKAGE / "shipped_code.json"  # written by tests/golden/pin.py once the golden values hold
# The rest of udg-bench counts only by the versions in config/versions.py.
_PINNED_FOLDERS = (PACKAGE / "methods", PACKAGE / "nn", PACKAGE / "evaluation" / "evaluators")
_ALSO_CHECKED_FOR_PATCHES = [PACKAGE / name for name in ("data/augment.py", "data/transforms.py", "evaluation/base.py")]
_STYLE_MIX = PACKAGE / "nn" / "stylemix.py"  # public, so a plugin can call it without an import statement

Modules = tuple[tuple[str, bytes], ...]  # the name and source of each


@dataclass(frozen=True, eq=False)
class Code:
    """A loaded class and its identity."""

    cls: Any
    identity: str
    is_known: bool  # if false, the identity is random
    is_edited: bool  # some of udg-bench's own files are not as shipped
    built_in: Modules  # the modules of udg-bench that the class uses

    def check_unpatched(self) -> None:
        """Raise if a built-in module in memory differs from its source, which the identity stands for."""
        loaded = tuple((name, source) for name, source in self.built_in if name in sys.modules)
        _compare(_expected_members(loaded))
        for base in self.cls.__mro__:
            if (
                base.__module__ in dict(loaded)
                and getattr(sys.modules[base.__module__], base.__name__, None) is not base
            ):
                raise UserError(f"{base.__module__} was reloaded, and its old code is still in use. Restart Python.")


def random_id() -> str:
    return uuid.uuid4().hex


def code_of(cls: type) -> Code:
    files = source_files(cls)
    built_in = {file: file.read_bytes() for file in sorted(files) if file.is_relative_to(PACKAGE)}
    users = {file: file.read_bytes() for file in sorted(files - built_in.keys())}
    edited = [file for file in built_in if _is_pinned(file) and _pin(built_in[file]) != _pins().get(_name(file))]
    modules = tuple(("udg_bench." + _name(file)[:-3].replace("/", "."), built_in[file]) for file in built_in)

    # An evaluator made from a closure is not `cached`: only a plugin file, which is run anew, determines its values.
    has_file = bool(plugin_files(cls)) or (
        getattr(cls, "cached", True) and source_file(sys.modules.get(cls.__module__)) in files
    )
    if not (has_file and all(_is_current(file, source) for file, source in users.items())):
        return Code(cls, random_id()[:16], False, bool(edited), modules)

    parts: list[Any] = [[_name(file), _pin(built_in[file])] for file in edited]
    if len(users) > 1:  # with their names, so that swapping the contents of two files is a change
        root = os.path.commonpath(list(users))
        parts += [[file.relative_to(root).as_posix(), source_digest(source)] for file, source in users.items()]
    else:
        parts += map(source_digest, users.values())
    return Code(cls, digest(parts)[:16] if parts else "", True, bool(edited), modules)


def _is_current(file: Path, source: bytes) -> bool:
    """Return whether this process runs what a user's file holds now."""
    if file not in SOURCES and file in map(source_file, list(sys.modules.values())):
        return max(file.stat().st_mtime, file.stat().st_ctime) <= IMPORTED_AT
    return SOURCES.setdefault(file, source) == source  # a new entry is a file that some function will import


def present_pins() -> dict[str, str]:
    """Return the current digest of each file that a built-in method or evaluator may use."""
    files = sorted(file for folder in _PINNED_FOLDERS for file in folder.glob("*.py") if _is_pinned(file))
    return {_name(file): _pin(file.read_bytes()) for file in files}


@cache
def _pins() -> dict[str, str]:
    return dict(json.loads(PINS.read_bytes()))


def _pin(source: bytes) -> str:
    return source_digest(source)[:16]


def _name(file: Path) -> str:
    return file.relative_to(PACKAGE).as_posix()


def _is_pinned(file: Path) -> bool:
    return file.parent in _PINNED_FOLDERS and file.name != "__init__.py"


def _is_checked(file: Path) -> bool:
    return _is_pinned(file) or file in _ALSO_CHECKED_FOR_PATCHES


def source_files(cls: type) -> set[Path]:
    """Return the files of a class and its bases, and those that they import, except libraries."""
    waiting, roots, packages = [], [], []
    if not cls.__module__.startswith("udg_bench."):
        waiting += [*plugin_files(cls), _STYLE_MIX]
    for base in cls.__mro__:
        module = sys.modules.get(base.__module__)
        file = source_file(module)
        if not (file and file.is_file()) or base.__module__.partition(".")[0] in ("torch", "abc", "typing"):
            continue
        waiting.append(file)
        if not file.is_relative_to(PACKAGE):
            roots.append(file.parents[base.__module__.count(".") + (file.name == "__init__.py")])
            packages.append(roots[-1] / file.relative_to(roots[-1]).parts[0])  # counts even if it is installed
            waiting += _files_of_globals(vars(module))

    files: set[Path] = set()
    while waiting:
        file = waiting.pop()
        if file in files:
            continue
        if _is_checked(file):
            files.add(file)
            waiting += _built_in_imports(file, file.read_bytes())
        elif not is_installed(file) or any(map(file.is_relative_to, packages)):
            files.add(file)
            waiting += _imported_files(file, [file.parent, *roots, *map(Path, sys.path)])
    return files


@lru_cache(maxsize=256)
def _built_in_imports(file: Path, source: bytes) -> list[Path]:
    return list(filter(_is_checked, set(_imported_files(file, []))))


def _imported_files(file: Path, search_path: list[Path]) -> Iterator[Path]:
    """Yield every file that an import in `file` may run, including imports inside functions."""
    for level, name in _imports(file.read_bytes()):
        parts = [part for part in name.split(".") if part]
        module = sys.modules.get(parts[0])
        loaded_from = [*getattr(module, "__path__", ()), source_file(module)]
        folders = [Path(path).parent for path in loaded_from if path and Path(path).stem == parts[0]]
        if level:
            folders = list(file.parents[level - 1 : level])
        elif parts[0] != "udg_bench":
            folders += search_path  # the module may not be loaded yet, or another plugin's may have its name
        for folder in folders:
            candidates = [folder / "__init__.py"] if level else []
            for count in range(1, len(parts) + 1):
                path = folder.joinpath(*parts[:count])
                candidates += [path.with_suffix(".py"), path / "__init__.py"]
            yield from (path.resolve() for path in candidates if path.is_file())


def _imports(source: bytes) -> Iterator[tuple[int, str]]:
    """Yield the relative level and dotted name of everything that the source imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from ((0, str(name.value)) for name in node.args[:1] if isinstance(name, ast.Constant) and name.value)


def _files_of_globals(namespace: dict[str, Any]) -> Iterator[Path]:
    """Yield the files behind a module's globals, which may have been loaded by path or by a computed name."""
    for value in list(namespace.values()):
        if isinstance(value, FunctionType):
            file: Path | None = Path(value.__code__.co_filename).resolve()
        else:
            file = source_file(sys.modules.get(value.__module__) if isinstance(value, type) else value)
        if file and file.suffix == ".py" and file.is_file():
            yield file


@lru_cache(maxsize=256)
def _expected_members(modules: Modules) -> dict[str, dict[str, Any]]:
    """Run each module's source in a new namespace, and describe what it defines."""
    expected = {}
    for name, source in modules:
        namespace = {"__name__": name}
        exec(compile(source, name, "exec", dont_inherit=True), namespace)
        expected[name] = {key: _describe(value, name) for key, value in namespace.items() if not key.startswith("__")}
    _compare(expected)  # the new namespaces import from the live modules, so never cache them while one is patched
    return expected


def _compare(expected: dict[str, dict[str, Any]]) -> None:
    for name, members in expected.items():
        for key, description in members.items():
            if _describe(getattr(sys.modules[name], key, None), name) != description:
                raise UserError(
                    f"{name}.{key} was patched, or its file was edited after Python loaded it, so its results would be "
                    "mistaken for the built-in code's. To change a method, subclass it and register the subclass; to "
                    "change an evaluator, register your own. Then restart Python."
                )


def _describe(value: Any, module: str) -> Any:
    """Return a value that is equal for two runs of the same definition in `module`."""
    if isinstance(value, type) and value.__module__ == module:
        members = {k: v for k, v in vars(value).items() if isinstance(v, FunctionType) or not k.startswith("__")}
        return _describe([value.__qualname__, value.__bases__, members], module)
    if isinstance(value, type | set | frozenset):
        return value
    if isinstance(value, list | tuple):
        return [_describe(item, module) for item in value]
    if isinstance(value, dict):
        return {key: _describe(item, module) for key, item in value.items()}
    # The functions inside decorators, properties and partials.
    inner = [getattr(value, name, None) for name in ("__wrapped__", "fget", "func")]
    described = [_describe(function, module) for function in inner if isinstance(function, FunctionType)]
    if isinstance(value, FunctionType):
        return [value.__code__, _describe([value.__defaults__, value.__kwdefaults__], module), described]
    return [re.sub(r" at 0x\w+", "", repr(value)), described]
