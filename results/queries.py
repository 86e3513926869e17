"""The leaderboard of the records in results/runs, and the queries that `page_tables.py` makes of it."""

import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from udg_bench.report.compare import compare
from udg_bench.report.formats import render
from udg_bench.report.means import over_datasets
from udg_bench.report.published import add_published, all_published
from udg_bench.report.stats import Interval, Summary, number, span
from udg_bench.report.table import Table, TableCell
from udg_bench.report.tabulate import Tabulator
from udg_bench.store.results import Results

HERE = Path(__file__).resolve().parent
FRACTIONS = (0.01, 0.05, 0.1, 1.0)
AVERAGED = ("pacs-cross", "office-31-cross")
ABSENT = "not run"
Row = dict[str, Any]

PROBLEMS: dict[Path, str] = {}
RECORDS = list(Results(HERE / "runs").read(PROBLEMS))
if PROBLEMS:
    sys.exit("\n".join(PROBLEMS.values()))
BOARD = Tabulator(RECORDS).tables()
add_published(BOARD, all_published([HERE]), ())


def read_rows() -> list[Row]:
    tables = json.loads(render([*BOARD, *over_datasets(BOARD, AVERAGED, "")], "json"))["tables"]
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
    return f"`{method}`" + " †" * any("†" in row["marks"] for row in select(method=method))


def gap(table: Table, panel: tuple[float, str], a: str, b: str) -> str:
    """Return A minus B as `udg-bench compare --json` gives it, with the uncorrected 95% interval."""
    (comparison,) = (c for c in compare([table], a, b) if (c.label_fraction, c.evaluator) == panel)
    found = next((d for d in comparison.differences if d.column == table.main), None)
    if found is None:  # a seed lacks some target
        return ABSENT
    return with_interval(found.difference, found.interval if len(found.seeds) > 1 else None)


def with_interval(difference: float, interval: Interval | None) -> str:
    """Format a difference, in bold if its interval excludes zero."""
    text = number(difference, signed=True)
    if interval is None:
        return text
    low, high = interval
    return f"{text if low <= 0 <= high else f'**{text}**'} {span(interval)}"


def linear_cells(name: str, column: str, where: Row) -> list[TableCell]:
    """Return a row's cell at each label fraction."""
    panels = [panel for panel in measured(**where).panels if panel.evaluator == "linear"]
    return [row.cells[column] for panel in panels for group in panel.groups for row in group.rows if row.name == name]


def first_seed_gains(name: str, where: Row) -> list[str]:
    """Return the probe's gain over no pretraining at each label fraction, for seed 0."""
    return [number(cell.by_seed[0], signed=True) for cell in linear_cells(name, "Gain", where)]


def averages(fraction: float, evaluator: str, preset: str) -> dict[str, Row]:
    """Return the Avg. cell of each complete row of `pacs-cross`."""
    rows = select(protocol="pacs-cross", preset=preset, label_fraction=fraction, evaluator=evaluator, complete=True)
    return {row["name"]: row["cells"]["Avg."] for row in rows}


def best_first() -> list[str]:
    """Return the methods at `laptop`, by their linear probe's mean gain over all label fractions."""
    panels = [averages(fraction, "linear", "laptop") for fraction in FRACTIONS]

    def mean_gain(method: str) -> float:
        return fmean(
            score - panel["no-pretrain"]["by_seed"][seed]
            for panel in panels
            for seed, score in panel[method]["by_seed"].items()
        )

    return sorted(panels[0], key=mean_gain, reverse=True)
