"""A run from start to end: plan it, check it, tune it if asked, and launch its jobs."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from udg_bench.engine.group import launched_size
from udg_bench.errors import JobError, UserError, listing
from udg_bench.progress import Progress, plural
from udg_bench.protocols.tuning import SOURCE
from udg_bench.runner import checks
from udg_bench.runner.graph import Graph, Pending, find_pending
from udg_bench.runner.launch import launch, sharing_threads, with_workers
from udg_bench.runner.launch.worker import follow
from udg_bench.runner.plan import Plan, make_plan, open_workspace, without_recorded
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.summary import summarize
from udg_bench.runner.tune import TunedPlan, expected_graph, trial_graph, tune, with_searches
from udg_bench.runner.workspace import Workspace, is_follower
from udg_bench.store.records import Planned, Record


@dataclass(frozen=True)
class Outcome:
    records: Sequence[Record] = ()
    planned: Sequence[Planned] = ()  # every cell, including those that failed
    failures: Sequence[str] = ()
    summary: Sequence[str] = ()  # only for a dry run
    cells: Sequence[Planned] = ()  # only for a dry run: the cells that it would fill, each with `cached`

    def dump(self) -> list[dict[str, Any]]:
        return [record.dump() for record in (*self.records, *self.cells)]

    def raise_failures(self) -> None:
        if self.failures:
            count = plural(len(self.failures), "job")
            raise JobError(f"{count} failed and gave no score; all finished work is kept:{listing(self.failures)}")


def run_spec(spec: RunSpec, progress: Progress) -> Outcome:
    workspace = open_workspace(spec, progress, launched_size())
    if is_follower():
        follow(workspace)
        return Outcome()
    with workspace.processes.leading():
        return run_plan(plan_run(spec, workspace), spec.dry_run)


def plan_run(spec: RunSpec, workspace: Workspace) -> Plan:
    plan = make_plan(spec, workspace)
    if spec.tune:
        plan = with_searches(plan, spec.select or SOURCE, spec.tune)
    return without_recorded(plan) if spec.missing else plan


def run_plan(plan: Plan, is_dry: bool = False) -> Outcome:
    expected = expected_graph(plan) if isinstance(plan, TunedPlan) else plan.graph
    workspace = with_workers(plan.workspace, expected)
    plan = replace(plan, workspace=workspace)
    with sharing_threads(workspace.jobs):
        pending = find_pending(expected, workspace)
        summary = _preflight(plan, expected, pending, is_dry)
        if is_dry:
            cells = [c.planned.changed(cached=c in pending.cached) for c in expected.cells if not c.is_trial]
            return Outcome(summary=summary, cells=cells)

        with workspace.cache.in_use():
            _begin(summary, pending, workspace)
            failures: list[str] = []
            if isinstance(plan, TunedPlan):
                plan, pending, failures = tune(plan)
            tracker = launch(plan.graph, pending, plan.title, workspace)

    records = [tracker.records[cell] for cell in plan.graph.cells if cell in tracker.records]
    return Outcome([*plan.recorded, *records], plan.planned, [*failures, *tracker.failures.values()])


def run_searches(plan: TunedPlan) -> Plan:
    """Run only the tuning trials, and return the plan of their winners."""
    workspace = replace(plan.workspace, results=None)
    plan, trials = replace(plan, workspace=workspace), trial_graph(plan.open_searches, workspace)
    pending = find_pending(trials, workspace)
    with workspace.cache.in_use():
        _begin(_preflight(plan, trials, pending, is_dry=False), pending, workspace)
        winners, _, failures = tune(plan)
    Outcome(failures=failures).raise_failures()
    return winners


def prepare_pretrainings(jobs: Sequence[Pretrain], workspace: Workspace) -> None:
    """Check pretrainings that nothing will score, and decode their images."""
    waiting = [job for job in jobs if job.row.pretrains and not workspace.find(job.address(workspace))]
    checks.check_trainable(waiting, workspace, 1)
    checks.check_memory(waiting, workspace)
    if waiting:
        workspace.progress.note(f"{plural(len(waiting), 'pretraining')} to run first.")
    workspace.pixels.fill([need for job in waiting for need in job.pixel_needs()], workspace.progress)


def _preflight(plan: Plan, graph: Graph, pending: Pending, is_dry: bool) -> list[str]:
    """Refuse what cannot run, and return the summary."""
    workspace, execution = plan.workspace, plan.workspace.execution
    if execution.is_on_slurm and not is_dry and not shutil.which("sbatch"):
        raise UserError("--launcher slurm needs sbatch, which is not on the PATH. Run it on the cluster's login node.")
    processes = execution.slurm_processes if execution.is_on_slurm else workspace.processes.size
    checks.check_trainable(pending.pretrainings, workspace, processes)
    # A cluster's workers have other devices, and a large step on a CPU is too slow for a dry run.
    skips_memory = execution.is_on_slurm or (is_dry and not workspace.device.is_cuda and not execution.memory)
    strategies = {} if skips_memory else checks.check_memory(pending.pretrainings, workspace, is_dry)
    return summarize(plan, graph, pending, strategies, is_dry)


def _begin(summary: Sequence[str], pending: Pending, workspace: Workspace) -> None:
    """Print the summary and decode the images. An unreadable image is the last thing that can stop a run early."""
    for line in summary:
        workspace.progress.note(line)
    workspace.pixels.fill(pending.pixels, workspace.progress)
    if workspace.results:
        workspace.results.check_writable()
