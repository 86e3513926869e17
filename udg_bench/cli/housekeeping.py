"""`udg-bench status` and `udg-bench cache`."""

import json
from collections import Counter
from dataclasses import asdict
from datetime import datetime
from typing import get_args

import click

from udg_bench.cli import options
from udg_bench.config import parse
from udg_bench.errors import UserError, unknown
from udg_bench.progress import format_size, plural
from udg_bench.store import housekeeping
from udg_bench.store.cache import Cache
from udg_bench.store.sweeps import JobStatus, State, Sweep

_MOST_WAITING = 10  # that are listed


def _line(job: JobStatus) -> str:
    at = f"step {job.step:,} of {job.steps:,}" if job.step is not None and job.steps and job.state != "done" else ""
    detail = job.message or at
    line = f"  {job.state:<11}  {job.title}"
    return f"{line}: {detail}" if detail else line


@click.command()
@options.cache
@click.option("--all", "everything", is_flag=True, help="Every run and job, with its log.")
@options.as_json
def status(cache: str | None, everything: bool, as_json: bool) -> None:
    """Show the done, running and failed jobs of the latest run, and of any other that is running."""
    root = Cache(cache).root
    runs = [(sweep.manifest, list(sweep.jobs())) for sweep in Sweep.newest_first(root)]
    runs = [run for i, run in enumerate(runs) if everything or not i or any(j.state == "running" for j in run[1])]
    if as_json:
        described = [{**manifest, "jobs": [asdict(job) for job in jobs]} for manifest, jobs in runs]
        click.echo(json.dumps(described, indent=1))
        return
    if not runs:
        click.echo(f"No run has used the cache {root}.")
    for manifest, jobs in runs:
        counts = Counter(job.state for job in jobs)
        click.echo(f"{manifest['title']}, begun {datetime.fromtimestamp(manifest['began']):%Y-%m-%d %H:%M}")
        tally = ", ".join(f"{counts[state]} {state}" for state in get_args(State) if counts[state])
        click.echo(f"{plural(len(jobs), 'job')}: {tally}")
        hidden = {"done", "waiting"} if counts["waiting"] > _MOST_WAITING else {"done"}
        for job in jobs:
            if everything or job.state not in hidden:
                click.echo(_line(job))
                if everything and job.log:
                    click.echo(f"{'':15}{job.log}")


@click.group("cache", cls=options.Commands, invoke_without_command=True)
@options.cache
@options.as_json
@click.pass_context
def cache_(context: click.Context, cache: str | None, as_json: bool) -> None:
    """Show how large each part of the cache is."""
    context.obj = cache
    if context.invoked_subcommand:
        return
    store = Cache(cache)
    found = list(housekeeping.items(store))
    sizes = {kind: [item.size for item in found if item.kind == kind] for kind in housekeeping.KINDS}
    if as_json:
        click.echo(json.dumps([{"name": k, "entries": len(s), "bytes": sum(s)} for k, s in sizes.items()], indent=1))
        return
    click.echo(f"{store.root}: {format_size(sum(item.size for item in found))}")
    click.echo(f"{'kind':<12}{'entries':>8}{'size':>10}  removing it costs")
    for kind, own in sizes.items():
        click.echo(f"{kind:<12}{len(own):>8,}{format_size(sum(own)):>10}  {housekeeping.KINDS[kind]}")


@cache_.command()
@options.cache
@options.list_option("--kind", metavar="KIND[,KIND...]", help="Only these parts; `udg-bench cache` lists them.")
@click.option(
    "--older-than", "days", type=float, metavar="DAYS", help="Only entries last written or scored longer ago."
)
@click.option("--old-code", is_flag=True, help="Only entries whose code is not the one that was run last.")
@click.option("--dry-run", is_flag=True, help="Say what would be removed.")
@click.pass_obj
def prune(
    outer: str | None, cache: str | None, kind: str | None, days: float | None, old_code: bool, dry_run: bool
) -> None:
    """Remove what killed runs left behind, and the entries that meet every option given."""
    store, kinds = Cache(cache or outer), parse.names(kind, "kinds")
    for name in kinds:
        if name not in housekeeping.KINDS:
            raise unknown("kind", name, housekeeping.KINDS)
    if days is not None and not days >= 0:
        raise UserError(f"--older-than takes a number of days, at least 0, not {days:g}.")
    chosen = housekeeping.choose(store, kinds, days, old_code)
    if chosen and not dry_run:
        housekeeping.remove(store, chosen)
    parts = ", ".join(f"{count:,} of {name}" for name, count in Counter(item.kind for item in chosen).items())
    total = format_size(sum(item.size for item in chosen))
    click.echo(f"{'Would remove' if dry_run else 'Removed'} {total}: {parts}." if chosen else "Nothing to remove.")
