"""The identity of a method's or an evaluator's code.

udg-bench's own files count only where they differ from the pinned ones, so as shipped a class is known by its declared
version alone. Any other file that a class imports counts by its digest.

A digest of a class as Python holds it, for one that no file shows, such as a notebook's.

It tells rows apart. It may miss a difference that lies in a large object, so no cached result is ever taken by it.

The files that a class is made of: its own, its bases', and all that they import from outside the libraries.
"""

import ast
import dis
import json
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from udg_bench.config import loaded
from udg_bench.config.loaded import SOURCES, file_of, is_installed
from udg_bench.hashing import IMPORTED_AT, PACKAGE, digest, source_digest

# The rest of udg-bench is shared machinery, which counts by its declared versions.
OWN_FOLDERS = (PACKAGE / "methods", PACKAGE / "nn", PACKAGE / "evaluation" / "evaluators")
_LIBRARIES = ("torch", "abc", "builtins", "typing")


def source_of(file: Path) -> bytes:
    """As it was loaded, where that is known."""
    return SOURCES[file][-1] if file in SOURCES else file.read_bytes()


def files_of(cls: type) -> tuple[set[Path], bool]:
    """The files, and whether the class and all its bases have one. A class of a notebook has none."""
    files: set[Path] = set()
    all_have_files = True
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] in _LIBRARIES:
            continue
        module = sys.modules.get(base.__module__)
        file = file_of(module)
        if module is None or file is None or not (file in SOURCES or file.is_file()):
            all_have_files = False
            continue
        root = file.parents[base.__module__.count(".") + (file.name == "__init__.py")]
        starts = [file] if file.is_relative_to(PACKAGE) else [file, *_files_in_globals(module)]
        files |= _with_imports(starts, root, own_package=root / file.relative_to(root).parts[0])
    return files, all_have_files


def _with_imports(starts: list[Path], root: Path, own_package: Path) -> set[Path]:
    """`own_package` counts even if it is installed, as a plug-in's may be."""

    def counts(file: Path) -> bool:
        if file.is_relative_to(PACKAGE):
            return _is_own(file)
        return file.is_relative_to(own_package) or not is_installed(file)

    found: set[Path] = set()
    waiting = list(filter(counts, starts))
    while waiting:
        file = waiting.pop()
        if file in found:
            continue
        found.add(file)
        if file.is_relative_to(PACKAGE):
            waiting += _own_imports(file, source_of(file))
            continue
        for level, name in _imports(source_of(file)):
            if level:
                folders = list(file.parents[level - 1 : level])
            else:
                folders = _folders_that_may_hold(name.partition(".")[0], root)
            waiting += [other for folder in folders for other in _module_files(folder, name) if counts(other)]
    return found


def _is_own(file: Path) -> bool:
    return file.parent in OWN_FOLDERS and file.name != "__init__.py"


@lru_cache(maxsize=1024)
def _own_imports(file: Path, source: bytes) -> list[Path]:
    """What one of udg-bench's files imports from `OWN_FOLDERS`. Every run asks this of the same few."""
    found: list[Path] = []
    for level, name in _imports(source):
        folder = file.parents[level - 1] if level else PACKAGE.parent
        found += filter(_is_own, _module_files(folder, name))
    return found


def _folders_that_may_hold(top: str, root: Path) -> list[Path]:
    """Where Python found a top-level module; or, if only a function imports it, where Python will look."""
    module = sys.modules.get(top)
    if module is None:
        return [root, *(Path(folder).resolve() for folder in sys.path)]
    if hasattr(module, "__path__"):
        return [Path(folder).resolve().parent for folder in module.__path__]
    file = file_of(module)
    return [file.parent] if file else []


def _files_in_globals(module: ModuleType) -> Iterator[Path]:
    """They show what was loaded by its path or by a computed name, which no import statement does."""
    for value in list(vars(module).values()):
        if isinstance(value, FunctionType):
            file: Path | None = Path(value.__code__.co_filename).resolve()
        else:
            file = file_of(sys.modules.get(value.__module__) if isinstance(value, type) else value)
        if file and file.suffix == ".py" and file.is_file():
            yield file


