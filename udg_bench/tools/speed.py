"""Measure how fast each method trains on this machine, and estimate a protocol's time from an empty cache."""

import itertools
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from udg_bench.config.plugins import located
from udg_bench.engine.device import Device
from udg_bench.engine.memory import peak_memory, release
from udg_bench.errors import UserError
from udg_bench.progress import Progress, row_name
from udg_bench.runner.checks import check_trainable
from udg_bench.runner.graph import Graph, find_pending
from udg_bench.runner.plan import Plan, make_plan, open_workspace
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.summary import pending_cost
from udg_bench.runner.trial import ENDLESS, on_noise, pretrain, uses_shared_loop
from udg_bench.runner.workspace import Workspace

_WARMUP_STEPS, _MIN_STEPS = 2, 3
_SLOW_SECONDS = 5.0  # after this long, fewer than `_MIN_STEPS` will do


@dataclass(frozen=True)
class Speed:
    method: str
    batch_size: int | None = None
    images_per_second: float | None = None
    peak_bytes: int | None = None
    pretraining_seconds: float | None = None
    scoring_seconds: float | None = None
    problem: str = ""
    memory_saving: str = ""


class Stopwatch:
    """Times the steps of a training after its warm-up, and ends it after some `seconds`."""

    def __init__(self, device: Device, seconds: float) -> None:
        self._device, self._seconds = device, seconds
        self._times: list[float] = []

    def is_over(self, step: int) -> bool:
        if step < _WARMUP_STEPS:
            return False
        if step == _WARMUP_STEPS:
            self._device.synchronize()
        self._times.append(time.perf_counter())
        taken = self._times[-1] - self._times[0]
        return taken > self._seconds and (len(self._times) > _MIN_STEPS or taken > _SLOW_SECONDS)

    def step_seconds(self) -> float:
        if self._device.where.type == "cpu":  # the median ignores moments in which another program had the CPU
            return statistics.median(end - start for start, end in itertools.pairwise(self._times))
        self._device.synchronize()  # a GPU runs behind the host
        return (time.perf_counter() - self._times[0]) / (len(self._times) - 1)


def _time_step(job: Pretrain, workspace: Workspace, seconds: float) -> tuple[float, int | None]:
    """Return the seconds and the peak memory of a real step at the real batch size, on noise."""
    if not uses_shared_loop(job.row.cls):
        raise UserError("it has its own training loop, whose steps cannot be timed")
    watch, run = Stopwatch(workspace.device, seconds), job.memory_strategy(workspace).apply(job.training(workspace))
    with peak_memory(workspace.device.where) as peak:
        method, sources = on_noise(job.row, job.init, replace(run, steps=ENDLESS, is_over=watch.is_over))
        job.place(sources, workspace)
        pretrain(method, sources)
        return watch.step_seconds(), peak()


def measure(spec: RunSpec, seconds: float, progress: Progress) -> tuple[Plan, list[Speed]]:
    with TemporaryDirectory() as empty:
        spec = replace(spec, scratch=Path(empty), dry_run=True)
        plan = make_plan(spec, open_workspace(spec, progress))
        check_trainable(find_pending(plan.graph, plan.workspace).pretrainings, plan.workspace, 1)
        return plan, speeds(plan.graph, plan.workspace, seconds)


def speeds(graph: Graph, workspace: Workspace, seconds: float) -> list[Speed]:
    found, scored = [], dict[object, float]()
    for row in dict.fromkeys(job.pretrain.row for job in graph.jobs):
        own = Graph.of(job for job in graph.jobs if job.pretrain.row is row)
        name, pending = row_name(row.name, row.variant), find_pending(own, workspace)
        release(workspace.device.where)
        workspace.progress.note(f"Timing {name} ...")
        try:
            speed = Speed(name, pretraining_seconds=0.0)
            jobs = pending.pretrainings
            if jobs:
                (per_step, peak), batch = _time_step(jobs[0], workspace, seconds), jobs[0].batch_size
                speed = Speed(name, batch, batch / per_step, peak, per_step * sum(job.steps for job in jobs))
                speed = replace(speed, memory_saving=str(jobs[0].memory_strategy(workspace)))
            # Rows that are scored alike are timed once.
            work = tuple((job.pretrain.init, job.evaluator.name, job.steps) for job in pending.evaluations)
            if work not in scored:
                scored[work] = pending_cost(replace(pending, pretrainings=[]), workspace).seconds(workspace)
            found.append(replace(speed, scoring_seconds=scored[work]))
        except Exception as error:
            found.append(Speed(name, problem=str(error) if isinstance(error, UserError) else located(error)))
    return found
