"""SwAV: Caron et al., "Unsupervised Learning of Visual Features by Contrasting Cluster Assignments",
NeurIPS 2020. Checked against the authors' code; the defaults are those of its recipe for a batch of 256.

Departures: the prototypes are normalized inside the loss rather than after each update; the
queue is no longer than the sources, is shared by all processes, and fills before it is first
used; and the waits for the prototypes and the queue are shares of the run rather than epochs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from lightly.models.modules.heads import SwaVProjectionHead
from torch import Tensor, nn

from udg_bench.config.schema import Count, NonNegative, OpenUnitInterval, Positive, UnitInterval, Width
from udg_bench.data.augment import View
from udg_bench.methods.base import Batch
from udg_bench.methods.multi_crop import Crops, Iterations, MultiCrop, MultiCropConfig, PrototypeCount
from udg_bench.methods.views import moco_views
from udg_bench.nn.clock import Clock
from udg_bench.nn.contrastive import Held, LearnedPrototypes, Queue, cross_view_entropy, sinkhorn


@dataclass(frozen=True)
class SwAVConfig(MultiCropConfig):
    output_width: Width = 128
    min_crop: OpenUnitInterval = 0.14
    small_crops: Crops = 6
    small_max_crop: UnitInterval = 0.14
    colour: NonNegative = 2.0
    prototypes: PrototypeCount = 3000
    temperature: Positive = 0.1
    epsilon: Positive = 0.05  # the smoothness of the codes
    sinkhorn_iterations: Iterations = 3
    prototypes_from: UnitInterval = 0.005  # fraction of the steps; until then they are frozen
    queue: Count = 3840  # earlier images that are assigned along with the batch
    queue_from: UnitInterval = 0.075  # fraction of the steps; 1 does without the queue


class SwAV(MultiCrop):
    Config = SwAVConfig
    config: SwAVConfig

    def build(self) -> None:
        config = self.config
        self.projector = SwaVProjectionHead(self.encoder.width, config.hidden_width, config.output_width)
        self.prototypes = LearnedPrototypes(config.prototypes, config.output_width)
        size = self.details["queue"] = min(config.queue, self.run.n_images)
        self.queues = nn.ModuleList(Queue(size, config.output_width, owned=True) for _ in range(2))
        self.clock, self.new_keys, self.new_owners = Clock(self.run.steps), Held(), Held()

    def views(self) -> Sequence[View]:
        large = moco_views(self.config.min_crop, self.config.colour)
        return large + self.small_views(large[0])

    @torch.no_grad()
    def codes(self, z: Tensor, queue: Queue, batch: Batch) -> Tensor:
        """Compute soft assignments (B, K) that spread the global batch and the queue equally over the prototypes."""
        config, z = self.config, batch.gather(z)
        queued = (cast(Tensor, queue.owners) >= 0) & self.clock.reached(config.queue_from)
        logits = self.prototypes(torch.cat([z, queue.keys])) / config.epsilon
        return batch.own(sinkhorn(logits, config.sinkhorn_iterations, torch.cat([queued.new_ones(len(z)), queued])))

    def loss(self, batch: Batch) -> Tensor:
        z = self.projector(self.features(batch.views)).float().unflatten(0, (len(batch.views), -1))  # (V, B, output)
        scores = self.prototypes(z, self.clock.reached(self.config.prototypes_from))  # (V, B, K)
        q = torch.stack([self.codes(z[i], queue, batch) for i, queue in enumerate(cast(list[Queue], self.queues))])
        self.new_keys.add(z[:2].transpose(0, 1))
        self.new_owners.add(batch.rows)
        # Swapped prediction: every crop predicts the code of each large crop but its own.
        return cross_view_entropy(q, scores / self.config.temperature)

    def after_step(self, progress: float) -> None:
        keys, owners = (self.run.group.gather(held.take()) for held in (self.new_keys, self.new_owners))
        for i, queue in enumerate(cast(list[Queue], self.queues)):
            queue.push(keys[:, i], owners)
        self.clock.tick()
