"""Base class of MoCo v2, AdCo, DIUL and BrAD: a query encoder, a momentum key encoder, and two views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from lightly.models.modules.heads import MoCoProjectionHead
from torch import Tensor, nn

from udg_bench.config.schema import Count, NonNegative, OpenUnitInterval, Positive, UnitInterval, Width
from udg_bench.config.settings import Optimizer
from udg_bench.data.augment import View
from udg_bench.data.sampler import Draws, Sources, shuffled_rows
from udg_bench.methods.base import Batch, LoopMethod
from udg_bench.methods.views import moco_views
from udg_bench.nn.contrastive import unit
from udg_bench.nn.momentum import MomentumCopy

BANK_OPTIMIZER = Optimizer("sgd", lr=3.0, weight_decay=1e-4, momentum=0.9, warmup=0.0, schedule="constant")
_FILL_BATCH = 128
_FILL_STEP = 1 << 40  # no training step has these draws


@dataclass(frozen=True)
class ContrastConfig:
    hidden_width: Width | None = None  # the encoder's width, unless set
    output_width: Width = 128
    negatives: Count = 65536  # at most as many as there are source images
    temperature: Positive = 0.2
    momentum: UnitInterval = 0.999
    batch_norm_groups: Count = 8  # stands in for the 8 GPUs that keys are shuffled over
    min_crop: OpenUnitInterval = 0.2
    colour: NonNegative = 1.0


@dataclass(frozen=True)
class AdversarialConfig(ContrastConfig):
    bank_temperature: Positive = 0.02
    bank_lr: Positive = BANK_OPTIMIZER.lr

    @property
    def bank_optimizer(self) -> Optimizer:
        return replace(BANK_OPTIMIZER, lr=self.bank_lr)


class MomentumContrast(LoopMethod):
    config: ContrastConfig

    @property
    def head_batch_norm(self) -> bool:
        return False

    def build(self) -> None:
        width, hidden = self.encoder.width, self.config.hidden_width or self.encoder.width
        self.projector = MoCoProjectionHead(width, hidden, self.config.output_width, batch_norm=self.head_batch_norm)
        self.key_encoder = MomentumCopy(self.encoder, self.projector)
        self.n_negatives = self.details["negatives"] = min(self.config.negatives, self.run.n_images)
        self.has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in self.encoder.modules())

    def views(self) -> Sequence[View]:
        return moco_views(self.config.min_crop, self.config.colour)

    def queries_and_keys(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the queries and the keys, each (B, output_width)."""
        first, second = batch.views
        features, keys = self.features_and_keys(first, second, batch)
        return self.projector(features), keys

    def features_and_keys(self, first: Tensor, second: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the encoder's features of `first` and the keys of `second`.

        Shared BatchNorm statistics would leak which key belongs to a query, so both encoders run in groups
        and the keys are shuffled across them (shuffling BN).
        """
        # Every process must run as many groups, so the smallest share of the batch decides.
        fewest = min(len(first), self.run.batch_per_domain // self.run.group.size * self.run.n_domains)
        groups = min(self.config.batch_norm_groups, fewest // 2) if self.has_batch_norm else 1
        if groups <= 1:
            return self.encoder(first), self.key_encoder(second)
        order = batch.rand().argsort()
        features = _in_groups(self.encoder, first, groups)
        return features, _in_groups(self.key_encoder, second[order], groups)[order.argsort()]

    def encoded(self, sources: Sources, domain: int, count: int) -> Tensor:
        """Return normalized keys (count, output_width) of one domain's augmented images, to initialize a bank."""
        keys, batch_size = [], min(_FILL_BATCH, max(count, 2))
        for chunk in range(-(-count // batch_size)):
            rows = shuffled_rows(sources.sizes[domain], batch_size, chunk, self.run.seed, domain)
            draws = Draws(self.run.seed, _FILL_STEP * (domain + 1) + chunk, len(rows))
            images = self.run.device.pixels(sources.images(domain, rows))
            keys.append(self.key_encoder(self.views()[1](images, self.encoder.image_size, draws)))
        return unit(torch.cat(keys)[:count])

    def after_step(self, progress: float) -> None:
        self.key_encoder.follow(self.encoder, self.projector, momentum=self.config.momentum)


def _in_groups(network: Callable[[Tensor], Tensor], images: Tensor, groups: int) -> Tensor:
    return torch.cat([network(group) for group in images.tensor_split(groups)])
