"""How fast each method trains on this machine, and how long a protocol would take from an empty cache."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from udg_bench.config.plugins import located
from udg_bench.engine.memory import peak_memory, release
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.runner.graph import Graph, find_pending
from udg_bench.runner.plan import Plan, make_plan, open_workspace
from udg_bench.runner.preflight import check_trainable, name_of, scoring, time_steps
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.trial import Stopwatch, uses_shared_loop
from udg_bench.runner.workspace import Workspace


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


def _step(job: Pretrain, workspace: Workspace, seconds: float) -> tuple[float, int | None]:
    """The seconds and the peak memory of real steps at the real batch, on noise."""
    if not uses_shared_loop(job.row.cls):
        raise UserError("it has a training loop of its own, whose steps cannot be timed")
    saving, watch = job.saving(workspace), Stopwatch(workspace.device, seconds)
    with peak_memory(workspace.device.where) as peak:
        return watch.time(lambda: time_steps(job, workspace, job.batch_per_domain, saving, watch)), peak()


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
        name, pending = name_of(own.cells[0].planned), find_pending(own, workspace)
        release(workspace.device.where)
        workspace.progress.note(f"Timing {name} ...")
        try:
            speed = Speed(name, pretraining_seconds=0.0)
            jobs = pending.pretrainings
            if jobs:
                (per_step, peak), batch = _step(jobs[0], workspace, seconds), jobs[0].batch_size
                speed = Speed(name, batch, batch / per_step, peak, per_step * sum(job.steps for job in jobs))
                speed = replace(speed, memory_saving=str(jobs[0].saving(workspace)))
            # Rows that are scored alike are timed once.
            work = tuple((job.pretrain.init, job.evaluator.name, job.steps) for job in pending.evaluations)
            scored[work] = scored.get(work) or scoring(pending, workspace).seconds
            found.append(replace(speed, scoring_seconds=scored[work]))
        except Exception as error:
            found.append(Speed(name, problem=str(error) if isinstance(error, UserError) else located(error)))
    return found
