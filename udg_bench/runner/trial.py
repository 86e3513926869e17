"""Build and train a method under its seed, and try it on noise before any real training."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from udg_bench.config.plugins import located
from udg_bench.data.pixels import ImageRows, Pixels
from udg_bench.data.sampler import Sources
from udg_bench.engine.device import CPU, seeded
from udg_bench.engine.group import Collectives
from udg_bench.engine.loop import Checkpointer
from udg_bench.engine.snapshot import details_of, tensors_of
from udg_bench.errors import InvalidWeightsError, UserError
from udg_bench.methods.base import LoopMethod, Method, Training, WholeBatchError
from udg_bench.nn.encoder import Encoder, EncoderSpec, evaluating
from udg_bench.runner.rows import ResolvedMethod
from udg_bench.weights.initialization import Initialization

_NOT_PLAIN = "the method changed the encoder's layers or forward pass, but only its weights are saved and scored"
_METHOD_STREAM = 0x3779B9  # added to the seed, so that heads do not repeat the backbone's random numbers
ENDLESS = 10**9  # steps
_FEW_IMAGES, _NOISE_IMAGES = 32, 16  # per domain
_TOLERANCE = 1e-4
_BARRIER_SECONDS = 600.0  # how long one simulated process waits for the other


def build_method(row: ResolvedMethod, encoder: Encoder, run: Training) -> Method:
    with seeded(_METHOD_STREAM + run.seed):
        method: Method = row.cls(row.config, encoder, run)
        return method.to(run.device.where)


def pretrain(method: Method, sources: Sources) -> Encoder:
    with seeded(2 * _METHOD_STREAM + method.run.seed):
        encoder = method.pretrain(sources)
    if encoder is not method.encoder or not isinstance(encoder, Encoder):
        raise InvalidWeightsError("pretrain must return self.encoder")
    return encoder


def scored_encoder(method: Method, shared: EncoderSpec) -> Encoder:
    """Return a new encoder with the `shared` architecture and the method's features. The method is unchanged.

    A method may therefore modify the backbone, provided that the change merges into the weights, as LoRA does, or
    does nothing in evaluation mode, as MixStyle does.
    """
    trained = method.encoder_to_score()
    if any(getattr(trained.spec, key) != value for key, value in vars(shared).items()):
        raise InvalidWeightsError("the method replaced the encoder with one of another architecture")
    with seeded(0), evaluating(method), torch.no_grad():
        scored = Encoder(trained.spec).to(trained.mean.device)
        scored.backbone.load_state_dict(_merged(method, scored.backbone.state_dict()))
        images = torch.rand(2, 3, shared.image_size, shared.image_size)
        features, expected = scored.embed(images), trained.embed(images)
    if features.shape != expected.shape or not torch.allclose(features, expected, 1e-3, 1e-4, equal_nan=True):
        raise InvalidWeightsError(f"{_NOT_PLAIN}, and they give other features than it does in evaluation mode")
    return scored


def _merged(method: Method, wanted: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the method's value for each `wanted` tensor of the shared architecture."""
    backbone = method.encoder_to_score().backbone
    merged = dict(method.merged_weights())
    strange = sorted(merged.keys() - wanted.keys())
    if strange:
        raise InvalidWeightsError(f"merged_weights gives {strange[0]}, which is no tensor of the backbone")
    weights = backbone.state_dict() | merged
    for name, tensor in wanted.items():
        if name not in weights:
            try:
                weights[name] = attrgetter(name)(backbone)  # a parametrization computes it when it is read
            except AttributeError:
                raise InvalidWeightsError(f"{_NOT_PLAIN}, and {name} is gone; return it from merged_weights") from None
        if getattr(weights[name], "shape", None) != tensor.shape:
            raise InvalidWeightsError(f"{_NOT_PLAIN}, and {name} no longer has the shape {tuple(tensor.shape)}")
    return {name: weights[name] for name in wanted}


def uses_shared_loop(cls: type[Method]) -> bool:
    """Return whether a method uses the shared loop, which resuming, accumulation and torchrun need."""
    return cls.pretrain is LoopMethod.pretrain


