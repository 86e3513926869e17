"""The memory that a run may use, with stand-ins for other systems and for containers."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import write

from udg_bench.engine import memory


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        ({}, 16),
        ({"memory.max": b"max\n"}, 16),
        ({"memory.max": b"%d\n" % (2 << 30)}, 2),
        ({"memory/memory.limit_in_bytes": b"%d\n" % (3 << 30)}, 3),
        ({"memory/memory.limit_in_bytes": b"9223372036854771712\n"}, 16),
    ],
)
def test_the_limit_is_the_machines_or_its_containers(monkeypatch, files, gib):
    monkeypatch.delattr("os.sysconf")  # as on Windows
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 << 30))
    monkeypatch.setattr(memory, "_CGROUP", write(files, Path("cgroup")))
    assert memory.available(torch.device("cpu")) == gib << 30


def test_running_out_of_memory_is_recognized_on_each_system():
    assert memory.is_out_of_memory(RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 GB"))
    assert memory.is_out_of_memory(RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate"))
    assert not memory.is_out_of_memory(RuntimeError("mat1 and mat2 shapes cannot be multiplied"))
