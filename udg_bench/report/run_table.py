"""The tables of one run, for the terminal."""

from collections.abc import Iterator, Sequence

import pandas as pd
from rich import box
from rich.table import Table
from rich.text import Text

from udg_bench.report.frame import to_frame
from udg_bench.report.words import row_name
from udg_bench.store.records import Record

_HOLE = "-"
_FITTED = 90  # per cent of the labels


def new_table() -> Table:
    return Table(box=box.HORIZONTALS, pad_edge=False, show_edge=False)


def _name(record: Record) -> str:
    return row_name(record) + " †" * bool(record["facts"]["reconstructed"])


def _spread(by_seed: "pd.Series[float]", seeds: int) -> str:
    """Mean and sample deviation. A cell that lacks a seed says so."""
    values = by_seed.dropna()
    if values.empty:
        return _HOLE
    text = f"{values.mean():.1f}" + (f" ± {values.std():.1f}" if len(values) > 1 else "")
    return text if len(values) == seeds else f"{text} (n={len(values)})"


def _over_targets(rows: pd.DataFrame, column: str, weight: str | None, targets: Sequence[str]) -> "pd.Series[float]":
    """For each seed, the mean over targets, or with `weight` over their images; missing where a target is."""

    def grid(name: str) -> pd.DataFrame:
        return rows.pivot(index="seed", columns="target", values=name).reindex(columns=list(targets)).astype(float)

    if weight is None:
        return grid(column).mean(axis=1, skipna=False)
    return (grid(column) * grid(weight)).sum(axis=1, skipna=False) / grid(weight).sum(axis=1, skipna=False)


def _summaries(frame: pd.DataFrame, n_targets: int) -> dict[str, tuple[str, str | None]]:
    """The columns after the targets': each one's heading, value and weight."""
    columns: dict[str, tuple[str, str | None]] = {}
    if n_targets > 1 and frame["kind"].iloc[0] == "cross-domain" and frame["protocol_definition"].iloc[0]["sources"]:
        columns["\nOverall"] = ("accuracy", "total")  # one classifier meets all these targets
    if n_targets > 1:
        columns["\nAvg."] = ("accuracy", None)
    if frame["dataset"].iloc[0] == "domainnet" and frame["kind"].iloc[0] == "cross-domain":
        columns["test split\nOverall"] = ("held_out_accuracy", "held_out_total")
        columns["test split\nAvg."] = ("held_out_accuracy", None)
    if frame["kind"].iloc[0] == "cross-domain":  # in-domain, the validation splits are the test set
        columns["source\nval"] = ("source_val_accuracy", None)
    return columns


def accuracy_table(records: Sequence[Record], targets: Sequence[str], seeds: int) -> Table:
    """By label fraction, method and target."""
    frame = to_frame(records).assign(row=[_name(record) for record in records])
    table, totals = new_table(), frame.groupby("target")["total"].first()
    summaries = _summaries(frame, len(targets))
    table.add_column("\nmethod")
    for heading in [*(f"{t}\n{totals[t]:,} images" if t in totals else f"{t}\n" for t in targets), *summaries]:
        table.add_column(Text(heading), justify="right")
    for (fraction, evaluator), block in frame.groupby(["label_fraction", "evaluator"]):
        counts = block.groupby("target")["n_labeled"].first()
        labels = [f"{counts[target]:,} labels" if target in counts else "" for target in targets]
        table.add_row(f"{100 * float(str(fraction)):g}%, {evaluator}", *labels, style="dim")
        for name, rows in block.groupby("row", sort=False):
            cells = [_spread(rows.loc[rows["target"] == target, "accuracy"], seeds) for target in targets]
            cells += [_spread(_over_targets(rows, *summary, targets), seeds) for summary in summaries.values()]
            table.add_row(Text(f"  {name}"), *cells)
        table.add_section()
    return table


