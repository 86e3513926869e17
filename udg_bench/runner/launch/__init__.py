"""Mapping `run_job` over the jobs of a graph: in this process and its helpers, under torchrun, or on SLURM."""

from udg_bench.hashing import digest
from udg_bench.runner.graph import Graph, Pending
from udg_bench.runner.launch.local import helping, run_inline
from udg_bench.runner.launch.torchrun import run_together
from udg_bench.runner.ledger import Ledger
from udg_bench.runner.plan import Plan
from udg_bench.runner.workspace import Workspace
from udg_bench.store.sweeps import Sweep


def launch(graph: Graph, pending: Pending, title: str, workspace: Workspace) -> Ledger:
    """`status` lists the jobs under `title`."""
    sweep = _begin_sweep(graph, title, pending, workspace)
    ledger = Ledger(workspace, sweep)
    unfinished = Graph.of(job for job in graph.jobs if not pending.is_done(job))
    if workspace.execution.is_on_slurm:
        from udg_bench.runner.launch.slurm import run_array  # it needs submitit, which is an extra

        run_inline(Graph.of(job for job in graph.jobs if pending.is_done(job)), workspace, ledger)
        if unfinished.cells:
            output = run_array(unfinished, workspace, sweep)
            ledger.collect(unfinished, f"its worker stopped early; see the output in {output}")
    elif workspace.processes.size > 1:
        run_together(graph, workspace, ledger, sweep)
    else:
        helpers = workspace.helpers[: pending.at_once(workspace.jobs) - 1]
        with helping(helpers, unfinished, workspace, sweep):
            run_inline(graph, workspace, ledger, is_helped=bool(helpers))
    return ledger


def title_of(plan: Plan) -> str:
    methods = ", ".join(dict.fromkeys(planned.name or planned.method for planned in plan.planned))
    return f"{methods} on {plan.protocol.name} at {plan.preset}"


def _begin_sweep(graph: Graph, title: str, pending: Pending, workspace: Workspace) -> Sweep:
    """The same command gets the same sweep."""
    titles = {task.id: task.title for task in graph.tasks()}
    done = {job.id for job in graph.jobs if workspace.find(job.pretrain.address(workspace))}
    done |= {one.id for job in graph.jobs for one in job.scorings if pending.cached.issuperset(one.cells)}
    sweep = Sweep(workspace.cache.root, digest(list(titles))[:32])
    if titles:
        sweep.begin(title, titles, done)
    return sweep
