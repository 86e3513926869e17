"""The method interface (`pretrain` and `embed`), and a base class that implements it with the shared training loop."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from udg_bench.config.settings import NoSettings, Optimizer
from udg_bench.data.augment import View, whole
from udg_bench.data.sampler import Draws, Sources, send
from udg_bench.engine.device import Device
from udg_bench.engine.group import ALONE, Collectives
from udg_bench.engine.loop import LOSS, Checkpointer, Logger, Loss, Task, Terms, compiled, never, train
from udg_bench.engine.optim import ScheduledOptimizer
from udg_bench.engine.recompute import recomputing
from udg_bench.errors import JobError
from udg_bench.nn.encoder import Encoder, evaluating
from udg_bench.progress import Advance

_IMAGES_AT_ONCE = 128


@dataclass(frozen=True)
class Training:
    """The settings of a pretraining that the protocol and the preset fix."""

    domain_sizes: tuple[int, ...]  # train images in each source domain
    steps: int
    batch_per_domain: int
    seed: int
    optimizer: Optimizer
    device: Device
    advance: Advance = field(default=lambda done, remark: None, compare=False)  # reports progress
    # Distribution, memory and logging options. They change a step by rounding at most.
    group: Collectives = field(default=ALONE, compare=False)
    accumulate: int = field(default=1, compare=False)
    recompute: int = field(default=0, compare=False)  # see `recomputing`
    compile: bool = field(default=False, compare=False)
    checkpoint: Checkpointer = field(default_factory=Checkpointer, compare=False)
    logger: Logger = field(default_factory=Logger, compare=False)
    is_over: Callable[[int], bool] = field(default=never, compare=False)  # see `Task`

    @property
    def n_domains(self) -> int:
        return len(self.domain_sizes)

    @property
    def n_images(self) -> int:
        return sum(self.domain_sizes)

    @property
    def batch_size(self) -> int:
        return self.batch_per_domain * self.n_domains

    @property
    def frozen_steps(self) -> int:
        """The number of steps before the encoder starts to train."""
        return int(self.optimizer.heads_first * self.steps)

    def encoder_progress(self, progress: float) -> float:
        """Convert the progress of the whole training to the encoder's, which stays at 0 while it is frozen."""
        start = self.frozen_steps / self.steps
        return max(0.0, progress - start) / (1 - start)

    @property
    def share(self) -> range:
        """This process's positions within each domain. The shares of processes differ by at most one."""
        rank, size = self.group.rank, self.group.size
        return range(self.batch_per_domain * rank // size, self.batch_per_domain * (rank + 1) // size)

    def weight(self, part: range) -> float:
        """Return a micro-batch's loss weight: summed over micro-batches and averaged over processes, it gives 1."""
        return len(part) * self.group.size / self.batch_per_domain

    def parts(self) -> list[range]:
        """Split this process's share of the batch into micro-batches for gradient accumulation."""
        share = self.share
        count = min(self.accumulate, self.batch_per_domain // self.group.size)
        ends = [share.start + len(share) * part // count for part in range(count + 1)]
        return list(itertools.starmap(range, itertools.pairwise(ends)))


class WholeBatchError(Exception):
    """A loss called `gather` during gradient accumulation, when only a micro-batch is available."""


@dataclass
class Batch:
    """Source images without labels. Position `i` holds an image of domain `i % n_domains`.

    With several processes, each holds a run of consecutive positions of the global batch.
    """

    views: list[Tensor]  # each (B, 3, S, S) in [0, 1]
    domains: Tensor  # (B,) source-domain ids
    draws: Draws
    extras: dict[str, Tensor] = field(default_factory=dict)  # tensors that `prepare` passes to `loss`
    rows: Tensor = field(default_factory=lambda: torch.empty(0))  # (B,) each image's index in its domain
    first: int = 0  # offset in the global batch
    group: Collectives | None = ALONE  # None for a micro-batch, which cannot `gather`
    is_encoder_frozen: bool = False  # during `optimizer.heads_first`

    def rand(self, *shape: int) -> Tensor:
        """Sample (B, *shape) uniformly from [0, 1), determined by the seed, the step and the batch position."""
        return send(self.draws.uniform(*shape), self.domains.device)

    def gather(self, rows: Tensor) -> Tensor:
        """All-gather a per-image tensor across processes, with gradients."""
        if self.group is None:
            raise WholeBatchError
        return self.group.gather(rows)

    def own(self, rows: Tensor) -> Tensor:
        """Select this process's rows of a gathered tensor."""
        return rows[self.first : self.first + len(self.domains)]


def _named_terms(name: str, loss: object) -> Iterator[tuple[str, Tensor]]:
    """Flatten a nested dict of loss terms into (path, scalar) pairs."""
    if isinstance(loss, Mapping) and loss:
        for inner, term in loss.items():
            yield from _named_terms(f"{name}/{inner}", term)
    elif isinstance(loss, Tensor) and loss.numel() == 1:
        yield name, loss
    else:
        raise JobError("each named term that loss returns must be a tensor that holds one number")


class Method(nn.Module, ABC):
    """A self-supervised method, which trains an encoder on unlabeled images from several domains.

    All state must be a parameter or a buffer. To use the shared training loop, subclass `LoopMethod`.
    """

    Config: ClassVar[Any] = NoSettings  # a frozen dataclass; set its fields with `--set method.<field>=...`

    def __init__(self, config: Any, encoder: Encoder, run: Training) -> None:
        super().__init__()
        self.config, self.encoder, self.run = config, encoder, run
        self.losses: list[float] = []  # the training curve
        self.details: dict[str, Any] = {}  # derived values, such as a queue size, to store in the record
        self.build()

    def build(self) -> None:
        """Create heads, decoders and buffers from `self.config`, `self.encoder` and `self.run`."""

    @abstractmethod
    def pretrain(self, sources: Sources) -> Encoder:
        """Train, and return the encoder that `embed` and every evaluator will run."""

    def encoder_to_score(self) -> Encoder:
        """Return the encoder that would be scored if training ended now."""
        return self.encoder

    def merged_weights(self) -> Mapping[str, Tensor]:
        """Return the merged weights of backbone layers that the method wraps, under their original names.

        Must not modify the method. Hooks and torch's parametrizations need no entry.
        """
        return {}

    def embed(self, images: Tensor) -> Tensor:
        return self.encoder.embed(images)


class LoopMethod(Method):
    """A method defined by its augmentations and its loss, and trained by the shared loop."""

    def views(self) -> Sequence[View]:
        """Return one augmentation for each entry of `batch.views`."""
        return [View()]

    def setup(self, sources: Sources) -> None:
        """Hook called once before the first step, without gradients."""

    def before_step(self, sources: Sources, step: int) -> None:
        """Hook called before each step, without gradients; for example, to recluster the sources."""

    def prepare(self, batch: Batch) -> None:
        """Change or add views in float32 on the device, before autocast and without gradients."""

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor | Mapping[str, Any]:
        """Return the loss: a scalar, or a (nested) dict of scalars that are summed and logged separately."""

    def own_optimizers(self) -> dict[str, Optimizer]:
        """Map attribute names to separate optimizers, which replace the recipe's for those parameters."""
        return {}

    def after_step(self, progress: float) -> None:
        """Hook called after each update, without gradients. `progress` goes from 0 towards 1."""

    def shares_features(self, batch: Batch) -> bool:
        """Return whether the encoder's features may stand in for its momentum copy's, which saves a forward pass.

        They are equal until the encoder trains, unless a subclass changes either. BatchNorm must still run in the copy.
        """
        is_plain = self.encoder.is_vit and not self.encoder.spec.has_conv_stem
        return batch.is_encoder_frozen and is_plain and type(self).__module__.startswith("udg_bench.")

    @torch.no_grad()
    def map_images(self, network: Callable[[Tensor], Tensor], sources: Sources, domain: int) -> Tensor:
        """Apply `network` to every uncropped image of one domain, in evaluation mode and across processes."""
        run, count = self.run, sources.sizes[domain]
        share = -(-count // run.group.size)
        rows = (torch.arange(share) + run.group.rank * share).clamp(max=count - 1)
        with evaluating(self), run.device.autocast():
            outputs = [
                network(whole(run.device.pixels(sources.images(domain, chunk.numpy())), self.encoder.image_size))
                for chunk in rows.split(_IMAGES_AT_ONCE)
            ]
        return run.group.gather(torch.cat(outputs).float())[:count]

    @torch.no_grad()
    def batch(self, sources: Sources, step: int, part: range | None = None) -> Batch:
        """Load, augment and prepare a step's batch, or one of its micro-batches."""
        run, n = self.run, self.run.n_domains
        part = part or range(run.batch_per_domain)
        rows = sources.balanced_rows(run.batch_per_domain, step, run.seed)[part.start : part.stop]
        images = run.device.pixels(sources.interleaved(rows))
        draws = Draws(run.seed, step, len(images), part.start * n)
        batch = Batch(
            [view(images, self.encoder.image_size, draws) for view in self.views()],
            torch.arange(len(images), device=images.device) % n,
            draws,
            rows=send(torch.from_numpy(rows).flatten(), images.device),
            first=part.start * n,
            group=run.group if part == run.share else None,
            is_encoder_frozen=step < run.frozen_steps,
        )
        self.prepare(batch)
        return batch

    def _terms_at(self, sources: Sources, step: int, part: range | None = None) -> Terms:
        batch = self.batch(sources, step, part)
        with self.run.device.autocast(), recomputing(self, self.run.recompute):
            loss = compiled(type(self).loss)(self, batch) if self.run.compile else self.loss(batch)
        if not isinstance(loss, Mapping):
            return {LOSS: loss}
        terms = list(_named_terms(LOSS, loss))
        first, *others = (term for _, term in terms)
        return {LOSS: sum(others, first), **dict(terms)}

    def loss_at(self, sources: Sources, step: int, part: range | None = None) -> Tensor:
        return self._terms_at(sources, step, part)[LOSS]

    def _parts(self, sources: Sources, step: int) -> list[Loss]:
        parts = self.run.parts()

        def weighted(part: range) -> Terms:
            return {name: term * self.run.weight(part) for name, term in self._terms_at(sources, step, part).items()}

        if len(parts) == self.run.group.size == 1:
            return [partial(self._terms_at, sources, step)]
        return [partial(weighted, part) for part in parts]

    def _task(self, sources: Sources) -> Task:
        steps = self.run.steps
        return Task(
            self,
            self._optimizers(),
            steps,
            self.run.seed,
            self.run.device,
            partial(self._parts, sources),
            partial(self.before_step, sources),
            lambda step: self.after_step(step / steps),
            self.run.is_over,
        )

    def pretrain(self, sources: Sources) -> Encoder:
        self.train()
        with torch.no_grad():
            self.setup(sources)
        run = self.run
        self.losses = train(self._task(sources), run.advance, run.checkpoint, run.logger, run.group)
        return self.encoder

    def _optimizers(self) -> list[ScheduledOptimizer]:
        run, own = self.run, self.own_optimizers()
        settings = {"": run.optimizer, **own}
        frozen_steps = run.frozen_steps
        if frozen_steps or run.optimizer.encoder_rate != 1:
            base = own.get("encoder", run.optimizer)
            settings["encoder"] = replace(base, lr=base.lr * run.optimizer.encoder_rate)
        groups: dict[str, list[tuple[str, nn.Parameter]]] = {owner: [] for owner in settings}
        for name, parameter in self.named_parameters():
            attribute = name.partition(".")[0]
            groups[attribute if attribute in settings else ""].append((name, parameter))
        idle = [owner for owner in own if not groups[owner]]
        if idle:
            raise ValueError(f"own_optimizers names {idle[0]!r}, which holds no parameters")
        if frozen_steps and not any(
            p.requires_grad for owner in groups if owner != "encoder" for _, p in groups[owner]
        ):
            raise JobError("it has no head or decoder to train first; add --set optimizer.heads_first=0")
        return [
            ScheduledOptimizer(
                parameters, settings[owner], run.batch_size, run.steps, frozen_steps if owner == "encoder" else 0
            )
            for owner, parameters in groups.items()
            if parameters
        ]