@lru_cache(maxsize=1024)
def _imports(source: bytes) -> list[tuple[int, str]]:
    """Each name that may be a module, after the number of its leading dots."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found += [(node.level, f"{node.module or ''}.{alias.name}") for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            found += [(0, str(name.value)) for name in node.args[:1] if isinstance(name, ast.Constant)]
    return found


def _module_files(folder: Path, module: str) -> Iterator[Path]:
    """The files that importing `a.b.c` from `folder` runs."""
    candidates = [folder / "__init__.py"] if module.startswith(".") else []
    for part in filter(None, module.split(".")):
        candidates += [folder / f"{part}.py", folder / part / "__init__.py"]
        folder = folder / part
        if not folder.is_dir():
            break
    return (path.resolve() for path in candidates if path in SOURCES or path.is_file())


_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_KNOWN_LIBRARIES = ("udg_bench", "torch", "timm", "lightly", "numpy", "sklearn", "builtins", "abc", "typing")


def digest_in_memory(cls: type) -> str:
    return digest(_outline(cls, set()))


def _outline(value: Any, visited: set[int]) -> Any:
    """Instructions and constants, with those of all the user's own that they refer to."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if id(value) in visited:
        return "again"
    visited = visited | {id(value)}
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _outline(value.co_consts, visited)]
    if isinstance(value, list | tuple):
        return [_outline(item, visited) for item in value]
    if isinstance(value, dict):
        return [[_outline(key, visited), _outline(item, visited)] for key, item in value.items()]
    if isinstance(value, partial):
        return _outline([value.func, value.args, value.keywords], visited)
    if isinstance(value, staticmethod | classmethod | MethodType):
        return _outline(value.__func__, visited)
    if isinstance(value, property):
        return _outline(value.fget, visited)
    if not isinstance(value, type | FunctionType):
        return type(value).__name__
    if str(value.__module__).partition(".")[0] in _KNOWN_LIBRARIES:
        return value.__qualname__
    if isinstance(value, type):
        members = {name: member for name, member in vars(value).items() if callable(member) or name[:2] != "__"}
        return _outline([members, value.__bases__], visited)
    enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
    return _outline([value.__code__, value.__defaults__, enclosed, _globals_of(value)], visited)


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """Also those that its comprehensions and inner functions name."""
    names, waiting = set[str](), [function.__code__]
    while waiting:
        code = waiting.pop()
        names.update(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}


PINS = PACKAGE / "shipped_code.json"  # tests/golden/pin.py writes it, once the golden values hold
_LENGTH = 16  # digits of a digest


@dataclass(frozen=True)
class Code:
    identity: str = ""  # empty for built-in code as it is shipped
    is_edited: bool = False  # some of udg-bench's own files are not as shipped
    salt: str = ""  # new every time where no file shows all that will run, so that nothing is reused
    stale: tuple[Path, ...] = ()  # files that are no longer what this process runs

    @property
    def cache_key(self) -> str:
        return self.identity + self.salt


def new_salt() -> str:
    return uuid.uuid4().hex


def code_of(cls: type, is_in_files: bool = True) -> Code:
    """`is_in_files` is false for a class that also holds values from elsewhere, as a closure does."""
    files, all_have_files = files_of(cls)
    ours = sorted(file for file in files if file.is_relative_to(PACKAGE))
    theirs = sorted(files - set(ours))
    edits = [_own_digest(source_of(file)) for file in ours if not _is_as_shipped(file)]
    parts = [*edits, *sorted(source_digest(source_of(file)) for file in theirs)]
    stale = tuple(file for file in ours if _is_stale(file))
    is_known = is_in_files and all_have_files and not any(map(_may_differ_in_memory, files))
    if not is_known:
        return Code(digest([parts, digest_in_memory(cls)])[:_LENGTH], bool(edits), new_salt(), stale)
    for file in theirs:
        loaded.DIGESTED[file] = source_of(file)
    return Code(digest(parts)[:_LENGTH] if parts else "", bool(edits), stale=stale)


def present_pins() -> dict[str, str]:
    """The digest of each file that a method or an evaluator may be made of, as it is on the disk."""
    files = sorted(file for folder in OWN_FOLDERS for file in folder.glob("*.py") if file.name != "__init__.py")
    return {file.relative_to(PACKAGE).as_posix(): _own_digest(file.read_bytes()) for file in files}


@cache
def _pins() -> dict[str, str]:
    return dict(json.loads(PINS.read_bytes()))


def _is_as_shipped(file: Path) -> bool:
    return _pins().get(file.relative_to(PACKAGE).as_posix()) == _own_digest(source_of(file))


@lru_cache(maxsize=1024)
def _own_digest(source: bytes) -> str:
    """Of one of udg-bench's files. Its imports count only by what the names that it uses are bound to."""
    module = ast.parse(source)
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    bindings, others = [], []
    for statement in module.body:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            others.append(statement)
            continue
        for alias in statement.names:
            name = alias.asname or alias.name.partition(".")[0]
            if name in used or name == "*":
                bindings.append([name, getattr(statement, "module", None) or "", alias.name])
    return digest([sorted(bindings), source_digest(ast.unparse(ast.Module(others, [])))])[:_LENGTH]


def _is_stale(file: Path) -> bool:
    try:
        return _own_digest(file.read_bytes()) != _own_digest(source_of(file))
    except (OSError, SyntaxError, ValueError):
        return True


def _may_differ_in_memory(file: Path) -> bool:
    """A module that was reloaded after an edit, or a user's that was written after Python may have imported it."""
    if file in loaded.SOURCES:
        return len(set(map(source_digest, loaded.SOURCES[file]))) > 1
    if file.is_relative_to(PACKAGE) or file.stat().st_mtime <= IMPORTED_AT:
        return False
    if loaded.DIGESTED.get(file) == file.read_bytes():
        return False
    return any(loaded.file_of(module) == file for module in list(sys.modules.values()))
