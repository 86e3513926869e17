"""Measure a device's available memory, and the peak memory of some work."""

import ctypes
import gc
import math
import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GIB = 1 << 30
_CGROUP = Path("/sys/fs/cgroup")


def release(where: torch.device) -> None:
    """Return a GPU's cached memory to the driver."""
    if where.type != "cpu":
        gc.collect()
        getattr(torch, where.type).empty_cache()


def available(where: torch.device) -> float:
    """Return the free bytes of a GPU, or else the memory of the machine, its container or its SLURM job."""
    if where.type == "cuda":
        release(where)
        return torch.cuda.mem_get_info(where)[0]
    if where.type == "mps":
        return torch.mps.recommended_max_memory()
    limits = [float(psutil.virtual_memory().total)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's limit, in cgroup v2 and v1
        with suppress(OSError, ValueError):
            limits.append(int((_CGROUP / name).read_text()))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) << 20 or math.inf)
    return min(limits) / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_out_of_memory(error: BaseException) -> bool:
    """Recognize the messages of cuDNN, cuBLAS, cuFFT and the CPU's allocator.

    cuDNN also reports that it finds no engine or algorithm when each needs more memory than is left.
    """
    words = "out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|ALLOCATION_FAILED"
    words += "|unable to find an engine|Unable to find a valid cuDNN algorithm"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(re.search(words, str(error)))


class TensorMeter(TorchDispatchMode):
    """Counts the bytes of the live tensors that were created inside it."""

    def __init__(self, limit: float = math.inf) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.limit = limit
        self.held: int = 0
        self.peak: int = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = set(map(id, _storages([args, kwargs])))
        for storage in {id(storage): storage for storage in _storages(result) if id(storage) not in given}.values():
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        if self.held > self.limit:
            raise torch.OutOfMemoryError(f"out of memory: tensors exceed the limit of {self.limit:,.0f} bytes")
        return result

    def add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided]


@contextmanager
def tensor_peak(where: torch.device, limit: float) -> Iterator[Callable[[], int]]:
    """Yield a function for the peak bytes of new tensors. On a CPU, `limit` raises before the system would kill us."""
    if where.type == "cuda":
        before = torch.cuda.memory_allocated(where)
        torch.cuda.reset_peak_memory_stats(where)
        yield lambda: torch.cuda.max_memory_allocated(where) - before
    else:
        with TensorMeter(limit) as meter:
            yield lambda: meter.peak


@contextmanager
def peak_memory(where: torch.device) -> Iterator[Callable[[], int | None]]:
    """Yield a function for the peak bytes: of tensors on a GPU, or else of the whole process (only on Linux)."""
    if where.type == "cuda":
        torch.cuda.reset_peak_memory_stats(where)
        yield lambda: torch.cuda.max_memory_allocated(where)
        return
    if where.type == "mps":  # it keeps no peak, but its allocator keeps what it took
        yield torch.mps.driver_allocated_memory
        return
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    status = Path("/proc/self/status")

    def peak() -> int | None:
        found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
        return 1024 * int(found[1]) if found else None

    yield peak
