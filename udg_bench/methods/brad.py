"""BrAD: Harary et al., "Unsupervised Domain Generalization by Learning a Bridge Across Domains",
CVPR 2022. Checked against the authors' code, in its form that needs no pretrained edge network.

The bridges start from random weights and are held close to Canny's edges, since HED's weights
bring outside labels. Departures: both directions share one pair of crops; the domain classifier
sees pooled features only, without dropout, and opposes the encoder whatever its accuracy.
The authors' nearest neighbor is by correlation distance: `--evaluator knn --set knn.metric=correlation`.
"""

from dataclasses import dataclass
from typing import Annotated, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.config.schema import NonNegative, Positive, Width
from udg_bench.methods.base import Batch
from udg_bench.methods.momentum_contrast import ContrastConfig, MomentumContrast
from udg_bench.nn.contrastive import Held, Queue, positive_log_probability, unit
from udg_bench.nn.edges import EdgeNetwork, canny
from udg_bench.nn.information import reverse_gradient

_MIN_EDGE_RANGE = 1e-3


@dataclass(frozen=True)
class BrADConfig(ContrastConfig):
    bridge_width: Annotated[int, Field(ge=1, le=256)] = 64
    bridge_stages: Annotated[int, Field(ge=1, le=5)] = 5
    canny_sigma: Positive = 1.0  # pixels
    stretch: bool = False  # the encoder sees each edge map scaled to fill [0, 1]
    head_batch_norm: bool = False
    edge_weight: NonNegative = 1.0
    domain_weight: NonNegative = 1.0
    classifier_widths: tuple[Width, ...] = (1024, 512, 256)


class BrAD(MomentumContrast):
    Config = BrADConfig
    config: BrADConfig

    @property
    def head_batch_norm(self) -> bool:
        return self.config.head_batch_norm

    def build(self) -> None:
        super().build()
        config, run = self.config, self.run
        self.details["negatives"] = sizes = [min(config.negatives, size) for size in run.domain_sizes]
        self.queues = nn.ModuleList(Queue(size, config.output_width, owned=True) for size in sizes)
        self.bridges = nn.ModuleList(EdgeNetwork(config.bridge_width, config.bridge_stages) for _ in sizes)
        self.domain_classifier, width = nn.Sequential(), self.encoder.width
        for hidden in config.classifier_widths:
            self.domain_classifier.extend([nn.Linear(width, hidden), nn.LeakyReLU()])
            width = hidden
        self.domain_classifier.append(nn.Linear(width, run.n_domains))
        self.new_keys, self.new_owners = Held(), Held()

    def prepare(self, batch: Batch) -> None:
        batch.extras["canny"] = canny(batch.views[1], self.config.canny_sigma)

    def contrast(self, queries: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
        """Compute InfoNCE against the queue of each query's domain, excluding earlier keys of the same image."""
        n, terms = self.run.n_domains, []
        for d, queue in enumerate(cast(list[Queue], self.queues)):
            own = rows[d::n, None] == cast(Tensor, queue.owners)
            terms.append(positive_log_probability(queries[d::n], keys[d::n], queue.keys, self.config.temperature, own))
        return -torch.cat(terms).mean()

    def loss(self, batch: Batch) -> Tensor:
        (images, other), config, n = batch.views, self.config, self.run.n_domains
        edges = torch.stack([bridge(other[d::n]) for d, bridge in enumerate(self.bridges)], dim=1).flatten(0, 1)
        low, high = edges.amin(dim=(2, 3), keepdim=True), edges.amax(dim=(2, 3), keepdim=True)
        stretched = (edges - low) / (high - low).clamp(min=_MIN_EDGE_RANGE) if config.stretch else edges
        bridged = stretched.expand_as(other)  # (B, 3, S, S)
        image_features, edge_keys = self.features_and_keys(images, bridged, batch)
        edge_features, image_keys = self.features_and_keys(bridged, images, batch)
        self.new_keys.add(torch.stack([edge_keys, image_keys], dim=1))
        self.new_owners.add(batch.rows)
        contrast = self.contrast(self.projector(image_features), edge_keys, batch.rows)
        contrast = (contrast + self.contrast(self.projector(edge_features), image_keys, batch.rows)) / 2
        # The classifier descends its loss; the encoder and the bridges ascend it.
        domain_logits = self.domain_classifier(reverse_gradient(unit(edge_features))).float()
        return (
            contrast
            + config.edge_weight * F.mse_loss(edges, batch.extras["canny"])
            + config.domain_weight * F.cross_entropy(domain_logits, batch.domains)
        )

    def after_step(self, progress: float) -> None:
        super().after_step(progress)
        keys, owners = (self.run.group.gather(held.take()) for held in (self.new_keys, self.new_owners))
        n = self.run.n_domains
        for d, queue in enumerate(cast(list[Queue], self.queues)):
            queue.push(keys[d::n].flatten(0, 1), owners[d::n].repeat_interleave(2))
