"""The one training loop, shared by pretraining and fine-tuning."""

import inspect
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from udg_bench.engine import signals, snapshot
from udg_bench.engine.device import Device, repeatable, seed_all, seeded
from udg_bench.engine.group import ALONE, Collectives
from udg_bench.engine.optim import ScheduledOptimizer
from udg_bench.errors import DivergedError
from udg_bench.progress import RESUMED, Advance

_READ_EVERY = 0.5  # seconds; reading a loss makes the host wait for a GPU
_SEED_STRIDE = 1_000_003
_RANK_STRIDE = 1 << 24
LOSS = "loss"
Terms = dict[str, Tensor]  # the whole loss under `LOSS`, beside any named terms of which it is the sum
Loss = Callable[[], Terms]


def never(step: int) -> bool:
    return False


@cache
def compiled(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    """Return `torch.compile(function)`, cached so that every step and training reuses it."""
    return torch.compile(function, dynamic=False, mode=mode)


class Checkpointer:
    """Stores a training's checkpoints. This base class stores none."""

    def load(self) -> bytes:
        """Return the snapshot to resume from, or empty bytes."""
        return b""

    def is_due(self, step: int) -> bool:
        """Return whether to write a checkpoint after `step` steps."""
        return False

    def save(self, step: int, capture: Callable[[], bytes]) -> None:
        """Write a checkpoint."""


class Logger:
    """Receives a training's metrics. This base class drops them."""

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Log one step's loss, its terms and the learning rate. Steps count from 1."""

    def watch(self, step: int, model: nn.Module) -> None:
        """Inspect the model after a step, without changing it."""


@dataclass(frozen=True)
class Task:
    """A model with its optimizers and its loss."""

    model: nn.Module
    optimizers: Sequence[ScheduledOptimizer]
    steps: int
    seed: int
    device: Device
    parts: Callable[[int], Sequence[Loss]]  # a step's loss on this process, as parts to differentiate one by one
    before_step: Callable[[int], None] = lambda step: None
    after_step: Callable[[int], None] = lambda step: None
    is_over: Callable[[int], bool] = never  # takes the steps done so far, and ends a timing early


class _Computing(nn.Module):
    """Wraps a loss function, because DDP needs the loss to come from a module's `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Loss) -> Terms:
        return loss()


@contextmanager
def differentiating(
    model: nn.Module, group: Collectives, scaler: torch.amp.GradScaler | None = None
) -> Iterator[Callable[[Sequence[Loss]], Terms]]:
    """Yield a function that leaves the global batch's gradient in `model`, and returns that batch's loss."""
    parallel = None

    def backward(parts: Sequence[Loss]) -> Terms:
        sums: Terms = {}
        for part in parts:
            with parallel.no_sync() if parallel and part is not parts[-1] else nullcontext():
                terms = parallel(part) if parallel else part()
                torch.autograd.backward(scaler.scale(terms[LOSS]) if scaler else terms[LOSS])
            for name, value in terms.items():
                sums[name] = sums.get(name, 0) + value.detach().float().reshape(())
        return dict(zip(sums, group.mean(torch.stack(list(sums.values()))), strict=True))

    with group.global_batch_norm(model, next(model.parameters()).is_cuda):
        if group.size > 1:
            # Every process updates its buffers alike. torch has renamed the option that says so.
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            own_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
            parallel = DistributedDataParallel(_Computing(model), find_unused_parameters=True, **own_buffers)
        yield backward


def train(
    task: Task, advance: Advance, checkpoint: Checkpointer, logger: Logger, group: Collectives = ALONE
) -> list[float]:
    """Train, and return each step's loss. A non-finite loss raises before any checkpoint can hold it."""
    kept, scaler = group.share(checkpoint.load()), task.device.loss_scaler()
    losses = snapshot.restore(kept, task.model, task.optimizers, scaler) if kept else []
    del kept
    if losses:
        advance(len(losses), RESUMED)
    unread: list[Terms] = []
    last_read = time.monotonic()
    with (
        seeded(task.seed),
        torch.enable_grad(),
        repeatable(task.device.where),
        task.device.fastest_attention(task.model),
        differentiating(task.model, group, scaler) as backward,
        signals.Deferred() as held,
    ):
        for step in range(len(losses), task.steps):
            # Reseeding each step lets a resumed run repeat dropout, and a method's own random draws.
            seed_all(task.seed * _SEED_STRIDE + group.rank * _RANK_STRIDE + step + 1)
            for optimizer in task.optimizers:
                optimizer.prepare(step)
            with torch.no_grad():
                task.before_step(step)
            unread.append(backward(task.parts(step)))
            for optimizer in task.optimizers:
                optimizer.step(step, scaler)
            scaler.update()
            with torch.no_grad():
                task.after_step(step)
            logger.watch(step + 1, task.model)
            read = time.monotonic() - last_read > _READ_EVERY or step + 1 == task.steps
            stop, due, read = group.any(bool(held.received), checkpoint.is_due(step + 1), read)
            if stop or due or read:
                _read(unread, losses, task, logger)
                advance(step + 1, f"loss {sum(losses[-len(unread) :]) / len(unread):.4f}")
                unread, last_read = [], time.monotonic()
            if stop or due:
                checkpoint.save(step + 1, lambda: snapshot.capture(task.model, task.optimizers, scaler, losses))
            if stop:
                held.deliver()
            if task.is_over(step + 1):
                break
    return losses


def _read(unread: list[Terms], losses: list[float], task: Task, logger: Logger) -> None:
    values = iter(torch.stack([value for terms in unread for value in terms.values()]).tolist())
    for terms in unread:
        metrics, step = {name: next(values) for name in terms}, len(losses) + 1
        loss = metrics[LOSS]
        if not math.isfinite(loss):
            advice = "try a lower learning rate"
            if task.device.precision == "fp16":
                advice += ", or --precision float32"
            raise DivergedError(f"the loss is {loss} at step {step} of {task.steps}; {advice}")
        logger.log(step, metrics | {"lr": task.optimizers[0].lr(step - 1)})
        losses.append(loss)
