"""`udg-bench doctor`."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from udg_bench.cli import options
from udg_bench.cli.speed import speed_table
from udg_bench.progress import plural, size_text

if TYPE_CHECKING:
    from udg_bench.tools.doctor import Report


@click.command()
@options.list_option("--method", default=["all"], metavar="NAME[,NAME...]", help="Check only these. [default: all]")
@click.option("--preset", metavar="NAME", help="The one to time. [default: paper on CUDA, else small]")
@options.of("device", "precision")
@options.as_json
def doctor(method: str, as_json: bool, **typed: Any) -> None:
    """Check that this machine trains correctly, and measure how fast. It needs no data."""
    spec = options.spec(methods=method, protocol="pacs-cross", **typed)

    from udg_bench.runner.terminal import Terminal, print_report
    from udg_bench.tools.doctor import examine

    with redirect_stdout(sys.stderr):
        report = examine(spec, Terminal())
    if as_json:
        click.echo(json.dumps({**asdict(report), "passed": report.passed}, indent=1))
    else:
        title = f"pacs-cross at {report.preset}, from an empty cache"
        verdict = "This machine trains correctly." if report.passed else "Not all is well:"
        (table, notes), verdict = speed_table(report.speeds), "\n  ".join([verdict, *_faults(report)])
        print_report(["\n".join(_machine(report)), "\n".join(_checks(report)), title, table, notes, verdict])
    sys.exit(not report.passed)


def _machine(report: "Report") -> Iterator[str]:
    facts = report.machine
    memory = [size_text(facts["memory_bytes"])] if facts["memory_bytes"] else []
    others = [f"{gpu['name']} (driver {gpu['driver']})" for gpu in facts["gpus"]]
    if facts["mps"]:
        others.append("Apple's, with --device mps")
    lines = {
        "system": [facts["system"], plural(facts["threads"], "thread")],
        "device": [facts["device"], facts["name"], facts["precision"], *memory],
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
