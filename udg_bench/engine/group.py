"""Collective operations among the processes that share one training under torchrun."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from timm.layers import BatchNormAct2d, SyncBatchNormAct, convert_sync_batchnorm
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm

from udg_bench.errors import JobError, UserError

_INTERFACE_ADVICE = (
    "Across nodes, name the network interface that joins them in both GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
)
_PATIENCE = timedelta(days=30)  # the other processes wait while the first one fine-tunes and scores


class _Gather(torch.autograd.Function):
    """An all-gather with gradients. `counts` holds each process's number of rows; shorter tensors are padded."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int]) -> Tensor:
        ctx.counts = counts
        padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])]).contiguous()
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.split(ctx.counts)[dist.get_rank()], None


@dataclass(frozen=True)
class Collectives:
    """A process group. The default is a single process, for which every operation is the identity."""

    rank: int = 0
    size: int = 1
    control: Any = None  # a process group on the host, so that agreeing on something never waits for a GPU

    def gather(self, rows: Tensor) -> Tensor:
        """Concatenate the rows of all processes. Gradients flow back to the process that made them."""
        gathered: Tensor = _Gather.apply(rows, self.counts(len(rows))) if self.size > 1 else rows
        return gathered

    def counts(self, own: int) -> list[int]:
        """Gather one integer from each process."""
        counts = torch.zeros(self.size, dtype=torch.int64)
        counts[self.rank] = own
        dist.all_reduce(counts, group=self.control)
        return counts.tolist()

    def mean(self, value: Tensor) -> Tensor:
        return self.gather(value.detach()[None]).mean(dim=0) if self.size > 1 else value

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether any process has it set."""
        if self.size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts, group=self.control)
        return [count > 0 for count in counts.tolist()]

    def share(self, message: bytes = b"") -> bytes:
        """Broadcast bytes from rank 0."""
        if self.size == 1:
            return message
        length = torch.tensor(len(message))
        dist.broadcast(length, 0, self.control)
        if not length:
            return b""
        body = bytearray(int(length) if self.rank else message)
        dist.broadcast(torch.frombuffer(body, dtype=torch.uint8), 0, self.control)
        return bytes(body)

    def share_job(self, job: Any = None) -> Any:
        """Broadcast an object that rank 0 built."""
        jobs = [job]
        if self.size > 1:
            dist.broadcast_object_list(jobs, 0, self.control)
        return jobs[0]

    @contextmanager
    def global_batch_norm(self, model: nn.Module, on_cuda: bool) -> Iterator[None]:
        """Make BatchNorm use the statistics of all processes. torch's SyncBatchNorm refuses CPU tensors."""
        hooks = []
        if self.size > 1 and on_cuda:
            synchronize_batch_norm(model)
        elif self.size > 1:
            for norm in (module for module in model.modules() if isinstance(module, _BatchNorm)):
                widened = _Widened(self)
                hooks += [norm.register_forward_pre_hook(widened.widen), norm.register_forward_hook(widened.narrow)]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()


class _Widened:
    """Hooks that show one BatchNorm the rows of all processes, and take this one's back out of its output."""

    def __init__(self, group: Collectives) -> None:
        self._group = group
        self._rows = slice(None)

    def widen(self, norm: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if not norm.training:
            return inputs
        counts = self._group.counts(len(inputs[0]))
        first = sum(counts[: self._group.rank])
        self._rows = slice(first, first + len(inputs[0]))
        return (_Gather.apply(inputs[0], counts),)

    def narrow(self, norm: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output[self._rows].clone() if norm.training else output


def synchronize_batch_norm(model: nn.Module) -> None:
    """Convert to SyncBatchNorm with timm, since torch's converter drops the activation that timm fuses in."""
    convertible = [kind.forward for kind in (_BatchNorm, BatchNormAct2d, nn.SyncBatchNorm, SyncBatchNormAct)]
    for norm in model.modules():
        if isinstance(norm, _BatchNorm) and type(norm).forward not in convertible:
            raise JobError(f"several GPUs would lose the forward pass of its {type(norm).__name__}; use one GPU")
    convert_sync_batchnorm(model)


ALONE = Collectives()


def launched_size() -> int:
    """Return the number of processes that torchrun started, or 1."""
    size = os.environ.get("WORLD_SIZE", "1")
    return int(size) if size.isdecimal() and {"RANK", "LOCAL_RANK", "MASTER_ADDR"} <= set(os.environ) else 1


def join(where: torch.device) -> Collectives:
    """Join the process group that torchrun started, if there is one."""
    if launched_size() < 2:
        return ALONE
    if where.type == "cuda":
        torch.cuda.set_device(where)
    try:
        if not dist.is_initialized():  # it is kept for a program's later runs, since it cannot be set up twice
            dist.init_process_group("cpu:gloo,cuda:nccl" if where.type == "cuda" else "gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        control = dist.new_group(backend="gloo", timeout=_PATIENCE)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"Cannot join the other {launched_size() - 1} processes: {error}. {_INTERFACE_ADVICE}"
        ) from None
    return Collectives(dist.get_rank(), dist.get_world_size(), control)
