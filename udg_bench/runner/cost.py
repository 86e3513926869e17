"""Counting a pretraining's work, which is the same on every machine.

The count holds the matrix products and convolutions of every step, forward and backward. It leaves out augmentation,
the optimiser, and what a method does only now and then, such as clustering.
"""

from dataclasses import dataclass, replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from udg_bench.config.plugins import located
from udg_bench.engine.device import Device, seeded
from udg_bench.errors import JobError
from udg_bench.hashing import digest, plain
from udg_bench.methods.base import LoopMethod, Training
from udg_bench.runner.rows import ResolvedMethod
from udg_bench.runner.trial import ENDLESS, on_noise, uses_shared_loop
from udg_bench.weights.initialization import Initialization

TERA = 1e12
_FEW_IMAGES = 2  # of each domain


class UncountableError(JobError):
    pass


@dataclass(frozen=True)
class StepFlops:
    whole: float
    heads_only: float  # while the encoder waits, and so has no backward pass
    heads_first: float  # the share of the steps for which it waits

    def until(self, step: int, steps: int) -> float:
        """The work of the first `step` steps of a training."""
        waiting = min(step, int(self.heads_first * steps))
        return waiting * self.heads_only + (step - waiting) * self.whole

    def steps_within(self, tflop: float) -> int:
        """The length of the training whose work comes nearest to a budget."""
        mean = self.heads_first * self.heads_only + (1 - self.heads_first) * self.whole
        return max(1, round(tflop * TERA / mean))


# Rows that differ only in their seed or their rates do the same work.
_counted: dict[tuple[type, str], StepFlops] = {}


def step_flops(row: ResolvedMethod, init: Initialization, domain_sizes: tuple[int, ...]) -> StepFlops:
    settings = row.settings
    key = row.cls, digest([plain(row.config), init.spec, domain_sizes, settings.budget, settings.optimizer.heads_first])
    if key not in _counted:
        _counted[key] = _step_flops(row, init, domain_sizes)
    return _counted[key]


def _step_flops(row: ResolvedMethod, init: Initialization, domain_sizes: tuple[int, ...]) -> StepFlops:
    """From a step on a few images of noise, in proportion. A method that needs more gets its whole batch."""
    if not uses_shared_loop(row.cls):
        raise UncountableError(f"{row.name} has a training loop of its own, whose work cannot be counted.")
    per_domain, optimizer = row.settings.budget.per_domain(len(domain_sizes)), row.settings.optimizer
    run = Training(domain_sizes, ENDLESS, per_domain, 0, optimizer, Device.choose("cpu"))
    try:
        whole, heads_only = _count(row, init, replace(run, batch_per_domain=_FEW_IMAGES))
    except Exception:
        try:
            whole, heads_only = _count(row, init, run)
        except Exception as error:
            raise UncountableError(f"The work of {row.name} cannot be counted: {located(error)}.") from error
    return StepFlops(whole * per_domain, heads_only * per_domain, optimizer.heads_first)


def _count(row: ResolvedMethod, init: Initialization, run: Training) -> tuple[float, float]:
    """For one image of each domain: the work of a whole step, and of one in which the encoder waits."""
    method, sources = on_noise(row, init, run)
    assert isinstance(method, LoopMethod)

    def counted() -> float:
        # The counter does not know the CPU's own kernel of attention.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            method.loss_at(sources, 0).backward()
        return float(counter.get_total_flops()) / run.batch_per_domain

    with seeded(0):
        with torch.no_grad():
            method.train().setup(sources)
            method.before_step(sources, 0)
        whole = counted()
        if not run.optimizer.heads_first:
            return whole, whole
        method.encoder.requires_grad_(False)
        return whole, counted()
