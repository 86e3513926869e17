"""Digests of values, files and source code."""

import ast
import dataclasses
import hashlib
import json
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parent
IMPORTED_AT = time.time()


def plain(value: Any) -> Any:
    """Round-trip a value through JSON, so that dataclasses become dicts and tuples become lists."""
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=dataclasses.asdict).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=1024)
def source_digest(source: str | bytes) -> str:
    """Hash Python source without comments, docstrings, layout and error messages, the same on every Python version."""
    return digest(_tree(ast.parse(source)))


def _tree(node: Any) -> Any:
    """Convert a syntax tree to JSON values. Empty fields are left out, since new Python versions add them."""
    if isinstance(node, list):
        return [_tree(item) for item in node if not (isinstance(item, ast.Expr) and _is_text(item.value))]
    if isinstance(node, ast.Constant) or not isinstance(node, ast.AST):
        return ascii(getattr(node, "value", node))
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call) and all(map(_is_text, node.exc.args)):
        fields["exc"] = node.exc.func
    if isinstance(node, ast.JoinedStr):
        fields["values"] = [part for part in node.values if not (isinstance(part, ast.Constant) and part.value == "")]
    trees = {name: _tree(value) for name, value in fields.items() if value is not None}
    return [type(node).__name__, {name: tree for name, tree in trees.items() if tree}]


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))
