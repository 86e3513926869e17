"""The table of one run, for the terminal."""

from collections.abc import Sequence

import pandas as pd
from rich import box
from rich.table import Table
from rich.text import Text

from udg_bench.report.frame import to_frame
from udg_bench.report.words import row_name
from udg_bench.store.records import Record

_HOLE = "-"


def _spread(by_seed: "pd.Series[float]", seeds: int) -> str:
    """Mean and sample deviation. A cell that lacks a seed says so."""
    values = by_seed.dropna()
    if values.empty:
        return _HOLE
    text = f"{values.mean():.1f}" + (f" ± {values.std():.1f}" if len(values) > 1 else "")
    return text if len(values) == seeds else f"{text} (n={len(values)})"


def _over_targets(rows: pd.DataFrame, column: str, targets: Sequence[str]) -> "pd.Series[float]":
    """For each seed, the mean over targets; missing where a target is."""
    grid = rows.pivot(index="seed", columns="target", values=column).reindex(columns=list(targets)).astype(float)
    return grid.mean(axis=1, skipna=False)


def run_table(records: Sequence[Record], targets: Sequence[str], seeds: int) -> Table:
    """Accuracy by label fraction, method and target."""
    frame = to_frame(records)
    frame["row"] = [row_name(record) + " †" * record["facts"]["reconstructed"] for record in records]
    table = Table(box=box.HORIZONTALS, pad_edge=False, show_edge=False)
    table.add_column("\nmethod")
    totals = frame.groupby("target")["total"].first()
    for target in targets:
        table.add_column(
            Text(f"{target}\n" + (f"{totals[target]:,} images" if target in totals else "")), justify="right"
        )
    extras = {"\nmean": "accuracy"} if len(targets) > 1 else {}
    # In-domain, the validation splits are the test set.
    if frame["source_val_accuracy"].notna().any() and not frame["source_val_accuracy"].equals(frame["accuracy"]):
        extras["source\nval"] = "source_val_accuracy"
    extras["feature\nrank"] = "effective_rank"
    for heading in extras:
        table.add_column(heading, justify="right")
    for (fraction, evaluator), block in frame.groupby(["label_fraction", "evaluator"]):
        counts = block.groupby("target")["n_labeled"].first()
        labels = [f"{counts[target]:,} labels" if target in counts else "" for target in targets]
        table.add_row(f"{100 * float(str(fraction)):g}%, {evaluator}", *labels, style="dim")
        for name, rows in block.groupby("row", sort=False):
            cells = [_spread(rows.loc[rows["target"] == target, "accuracy"], seeds) for target in targets]
            cells += [_spread(_over_targets(rows, column, targets), seeds) for column in extras.values()]
            table.add_row(Text(f"  {name}"), *cells)
        table.add_section()
    return table


def heading(records: Sequence[Record], seeds: int) -> str:
    first = records[0]
    spread = "one seed" if seeds == 1 else f"mean ± standard deviation over {seeds} seeds"
    return (
        f"{first['protocol']}{' on SYNTHETIC data' * first['synthetic']}: accuracy in per cent, {spread}\n"
        f"preset {first['preset']}, backbone {first['backbone']}, init {first['init']}"
    )


def footnotes(records: Sequence[Record]) -> list[str]:
    first = records[0]
    notes = [f"Guessing gives {100 / first['n_classes']:.1f}."]
    if first["synthetic"]:
        notes.append("The images are synthetic: these numbers say nothing about real data.")
    if first["preset"] == "smoke":
        notes.append("The smoke preset barely trains: it tests the plumbing and ranks nothing.")
    if first["data_departure"]:
        notes.append(f"Not the official {first['dataset']}: {first['data_departure']}.")
    if any(record["facts"]["reconstructed"] for record in records):
        notes.append("† Reconstructed: parts of the method are our guess, not checked against its paper or code.")
    if any(record["older_code"] for record in records):
        notes.append("Some results were computed by older code (--accept-old-code).")
    return notes
