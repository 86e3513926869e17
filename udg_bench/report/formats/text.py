"""The text of a table's cells and headings, shared by all human-readable formats, and the Markdown format."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from udg_bench.progress import format_tflop, one_line
from udg_bench.report.published import NOT_STATED
from udg_bench.report.ranking import headline, main_group
from udg_bench.report.stats import number
from udg_bench.report.table import (
    BACKBONE,
    COMPUTE,
    GAIN,
    INIT,
    MEAN_RANK,
    PARAMS,
    RANK,
    SEEDS,
    Group,
    Panel,
    Row,
    Table,
    TableCell,
)

MISSING = "-"
MISSING_NOTE = "An incomplete row has no average and no rank. To fill it, add your --data and --plugin to:"
TEXT_COLUMNS = (BACKBONE, INIT)
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


@dataclass(frozen=True)
class Field:
    text: str
    value: float | None = None  # to sort by
    cell: TableCell | None = None

    @property
    def bold(self) -> bool:
        return self.cell is not None and self.cell.place == 1

    @property
    def sign(self) -> str:
        return self.cell.sign if self.cell else ""


def headings(table: Table, columns: Sequence[str]) -> list[str]:
    return [one_line(text) for text in (table.row_heading, *map(table.heading, columns))]


def group_heading(table: Table, group: Group) -> str:
    """Return a group's heading. If one group has a heading, all do, so that none seems to stand under another's."""
    if group.source:
        stated = [f"{c.lower()} {group.shared(c)}" for c in TEXT_COLUMNS if group.shared(c) not in ("", NOT_STATED)]
        return one_line("; ".join([f"Published, not measured here: {group.source}", *stated]))
    if not table.setup:
        return one_line(group.setup)
    return "Measured here" if any(other.source for panel in table.panels for other in panel.groups) else ""


def setup_line(table: Table) -> str:
    return one_line(f"Setup: {table.setup}.") if table.setup else ""


def row_label(row: Row) -> str:
    return one_line(f"{row.title} {row.marks}".strip())


def field(row: Row, column: str) -> Field:
    cell = row.cells.get(column)
    if cell and cell.printed:
        return Field(cell.printed, cell.value, cell)
    if cell:
        text = cell.estimate.text() if column == GAIN else cell.summary.text()
        if cell.summary.n != len(row.seeds):
            text += f" (n={cell.summary.n})"
        return Field(f"{text} (default)" if cell.is_default else text, cell.value, cell)
    if column in TEXT_COLUMNS:
        return Field(one_line(row.backbone if column == BACKBONE else row.init))
    if column == COMPUTE and row.tflop is not None:
        return Field(format_tflop(row.tflop), row.tflop)
    if column == PARAMS and row.n_parameters:
        return Field(f"{row.n_parameters / 1e6:.3g}M", row.n_parameters)
    if column == MEAN_RANK and row.mean_rank:
        return Field(f"{row.mean_rank:.2f}", row.mean_rank)
    count = {SEEDS: len(row.seeds), RANK: row.rank}.get(column)
    return Field(str(count), count) if count else Field(MISSING)


def fields(table: Table, group: Group, row: Row, columns: Sequence[str]) -> list[Field]:
    """Return a row's line, without the backbone or init that its heading already gives."""
    blank = [column for column in TEXT_COLUMNS if group.shared(column) and not table.chosen_columns]
    return [Field(row_label(row)), *(Field("") if column in blank else field(row, column) for column in columns)]


def chance_line(table: Table, columns: Sequence[str]) -> list[Field]:
    """Return the line of chance levels. It is empty if a layout chose the rows, and a note gives them instead."""
    if table.chosen_rows or table.is_ablation or not table.chance.keys() & set(columns):
        return []
    return [Field("chance"), *(Field(number(table.chance[c]) if c in table.chance else "") for c in columns)]


def shown_groups(table: Table, panel: Panel) -> list[Group]:
    """Return a panel's groups with the main one first. Its control is not repeated at the foot of the others."""
    main = main_group(table, panel)
    if not main or table.chosen_rows:
        return panel.groups
    controls = {(row.title, row.plainest.initialization) for row in main.rows if row.is_control and row.results}

    def without_repeat(group: Group) -> Group:
        *others, last = group.rows
        is_repeat = last.is_control and others and (last.title, last.plainest.initialization) in controls
        return replace(group, rows=others) if is_repeat and last.plainest.tuning == main.first.tuning else group

    return [main, *(without_repeat(group) for group in panel.groups if group is not main)]


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]|~$#!<>&]", lambda found: _ENTITIES.get(found[0], "\\" + found[0]), one_line(text))


def _markdown_grid(table: Table, columns: Sequence[str], lines: Sequence[Sequence[Field]]) -> str:
    """Return one group's table, without its blank columns."""
    titles = [_escape(text) for text in headings(table, columns)]
    rule = ["---", *("---" if column in TEXT_COLUMNS else "---:" for column in columns)]
    texts = [
        [f"**{_escape(one.text)}**" if one.bold else _escape(f"{one.text} {one.sign}".rstrip()) for one in line]
        for line in lines
    ]
    kept = [position for position in range(len(titles)) if any(line[position] for line in texts)]
    return "\n".join(f"| {' | '.join(line[position] for position in kept)} |" for line in (titles, rule, *texts))


def _markdown_blocks(table: Table) -> Iterator[str]:
    if table.label:
        yield f'<a id="{table.label}"></a>'
    yield f"## {_escape(table.caption or table.title)}"
    yield _escape(setup_line(table))
    for panel in table.panels:
        yield f"### {_escape(panel.title)}"
        answer = _escape(" ".join(headline(table, panel)).strip())
        yield re.sub(r"^(\d*)([-+.)])", r"\1\\\2", answer)  # a row's name must not start a list
        columns = table.shown(panel)
        for position, group in enumerate(shown_groups(table, panel)):
            if group_heading(table, group):
                yield f"*{_escape(group_heading(table, group).strip())}*"
            lines = [fields(table, group, row, columns) for row in group.rows]
            chance = chance_line(table, columns) if position == 0 and not group.source else []
            yield _markdown_grid(table, columns, [*lines, chance] if chance else lines)
    yield "\n".join(f"- {_escape(note)}" for note in table.notes)
    if table.commands:
        yield MISSING_NOTE
        yield "\n".join(["```sh", *map(one_line, table.commands), "```"])


def render_md(tables: Sequence[Table]) -> str:
    blocks = [block for table in tables for block in _markdown_blocks(table) if block]
    return "\n\n".join(["# Leaderboard", "Written by `udg-bench leaderboard`.", *blocks]) + "\n"
