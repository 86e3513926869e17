"""`udg-bench doctor` and `udg-bench speed`."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from udg_bench.cli import options
from udg_bench.errors import UserError, listing
from udg_bench.progress import format_duration, format_size, plural

if TYPE_CHECKING:
    from rich.table import Table

    from udg_bench.tools.doctor import Report
    from udg_bench.tools.speed import Speed

_MAX_SECONDS = 3600


@click.command()
@options.list_option("--method", default=["all"], metavar="NAME[,NAME...]", help="Check only these. [default: all]")
@click.option("--preset", metavar="NAME", help="The preset to time. [default: paper on CUDA, else small]")
@options.of("device", "precision")
@options.as_json
def doctor(method: str, as_json: bool, **typed: Any) -> None:
    """Check that this machine trains correctly, and measure how fast. It needs no data."""
    spec = options.spec(methods=method, protocol="pacs-cross", **typed)

    from udg_bench.report.console import Terminal, print_report
    from udg_bench.tools.doctor import examine

    with redirect_stdout(sys.stderr):
        report = examine(spec, Terminal())
    if as_json:
        click.echo(json.dumps({**asdict(report), "passed": report.passed}, indent=1))
    else:
        title = f"pacs-cross at {report.preset}, from an empty cache"
        verdict = "This machine trains correctly." if report.passed else "Problems:"
        (table, notes), verdict = speed_table(report.speeds), "\n  ".join([verdict, *_faults(report)])
        print_report(["\n".join(_machine(report)), "\n".join(_checks(report)), title, table, notes, verdict])
    sys.exit(not report.passed)


def _machine(report: "Report") -> Iterator[str]:
    facts = report.machine
    others = [f"{gpu['name']} (driver {gpu['driver']})" for gpu in facts["gpus"]]
    if facts["mps"]:
        others.append("Apple's, with --device mps")
    lines = {
        "system": [facts["system"], plural(facts["threads"], "thread")],
        "device": [facts["device"], facts["name"], facts["precision"], format_size(facts["memory_bytes"])],
        "GPUs": others or ["none found"],
        "versions": [f"{name} {version}" for name, version in facts["versions"].items()],
    }
    return (f"{name:<9} {', '.join(parts)}" for name, parts in lines.items())


def _checks(report: "Report") -> Iterator[str]:
    for check in report.checks:
        detail = check.problem or f"off by {check.gap:.1g}, and {check.tolerance:g} is allowed"
        yield f"{'pass' if check.passed else 'FAIL'}  {check.name}: {detail}"


def _faults(report: "Report") -> Iterator[str]:
    yield from report.problems
    yield from (f"This check failed: {check.name}." for check in report.checks if not check.passed)
    yield from (f"{speed.method} was not timed: {speed.problem}" for speed in report.speeds if speed.problem)


@click.command()
@options.pretraining
@options.scoring
@options.stepping
@click.option("--seconds", type=float, default=5.0, show_default=True, help="How long to time each method.")
@options.as_json
def speed(seconds: float, as_json: bool, **typed: Any) -> None:
    """Measure images per second and memory on this machine, and how long the protocol would take."""
    if not 0 <= seconds <= _MAX_SECONDS:
        raise UserError(f"--seconds must be between 0 and {_MAX_SECONDS}, not {seconds:g}.")
    spec = options.spec(**typed)

    from udg_bench.report.console import Terminal, print_report
    from udg_bench.runner.summary import describe_device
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
    """Return the table of speeds, and the notes that go under it."""
    from rich.text import Text

    from udg_bench.report.data_table import new_table

    table = new_table()
    table.add_column("method")
    for heading in ("batch", "images/s", "peak memory", "pretraining", "scoring", "protocol"):
        table.add_column(heading, justify="right")
    for one in (one for one in speeds if not one.problem):
        trained = [f"{one.batch_size}", f"{one.images_per_second or 0:,.0f}"]
        trained.append(format_size(one.peak_bytes) if one.peak_bytes else "unknown")
        times = [one.pretraining_seconds or 0, one.scoring_seconds or 0]
        spans = [format_duration(span) if span else "-" for span in (*times, sum(times))]
        table.add_row(Text(one.method), *(trained if one.batch_size else ["-"] * 3), *spans)
    notes = [f"{one.method} fits by {one.memory_saving}." for one in speeds if one.memory_saving]
    notes.append("Times are for an empty cache. They exclude decoding and occasional work.")
    return table, "\n".join(notes)
