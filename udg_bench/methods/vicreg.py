"""VICReg: Bardes, Ponce and LeCun, "VICReg: Variance-Invariance-Covariance Regularization for
Self-Supervised Learning", ICLR 2022. Checked against the authors' code, whose defaults and scaling these are.

Departures: lightly's expander has no bias before its BatchNorm, which would cancel it anyway, and has one
at its end, which the loss cancels; the learning rate falls to zero rather than to a thousandth.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from lightly.models.modules.heads import VICRegProjectionHead
from torch import Tensor
from torch.nn import functional as F

from udg_bench.config.schema import NonNegative, OpenUnitInterval, Width
from udg_bench.data.augment import View
from udg_bench.methods.base import Batch, LoopMethod
from udg_bench.methods.views import byol_views


@dataclass(frozen=True)
class VICRegConfig:
    hidden_width: Width = 8192
    output_width: Width = 8192
    invariance_weight: NonNegative = 25.0
    variance_weight: NonNegative = 25.0
    covariance_weight: NonNegative = 1.0
    min_crop: OpenUnitInterval = 0.08
    colour: NonNegative = 1.0


def variance_term(z: Tensor) -> Tensor:
    """Compute the mean hinge loss on the standard deviation of each dimension of `z` (B, D)."""
    std = (z.var(dim=0) + 1e-4).sqrt()
    return F.relu(1 - std).mean()


def covariance_term(z: Tensor) -> Tensor:
    """Compute the sum of the squared off-diagonal covariances of `z` (B, D), divided by D."""
    count, width = z.shape
    centered = z - z.mean(dim=0)
    covariances = centered.T @ centered / (count - 1)  # (D, D)
    return covariances.fill_diagonal_(0).square().sum() / width


class VICReg(LoopMethod):
    Config = VICRegConfig
    config: VICRegConfig

    def build(self) -> None:
        self.projector = VICRegProjectionHead(self.encoder.width, self.config.hidden_width, self.config.output_width)

    def views(self) -> Sequence[View]:
        return byol_views(self.config.min_crop, self.config.colour)

    def loss(self, batch: Batch) -> Tensor:
        config = self.config
        z1, z2 = (batch.gather(self.projector(self.encoder(view)).float()) for view in batch.views)  # (B, output)
        with torch.autocast(z1.device.type, enabled=False):
            invariance = F.mse_loss(z1, z2)
            variance = (variance_term(z1) + variance_term(z2)) / 2
            covariance = covariance_term(z1) + covariance_term(z2)
        return (
            config.invariance_weight * invariance
            + config.variance_weight * variance
            + config.covariance_weight * covariance
        )
