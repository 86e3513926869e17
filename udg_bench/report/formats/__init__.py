"""A leaderboard's tables as text, in one module for each format."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` lists the formats, and must not wait for pydantic
    from udg_bench.report.table import Table

# Each format's module and suffix.
FORMATS = {
    "md": ("markdown", ".md"),
    "csv": ("csv_rows", ".csv"),
    "json": ("json_tree", ".json"),
    "latex": ("latex", ".tex"),
    "html": ("html_page", ".html"),
}
# A pattern for the files of each suffix that udg-bench wrote. No other file is ever replaced.
SIGNATURES = {
    ".md": rb"\A# Leaderboard\s+Written by `udg-bench leaderboard`",
    ".csv": rb"\Aprotocol,preset,data,.*subject,evaluator,label_fraction,",
    ".json": rb'\A\{\s+"schema_version": \d+,\s+"tables": \[',
    ".tex": rb"\A% Written by udg-bench leaderboard\.",
    ".html": rb"<title>udg-bench leaderboard</title>",
}


def render(tables: "Sequence[Table]", name: str) -> str:
    text: str = import_module(f"{__name__}.{FORMATS[name][0]}").render(tables)
    return text
