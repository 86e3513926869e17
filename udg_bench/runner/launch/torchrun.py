"""Running jobs with the other processes of torchrun, or with the other tasks of a SLURM job."""

import itertools
from contextlib import suppress
from dataclasses import replace
from functools import partial

from udg_bench.errors import JobError, UserError
from udg_bench.progress import Progress
from udg_bench.runner.graph import Graph, Job
from udg_bench.runner.job import pretrain, score
from udg_bench.runner.launch.local import run_inline
from udg_bench.runner.ledger import Ledger
from udg_bench.runner.workspace import ProcessGroup, Workspace, broken
from udg_bench.store.sweeps import Sweep


def run_together(graph: Graph, workspace: Workspace, ledger: Ledger, sweep: Sweep) -> None:
    """In the first process. All pretrain a row's encoders together, and then split its classifiers among them."""
    for _, same_row in itertools.groupby(graph.jobs, lambda job: job.pretrain.row):
        jobs = list(same_row)
        pretrained = [job for job in jobs if pretrain(job, workspace, ledger)]
        shared = [job for job in pretrained if can_be_scored_elsewhere(job)]
        if shared:
            workspace.processes.hand_out(partial(_help_to_score, Graph.of(shared), sweep.name))
        run_inline(Graph.of(jobs), workspace, ledger, is_helped=bool(shared))


def follow(workspace: Workspace) -> None:
    """What every process but the first does."""
    try:
        for work in workspace.processes.shared_work():
            with suppress(JobError):  # the first process reports it
                work(workspace)
    except UserError:
        raise
    except Exception as error:
        raise broken(error) from error


def can_be_scored_elsewhere(job: Job) -> bool:
    """Whether another process can score it, and would file the scores where this one looks for them."""
    evaluators = (scoring.first.evaluator.cls for scoring in job.scorings)
    return job.pretrain.init.held is None and all(cls.cached for cls in evaluators)


def _help_to_score(graph: Graph, sweep: str, workspace: Workspace) -> None:
    """Its scores go to the cache. The first process makes the records of them, and does whatever is left."""
    alone = replace(workspace, progress=Progress(), processes=ProcessGroup(workspace.device), results=None)
    ledger = Ledger(alone, Sweep(workspace.cache.root, sweep))
    for job in graph.jobs:
        encoder = workspace.find(job.pretrain.address(workspace))
        if encoder:  # another machine may have another cache
            score(job, encoder, alone, ledger)
