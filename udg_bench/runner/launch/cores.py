"""How many jobs run side by side. On a CPU, threads speed a small step up far less than in proportion."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from threadpoolctl import threadpool_limits

from udg_bench.config import plugins
from udg_bench.engine.memory import GIB, available
from udg_bench.errors import UserError
from udg_bench.runner.graph import Graph, Job, Pending
from udg_bench.runner.launch.torchrun import can_be_scored_elsewhere
from udg_bench.runner.preflight import has_small_steps, is_short
from udg_bench.runner.workspace import Workspace

_MEMORY_EACH = 3.5 * GIB  # so that 8 GB hold two


def with_helpers(workspace: Workspace, graph: Graph) -> Workspace:
    """With a device for each process that will work beside this one."""
    execution = workspace.execution
    is_asked = bool(workspace.helpers) or execution.jobs not in (None, 1)
    if not all(map(_can_be_loaded, graph.jobs)):
        if is_asked:
            workspace.progress.warn(
                "Jobs run one at a time, since another process cannot load what this program defines."
            )
        return replace(workspace, helpers=())
    if execution.is_local or execution.is_on_slurm:
        return workspace
    if workspace.device.where.type != "cpu" or workspace.processes.size > 1:
        if is_asked:
            raise UserError("--jobs shares a CPU's cores, without torchrun. For several GPUs, use --launcher local.")
        return workspace
    count = min(execution.jobs or _quickest_count(graph, workspace), len(graph.jobs))
    return replace(workspace, helpers=tuple(workspace.device for _ in range(1, count)))


def _quickest_count(graph: Graph, workspace: Workspace) -> int:
    """What is cached has no say, so that a resumed job gets the threads that it had."""
    pretrainings = [job.pretrain for job in graph.jobs if job.pretrain.row.pretrains]
    whole = Pending(pretrainings, fits={one.id: one.first for job in graph.jobs for one in job.scorings})
    if is_short(whole) or not has_small_steps(whole) or workspace.execution.memory:
        return 1
    return int(min(torch.get_num_threads(), available(workspace.device.where) / _MEMORY_EACH))


def _can_be_loaded(job: Job) -> bool:
    own = (found for module, found in plugins.REGISTERED.items() if not module.startswith(plugins.FILE_MODULE))
    used = {job.pretrain.row.name, *(scoring.first.evaluator.name for scoring in job.scorings)}
    return can_be_scored_elsewhere(job) and used.isdisjoint(one.name for found in own for one in found)


@contextmanager
def sharing_threads(jobs: int) -> Iterator[None]:
    """This process keeps its share of the threads."""
    threads = torch.get_num_threads()
    with ExitStack() as stack:
        if jobs > 1:
            stack.callback(torch.set_num_threads, threads)
            stack.enter_context(threadpool_limits(max(1, threads // jobs)))
            torch.set_num_threads(max(1, threads // jobs))
        yield
