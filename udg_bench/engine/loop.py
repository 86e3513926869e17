"""The one training loop, shared by pretraining and fine-tuning."""

import math
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from udg_bench.engine.device import seeded
from udg_bench.engine.optim import ScheduledOptimizer
from udg_bench.errors import JobError
from udg_bench.progress import Advance

_READ_EVERY = 0.5  # seconds; reading a loss makes the host wait for a GPU
_SEED_STRIDE = 1_000_003


def train(
    loss_at: Callable[[int], Tensor],
    optimizers: Sequence[ScheduledOptimizer],
    steps: int,
    seed: int,
    advance: Advance,
    after_step: Callable[[int], None] = lambda step: None,
) -> list[float]:
    """Minimise `loss_at(step)` and return every step's loss. A loss that is not finite stops the job."""
    losses: list[float] = []
    unread: list[Tensor] = []
    last_read = time.monotonic()
    with seeded(seed), torch.enable_grad():
        for step in range(steps):
            torch.manual_seed(seed * _SEED_STRIDE + step + 1)  # for dropout and the like
            loss = loss_at(step)
            torch.autograd.backward(loss)
            for optimizer in optimizers:
                optimizer.step(step)
            with torch.no_grad():
                after_step(step)
            unread.append(loss.detach().float())
            if time.monotonic() - last_read > _READ_EVERY or step + 1 == steps:
                for value in torch.stack(unread).tolist():
                    if not math.isfinite(value):
                        raise JobError(f"the loss is {value} at step {len(losses) + 1} of {steps}; try a lower rate")
                    losses.append(value)
                advance(step + 1, f"loss {sum(losses[-len(unread) :]) / len(unread):.4f}")
                unread, last_read = [], time.monotonic()
    return losses
