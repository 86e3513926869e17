"""The `udg-bench` command. Each command imports torch only once it needs it."""

import os
import signal
from typing import Any

import click

from udg_bench.cli import authoring, data, housekeeping, leaderboard, listing, machine, models, options, plot, run
from udg_bench.engine.allocator import keep_freed_memory
from udg_bench.errors import UserError


class _Group(options.Commands):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            if os.environ.get("UDG_BENCH_TRACEBACK"):
                raise
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt as stop:
            click.echo("\nInterrupted. The same command resumes from here.", err=True)
            ctx.exit(128 + getattr(stop, "number", signal.SIGINT))


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="udg-bench")
def main() -> None:
    """Benchmark self-supervised learning under domain shift.

    \b
    Try: udg-bench run --method dimae,mae,no-pretrain --protocol positive-control
    """
    keep_freed_memory()
    if "OMP_WAIT_POLICY" not in os.environ:  # a thread that spins for long starves the others on a busy machine
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # what Apple's GPU lacks runs on the CPU


for command in (
    run.run,
    run.evaluate,
    models.fit,
    models.predict,
    leaderboard.leaderboard,
    leaderboard.compare,
    run.rerun,
    machine.speed,
    machine.doctor,
    housekeeping.status,
    housekeeping.cache_,
    listing.list_,
    listing.settings,
    authoring.new_method,
    authoring.check_method,
    models.export,
    models.embed,
    models.predictions,
    data.data,
    plot.plot,
):
    main.add_command(command)
