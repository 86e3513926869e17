"""Markdown, as GitHub shows it."""

import re
from collections.abc import Iterator, Sequence

from udg_bench.progress import one_line
from udg_bench.report.formats.lines import HOLES_NOTE, WORDS, Field, blocks, headings, setup_line
from udg_bench.report.headline import headline
from udg_bench.report.table import Table

_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]|~$#!<>&]", lambda found: _ENTITIES.get(found[0], "\\" + found[0]), one_line(text))


def _marked(field: Field) -> str:
    return f"**{escape(field.text)}**" if field.bold else escape(f"{field.text} {field.sign}".rstrip())


def _line(texts: Sequence[str]) -> str:
    return f"| {' | '.join(texts)} |"


def _block(table: Table, columns: Sequence[str], lines: Sequence[Sequence[Field]]) -> str:
    """A group's table, without the columns that its heading has made blank."""
    titles = [escape(text) for text in headings(table, columns)]
    rule = ["---", *("---" if column in WORDS else "---:" for column in columns)]
    texts = [[_marked(field) for field in line] for line in lines]
    kept = [position for position in range(len(titles)) if any(line[position] for line in texts)]
    return "\n".join(_line([line[position] for position in kept]) for line in (titles, rule, *texts))


def _table(table: Table) -> Iterator[str]:
    if table.label:
        yield f'<a id="{table.label}"></a>'
    yield f"## {escape(table.caption or table.title)}"
    if table.setup:
        yield escape(setup_line(table))
    for panel in table.panels:
        yield f"### {escape(panel.title)}"
        answer = " ".join(headline(table, panel)).strip()
        if answer:
            yield re.sub(r"^(\d*)([-+.)])", r"\1\\\2", escape(answer))  # a row's name must not open a list
        for heading, lines in blocks(table, panel):
            if heading:
                yield f"*{escape(heading.strip())}*"
            yield _block(table, table.shown(panel), lines)
    yield "\n".join(f"- {escape(note)}" for note in table.notes)
    if table.commands:
        yield HOLES_NOTE
        yield "\n".join(["```sh", *map(one_line, table.commands), "```"])


def render(tables: Sequence[Table]) -> str:
    opening = "Written by `udg-bench leaderboard`."
    return "\n\n".join(["# Leaderboard", opening, *(part for table in tables for part in _table(table))]) + "\n"
