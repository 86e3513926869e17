"""The one training loop, shared by pretraining and fine-tuning."""

import inspect
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from udg_bench.engine import signals, snapshot
from udg_bench.engine.device import seeded
from udg_bench.engine.group import ALONE, Group
from udg_bench.engine.optim import ScheduledOptimizer
from udg_bench.errors import JobError
from udg_bench.progress import RESUMED, Advance

_READ_EVERY = 0.5  # seconds; reading a loss makes the host wait for a GPU
_SEED_STRIDE = 1_000_003
_RANK_STRIDE = 1 << 24
Loss = Callable[[], Tensor]


class Journal:
    """Where a training keeps its checkpoints and its log. This base class keeps nothing."""

    def resume(self) -> bytes:
        """The snapshot to carry on from, or nothing."""
        return b""

    def is_due(self, step: int) -> bool:
        """Whether to write a checkpoint, now that `step` steps are done."""
        return False

    def keep(self, step: int, capture: Callable[[], bytes]) -> None:
        """Write a checkpoint."""

    def log(self, step: int, loss: float, rate: float) -> None:
        """One step's metrics. Steps count from 1."""


@dataclass(frozen=True)
class Task:
    """What to train."""

    model: nn.Module
    optimizers: Sequence[ScheduledOptimizer]
    steps: int
    seed: int
    terms: Callable[[int], Sequence[Loss]]  # a step's loss on this process, as terms to differentiate one by one
    before_step: Callable[[int], None] = lambda step: None
    after_step: Callable[[int], None] = lambda step: None


class _Computing(nn.Module):
    """DDP wants a loss to come out of a module's `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Loss) -> Tensor:
        return loss()


@contextmanager
def differentiating(model: nn.Module, group: Group) -> Iterator[Callable[[Sequence[Loss]], Tensor]]:
    """A function that leaves the global batch's gradient in `model`, and returns that batch's loss."""
    parallel = None

    def backward(terms: Sequence[Loss]) -> Tensor:
        values = []
        for term in terms:
            with parallel.no_sync() if parallel and term is not terms[-1] else nullcontext():
                value = parallel(term) if parallel else term()
                torch.autograd.backward(value)
            values.append(value.detach().float())
        return group.mean(sum(values[1:], values[0]))

    with group.global_batch_norm(model, next(model.parameters()).is_cuda):
        if group.size > 1:
            # Every process updates its buffers alike. torch has renamed the option that says so.
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            own_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
            parallel = DistributedDataParallel(_Computing(model), find_unused_parameters=True, **own_buffers)
        yield backward


def train(task: Task, advance: Advance, journal: Journal, group: Group = ALONE) -> list[float]:
    """Returns every step's loss. One that is not finite stops the job, before any checkpoint holds it."""
    kept = group.share(journal.resume())
    losses = snapshot.restore(kept, task.model, task.optimizers) if kept else []
    del kept
    if losses:
        advance(len(losses), RESUMED)
    unread: list[Tensor] = []
    last_read = time.monotonic()
    with (
        seeded(task.seed),
        torch.enable_grad(),
        differentiating(task.model, group) as backward,
        signals.Deferred() as held,
    ):
        for step in range(len(losses), task.steps):
            torch.manual_seed(task.seed * _SEED_STRIDE + group.rank * _RANK_STRIDE + step + 1)  # for dropout
            for optimizer in task.optimizers:
                optimizer.prepare(step)
            with torch.no_grad():
                task.before_step(step)
            unread.append(backward(task.terms(step)))
            for optimizer in task.optimizers:
                optimizer.step(step)
            with torch.no_grad():
                task.after_step(step)
            read = time.monotonic() - last_read > _READ_EVERY or step + 1 == task.steps
            stop, due, read = group.any(bool(held.received), journal.is_due(step + 1), read)
            if stop or due or read:
                _read(unread, losses, task, journal)
                advance(step + 1, f"loss {sum(losses[-len(unread) :]) / len(unread):.4f}")
                unread, last_read = [], time.monotonic()
            if stop or due:
                journal.keep(step + 1, lambda: snapshot.capture(task.model, task.optimizers, losses))
            if stop:
                held.deliver()
    return losses


def _read(unread: list[Tensor], losses: list[float], task: Task, journal: Journal) -> None:
    for value in torch.stack(unread).tolist():
        if not math.isfinite(value):
            raise JobError(f"the loss is {value} at step {len(losses) + 1} of {task.steps}; try a lower rate")
        journal.log(len(losses) + 1, value, task.optimizers[0].rate(len(losses)))
        losses.append(value)