def encoder_table(records: Sequence[Record], targets: Sequence[str], seeds: int) -> Table:
    """The diagnostics of each method's frozen encoders, averaged over the source sets."""
    frame = (
        to_frame(records).assign(row=[_name(record) for record in records]).drop_duplicates(["row", "seed", "target"])
    )
    table, first = new_table(), records[0]
    table.add_column("\nfrozen encoder")
    table.add_column(f"domain accuracy\n(invariant: {100 / len(first['sources']):.1f})", justify="right")
    table.add_column("effective rank\n(collapsed: 1)", justify="right")
    for name, rows in frame.groupby("row", sort=False):
        cells = (
            _spread(_over_targets(rows, key, None, targets), seeds) for key in ("domain_accuracy", "effective_rank")
        )
        table.add_row(Text(f"  {name}"), *cells)
    return table


def ablation_tables(records: Sequence[Record], planned: Sequence[Record], seeds: int) -> Iterator[tuple[str, Table]]:
    """A grid for each method, target and fraction, with its caption."""

    def caption(record: Record) -> str:
        varied = {key if "." in key else f"method.{key}" for key in record["ablation"]["keys"]}
        plain = {**record, "variant": {key: value for key, value in record["variant"].items() if key not in varied}}
        labels = f"{100 * record['label_fraction']:g}% of labels"
        return (
            f"{_name(plain)}, target {record['target']} ({record['total']:,} images), {labels}, {record['evaluator']}"
        )

    rows, columns = (list(dict.fromkeys(record["ablation"][side] for record in planned)) for side in ("row", "column"))
    scores = pd.DataFrame([{**r["ablation"], "caption": caption(r), "accuracy": r["accuracy"]} for r in records])
    for text, grid in scores.groupby("caption", sort=False):
        table = new_table()
        table.add_column(Text(planned[0]["ablation"]["title"]))
        for column in columns:
            table.add_column(Text(column or "Top-1"), justify="right")
        for row in rows:
            cells = (grid.loc[(grid["row"] == row) & (grid["column"] == column), "accuracy"] for column in columns)
            table.add_row(Text(row or "Top-1"), *(_spread(cell, seeds) for cell in cells))
        yield str(text), table


def report(records: Sequence[Record], planned: Sequence[Record]) -> Iterator[str | Table]:
    """What a run prints. `planned` also holds the cells whose jobs failed."""
    first, seeds = records[0], len({record["seed"] for record in planned})
    targets = list(dict.fromkeys(record["target"] for record in planned))
    spread = "one seed" if seeds == 1 else f"mean ± standard deviation over {seeds} seeds"
    backbone, init = (" or ".join(dict.fromkeys(record[key] for record in records)) for key in ("backbone", "init"))
    yield (
        f"{first['protocol']}{' on SYNTHETIC data' * first['synthetic']}: accuracy in per cent, {spread}\n"
        f"preset {first['preset']}, backbone {backbone}, init {init}"
    )
    if first["ablation"]:
        for caption, table in ablation_tables(records, planned, seeds):
            yield from (caption, table)
    else:
        yield accuracy_table(records, targets, seeds)
        yield encoder_table(records, targets, seeds)
    yield "\n".join(_footnotes(records))


def _footnotes(records: Sequence[Record]) -> Iterator[str]:
    first = records[0]
    yield f"Guessing gives {100 / first['n_classes']:.1f}."
    if first["synthetic"]:
        yield "The images are synthetic: these numbers say nothing about real data."
    if first["preset"] == "smoke":
        yield "The smoke preset barely trains: it tests the plumbing and ranks nothing."
    fits = [record["train_accuracy"] for record in records if record["evaluator"] == "finetune"]
    if fits and min(fits) < _FITTED and first["preset"] != "smoke":
        yield f"Fine-tuning got as few as {min(fits):.0f}% of its own labels right: the budget limits those scores."
    if first["data_departure"]:
        yield f"Not the official {first['dataset']}: {first['data_departure']}."
    if first["n_skipped"]:
        yield f"Unreadable images left out: {first['n_skipped']:,}."
    if seen := {record["target"]: record["n_seen"] for record in records if record["n_seen"]}:
        yield f"Scored images that are also source images: {', '.join(f'{n:,} of {t}' for t, n in seen.items())}."
    if any(record["facts"]["reconstructed"] for record in records):
        yield "† Reconstructed: parts of the method are our guess, not checked against its paper or code."
    if any(record["older_code"] for record in records):
        yield "Some results were computed by older code (--accept-old-code)."
