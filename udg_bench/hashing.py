"""Digests of values, files and source code."""

import ast
import dataclasses
import hashlib
import json
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parent
IMPORTED_AT = time.time()


def plain(value: Any) -> Any:
    """A value as JSON would give it back: dataclasses become dicts, and tuples lists."""
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=dataclasses.asdict).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def source_digest(source: str | bytes) -> str:
    """The digest of Python source without its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return digest(ast.unparse(tree))


def code_digest(files: Iterable[Path]) -> str:
    return digest(sorted(source_digest(file.read_bytes()) for file in files))


@cache
def package_digest(*parts: str) -> str:
    """The digest of some of this package's folders and files."""
    paths = [PACKAGE / part for part in parts]
    return code_digest(file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path]))


def with_local_imports(file: Path, roots: list[Path], is_local: Callable[[Path], bool]) -> set[Path]:
    """A file and all the local files that it imports, looking modules up in `roots`."""
    found: set[Path] = set()
    waiting = [file.resolve()]
    while waiting:
        current = waiting.pop()
        if current in found:
            continue
        found.add(current)
        for node in ast.walk(ast.parse(current.read_bytes())):
            if isinstance(node, ast.Import):
                modules, bases = [alias.name for alias in node.names], roots
            elif isinstance(node, ast.ImportFrom):
                modules = [f"{node.module or ''}.{alias.name}" for alias in node.names]
                bases = list(current.parents[node.level - 1 : node.level]) if node.level else roots
            else:
                continue
            for base in bases:
                for module in modules:
                    waiting += filter(is_local, _module_files(base, module))
    return found


def _module_files(base: Path, module: str) -> list[Path]:
    """The files that importing `a.b.c` from `base` runs."""
    candidates = [base / "__init__.py"] if module.startswith(".") else []
    for part in filter(None, module.split(".")):
        candidates += [base / f"{part}.py", base / part / "__init__.py"]
        base = base / part
    return [path.resolve() for path in candidates if path.is_file()]
