"""Run the jobs of a graph in this process: alone, or with the other ranks of torchrun.

`Worker` is the entry point of every process that a launcher starts. Workers split jobs by the cache's locks, and
leave their results in the cache.
"""

import itertools
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from udg_bench.engine.allocator import keep_freed_memory
from udg_bench.engine.device import Device
from udg_bench.engine.group import launched_size
from udg_bench.errors import JobError, UserError
from udg_bench.progress import Progress
from udg_bench.runner.graph import Graph, Job
from udg_bench.runner.job import JobTracker, pretrain, run_job, score
from udg_bench.runner.spec import Execution
from udg_bench.runner.workspace import ProcessGroup, Workspace, broken_group, is_follower
from udg_bench.store.cache import Cache
from udg_bench.store.results import Results
from udg_bench.store.sweeps import Sweep

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Worker:
    """Jobs, and everything that another process needs to run them."""

    jobs: dict[Job, list[str]]  # each with the identities of the code that it was planned with
    sweep: Sweep
    cache: Path
    execution: Execution
    results: Results | None

    @staticmethod
    def of(graph: Graph, workspace: Workspace, sweep: Sweep, device: str, results: Results | None = None) -> "Worker":
        jobs, execution = {job: _code_ids(job) for job in graph.jobs}, replace(workspace.execution, device=device)
        return Worker(jobs, sweep, workspace.cache.root.absolute(), execution, results)

    def run(self, progress: Progress, has_peers: bool = False) -> bool:
        """Run the jobs, and return whether all of them succeeded."""
        keep_freed_memory()
        device = Device.choose(self.execution.device).in_precision(self.execution.precision)
        processes = ProcessGroup(device, launched_size())
        workspace = Workspace(device, Cache(self.cache), progress, processes, self.execution, self.results)
        if is_follower():
            follow(workspace)
            return True
        unedited = [job for job, code in self.jobs.items() if _code_ids(job) == code]
        if len(unedited) < len(self.jobs):
            progress.warn("A worker skips the jobs whose source code was edited after the run was planned.")
        tracker = JobTracker(workspace, self.sweep)
        with processes.leading(), workspace.cache.in_use():
            run_graph(Graph.of(unedited), workspace, tracker, has_peers)
        return not tracker.failures and len(unedited) == len(self.jobs)


def _code_ids(job: Job) -> list[str]:
    return [job.pretrain.identity, *(scoring.first.identity for scoring in job.scorings)]


def run_graph(graph: Graph, workspace: Workspace, tracker: JobTracker, has_peers: bool = False) -> None:
    """Run a graph to its end. Under torchrun, all ranks pretrain a row together and then split its classifiers."""
    if workspace.processes.size == 1:
        _run_jobs(graph, workspace, tracker, has_peers)
        return
    for _, same_row in itertools.groupby(graph.jobs, lambda job: job.pretrain.row):
        jobs = list(same_row)
        shared = [job for job in jobs if pretrain(job, workspace, tracker) and job.is_portable]
        if shared:
            workspace.processes.hand_out(partial(_help_to_score, Graph.of(shared), tracker.sweep))
        _run_jobs(Graph.of(jobs), workspace, tracker, has_peers=bool(shared))


def _run_jobs(graph: Graph, workspace: Workspace, tracker: JobTracker, has_peers: bool) -> None:
    """Run each job in turn, and then wait for those that other processes have locked."""
    parts = graph.parts()
    unshown = [part for part in parts[:-1] if not part[0].cells[0].is_trial]

    def run(jobs: Sequence[Job]) -> list[Job]:
        """Run jobs, show the parts of the table that they complete, and return the jobs that are still open."""
        for job in jobs:
            run_job(job, workspace, tracker)
        while unshown and all(map(tracker.is_settled, unshown[0])):
            cells = [cell for job in unshown.pop(0) for cell in job.cells]
            records = [tracker.records[cell] for cell in cells if cell in tracker.records]
            if records:
                workspace.progress.scored(records, [cell.planned for cell in cells])
        return [job for job in jobs if not tracker.is_settled(job)]

    waiting: list[Job] = []
    for job in itertools.chain(*parts):
        waiting = run([*waiting, job])
    if waiting and not has_peers:
        workspace.progress.note("Another command is running the remaining jobs. Waiting for it.")
    while waiting:
        time.sleep(_POLL_SECONDS)
        waiting = run(waiting)


def follow(workspace: Workspace) -> None:
    """Do the work that rank 0 hands out, until it ends."""
    try:
        for work in workspace.processes.shared_work():
            with suppress(JobError):  # rank 0 reports it
                work(workspace)
    except UserError:
        raise
    except Exception as error:
        raise broken_group(error) from error


def _help_to_score(graph: Graph, sweep: Sweep, workspace: Workspace) -> None:
    """Put scores into the cache. Rank 0 makes their records, and does whatever is left."""
    alone = replace(workspace, progress=Progress(), processes=ProcessGroup(workspace.device), results=None)
    tracker = JobTracker(alone, sweep)
    for job in graph.jobs:
        encoder = workspace.find(job.pretrain.address(workspace))
        if encoder:  # another node may have another cache
            score(job, encoder, alone, tracker)
