"""LeJEPA: Balestriero and LeCun, "LeJEPA: Provable and Scalable Self-Supervised Learning Without the
Heuristics", 2025. Checked against the authors' repository, whose views, optimizer, projector and quadrature
these are, and against lightly, whose weight of SIGReg this is.

Departures: no stochastic depth; the pooling is the shared backbone's; the learning rate falls to zero rather
than to a thousandth.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from lightly.models.modules.heads import LeJEPAProjectionHead
from torch import Tensor
from torch.nn import functional as F

from udg_bench.config.schema import OpenUnitInterval, UnitInterval, Width
from udg_bench.data.augment import View
from udg_bench.data.sampler import send
from udg_bench.methods.base import Batch
from udg_bench.methods.multi_crop import Crops, MultiCrop, MultiCropConfig
from udg_bench.methods.views import byol_views

_KNOTS, _HIGHEST_FREQUENCY = 17, 3.0


@dataclass(frozen=True)
class LeJEPAConfig(MultiCropConfig):
    output_width: Width = 128
    min_crop: OpenUnitInterval = 0.3
    small_crops: Crops = 6
    small_max_crop: UnitInterval = 0.3
    sigreg_weight: UnitInterval = 0.05  # the paper's lambda
    directions: Width = 1024  # drawn anew at each step


def sigreg(z: Tensor, directions: Tensor) -> Tensor:
    """Compute the Epps-Pulley statistic of `z` (B, V, D) against N(0, 1), averaged over views and `directions`."""
    t = torch.linspace(0, _HIGHEST_FREQUENCY, _KNOTS, device=z.device)
    gaussian = torch.exp(-t.square() / 2)  # the characteristic function of N(0, 1), and also the window
    angles = (z @ directions)[..., None] * t  # (B, V, M, knots)
    error = (angles.cos().mean(dim=0) - gaussian).square() + angles.sin().mean(dim=0).square()
    integral = 2 * torch.trapezoid(error * gaussian, t)  # the integrand is even in t
    return len(z) * integral.mean()


class LeJEPA(MultiCrop):
    Config = LeJEPAConfig
    config: LeJEPAConfig

    def build(self) -> None:
        self.projector = LeJEPAProjectionHead(self.encoder.width, self.config.hidden_width, self.config.output_width)

    def views(self) -> Sequence[View]:
        large = replace(byol_views(self.config.min_crop, self.config.colour)[0], blur=0.5, solarize=0.2)
        return [large, large, *self.small_views(large)]

    def prepare(self, batch: Batch) -> None:
        shape = (self.config.output_width, self.config.directions)
        drawn = torch.from_numpy(batch.draws.generator().standard_normal(shape, dtype=np.float32))
        batch.extras["directions"] = send(F.normalize(drawn, dim=0), batch.domains.device)

    def loss(self, batch: Batch) -> Tensor:
        by_view = self.projector(self.features(batch.views)).float().unflatten(0, (len(batch.views), -1))
        z = batch.gather(by_view.transpose(0, 1))  # (B, V, output)
        with torch.autocast(z.device.type, enabled=False):
            # Every view predicts the center of the two large ones, and SIGReg keeps the embeddings from collapsing.
            prediction = (z - z[:, :2].mean(dim=1, keepdim=True)).square().mean()
            regularizer = sigreg(z, batch.extras["directions"])
        return (1 - self.config.sigreg_weight) * prediction + self.config.sigreg_weight * regularizer
