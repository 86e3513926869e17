"""`udg-bench run`, `evaluate` and `rerun`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from udg_bench.cli import options
from udg_bench.config import lookup
from udg_bench.errors import UserError
from udg_bench.progress import one_line
from udg_bench.runner.spec import RunSpec


@click.command()
@options.pretraining
@options.scoring
@options.tuning
@options.of("score_at", "name")
@options.recording
@options.stepping
@options.of("checkpoint_every", "tensorboard", "wandb", "online_knn", "jobs", "launcher", "devices", "slurm")
@options.as_json
def run(as_json: bool, **typed: Any) -> None:
    """Pretrain, evaluate and print the table. Cached work is reused, and interrupted work resumes."""
    _run(replace(options.spec(**typed), with_control=not as_json), as_json)


@click.command()
@click.argument("features", type=click.Path(path_type=Path))
@click.option("--name", required=True, metavar="ROW", help="The row's name in tables.")
@options.of("protocol", "data", "unlabeled", "literal_names", "seeds", "targets", "sources")
@options.scoring
@click.option("--preset", metavar="NAME", help="The table that the row joins. [default: as for run]")
@options.of("overrides", "plugins", "cache", "device", "skip_unreadable", "allow_seen_target")
@options.tuning
@options.recording
@options.as_json
def evaluate(features: Path, as_json: bool, **typed: Any) -> None:
    """Score a file of FEATURES, as `embed` writes it: an .npz with the arrays `features` and `paths`."""
    spec = options.spec(methods="no-pretrain", **typed)

    from udg_bench.weights.feature_file import GivenFeatures

    _run(replace(spec, given=GivenFeatures(features.expanduser())), as_json)


def _run(spec: RunSpec, as_json: bool) -> None:
    lookup.protocol(spec.protocol)  # report a typo before the slow import of torch

    from udg_bench.engine import signals
    from udg_bench.report.console import Terminal, print_report
    from udg_bench.report.formats.terminal import report
    from udg_bench.runner.run import run_spec
    from udg_bench.runner.workspace import is_follower

    with signals.raising(), redirect_stdout(sys.stderr):  # a method's own prints must not corrupt the JSON
        outcome = run_spec(spec, Terminal())
    if is_follower():
        return
    if as_json:
        click.echo("".join(f"{line}\n" for line in outcome.summary), err=True, nl=False)
        click.echo(json.dumps(outcome.dump(), indent=1))
    elif spec.dry_run:
        click.echo("\n".join(outcome.summary))
    elif outcome.records:
        click.echo(err=True)
        print_report(report(outcome.records, outcome.planned))
    outcome.raise_failures()


@click.command()
@click.argument("record")
@options.record_lookup
@options.of("data", "cache", "plugins", "device")
@click.option("--init", metavar="FILE", help="The initial weights, if they came from a file.")
@click.option("--labels", metavar="FILE", multiple=True, help="The record's label lists, if it has any.")
@click.option("--pretrain-data", metavar="DIR", help="The data that it was pretrained on, if that was not --data.")
@click.option("--tolerance", type=float, default=0.0, metavar="POINTS", help="The difference that counts as agreement.")
@options.as_json
def rerun(record: str, results: str | None, tolerance: float, as_json: bool, **chosen: Any) -> None:
    """Recompute a RECORD from its own settings, without cached results, and say whether the score agrees.

    RECORD is its file, or the start of its id.
    """
    if not tolerance >= 0:
        raise UserError(f"--tolerance takes points of accuracy, at least 0, not {tolerance:g}.")
    from udg_bench.store.results import find_record

    recorded = find_record(record, results)

    from udg_bench.engine import signals
    from udg_bench.report.console import Terminal
    from udg_bench.tools.rerun import repeat

    with signals.raising(), redirect_stdout(sys.stderr):
        verdict = repeat(recorded, tolerance, Terminal(), **chosen)
    click.echo(json.dumps(verdict.dump(), indent=1) if as_json else "\n".join(map(one_line, verdict.lines())))
    if not verdict.agrees:
        sys.exit(1)
