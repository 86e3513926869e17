"""`udg-bench run`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import click

from udg_bench import registry
from udg_bench.cli import options


@click.command()
@options.pretraining
@click.option("--fractions", metavar="1,5", help="Labels, in per cent. [default: the protocol's]")
@click.option("--evaluator", metavar="linear|knn|finetune", help="For every fraction, instead of the protocol's.")
@click.option("--results", metavar="DIR", help="For the records. [default: ./results; none for smoke and demo]")
@click.option("--missing", is_flag=True, help="Skip the cells that already have a record.")
@click.option("--dry-run", is_flag=True, help="Show what would run and how long it would take.")
@options.as_json
def run(as_json: bool, **chosen: Any) -> None:
    """Pretrain, score and print the table. Work that is cached is not done again."""
    request = options.request(**chosen)
    registry.protocol(request.protocol)  # a typing error should not wait for torch

    from udg_bench.cli.terminal import Terminal, print_report
    from udg_bench.report.run_table import report
    from udg_bench.runner.execute import run_request

    with redirect_stdout(sys.stderr):  # a method's own prints must not spoil the JSON
        outcome = run_request(request, Terminal())
    if as_json:
        click.echo("".join(f"{line}\n" for line in outcome.overview), err=True, nl=False)
        click.echo(json.dumps(outcome.records, indent=1))
    elif request.dry_run:
        click.echo("\n".join(outcome.overview))
    elif outcome.records:
        click.echo(err=True)
        print_report(report(outcome.records, outcome.planned))
    outcome.raise_failures()
