"""`udg-bench rerun`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from udg_bench.cli import options
from udg_bench.errors import UserError
from udg_bench.progress import one_line


@click.command()
@click.argument("record", type=click.Path(path_type=Path))
@options.data
@options.cache
@options.plugins
@options.device
@click.option("--init", metavar="FILE", help="The initial weights, if they came from a file.")
@click.option("--labels", metavar="FILE", help="The label list, if the record has one.")
@click.option("--pretrain-data", metavar="DIR", help="The data that it was pretrained on, if that was not --data.")
@click.option("--tolerance", type=float, default=0.0, metavar="POINTS", help="That still count as agreeing.")
@options.as_json
def rerun(record: Path, tolerance: float, as_json: bool, **chosen: Any) -> None:
    """Compute a RECORD again from its own settings, using no cached result, and say whether it agrees."""
    if not tolerance >= 0:
        raise UserError(f"--tolerance takes points of accuracy, at least 0, not {tolerance:g}.")
    from udg_bench.store.results import read_record

    recorded = read_record(record)

    from udg_bench.engine import signals
    from udg_bench.runner.terminal import Terminal
    from udg_bench.tools.rerun import repeat

    with signals.raising(), redirect_stdout(sys.stderr):
        verdict = repeat(recorded, tolerance, Terminal(), **chosen)
    click.echo(json.dumps(verdict.dump(), indent=1) if as_json else "\n".join(map(one_line, verdict.lines())))
    if not verdict.agrees:
        sys.exit(1)
