"""The leaderboard of the records in results/runs, and the queries that `page_tables.py` makes of it."""

import json
import sys
from pathlib import Path
from typing import Any

from udg_bench.report.formats import render
from udg_bench.report.names import built_in_recipes
from udg_bench.report.published import add_published, all_published
from udg_bench.report.stats import Interval, Summary, number, span
from udg_bench.report.table import Table
from udg_bench.report.tabulate import Tabulator
from udg_bench.store.records import Record
from udg_bench.store.results import Results

HERE = Path(__file__).resolve().parent
FRACTIONS = (0.01, 0.05, 0.1, 1.0)
ABSENT = "not run"
Row = dict[str, Any]


def read_records(folder: Path) -> list[Record]:
    problems: dict[Path, str] = {}
    records = list(Results(folder / "runs").read(problems))
    if problems:
        sys.exit("\n".join(problems.values()))
    return records


RECORDS = read_records(HERE)
BOARD = Tabulator(RECORDS).tables()
add_published(BOARD, all_published([HERE]), ())


def read_rows() -> list[Row]:
    """Return every row with its table's, panel's and group's fields."""
    tables = json.loads(render(BOARD, "json"))["tables"]
    return [
        {**table, **panel, **group, **row}
        for table in tables
        for panel in table["panels"]
        for group in panel["groups"]
        for row in group["rows"]
    ]


ROWS = read_rows()


def measured(protocol: str, preset: str) -> Table:
    """Return a table itself, for what its JSON lacks: records and paired differences."""
    (table,) = (table for table in BOARD if (table.protocol, table.preset) == (protocol, preset))
    return table


def select(origin: str = "measured", **wanted: Any) -> list[Row]:
    return [row for row in ROWS if row["origin"] == origin and row.items() >= wanted.items()]


def figure(column: str = "Avg.", absent: str = ABSENT, **wanted: Any) -> str:
    rows = [row for row in select(**wanted) if column in row["cells"]]
    if len(rows) > 1:
        sys.exit(f"{len(rows)} rows of the leaderboard fit {wanted}. Remove the outdated records.")
    if not rows:
        return absent
    cell = rows[0]["cells"][column]
    spread = cell["std"] or None  # with all labels, every seed of frozen weights is the same measurement
    return str(cell.get("printed") or Summary(cell["mean"], spread, cell["n"]).text())


def published(column: str = "Avg.", **wanted: Any) -> str:
    return figure(column, "", origin="published", **wanted)


def seeds(*places: Row) -> str:
    rows = (row for wanted in places for row in select(**wanted, complete=True))
    counts = {cell["n"] for row in rows for cell in row["cells"].values()}
    return " or ".join(map(str, sorted(counts))) or "0"


def label(method: str) -> str:
    """Return a method's title, marked if it is reconstructed."""
    recipe = built_in_recipes()[method]
    return recipe.title + " †" * recipe.reconstructed


def gain(row: Row) -> str:
    """Return a row's gain over no pretraining, with its uncorrected 95% interval if it has several seeds."""
    cell = row["cells"].get("Gain")
    if cell is None:
        return ""
    return with_interval(cell["mean"], None if cell["low"] is None else (cell["low"], cell["high"]))


def with_interval(difference: float, interval: Interval | None) -> str:
    """Format a difference, in bold if its interval excludes zero."""
    text = number(difference, signed=True)
    if interval is None:
        return text
    low, high = interval
    return f"{text if low <= 0 <= high else f'**{text}**'} {span(interval)}"