def noise(count: int, size: int) -> Pixels:
    return np.random.default_rng(count).integers(0, 256, (count, 3, size, size), dtype=np.uint8)


def build_on_noise(
    row: ResolvedMethod, encoder: Encoder, run: Training, most: int = _FEW_IMAGES
) -> tuple[Method, Sources]:
    """Build a method on a few noise images per domain, or on more if it refuses so few."""
    counts = tuple(min(count, most) for count in run.domain_sizes)
    try:
        method = build_method(row, encoder, replace(run, domain_sizes=counts))
    except UserError:
        if counts == run.domain_sizes:
            raise
        return build_on_noise(row, encoder, run, 4 * most)
    return method, Sources(np.split(noise(sum(counts), row.settings.backbone.decoded_size), np.cumsum(counts)[:-1]))


@dataclass(frozen=True)
class _Thread(Collectives):
    """A thread that stands in for a process. Threads share one autograd graph, so gradients need no messages."""

    slots: list[Tensor] = field(default_factory=list)

    def gather(self, rows: Tensor) -> Tensor:
        self.slots[self.rank] = rows
        self.control.wait()
        gathered = torch.cat(self.slots)
        self.control.wait()
        return gathered


class _NotFiniteError(Exception):
    pass


class _Interrupting(Checkpointer):
    def __init__(self) -> None:
        self.snapshot = b""

    def load(self) -> bytes:
        return self.snapshot

    def is_due(self, step: int) -> bool:
        return step == 2 and not self.snapshot

    def save(self, step: int, capture: Callable[[], bytes]) -> None:
        self.snapshot = capture()


class Equivalence:
    """Checks that resuming a method, or splitting or recomputing its batch, gives the same result.

    Each check runs a few steps on the CPU, and returns what differs, or an empty string.
    """

    def __init__(self, row: ResolvedMethod, init: Initialization, real: Training) -> None:
        self._row, self._init = row, init
        self._run = Training(real.domain_sizes, 4, 2, 0, real.optimizer, CPU)

    def resuming(self) -> str:
        def trial() -> str:
            checkpoint, states, details = _Interrupting(), [], []
            for _ in range(2):  # uninterrupted, and then from the first run's checkpoint
                method, sources = self._build(replace(self._run, checkpoint=checkpoint))
                pretrain(method, sources)
                states.append(tensors_of(method))
                details.append(details_of(method))
            same = all(torch.equal(value, states[1][name]) for name, value in states[0].items())
            if same and details[0] != details[1]:
                return "a resumed copy ends with other details; keep only what JSON holds in self.details"
            return "" if same else "a resumed copy diverges from the original; keep all state in parameters or buffers"

        return self._attempt(trial)

    def accumulating(self) -> str:
        def trial() -> str:
            (whole, sources), (halves, _) = self._ready(), self._ready(accumulate=2)
            try:
                with seeded(0):
                    found = _outcome([halves], [halves.loss_at(sources, 0, part) for part in halves.run.parts()])
            except WholeBatchError:
                return "its loss compares the images of a batch with each other"
            if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in whole.modules()):
                return "its BatchNorm takes statistics from the whole batch"
            with seeded(0):
                expected = _outcome([whole], [whole.loss_at(sources, 0)])
            return "" if _agree(expected, found) else "the gradient of a batch is not that of its parts together"

        return self._attempt(trial)

    def recomputing(self, chunks: int) -> str:
        def trial() -> str:
            outcomes = []
            for method, sources in (self._ready(), self._ready(recompute=chunks)):
                with seeded(0):
                    outcomes.append(_outcome([method], [method.loss_at(sources, 0)]))
            return "" if _agree(*outcomes) else "computing its activations again gives another step"

        return self._attempt(trial)

    def data_parallel(self, unequal: bool = False) -> str:
        """Compare two processes with one, in eval mode, since the engine handles BatchNorm and dropout."""
        batch = 3 if unequal else 2

        def trial() -> str:
            barrier, slots = threading.Barrier(2, timeout=_BARRIER_SECONDS), [torch.empty(0)] * 2
            whole, sources = self._ready(batch_per_domain=batch)
            ranks = [self._ready(batch_per_domain=batch)[0] for _ in range(2)]
            for rank, method in enumerate(ranks):
                method.run = replace(method.run, group=_Thread(rank, 2, barrier, slots))

            def together(work: Callable[[LoopMethod], Tensor]) -> list[Tensor]:
                with ThreadPoolExecutor(2) as pool:
                    futures = [pool.submit(work, method) for method in ranks]
                    for future in futures:
                        future.add_done_callback(lambda done: barrier.abort() if done.exception() else None)
                    return [future.result() for future in futures]

            def loss(method: LoopMethod) -> Tensor:
                with evaluating(method):
                    return method.loss_at(sources, 0, method.run.share) * method.run.weight(method.run.share)

            with seeded(0):
                expected = _outcome([whole], [loss(whole)])
                found = _outcome(ranks, together(loss), together)
            return (
                ""
                if _agree(expected, found)
                else "two processes give another step than one; draw with batch.rand, "
                "and reach the batch's other images with batch.gather"
            )

        return self._attempt(trial)

    def _attempt(self, trial: Callable[[], str]) -> str:
        if not uses_shared_loop(self._row.cls):
            return "it has its own training loop"
        try:
            with torch.enable_grad():
                return trial()
        except _NotFiniteError:  # such a tuning trial loses anyway, and the default settings were checked
            return "" if self._row.trial > 1 else "its loss is not finite"
        except Exception as error:
            return f"a trial of it fails with {located(error)}"

    def _build(self, run: Training) -> tuple[Method, Sources]:
        return build_on_noise(self._row, self._init.encoder(0), run)  # the same images each time

    def _ready(self, **changes: Any) -> tuple[LoopMethod, Sources]:
        method, sources = self._build(replace(self._run, **changes))
        assert isinstance(method, LoopMethod)
        with seeded(0), torch.no_grad():
            method.train().setup(sources)
        return method, sources


