"""Running jobs side by side on one machine: on the cores of a CPU, or on several GPUs.

A helper is a process that runs the same graph on the same cache, whose locks split the jobs. It makes no record:
the command's own process does, and it also does whatever a helper leaves.

It is no `ProcessPoolExecutor`, which would run the user's script again in each worker, and which kills every worker,
in the middle of its checkpoint, as soon as one has ended.

Running jobs one after another in this process.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch

from udg_bench.engine import signals
from udg_bench.engine.allocator import keep_freed_memory
from udg_bench.engine.device import Device
from udg_bench.errors import UserError
from udg_bench.progress import Advance, Progress
from udg_bench.runner.graph import Graph, Job
from udg_bench.runner.job import run_job
from udg_bench.runner.ledger import Ledger
from udg_bench.runner.workspace import ProcessGroup, Workspace
from udg_bench.store.sweeps import Sweep

_POLL = 0.5  # seconds


def run_inline(graph: Graph, workspace: Workspace, ledger: Ledger, is_helped: bool = False) -> None:
    """If it `is_helped` by processes of the same command, waiting for a job is no news."""
    parts = graph.parts()
    unshown = [part for part in parts[:-1] if not part[0].cells[0].is_trial]
    waiting: list[Job] = []  # for another process, which holds them
    for job in (job for part in parts for job in part):
        waiting = _unsettled_after_running([*waiting, job], workspace, ledger)
        _show_ready(unshown, workspace, ledger)
    if waiting and not is_helped:
        workspace.progress.note("Another command is running the remaining jobs. Waiting for it.")
    while waiting:
        time.sleep(_POLL)
        waiting = _unsettled_after_running(waiting, workspace, ledger)
        _show_ready(unshown, workspace, ledger)


def _unsettled_after_running(jobs: Sequence[Job], workspace: Workspace, ledger: Ledger) -> list[Job]:
    for job in jobs:
        run_job(job, workspace, ledger)
    return [job for job in jobs if not ledger.is_settled(job)]


def _show_ready(parts: list[list[Job]], workspace: Workspace, ledger: Ledger) -> None:
    """Show the parts of the table that are complete, and take them off the list."""
    while parts and all(map(ledger.is_settled, parts[0])):
        cells = [cell for job in parts.pop(0) for cell in job.cells]
        records = [ledger.records[cell] for cell in cells if cell in ledger.records]
        if records:
            workspace.progress.scored(records, [cell.planned for cell in cells])


# Ctrl-C reaches every process of a terminal. A helper waits for the command's word instead.
_PROGRAM = f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); import {__name__} as helper; helper.main()"


@contextmanager
def helping(devices: Sequence[Device], graph: Graph, workspace: Workspace, sweep: Sweep) -> Iterator[None]:
    """A helper on each device works on the graph meanwhile. At the end, one that is training writes a checkpoint."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(torch.get_num_threads()))
    paths = {"PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path)}
    command, pipe = [sys.executable, "-P", "-c", _PROGRAM], subprocess.PIPE
    with ExitStack() as stack:
        for device in devices:
            jobs = [(job, _code(job, workspace)) for job in graph.jobs]
            work = pickle.dumps((jobs, _on(device, workspace), sweep.name))
            helper = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | threads | paths)
            relay = threading.Thread(target=_relay, args=(helper, work, workspace.progress), daemon=True)
            relay.start()
            stack.callback(relay.join)
            stack.callback(helper.terminate)
        yield


def _on(device: Device, workspace: Workspace) -> Workspace:
    """A helper's workspace. Another card may have less memory, so it finds out for itself how a step fits."""
    savings = workspace.savings if device == workspace.device else {}
    alone = ProcessGroup(device)
    return replace(workspace, device=device, processes=alone, progress=Progress(), results=None, savings=savings)


def _code(job: Job, workspace: Workspace) -> list[str]:
    """The identity of a job's code, which a helper loads again from files that may have been edited since."""
    return [job.pretrain.address(workspace).code, *(one.first.evaluator.code.cache_key for one in job.scorings)]


def _relay(helper: "subprocess.Popen[bytes]", work: bytes, progress: Progress) -> None:
    """Hand a helper its work, and show its progress as this process's own until it ends."""
    assert helper.stdin
    assert helper.stdout
    with suppress(OSError, EOFError), helper:
        helper.stdin.write(work)
        helper.stdin.flush()
        _show((json.loads(line) for line in helper.stdout if line.endswith(b"\n")), progress, lambda done, remark: None)
    if helper.wait() not in (0, -signal.SIGTERM) and os.name != "nt":  # there, every end that we cause gives 1
        progress.warn(f"A helper process ended with status {helper.returncode}. The run carries on without it.")


def _show(events: Iterator[list[Any]], progress: Progress, advance: Advance) -> None:
    """Show the events up to the end of the task that is under way. `EOFError` says that the helper has ended."""
    for event, *values in events:
        if event == "begin":
            with suppress(InterruptedError), progress.task(*values) as inner:
                _show(events, progress, inner)
        elif event == "advance":
            advance(*values)
        elif event == "done":
            return
        elif event == "failed":
            raise InterruptedError
        elif event == "warn":
            progress.warn(*values)
        else:
            progress.note(*values)
    raise EOFError


class _Relayed(Progress):
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe

    def _send(self, *event: object) -> None:
        with suppress(OSError):  # the command is gone, and a checkpoint may be under way
            self._pipe.write(json.dumps(event).encode() + b"\n")

    def note(self, message: str) -> None:
        self._send("note", message)

    def warn(self, message: str) -> None:
        self._send("warn", message)

    @contextmanager
    def task(self, title: str, total: int, quiet: bool = False) -> Iterator[Advance]:
        self._send("begin", title, total, quiet)
        try:
            yield lambda done, remark: self._send("advance", int(done), remark)
        except BaseException:
            self._send("failed")
            raise
        self._send("done")


def main() -> None:
    """A helper. Its work comes on standard input, from the command that started it, and it stops when that ends."""
    pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # a method's own prints must not spoil the events
    keep_freed_memory()

    def follow_command() -> None:
        os.read(0, 1)
        signal.raise_signal(signal.SIGTERM)

    # The command meets a UserError, such as a full disk, by itself.
    with suppress(signals.Stopped, UserError, EOFError):
        jobs, workspace, sweep = pickle.load(sys.stdin.buffer)
        threading.Thread(target=follow_command, daemon=True).start()
        workspace = replace(workspace, progress=_Relayed(pipe))
        unedited = [job for job, code in jobs if _code(job, workspace) == code]
        with signals.raising(), workspace.cache.in_use():
            ledger = Ledger(workspace, Sweep(workspace.cache.root, sweep))
            run_inline(Graph.of(unedited), workspace, ledger, is_helped=True)
