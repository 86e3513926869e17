"""Run each pretraining and its classifiers as one task of a SLURM array, through submitit."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
import torch

from udg_bench.engine import signals
from udg_bench.engine.device import Device
from udg_bench.errors import UserError, describe
from udg_bench.progress import Progress
from udg_bench.report.console import Terminal
from udg_bench.runner.graph import Graph
from udg_bench.runner.launch.worker import Worker
from udg_bench.runner.workspace import Workspace, is_follower
from udg_bench.store.sweeps import Sweep

_REQUEUES = 100  # after running out of time; preemptions are not counted
_POLL_SECONDS = 5
_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_CLUSTERS", "SBATCH_")  # set by the site or the user, not by a job
_CPUS, _MEMORY_GIB = 4, 16  # per task; images are memory-mapped, and augmented on the GPU


@dataclass(frozen=True)
class ArrayTask:
    """The callable that submitit runs. It returns nothing, so no result is ever unpickled."""

    worker: Worker

    def __call__(self) -> None:
        cpus = os.environ.get("SLURM_CPUS_PER_TASK")
        if cpus:  # on a node without cgroups, torch would use every core
            torch.set_num_threads(min(int(cpus), torch.get_num_threads()))
        if submitit.JobEnvironment().num_tasks > 1:
            submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
        # SLURM begins a preemption with SIGTERM. Training then writes a checkpoint, and continues until SIGUSR2 asks
        # submitit to requeue the job. A job that had exited would count as failed, and stay out of the queue.
        sweep, progress = self.worker.sweep, Terminal()
        try:
            with signals.raising(but=[signal.SIGTERM]):
                succeeded = self.worker.run(progress)
        except signals.Stopped as stop:
            if stop.number != signal.SIGUSR2:
                raise SystemExit(128 + stop.number) from None
            signal.raise_signal(stop.number)  # the checkpoint is written, and submitit's own handler now requeues
            succeeded = True  # only other ranks get here, and their failure would end rank 0 before it requeues
        except UserError as error:
            progress.warn(str(error))
            for task in Graph.of(self.worker.jobs).tasks():
                if not is_follower() and sweep.facts(task.id).get("state", "waiting") == "waiting":
                    sweep.mark(task.id, "waiting", message=str(error))
            succeeded = False
        if not succeeded:
            raise SystemExit(1)  # so that SLURM shows it, and a dependent job does not start

    def checkpoint(self) -> Any:
        return submitit.helpers.DelayedSubmission(self)


def run_array(graph: Graph, workspace: Workspace, sweep: Sweep) -> Path:
    """Submit the array, wait until every task has ended, and return the folder of their output."""
    folder, progress, device = sweep.folder / "output", workspace.progress, workspace.device
    workers = [Worker.of(part, workspace, sweep, device.where.type, workspace.results) for part in graph.by_training()]
    array = _submit(list(map(ArrayTask, workers)), folder, sbatch_options(workspace.execution.slurm, device))
    progress.note(f"Submitted job {array}; its output goes to {folder}.")
    progress.note(f"It runs on without this command. `udg-bench status` follows it, and `scancel {array}` stops it.")
    _wait(array, sweep, progress)
    return folder


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide the variables of a job that this command itself runs in, which the new jobs would inherit."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SLURM_SETTINGS)}
    with submitit.helpers.clean_env():
        os.environ.update(settings)
        yield


def _submit(tasks: Sequence[ArrayTask], folder: Path, options: dict[str, Any]) -> str:
    """Submit an array, and return its id."""
    executor = submitit.SlurmExecutor(folder, max_num_timeout=_REQUEUES)
    try:
        executor.update_parameters(**options)
        with _outside_any_job():
            return str(executor.submit_array(list(tasks))[0].job_id).partition("_")[0]
    except (ValueError, TypeError, RuntimeError, AssertionError) as error:
        raise UserError(f"Cannot submit to SLURM: {describe(error)}") from None


def sbatch_options(given: Mapping[str, Any], device: Device) -> dict[str, Any]:
    """Complete the user's options with enough of each resource, since a site's default is often its minimum."""
    tasks = given.get("ntasks_per_node", 1)
    options: dict[str, Any] = {"job_name": "udg-bench", "time": 24 * 60, "stderr_to_stdout": True}
    resources: dict[tuple[str, ...], dict[str, Any]] = {
        ("cpus",): {"cpus_per_task": _CPUS},
        ("mem",): {"mem": f"{_MEMORY_GIB * tasks}G"},
        ("gpus", "gres"): {"gpus_per_node": tasks} if device.is_cuda else {},
    }
    for names, default in resources.items():
        if not any(key.startswith(names) for key in given):
            options |= default
    options |= given
    if tasks > 1 and "gpus_per_task" in options:  # NCCL fails where each task sees only its own GPU
        kind, _, count = str(options.pop("gpus_per_task")).rpartition(":")
        options.setdefault("gpus_per_node", f"{kind}:{int(count) * tasks}" if kind else int(count) * tasks)
    # Since SLURM 22.05 srun does not inherit the CPUs of a task. And no task may wait for one that has failed.
    srun = ["--kill-on-bad-exit=1", *(f"--cpus-per-task={options[key]}" for key in options if key == "cpus_per_task")]
    return options | {"srun_args": [*srun, *shlex.split(str(given.get("srun_args", "")))]}


def _is_queued(array: str) -> bool:
    """Ask squeue, since submitit's own check needs accounting. A controller that does not answer counts as yes."""
    answer = subprocess.run(["squeue", "--noheader", f"--jobs={array}"], capture_output=True, text=True)
    return bool(answer.stdout.strip()) if answer.returncode == 0 else "Invalid job id" not in answer.stderr


def _wait(array: str, sweep: Sweep, progress: Progress) -> None:
    with progress.task("jobs", len(sweep.manifest.get("jobs", ()))) as advance:
        running = True
        while running:
            time.sleep(_POLL_SECONDS)
            running = _is_queued(array)
            states = [job.state for job in sweep.jobs()]
            counts = [f"{states.count(state)} {state}" for state in ("running", "failed") if state in states]
            advance(states.count("done") + states.count("failed"), ", ".join(counts))