def _finish_step(method: LoopMethod) -> Tensor:
    """Return the method's state after a step. No optimizer has run, so only the method's own updates show."""
    with torch.no_grad():
        method.after_step(0.5)
    return torch.cat([value.float().flatten() for value in tensors_of(method).values()])


def _outcome(
    copies: Sequence[LoopMethod],
    losses: Sequence[Tensor],
    together: Callable[[Callable[[LoopMethod], Tensor]], list[Tensor]] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of the mean loss, summed over copies of one method, and its state after the step."""
    loss = torch.stack(list(losses)).mean()
    if not loss.isfinite():
        raise _NotFiniteError
    torch.autograd.backward(loss)
    gradients = [
        torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in method.parameters()])
        for method in copies
    ]
    return torch.stack(gradients).sum(dim=0), together(_finish_step)[0] if together else _finish_step(copies[0])


def _agree(expected: Sequence[Tensor], found: Sequence[Tensor]) -> bool:
    gradient, state = expected
    close = (found[0] - gradient).abs().max() <= _TOLERANCE * gradient.abs().max()
    return bool(close) and torch.allclose(found[1], state, rtol=_TOLERANCE, atol=_TOLERANCE)


def on_noise(row: ResolvedMethod, init: Initialization, run: Training) -> tuple[Method, Sources]:
    """Build a method for timing or counting. A built-in one skips its setup and occasional work; a user's cannot."""
    # The tiny learning rate updates every weight, but cannot diverge.
    run = replace(run, optimizer=replace(run.optimizer, heads_first=0.0, lr=1e-12))
    if not row.is_built_in:
        return build_on_noise(row, init.encoder(0), run)
    method, images = build_method(row, init.encoder(0), run), noise(_NOISE_IMAGES, row.settings.backbone.decoded_size)
    vars(method).update(setup=lambda sources: None, before_step=lambda sources, step: None)
    domains = [ImageRows([(images, (np.arange(size) % len(images)).tolist())]) for size in run.domain_sizes]
    return method, Sources(domains)
