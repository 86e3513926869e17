"""A run from start to end: plan it, check it, tune it if asked, and launch its jobs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from udg_bench.engine.group import launched_size
from udg_bench.errors import JobError, listing
from udg_bench.progress import Progress, plural
from udg_bench.protocols.tuning import SOURCE
from udg_bench.runner.launch import launch, title_of
from udg_bench.runner.launch.cores import sharing_threads, with_helpers
from udg_bench.runner.launch.torchrun import follow
from udg_bench.runner.plan import Plan, make_plan, open_workspace, without_recorded
from udg_bench.runner.preflight import Forecast, begin, check_plan
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.tune import TunedPlan, expected_graph, trial_graph, tune, with_searches
from udg_bench.runner.workspace import Workspace, is_follower
from udg_bench.store.records import Planned, Record


@dataclass(frozen=True)
class Outcome:
    records: Sequence[Record] = ()
    planned: Sequence[Planned] = ()  # what was known of every cell beforehand
    failures: Sequence[str] = ()
    # Of a dry run:
    summary: Sequence[str] = ()
    cells: Sequence[Planned] = ()  # those that it would fill, each with `cached`

    def dump(self) -> list[dict[str, Any]]:
        return [record.dump() for record in (*self.records, *self.cells)]

    def raise_failures(self) -> None:
        if self.failures:
            count = plural(len(self.failures), "job")
            raise JobError(f"{count} failed and gave no score; all finished work is kept:{listing(self.failures)}")


def run_spec(spec: RunSpec, progress: Progress) -> Outcome:
    workspace = open_workspace(spec, Forecast(progress), launched_size())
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


def run_plan(plan: Plan, dry: bool = False) -> Outcome:
    expected = expected_graph(plan) if isinstance(plan, TunedPlan) else plan.graph
    workspace = with_helpers(plan.workspace, expected)
    plan = replace(plan, workspace=workspace)
    with sharing_threads(workspace.jobs):
        preflight = check_plan(plan, expected, dry)
        if dry:
            cached = preflight.pending.cached
            cells = [cell.planned.changed(cached=cell in cached) for cell in expected.cells if not cell.is_trial]
            return Outcome(summary=preflight.summary, cells=cells)

        with workspace.cache.in_use():
            begin(preflight, workspace)
            failures: list[str] = []
            pending = preflight.pending
            if isinstance(plan, TunedPlan):
                plan, pending, failures = tune(plan)
            ledger = launch(plan.graph, pending, title_of(plan), workspace)

    records = [ledger.records[cell] for cell in plan.graph.cells if cell in ledger.records]
    return Outcome([*plan.recorded, *records], plan.planned, [*failures, *ledger.failures.values()])


def run_searches(plan: TunedPlan) -> Plan:
    """Run the trials alone. The plan that comes back holds their winners."""
    workspace = replace(plan.workspace, results=None)
    plan = replace(plan, workspace=workspace)
    preflight = check_plan(plan, trial_graph(plan.open_searches, workspace))
    with workspace.cache.in_use():
        begin(preflight, workspace)
        winners, _, failures = tune(plan)
    Outcome(failures=failures).raise_failures()
    return winners
