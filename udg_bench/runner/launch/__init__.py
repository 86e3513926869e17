"""Decide where the jobs of a graph run, and start them: in this process, beside local workers, or on SLURM."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import joblib
import torch
from threadpoolctl import threadpool_limits

from udg_bench.config import plugins
from udg_bench.engine.memory import GIB, available
from udg_bench.errors import UserError
from udg_bench.hashing import digest
from udg_bench.runner.cost import SMALL_STEP
from udg_bench.runner.graph import Graph, Job, Pending
from udg_bench.runner.job import JobTracker, collect
from udg_bench.runner.launch.local import local_workers
from udg_bench.runner.launch.worker import run_graph
from udg_bench.runner.workspace import Workspace
from udg_bench.store.sweeps import Sweep

_MEMORY_PER_JOB = 3.5 * GIB  # so that 8 GB hold two
_SHORT_RUN = 4e13  # pixels times weights over a whole run; less takes seconds, too little to start a worker for
_MIN_WEIGHTS = 2_000_000  # a smaller network is hardly faster, since overhead dominates


def launch(graph: Graph, pending: Pending, title: str, workspace: Workspace) -> JobTracker:
    """Run a graph. `udg-bench status` lists its jobs under `title`."""
    sweep = _begin_sweep(graph, title, pending, workspace)
    tracker = JobTracker(workspace, sweep)
    unfinished = Graph.of(job for job in graph.jobs if not pending.is_done(job))
    if workspace.execution.is_on_slurm:
        from udg_bench.runner.launch import slurm  # needs submitit, an optional dependency

        run_graph(Graph.of(job for job in graph.jobs if pending.is_done(job)), workspace, tracker)
        if unfinished.cells:
            output = slurm.run_array(unfinished, workspace, sweep)
            for job in unfinished.jobs:
                collect(job, workspace, tracker, f"its worker stopped early; see the output in {output}")
    else:
        devices = workspace.workers[: pending.at_once(workspace.jobs) - 1]
        with local_workers(devices, unfinished, workspace, sweep):
            run_graph(graph, workspace, tracker, has_peers=bool(devices))
    return tracker


def _begin_sweep(graph: Graph, title: str, pending: Pending, workspace: Workspace) -> Sweep:
    """List the graph's tasks for `status`. The same command always gets the same sweep."""
    titles = {task.id: task.title for task in graph.tasks()}
    done = {job.id for job in graph.jobs if workspace.find(job.pretrain.address(workspace))}
    done |= {one.id for job in graph.jobs for one in job.scorings if pending.cached.issuperset(one.cells)}
    sweep = Sweep(workspace.cache.root.absolute(), digest(list(titles))[:32])
    if titles:
        sweep.begin(title, titles, done)
    return sweep


def with_workers(workspace: Workspace, graph: Graph) -> Workspace:
    """Give the workspace a device for each local worker that will run beside this process."""
    execution = workspace.execution
    is_requested = bool(workspace.workers) or execution.jobs not in (None, 1)
    if not all(map(_can_be_loaded, graph.jobs)):
        if is_requested:
            workspace.progress.warn("Jobs run one at a time, since a worker cannot load what this program defines.")
        return replace(workspace, workers=())
    if execution.is_local or execution.is_on_slurm:
        return workspace
    if workspace.device.where.type != "cpu" or workspace.processes.size > 1:
        if is_requested:
            raise UserError("--jobs shares a CPU's cores, without torchrun. For several GPUs, use --launcher local.")
        return workspace
    count = min(execution.jobs or _default_jobs(graph, workspace), len(graph.jobs))
    return replace(workspace, workers=tuple(workspace.device for _ in range(1, count)))


def _default_jobs(graph: Graph, workspace: Workspace) -> int:
    """Return one job per core for a long run of small steps, which more threads speed up poorly. Otherwise 1.

    What is cached has no say, so that a resumed job gets the number of threads that it had.
    """
    work = largest_step = 0
    for job in graph.jobs:
        init = job.pretrain.init
        trainings = [(job.pretrain.steps, job.pretrain.batch_size)]
        trainings += [(scoring.first.steps, scoring.first.batch_size) for scoring in job.scorings]
        for steps, batch_size in (training for training in trainings if training[0]):
            pixels = batch_size * init.spec.image_size**2
            work += steps * pixels * max(init.n_weights, _MIN_WEIGHTS)
            largest_step = max(largest_step, pixels)
    if work < _SHORT_RUN or largest_step >= SMALL_STEP or workspace.execution.memory:
        return 1
    return int(min(torch.get_num_threads(), joblib.cpu_count(), available(workspace.device.where) / _MEMORY_PER_JOB))


def _can_be_loaded(job: Job) -> bool:
    """Return whether another process can run a job. Code that only this program defines cannot be loaded there."""
    own = (found for module, found in plugins.REGISTERED.items() if not module.startswith(plugins.FILE_MODULE))
    used = {job.pretrain.row.name, *(scoring.first.evaluator.name for scoring in job.scorings)}
    return job.is_portable and used.isdisjoint(entry.name for found in own for entry in found)


@contextmanager
def sharing_threads(jobs: int) -> Iterator[None]:
    """Limit this process to its share of the threads."""
    threads = torch.get_num_threads()
    with ExitStack() as stack:
        if jobs > 1:
            share = max(1, min(threads, joblib.cpu_count()) // jobs)
            stack.callback(torch.set_num_threads, threads)
            stack.enter_context(threadpool_limits(share))
            torch.set_num_threads(share)
        yield
