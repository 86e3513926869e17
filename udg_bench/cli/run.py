"""`udg-bench run`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import click

from udg_bench import registry
from udg_bench.cli import options
from udg_bench.protocols.cells import plan_cells
from udg_bench.runner import request as parse


@click.command()
@click.option("--method", required=True, metavar="NAME[,NAME...]|all", help="See `udg-bench list methods`.")
@click.option("--protocol", required=True, metavar="NAME", help="See `udg-bench list protocols`.")
@click.option("--preset", metavar="smoke|cpu|paper", help="Model size and budget. [default: paper on CUDA, else cpu]")
@click.option("--seeds", metavar="0,1,2", help="[default: 0]")
@click.option("--targets", metavar="A,B", help="[default: all]")
@click.option("--fractions", metavar="1,5", help="Labels, in per cent. [default: the protocol's]")
@click.option("--evaluator", metavar="linear|knn|finetune", help="For every fraction, instead of the protocol's.")
@options.backbone
@click.option("--init", metavar="scratch|imagenet|FILE|hf-hub:ID", help="The weights that every method starts from.")
@options.overrides
@click.option("--data", metavar="DIR", help="The data set, or a folder that holds it. [default: $UDG_BENCH_DATA]")
@options.cache
@click.option("--results", metavar="DIR", help="For the records. [default: ./results; none for smoke and demo]")
@options.plugins
@options.device
@click.option("--missing", is_flag=True, help="Skip the cells that already have a record.")
@click.option("--accept-old-code", is_flag=True, help="Reuse cached results even if source code changed since.")
@click.option("--dry-run", is_flag=True, help="Show what would run and how long it would take.")
@options.as_json
def run(
    method: str,
    seeds: str | None,
    targets: str | None,
    fractions: str | None,
    assignments: tuple[str, ...],
    as_json: bool,
    **others: Any,
) -> None:
    """Pretrain, score and print the table. Work that is cached is not done again."""
    request = parse.Request(
        methods=parse.names(method, "methods"),
        seeds=parse.seeds(seeds),
        targets=parse.names(targets, "targets"),
        percents=parse.percents(fractions),
        overrides=parse.overrides(assignments),
        **others,
    )
    cells = plan_cells(registry.lookup("protocol", request.protocol, registry.protocols()), request.targets)

    from udg_bench.cli.terminal import Terminal, print_table
    from udg_bench.report.run_table import footnotes, heading, run_table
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
        click.echo(heading(outcome.records, len(request.seeds)) + "\n")
        print_table(run_table(outcome.records, list(dict.fromkeys(cell.target for cell in cells)), len(request.seeds)))
        click.echo("\n" + "\n".join(footnotes(outcome.records)))
    outcome.raise_failures()
