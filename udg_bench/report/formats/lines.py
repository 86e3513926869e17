"""A table's rows as the texts that a reader sees, for every format that is read by people."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from udg_bench.progress import one_line, work
from udg_bench.report.published import NOT_STATED
from udg_bench.report.stats import number
from udg_bench.report.table import (
    BACKBONE,
    COMPUTE,
    GAIN,
    INIT,
    MEAN_RANK,
    RANK,
    SEEDS,
    Group,
    Panel,
    Row,
    Table,
    TableCell,
)

HOLE = "-"
WORDS = (BACKBONE, INIT)  # these columns hold text
HOLES_NOTE = (
    "A row with a hole gets no average and no rank. With the --data and --plugin that you used, these fill them:"
)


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
    """Where one group of a table has a heading all do, or they would seem to stand under another's."""
    if group.source:
        stated = [column for column in WORDS if group.shared(column) not in ("", NOT_STATED)]
        shared = [f"{column.lower()} {group.shared(column)}" for column in stated]
        return one_line("; ".join([f"Published, not measured here: {group.source}", *shared]))
    if not table.setup:
        return one_line(group.setup)
    return "Measured here" if any(other.source for panel in table.panels for other in panel.groups) else ""


def setup_line(table: Table) -> str:
    """What is said once for the whole table, in place of a heading above each group."""
    return one_line(f"Setup of every measured row: {table.setup}.") if table.setup else ""


def name(row: Row) -> Field:
    return Field(one_line(f"{row.title} {row.marks}".strip()))


def score(row: Row, column: str) -> Field:
    """A cell says so if it has not all of the row's seeds."""
    cell = row.cells.get(column)
    if not cell:
        return Field(HOLE)
    if cell.printed:
        return Field(cell.printed, cell.value, cell)
    summary = cell.summary
    fewer = "" if summary.n == len(row.seeds) else f" (n={summary.n})"
    return Field(summary.text(signed=column == GAIN) + fewer, summary.mean, cell)


def field(row: Row, column: str) -> Field:
    if column in WORDS:
        return Field(one_line(row.backbone if column == BACKBONE else row.init))
    facts = {SEEDS: len(row.seeds) or None, RANK: row.rank, MEAN_RANK: row.mean_rank, COMPUTE: row.tflop}
    value = facts.get(column)
    if column in row.cells or value is None:
        return score(row, column)
    if column == COMPUTE:
        return Field(work(value), value)
    return Field(f"{value:.2f}" if column == MEAN_RANK else str(value), value)


def fields(table: Table, group: Group, row: Row, columns: Sequence[str]) -> list[Field]:
    """A row's line. It does not repeat a backbone or an initialisation that its heading gives."""
    said = [column for column in WORDS if group.shared(column) and not table.chosen_columns]
    return [name(row), *(Field("") if column in said else field(row, column) for column in columns)]


def chance_line(table: Table, columns: Sequence[str]) -> list[Field]:
    """None where an author chose the rows: the notes still give it."""
    if table.chosen_rows or table.is_ablation or not table.chance.keys() & set(columns):
        return []
    return [Field("chance"), *(Field(number(table.chance[c]) if c in table.chance else "") for c in columns)]


def blocks(table: Table, panel: Panel) -> Iterator[tuple[str, list[list[Field]]]]:
    """Each group's heading and lines. Chance follows the measured rows."""
    columns = table.shown(panel)
    for group in panel.groups:
        lines = [fields(table, group, row, columns) for row in group.rows]
        chance = chance_line(table, columns)
        if chance and panel.measured and group is panel.measured[-1]:
            lines.append(chance)
        yield group_heading(table, group), lines
