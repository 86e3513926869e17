"""SimCLR v2: Chen et al., "Big Self-Supervised Models are Strong Semi-Supervised Learners", NeurIPS 2020.

Departures: no memory network, and evaluators see the backbone alone, where the paper
fine-tunes from the first layer of the head.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from lightly.models.modules.heads import SimCLRProjectionHead
from torch import Tensor

from udg_bench.config.schema import NonNegative, OpenUnitInterval, Positive, Width
from udg_bench.data.augment import View
from udg_bench.methods.base import Batch, LoopMethod
from udg_bench.methods.views import moco_views
from udg_bench.nn.contrastive import nt_xent


@dataclass(frozen=True)
class SimCLRConfig:
    hidden_width: Width | None = None  # the encoder's width, unless set
    output_width: Width = 128
    temperature: Positive = 0.1
    min_crop: OpenUnitInterval = 0.08
    colour: NonNegative = 2.0  # jitter of (0.8, 0.8, 0.8, 0.2)


class SimCLRV2(LoopMethod):
    Config = SimCLRConfig
    config: SimCLRConfig

    def build(self) -> None:
        width, config = self.encoder.width, self.config
        self.projector = SimCLRProjectionHead(width, config.hidden_width or width, config.output_width, num_layers=3)

    def views(self) -> Sequence[View]:
        return moco_views(self.config.min_crop, self.config.colour)

    def loss(self, batch: Batch) -> Tensor:
        z1, z2 = (batch.gather(self.projector(self.encoder(view)).float()) for view in batch.views)  # (B, output)
        with torch.autocast(z1.device.type, enabled=False):
            return nt_xent(z1, z2, self.config.temperature)
