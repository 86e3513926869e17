"""Running each job as one task of a SLURM array, through submitit."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import submitit
import torch

from udg_bench.engine import signals
from udg_bench.engine.allocator import keep_freed_memory
from udg_bench.engine.device import Device
from udg_bench.engine.group import launched_size
from udg_bench.errors import UserError, describe
from udg_bench.progress import Progress
from udg_bench.runner.graph import Graph
from udg_bench.runner.launch.local import run_inline
from udg_bench.runner.launch.torchrun import follow, run_together
from udg_bench.runner.ledger import Ledger
from udg_bench.runner.spec import Execution
from udg_bench.runner.terminal import Terminal
from udg_bench.runner.workspace import ProcessGroup, Workspace, is_follower
from udg_bench.store.cache import Cache
from udg_bench.store.results import Results
from udg_bench.store.sweeps import Sweep

_REQUEUES = 100  # after running out of time; pre-emptions are not counted
_POLL = 5  # seconds
_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_CLUSTERS", "SBATCH_")  # the site's and the user's, and no job's
_CPUS, _MEMORY_GIB = 4, 16  # for each task. Images are mapped from the cache, and augmented on the GPU


@dataclass(frozen=True)
class Worker:
    """What submitit runs. It reports through the sweep's files, so no result is ever unpickled."""

    graph: Graph
    sweep: str
    cache: Path
    results: Results | None
    execution: Execution

    def __call__(self) -> None:
        keep_freed_memory()
        cpus = os.environ.get("SLURM_CPUS_PER_TASK")
        if cpus:  # a node without cgroups shows torch all of its own
            torch.set_num_threads(min(int(cpus), torch.get_num_threads()))
        if submitit.JobEnvironment().num_tasks > 1:
            submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
        # SLURM begins a pre-emption with SIGTERM. Training then writes a checkpoint, and goes on until SIGUSR2 asks
        # submitit to requeue the job. A job that had exited would count as failed, and stay out of the queue.
        sweep, progress = Sweep(self.cache, self.sweep), Terminal()
        try:
            with signals.raising(but=[signal.SIGTERM]):
                failed = self._work(sweep, progress)
        except signals.Stopped as stop:
            if stop.number != signal.SIGUSR2:
                raise SystemExit(128 + stop.number) from None
            signal.raise_signal(stop.number)  # the checkpoint is written; submitit's own handler now requeues
            failed = False  # only a follower gets here, and its failure would end the first task before that
        except UserError as error:
            progress.warn(str(error))
            for task in self.graph.tasks():
                if not is_follower() and sweep.facts(task.id).get("state", "waiting") == "waiting":
                    sweep.mark(task.id, "waiting", message=str(error))
            failed = True
        if failed:
            raise SystemExit(1)  # so that SLURM shows it, and a dependent job does not start

    def _work(self, sweep: Sweep, progress: Progress) -> bool:
        """Whether a job failed."""
        device = Device.choose(self.execution.device).in_precision(self.execution.precision)
        cache, group = Cache(self.cache), ProcessGroup(device, launched_size())
        workspace = Workspace(device, cache, progress, group, self.execution, self.results)
        if is_follower():
            follow(workspace)
            return False
        ledger = Ledger(workspace, sweep)
        with group.leading(), cache.in_use():
            if group.size > 1:
                run_together(self.graph, workspace, ledger, sweep)
            else:
                run_inline(self.graph, workspace, ledger)
        return bool(ledger.failures)

    def checkpoint(self) -> Any:
        return submitit.helpers.DelayedSubmission(self)


def run_array(graph: Graph, workspace: Workspace, sweep: Sweep) -> Path:
    """Wait until every worker has ended, and return the folder of their output."""
    folder, cache, progress = sweep.folder.absolute() / "output", workspace.cache.root.absolute(), workspace.progress
    execution = replace(workspace.execution, device=workspace.device.where.type)
    workers = [Worker(part, sweep.name, cache, workspace.results, execution) for part in graph.by_training()]
    array = _submit(workers, folder, sbatch_options(execution.slurm, workspace.device))
    progress.note(f"Submitted job {array}; its output goes to {folder}.")
    progress.note(f"It runs on without this command. `udg-bench status` follows it, and `scancel {array}` stops it.")
    _wait(array, sweep, progress)
    return folder


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hides the variables of a job that this command itself runs in, which the new jobs would inherit."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SLURM_SETTINGS)}
    with submitit.helpers.clean_env():
        os.environ.update(settings)
        yield


def _submit(workers: Sequence[Worker], folder: Path, options: dict[str, Any]) -> str:
    """Returns the array's id."""
    executor = submitit.SlurmExecutor(folder, max_num_timeout=_REQUEUES)
    try:
        executor.update_parameters(**options)
        with _outside_any_job():
            return str(executor.submit_array(list(workers))[0].job_id).partition("_")[0]
    except (ValueError, TypeError, RuntimeError, AssertionError) as error:
        raise UserError(f"Cannot submit to SLURM: {describe(error)}") from None


def sbatch_options(given: Mapping[str, Any], device: Device) -> dict[str, Any]:
    """The user's, and enough of each resource that they leave open. A site's own default is often its minimum."""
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
    """By squeue, since submitit's own check needs accounting. A controller that does not answer counts as yes."""
    answer = subprocess.run(["squeue", "--noheader", f"--jobs={array}"], capture_output=True, text=True)
    return bool(answer.stdout.strip()) if answer.returncode == 0 else "Invalid job id" not in answer.stderr


def _wait(array: str, sweep: Sweep, progress: Progress) -> None:
    with progress.task("jobs", len(sweep.manifest.get("jobs", ()))) as advance:
        running = True
        while running:
            time.sleep(_POLL)
            running = _is_queued(array)
            states = [job.state for job in sweep.jobs()]
            counts = [f"{states.count(state)} {state}" for state in ("running", "failed") if state in states]
            advance(states.count("done") + states.count("failed"), ", ".join(counts))
