"""CSV, with one line for each cell. A hole has a line without numbers."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from udg_bench.progress import one_line
from udg_bench.report.formats.json_tree import label_facts, number_columns, numbers, row_facts
from udg_bench.report.table import Table


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _table_facts(table: Table) -> dict[str, Any]:
    return {
        "protocol": table.protocol,
        "preset": table.preset,
        "data": table.data_sha256[:8],
        "data_name": table.data_name,
        "sources": " ".join(table.sources or ()),
        "caption": table.caption,
        "label": table.label,
    }


def _two_digits(value: float | None) -> float | None:
    return None if value is None else round(value, 2)


def _lines(table: Table) -> Iterator[dict[str, Any]]:
    """Fields go from the general to the particular: the table, the panel, the group, the row and the cell."""
    columns = number_columns(table)
    for panel in table.panels:
        for number, group in enumerate(panel.groups, 1):
            for row, column in itertools.product(group.rows, columns):
                if column in row.cells or column in table.targets:
                    yield {
                        **_table_facts(table),
                        "subject": panel.subject,
                        "evaluator": panel.evaluator,
                        "label_fraction": panel.fraction,
                        **label_facts(panel),
                        "group": number,
                        "setting": group.setting,
                        "source": group.source,
                        **row_facts(row, group),
                        "column": table.heading(column),
                        **numbers(row.cells.get(column)),
                        "chance": _two_digits(table.chance.get(column)),
                        "guessing": _two_digits(table.uniform_chance),
                    }


def render(tables: Sequence[Table]) -> str:
    lines, text = [line for table in tables for line in _lines(table)], io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([*map(list, lines[:1]), *(map(_inert, line.values()) for line in lines)])
    return text.getvalue()
