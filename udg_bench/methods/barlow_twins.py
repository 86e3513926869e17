"""Barlow Twins: Zbontar et al., "Barlow Twins: Self-Supervised Learning via Redundancy Reduction", ICML 2021.
Checked against the authors' code, whose defaults these are.

The authors train biases and norms at 0.024 times the rate of the weights. We have one rate, and scale the loss
and the weight decay by 0.024 instead. That gives the same steps, since LARS normalizes only the weights' updates.

Departures: lightly's projector ends in a bias, which the loss cancels; the learning rate falls to zero rather
than to a thousandth.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from lightly.loss import BarlowTwinsLoss
from lightly.models.modules.heads import BarlowTwinsProjectionHead
from torch import Tensor

from udg_bench.config.schema import NonNegative, OpenUnitInterval, Positive, Width
from udg_bench.data.augment import View
from udg_bench.methods.base import Batch, LoopMethod
from udg_bench.methods.views import byol_views


@dataclass(frozen=True)
class BarlowTwinsConfig:
    hidden_width: Width = 8192
    output_width: Width = 8192
    redundancy_weight: NonNegative = 0.0051  # the paper's lambda
    loss_scale: Positive = 0.024
    min_crop: OpenUnitInterval = 0.08
    colour: NonNegative = 1.0


class BarlowTwins(LoopMethod):
    Config = BarlowTwinsConfig
    config: BarlowTwinsConfig

    def build(self) -> None:
        config = self.config
        self.projector = BarlowTwinsProjectionHead(self.encoder.width, config.hidden_width, config.output_width)
        self.decorrelation = BarlowTwinsLoss(config.redundancy_weight)

    def views(self) -> Sequence[View]:
        return byol_views(self.config.min_crop, self.config.colour)

    def loss(self, batch: Batch) -> Tensor:
        z1, z2 = (batch.gather(self.projector(self.encoder(view)).float()) for view in batch.views)  # (B, output)
        with torch.autocast(z1.device.type, enabled=False):
            loss: Tensor = self.decorrelation(z1, z2)
        return self.config.loss_scale * loss
