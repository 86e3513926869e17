"""A training's checkpoints, in the cache."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from udg_bench.config.versions import machinery_source
from udg_bench.engine.loop import Checkpointer
from udg_bench.errors import UnsoundError
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Address, Cache
from udg_bench.store.checkpoints import Checkpoint, newest_checkpoint, write_checkpoint

_INTERVAL = 120.0  # seconds between checkpoints, unless they are slow to write
_COSTLIEST = 0.015  # of a training's time


def _folder(cache: Cache, job: Address) -> Path:
    return cache.folder(replace(job, kind="checkpoints"))


def _folders(cache: Cache, job: Address) -> list[Path]:
    """Its own, and any in which a release kept the same training's."""
    return [_folder(cache, job), *cache.alias_folders(replace(job, kind="checkpoints"))]


def discard_checkpoints(cache: Cache, job: Address) -> None:
    """Once all that the training was for is in the cache."""
    for folder in _folders(cache, job):
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            folder.parent.rmdir()


@contextmanager
def discarding_if_unsound(cache: Cache, job: Address) -> Iterator[None]:
    """Resumed elsewhere, as on one process in place of several, the same weights might pass the check that failed."""
    try:
        yield
    except UnsoundError:
        discard_checkpoints(cache, job)
        raise


def steps_kept(cache: Cache, job: Address) -> int:
    """By the names of its checkpoints, without reading them."""
    names = [path.stem for folder in _folders(cache, job) for path in folder.glob("*.checkpoint")]
    return max((int(name) for name in names if name.isdecimal()), default=0)


def find_checkpoint(workspace: Workspace, job: Address) -> Checkpoint | None:
    warn = workspace.progress.warn
    found = next(filter(None, (newest_checkpoint(folder, warn) for folder in _folders(workspace.cache, job))), None)
    if found:
        if found.machinery_source != machinery_source():
            workspace.progress.note(
                "Shared code has changed since the checkpoint, but not its version, so it is reused."
            )
        return found
    others = [
        newest_checkpoint(folder, warn)
        for folder in workspace.cache.other_code_folders(replace(job, kind="checkpoints"))
    ]
    older = max(filter(None, others), key=lambda checkpoint: checkpoint.step, default=None)
    if not older:
        return None
    if not workspace.execution.accept_old_code:
        warn(f"Source code changed since the checkpoint at step {older.step:,}. --accept-old-code would use it.")
        return None
    return replace(older, older_code=True)


class CacheCheckpointer(Checkpointer):
    def __init__(self, workspace: Workspace, job: Address, steps: int, start: Checkpoint | None) -> None:
        self.workspace, self.job, self.steps = workspace, job, steps
        self._tensors, self.first_step = (start.tensors, start.step) if start else (b"", 0)
        self._older_code = bool(start and start.older_code)
        self._saved_at = time.monotonic()
        self._began = self._saved_at - (start.seconds if start else 0)
        self._has_checkpoint, self._cost = start is not None, 0.0
        self.on_save: Callable[[int], None] = lambda step: None

    @property
    def facts(self) -> dict[str, Any]:
        """For the record."""
        return {"resumed_at": self.first_step or None, "resumed_older_code": self._older_code}

    @property
    def seconds(self) -> float:
        """With those of earlier attempts, up to their checkpoints."""
        return time.monotonic() - self._began

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """What is done only for watching is no part of the training's time."""
        began = time.monotonic()
        yield
        self._began += time.monotonic() - began

    def load(self) -> bytes:
        tensors, self._tensors = self._tensors, b""
        return tensors

    def is_due(self, step: int) -> bool:
        """A training that was long enough for a checkpoint gets one at its end too, which covers what follows it."""
        asked = self.workspace.execution.checkpoint_every
        interval = max(_INTERVAL, self._cost / _COSTLIEST) if asked is None else asked
        late = time.monotonic() - self._saved_at >= interval
        return late or (step == self.steps and self._has_checkpoint)

    def save(self, step: int, capture: Callable[[], bytes]) -> None:
        began = time.monotonic()
        checkpoint = Checkpoint(step, round(self.seconds, 2), self._older_code, capture(), machinery_source())
        with self.workspace.cache.writing():
            write_checkpoint(_folder(self.workspace.cache, self.job), checkpoint)
        self.on_save(step)
        self._saved_at, self._has_checkpoint = time.monotonic(), True
        self._cost = self._saved_at - began
