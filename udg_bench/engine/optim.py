"""Optimizers and learning rate schedules."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from udg_bench.config.settings import Optimizer

Parameters = Iterable[tuple[str, nn.Parameter]]


def lr_factor(settings: Optimizer, step: int, steps: int) -> float:
    warmup = round(settings.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    if settings.schedule == "constant":
        return 1.0
    if settings.schedule == "step":
        if 10 * step < 7 * steps:
            return 1.0
        return 0.1 if 10 * step < 9 * steps else 0.01
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


class ScheduledOptimizer:
    """An optimizer whose learning rate schedule spans the steps from `first` to `steps`."""

    def __init__(
        self, parameters: Parameters, settings: Optimizer, batch_size: int, steps: int, first: int = 0
    ) -> None:
        self._settings, self._steps, self._first, self._peak = settings, steps, first, settings.peak_lr(batch_size)
        decayed: list[nn.Parameter] = []
        exempt: list[nn.Parameter] = []
        for name, parameter in parameters:
            if parameter.requires_grad:
                (exempt if parameter.ndim < 2 or name.endswith(("_token", "pos_embed")) else decayed).append(parameter)
        groups = [{"params": decayed, "weight_decay": settings.weight_decay}, {"params": exempt, "weight_decay": 0.0}]
        self.optimizer: torch.optim.Optimizer
        if settings.name == "adamw":
            self.optimizer = torch.optim.AdamW(groups, self._peak, settings.betas, fused=True)
        elif settings.name == "adam":  # its weight decay is an L2 penalty
            self.optimizer = torch.optim.Adam(groups, self._peak, settings.betas, fused=True)
        elif settings.name == "sgd":
            self.optimizer = torch.optim.SGD(groups, self._peak, settings.momentum)
        else:  # a group without weight decay is also left out of LARS's layer-wise scaling
            from lightly.utils.lars import LARS  # slow to import

            self.optimizer = LARS(groups, self._peak, settings.momentum)

    def lr(self, step: int) -> float:
        if step < self._first:
            return 0.0
        return self._peak * lr_factor(self._settings, step - self._first, self._steps - self._first)

    def prepare(self, step: int) -> None:
        """Freeze the parameters before step `first`, which also saves their backward pass."""
        for group in self.optimizer.param_groups if self._first else []:
            for parameter in group["params"]:
                parameter.requires_grad_(step >= self._first)

    def step(self, step: int, scaler: torch.amp.GradScaler | None = None) -> None:
        """Update the parameters. With a `scaler`, an update whose gradient overflowed is skipped."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr(step)
        if scaler and any(p.grad is not None for group in self.optimizer.param_groups for p in group["params"]):
            scaler.step(self.optimizer)
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()
