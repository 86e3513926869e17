"""Where jobs run: the device, the cache, the results folder, and the process group under torchrun."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from udg_bench.config.plugins import located
from udg_bench.config.versions import MACHINERY, machinery_source
from udg_bench.data.pixels import PixelCache
from udg_bench.engine.device import Device
from udg_bench.engine.driver import obstacle
from udg_bench.engine.group import ALONE, Collectives, join, launched_size
from udg_bench.errors import JobError, UserError
from udg_bench.progress import Progress
from udg_bench.runner.spec import Execution
from udg_bench.store.cache import Address, Artifact, Cache
from udg_bench.store.results import Results


def choose_devices(execution: Execution) -> list[Device]:
    """Return the run's device, followed by those of any further `--launcher local` workers."""
    if (execution.is_local or execution.is_on_slurm) and launched_size() > 1:
        raise UserError("--launcher starts processes of its own: leave out torchrun.")
    if execution.is_local:
        devices = _local_devices(execution)
    elif execution.is_on_slurm:
        devices = [_cluster_device(execution.device)]
    else:
        devices = [Device.choose(execution.device)]
    return [device.in_precision(execution.precision) for device in devices]


def _cluster_device(name: str) -> Device:
    """Assume bf16, since a login node has no GPU to ask. Another precision only makes the plan miss what is cached."""
    if name not in ("auto", "cuda", "cpu"):
        raise UserError("With --launcher slurm the cluster chooses the GPU: give --device cuda or --device cpu.")
    return Device.choose("cpu") if name == "cpu" else Device(torch.device("cuda"), "bf16")


def _local_devices(execution: Execution) -> list[Device]:
    names = list(execution.devices)
    if not names and execution.device in ("auto", "cuda"):
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if not names:
        remedy = obstacle() or "Name its workers, such as --devices cpu,cpu."
        raise UserError(f"--launcher local found no GPUs to spread over. {remedy}")
    devices = [Device.choose(name) for name in names]
    if len({device.precision for device in devices}) > 1:
        raise UserError("These --devices train in different precisions, so their results would not be comparable.")
    return devices


Work = Callable[[Any], None]  # a follower calls it with its workspace


def is_follower() -> bool:
    """Return whether this is a torchrun process other than rank 0."""
    return launched_size() > 1 and os.environ["RANK"] != "0"


class ProcessGroup:
    """The processes of torchrun. Rank 0 plans and writes, and hands the others each job that they share."""

    def __init__(self, device: Device, size: int = 1) -> None:
        self._device, self.size = device, size
        self._group: Collectives | None = None
        self._in_step = True  # whether the others are waiting for the next job

    @property
    def group(self) -> Collectives:
        """The collectives, joined on first use, so that trial steps never wait for processes that skip them."""
        self._group = self._group or (join(self._device.where) if self.size > 1 else ALONE)
        return self._group

    def hand_out(self, work: Work) -> None:
        """Give each follower work to do on its own, without waiting for it."""
        self.group.share_job(work)

    @contextmanager
    def working_on(self, work: Work) -> Iterator[Collectives]:
        """Run `work` on the followers during the block. They survive a `JobError`, which all meet, and no other."""
        self.group.share_job(work)
        self._in_step = False
        try:
            yield self.group
        except JobError:
            self._in_step = True
            raise
        except Exception as error:
            if self.size == 1 or isinstance(error, UserError):
                raise
            raise broken_group(error) from error
        self._in_step = True

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Release the followers at the end of the block."""
        try:
            yield
        finally:
            if self._in_step:
                with suppress(RuntimeError):  # a signal has stopped them already
                    self.group.share_job(None)

    def shared_work(self) -> Iterator[Work]:
        """Yield, in a follower, the work that rank 0 hands out."""
        while True:
            work = self.group.share_job()
            if work is None:
                return
            yield work


def broken_group(error: Exception) -> UserError:
    return UserError(f"The processes cannot continue together: {located(error)}. The same command resumes.")


_PACKAGES = ("udg-bench", "torch", "timm", "lightly", "numpy", "scikit-learn", "pillow")


@dataclass(frozen=True)
class Workspace:
    device: Device
    cache: Cache
    progress: Progress
    processes: ProcessGroup
    execution: Execution = field(default_factory=Execution)
    results: Results | None = None
    workers: tuple[Device, ...] = ()  # the device of each local worker
    memory_strategies: dict[Any, Any] = field(default_factory=dict)  # memoized for each kind of step
    _stays_float32: dict[Address, bool] = field(default_factory=dict)  # memoized for each training

    @property
    def jobs(self) -> int:
        """The number of jobs that run side by side."""
        return 1 + len(self.workers)

    @property
    def pixels(self) -> PixelCache:
        return PixelCache(self.cache)

    def find(self, address: Address) -> Artifact | None:
        """Return a finished artifact that this run may reuse."""
        found = self.cache.find(address)
        if not found and self.execution.accept_old_code:
            return self.cache.find_outdated(address)
        return found

    def device_for(self, address_in: Callable[[str], Address]) -> Device:
        """Return the device for a training, given its address in each precision.

        A CPU that would choose bf16 stays in float32 for a training that the cache has only in float32.
        """
        if self.execution.precision != "auto" or self.device.precision != "bf16" or self.device.is_cuda:
            return self.device
        address = address_in("float32")
        if address not in self._stays_float32:
            self._stays_float32[address] = self._has_begun(address) and not self._has_begun(address_in("bf16"))
        return self.device.in_precision("float32" if self._stays_float32[address] else "auto")

    def _has_begun(self, address: Address) -> bool:
        folders = [f for kind in ("logs", "checkpoints") for f in self.cache.folders(replace(address, kind=kind))]
        return any(folder.exists() for folder in folders) or self.find(address) is not None

    def is_outdated(self, address: Address) -> bool:
        """Return whether an artifact must be rebuilt only because its code changed."""
        return not self.find(address) and self.cache.find_outdated(address) is not None

    def environment(self) -> dict[str, Any]:
        """Describe the libraries and hardware, for cache entries and records."""
        return {
            "versions": _versions(),
            "machinery": dict(MACHINERY),
            "machinery_source": machinery_source(),
            "hardware": self.device.describe(),
            "precision": "float32",  # of frozen features; a training states its own
        }


@cache
def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "unknown"
    return found
