"""`udg-bench speed`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from udg_bench.cli import options
from udg_bench.errors import UserError, listing
from udg_bench.progress import duration, size_text

if TYPE_CHECKING:
    from rich.table import Table

    from udg_bench.tools.speed import Speed

_LONGEST = 3600


@click.command()
@options.pretraining
@options.scoring
@options.stepping
@click.option("--seconds", type=float, default=5.0, show_default=True, help="How long to time each method.")
@options.as_json
def speed(seconds: float, as_json: bool, **typed: Any) -> None:
    """Measure images a second and memory on this machine, and how long the protocol would take."""
    if not 0 <= seconds <= _LONGEST:
        raise UserError(f"--seconds must be between 0 and {_LONGEST}, not {seconds:g}.")
    spec = options.spec(**typed)

    from udg_bench.runner.preflight import describe_device
    from udg_bench.runner.terminal import Terminal, print_report
    from udg_bench.tools.speed import measure

    with redirect_stdout(sys.stderr):
        plan, speeds = measure(spec, seconds, Terminal())
    if as_json:
        click.echo(json.dumps([asdict(one) for one in speeds], indent=1))
    else:
        title = f"{plan.protocol.name} at {plan.preset}, on {describe_device(plan.workspace)}"
        print_report([title, *speed_table(speeds)])
    problems = [f"{one.method}: {one.problem}" for one in speeds if one.problem]
    if problems:
        raise UserError(f"Not measured:{listing(problems)}")


def speed_table(speeds: "list[Speed]") -> "tuple[Table, str]":
    """With the notes that go under it."""
    from rich.text import Text

    from udg_bench.report.data_table import new_table

    table = new_table()
    table.add_column("method")
    for heading in ("batch", "images/s", "peak memory", "pretraining", "scoring", "protocol"):
        table.add_column(heading, justify="right")
    for one in (one for one in speeds if not one.problem):
        trained = [f"{one.batch_size}", f"{one.images_per_second or 0:,.0f}"]
        trained.append(size_text(one.peak_bytes) if one.peak_bytes else "unknown")
        times = [one.pretraining_seconds or 0, one.scoring_seconds or 0]
        spans = [duration(span) if span else "-" for span in (*times, sum(times))]
        table.add_row(Text(one.method), *(trained if one.batch_size else ["-"] * 3), *spans)
    notes = [f"{one.method} fits by {one.memory_saving}." for one in speeds if one.memory_saving]
    notes.append("Times are for an empty cache. They leave out decoding, and work that is not in every step.")
    return table, "\n".join(notes)
