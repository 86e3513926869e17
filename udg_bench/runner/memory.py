"""Fitting a step into the device's memory, without changing its batch or its gradient."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from udg_bench.engine.device import seeded
from udg_bench.engine.memory import GIB, TensorMeter, available, is_out_of_memory, peak_memory, release
from udg_bench.engine.recompute import BY_BLOCKS
from udg_bench.errors import JobError
from udg_bench.methods.base import LoopMethod, Method, Training
from udg_bench.runner.rows import ResolvedMethod
from udg_bench.runner.trial import FEW_PIXELS, Equivalence, on_noise, pretrain, uses_shared_loop
from udg_bench.weights.initialization import Initialization

_USABLE = 0.9  # of the memory; the rest is for fragmentation, and for what a trial leaves out
_CHUNKS = (4, 16, 64)
_KEPT_COPIES = 4  # of the trained weights: their gradient, Adam's two moments, and the buffer that processes exchange
_SMALLEST_BATCH = 2


@dataclass(frozen=True)
class Saving:
    """A way of computing a step, as `Training` names it. All give the same gradient."""

    accumulate: int = 1
    recompute: int = 0

    def of(self, run: Training) -> Training:
        """Recomputed networks are wrapped anew at each step, which torch.compile would trace anew."""
        compiled = run.compile and not self.recompute
        return replace(run, accumulate=self.accumulate, recompute=self.recompute, compile=compiled)

    def __str__(self) -> str:
        if self.recompute:
            by_blocks = self.recompute == BY_BLOCKS
            return "activation checkpointing" if by_blocks else f"gradient caching in {self.recompute} chunks"
        return f"accumulation over {self.accumulate} parts" if self.accumulate > 1 else ""


class TooLargeError(JobError):
    """No way of saving memory is enough."""


class Fitter:
    """`run` is the whole training, which `processes` share. `limit` is the user's, in GiB."""

    def __init__(
        self, row: ResolvedMethod, init: Initialization, run: Training, processes: int, limit: float | None
    ) -> None:
        self._row, self._init, self._run, self._processes, self._limit = row, init, run, processes, limit
        self._share = math.ceil(run.batch_per_domain / processes)  # the largest
        self._equivalence = Equivalence(row, init, run)
        self._peaks: dict[tuple[int, int], float] = {}

    def fit(self) -> Saving:
        """The quickest way that fits."""
        run, asked = self._run, Saving(self._run.accumulate)
        if self._limit is None and self._share * run.n_domains * self._init.spec.image_size**2 < FEW_PIXELS:
            return asked
        room = min(_USABLE * available(run.device.where), GIB * (self._limit or math.inf))
        images = 3 * self._row.settings.backbone.decoded_size**2 * run.n_images
        left = room - images if run.device.has_room_for(images) else room
        for saving in self._ways(asked):
            if self._need(saving, self._share) <= left:
                return saving
        raise TooLargeError(self._refusal(saving, room, left))

    def _ways(self, asked: Saving) -> Iterator[Saving]:
        """Accumulation costs no time, and computing again costs a forward pass."""
        yield asked
        plain_vit = self._init.is_vit and not self._init.spec.has_conv_stem  # it has no BatchNorm
        if not self._equivalence.accumulating():
            parts = asked.accumulate
            while parts < self._share:
                parts = min(2 * parts, self._share)
                yield Saving(parts)
        elif (self._row.is_built_in and plain_vit) or not self._equivalence.recomputing(_CHUNKS[0]):
            yield from (Saving(recompute=chunks) for chunks in _CHUNKS)
        elif not self._equivalence.recomputing(BY_BLOCKS):
            yield Saving(recompute=BY_BLOCKS)

    def _need(self, saving: Saving, share: int) -> float:
        """A GPU is asked by a step of the real size. Elsewhere that could get the process killed, so two small
        steps give a line."""
        at_once = -(-share // saving.accumulate)
        small = saving.recompute // self._run.n_domains  # so that a chunk doubles when the batch does
        small = small if small >= _SMALLEST_BATCH else max(_SMALLEST_BATCH, saving.recompute)
        if self._run.device.is_cuda or at_once <= 2 * small:
            return self._peak(at_once, saving.recompute)
        low, high = (self._peak(size, saving.recompute) for size in (small, 2 * small))
        return high + max(0, high - low) * (at_once - 2 * small) / small if math.isfinite(high) else high

    def _peak(self, per_domain: int, recompute: int) -> float:
        if (per_domain, recompute) not in self._peaks:
            run = replace(self._run, batch_per_domain=per_domain, steps=1, compile=False)
            try:
                peak: float = self._step(Saving(recompute=recompute).of(run))
            except Exception as error:  # it may only need more images than a trial has; the real job will tell
                peak = math.inf if is_out_of_memory(error) else 0
            release(run.device.where)
            self._peaks[per_domain, recompute] = peak
        return self._peaks[per_domain, recompute]

    def _step(self, run: Training) -> int:
        """The most bytes that a training of such steps holds. The first step begins without gradients or moments."""
        if run.device.is_cuda:
            before: int = torch.cuda.memory_allocated(run.device.where)
            with peak_memory(run.device.where) as peak:
                method, sources = on_noise(self._row, self._init, run)
                pretrain(method, sources)
                return (peak() or 0) - before + _KEPT_COPIES * _trained_bytes(method)
        method, sources = on_noise(self._row, self._init, run)
        for parameter in method.parameters():  # so that the peak is that of the activations, which grow with the batch
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        with seeded(0), torch.enable_grad():
            step: Callable[[], object] = partial(pretrain, method, sources)
            if isinstance(method, LoopMethod) and uses_shared_loop(type(method)):
                with torch.no_grad():
                    method.train().setup(sources)
                    method.before_step(sources, 0)
                step = lambda: method.loss_at(sources, 0).backward()  # noqa: E731
            with TensorMeter() as meter:
                step()
        weights = sum(tensor.nbytes for tensor in (*method.parameters(), *method.buffers()))
        return int(meter.peak + weights + _KEPT_COPIES * _trained_bytes(method))

    def _refusal(self, saving: Saving, room: float, left: float) -> str:
        run, need, share = self._run, self._need(saving, self._share), self._share // 2
        while share >= _SMALLEST_BATCH and self._need(saving, share) > left:
            share //= 2
        amount = f"about {need / GIB:,.3g} GiB, which is more" if math.isfinite(need) else "more"
        advice = ["choose --preset small or laptop"] if run.device.where.type == "cpu" else []
        if share >= _SMALLEST_BATCH:
            batch = run.batch_per_domain
            gpus = math.ceil(batch / share)
            if run.device.is_cuda and (self._row.is_built_in or not self._equivalence.data_parallel()):
                advice.append(f"keep the batch on {gpus} such GPUs with torchrun")
            smaller = share * self._processes
            advice.append(f"run a smaller batch as a variant with --set budget.batch_per_domain={smaller}")
        else:
            advice.append("choose a smaller --backbone")
        return (
            f"A step of {self._row.name} on {run.batch_size:,} images needs {amount} than the {room / GIB:,.3g} GiB "
            f"that it can have{'' if saving == Saving() else f', even with {saving}'}. You can {', or '.join(advice)}."
        )


def _trained_bytes(method: Method) -> int:
    return sum(parameter.nbytes for parameter in method.parameters() if parameter.requires_grad)
