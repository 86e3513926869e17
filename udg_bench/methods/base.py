"""What a method is: `pretrain` and `embed`, and a base that supplies both from the shared loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from udg_bench.data.augment import View
from udg_bench.data.sampler import Draws, Sources
from udg_bench.engine.device import Device
from udg_bench.engine.loop import train
from udg_bench.engine.optim import ScheduledOptimizer
from udg_bench.nn.encoder import Encoder
from udg_bench.progress import Advance
from udg_bench.settings import Optimizer


@dataclass(frozen=True)
class Training:
    """What the protocol and the preset decide for a pretraining."""

    domain_sizes: tuple[int, ...]  # train images in each source domain
    steps: int
    batch_per_domain: int
    seed: int
    optimizer: Optimizer
    device: Device
    advance: Advance = field(default=lambda done, remark: None, compare=False)  # reports progress

    @property
    def n_domains(self) -> int:
        return len(self.domain_sizes)

    @property
    def n_images(self) -> int:
        return sum(self.domain_sizes)

    @property
    def batch_size(self) -> int:
        return self.batch_per_domain * self.n_domains


@dataclass
class Batch:
    """Source images without labels. Position `i` holds an image of domain `i % n_domains`."""

    views: list[Tensor]  # each (B, 3, S, S) in [0, 1]
    domains: Tensor  # (B,) source-domain ids
    draws: Draws
    extras: dict[str, Tensor] = field(default_factory=dict)  # what `prepare` leaves for `loss`

    def rand(self, *shape: int) -> Tensor:
        """(B, *shape) uniform in [0, 1), fixed by the seed, the step and the position in the batch."""
        return self.draws.uniform(*shape).to(self.domains.device)


class Method(nn.Module, ABC):
    """Turns unlabelled images from several domains into an encoder.

    All state is a parameter or a buffer. To use the shared training loop, subclass `LoopMethod`.
    """

    @dataclass(frozen=True)
    class _NoSettings:
        pass

    Config: ClassVar[Any] = _NoSettings  # a frozen dataclass; `--set method.<field>=...` reaches it

    def __init__(self, config: Any, encoder: Encoder, run: Training) -> None:
        super().__init__()
        self.config, self.encoder, self.run = config, encoder, run
        self.losses: list[float] = []  # the training curve
        self.details: dict[str, Any] = {}  # what the method worked out for itself, for the record
        self.build()

    def build(self) -> None:
        """Create heads, decoders and buffers from `self.config`, `self.encoder` and `self.run`."""

    @abstractmethod
    def pretrain(self, sources: Sources) -> Encoder:
        """Train, and return the encoder that `embed` and every evaluator will run."""

    def embed(self, images: Tensor) -> Tensor:
        return self.encoder.embed(images)


class LoopMethod(Method):
    """A method that only states its views and its loss."""

    def views(self) -> Sequence[View]:
        """The augmentations that fill `batch.views`."""
        return [View()]

    def setup(self, sources: Sources) -> None:
        """Runs once before the first step, without gradients."""

    def prepare(self, batch: Batch) -> None:
        """Change or add views in float32 on the device, before autocast and without gradients."""

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """A scalar to minimise."""

    def own_optimizers(self) -> dict[str, Optimizer]:
        """Optimisers for attributes that the recipe's optimiser must leave alone, by attribute name."""
        return {}

    def after_step(self, progress: float) -> None:
        """Runs after each update, without gradients. `progress` goes from 0 towards 1."""

    @torch.no_grad()
    def batch(self, sources: Sources, step: int) -> Batch:
        """The prepared batch of a step."""
        run = self.run
        images = run.device.pixels(sources.balanced(run.batch_per_domain, step, run.seed))
        draws = Draws(run.seed, step, len(images))
        views = [view(images, self.encoder.image_size, draws) for view in self.views()]
        batch = Batch(views, torch.arange(len(images), device=images.device) % run.n_domains, draws)
        self.prepare(batch)
        return batch

    def loss_at(self, sources: Sources, step: int) -> Tensor:
        batch = self.batch(sources, step)
        with self.run.device.autocast():
            return self.loss(batch)

    def pretrain(self, sources: Sources) -> Encoder:
        run = self.run
        self.train()
        with torch.no_grad():
            self.setup(sources)
        self.losses = train(
            lambda step: self.loss_at(sources, step),
            self._optimizers(),
            run.steps,
            run.seed,
            run.advance,
            lambda step: self.after_step(step / run.steps),
        )
        return self.encoder

    def _optimizers(self) -> list[ScheduledOptimizer]:
        settings = {"": self.run.optimizer, **self.own_optimizers()}
        groups: dict[str, list[tuple[str, nn.Parameter]]] = {owner: [] for owner in settings}
        for name, parameter in self.named_parameters():
            attribute = name.partition(".")[0]
            groups[attribute if attribute in settings else ""].append((name, parameter))
        if idle := [owner for owner, parameters in groups.items() if not parameters]:
            raise ValueError(f"own_optimizers names {idle[0]!r}, which holds no parameters")
        return [ScheduledOptimizer(groups[key], settings[key], self.run.batch_size, self.run.steps) for key in groups]
