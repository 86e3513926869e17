"""Local workers: processes that run jobs side by side, on the cores of a CPU or on several GPUs.

The command's own process makes the records, and does whatever a worker leaves. `ProcessPoolExecutor` would not do: it
reruns the user's script in each worker, and kills all workers, even in mid-checkpoint, as soon as one has ended.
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
from pathlib import Path
from typing import IO, Any

import psutil
import torch

from udg_bench.engine import signals
from udg_bench.engine.device import Device
from udg_bench.errors import UserError
from udg_bench.progress import Advance, Progress
from udg_bench.runner.graph import Graph
from udg_bench.runner.launch.worker import Worker
from udg_bench.runner.workspace import Workspace
from udg_bench.store.sweeps import Sweep

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 60  # for a stopped worker to finish its step and write a checkpoint
# Ctrl-C must reach only the command, which then stops its workers. Otherwise it could hit one as Python starts.
_OWN_PROCESS_GROUP: dict[str, Any] = {"process_group": 0}
if sys.platform == "win32":
    _OWN_PROCESS_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


@contextmanager
def local_workers(devices: Sequence[Device], graph: Graph, workspace: Workspace, sweep: Sweep) -> Iterator[None]:
    """Run a worker on each device during the block. At its end, a worker that is training writes a checkpoint."""
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(torch.get_num_threads()))
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    command, pipe = [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.main()"], subprocess.PIPE
    with ExitStack() as stack:
        for device in devices:
            work = pickle.dumps((Worker.of(graph, workspace, sweep, str(device.where)), os.getpid()))
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, **_OWN_PROCESS_GROUP)
            relay = threading.Thread(target=_relay, args=(process, work, workspace.progress), daemon=True)
            relay.start()
            stack.callback(_stop, process, relay)
        yield


def _stop(process: "subprocess.Popen[bytes]", relay: threading.Thread) -> None:
    try:
        with suppress(OSError):  # it has ended
            process.send_signal(signals.STOP_REQUEST)
        relay.join(_GRACE_SECONDS)
    finally:
        process.kill()


def _relay(process: "subprocess.Popen[bytes]", work: bytes, progress: Progress) -> None:
    """Send a worker its jobs, and show its progress as this process's own until it ends."""
    assert process.stdin
    assert process.stdout
    with suppress(OSError, EOFError), process:
        process.stdin.write(work)
        process.stdin.flush()
        events = (json.loads(line) for line in process.stdout if line.endswith(b"\n"))
        _show(events, progress, lambda done, remark: None)
    if process.wait() not in (0, -signal.SIGTERM) and os.name != "nt":  # Windows gives no distinct status for a stop
        progress.warn(f"A worker process ended with status {process.returncode}. The run continues without it.")


def _show(events: Iterator[list[Any]], progress: Progress, advance: Advance) -> None:
    """Show events until the current task ends. Raise `EOFError` if the worker ends first."""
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
    """Sends a worker's progress to the command, one JSON line per event."""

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
    """Run the `Worker` that the command sends on standard input, and stop if the command is killed."""
    pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # a method's own prints must not corrupt the events

    def stop_with(command: psutil.Process) -> None:
        # It polls, because on Windows a thread that blocks on stdin can hang the import of a Fortran library.
        with suppress(psutil.Error):
            while command.is_running() and command.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_SECONDS)
        signal.raise_signal(signal.SIGTERM)

    # The command runs into a UserError, such as a full disk, by itself.
    with suppress(signals.Stopped, UserError, EOFError, psutil.Error):
        worker, command = pickle.load(sys.stdin.buffer)
        threading.Thread(target=stop_with, args=(psutil.Process(command),), daemon=True).start()
        with signals.raising():
            worker.run(_Relayed(pipe), has_peers=True)
