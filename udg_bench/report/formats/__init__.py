"""The output formats of a leaderboard."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` lists the formats, and must not wait for pydantic
    from udg_bench.report.table import Table

# The module and file suffix of each format. The module has a function `render_<format>`.
FORMATS = {
    "md": ("text", ".md"),
    "csv": ("data", ".csv"),
    "json": ("data", ".json"),
    "latex": ("latex", ".tex"),
    "html": ("html", ".html"),
}
# Patterns that recognize the files that udg-bench wrote. No other file is ever overwritten.
SIGNATURES = {
    ".md": rb"\A# Leaderboard\s+Written by `udg-bench leaderboard`",
    ".csv": rb"\Aprotocol,preset,data,.*subject,evaluator,label_fraction,",
    ".json": rb'\A\{\s+"schema_version": \d+,\s+"tables": \[',
    ".tex": rb"\A% Written by udg-bench leaderboard\.",
    ".html": rb"<title>udg-bench leaderboard</title>",
}


def render(tables: "Sequence[Table]", name: str) -> str:
    text: str = getattr(import_module(f"{__name__}.{FORMATS[name][0]}"), f"render_{name}")(tables)
    return text
