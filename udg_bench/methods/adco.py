"""AdCo: Hu, Wang, Hu and Qi, "AdCo: Adversarial Contrast for Efficient Learning of Unsupervised
Representations from Self-Trained Negative Adversaries", CVPR 2021.

This is the single-crop, one-directional form. Departures: the bank holds no more negatives
than there are source images, and the encoder's learning rate decays to zero.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from udg_bench.config.schema import Positive
from udg_bench.config.settings import Optimizer
from udg_bench.data.sampler import Sources
from udg_bench.methods.base import Batch
from udg_bench.methods.momentum_contrast import AdversarialConfig, MomentumContrast
from udg_bench.nn.contrastive import ascend, batch_info_nce


@dataclass(frozen=True)
class AdCoConfig(AdversarialConfig):
    temperature: Positive = 0.12


class AdCo(MomentumContrast):
    Config = AdCoConfig
    config: AdCoConfig

    def build(self) -> None:
        super().build()
        self.bank = nn.Parameter(torch.randn(self.n_negatives, self.config.output_width))

    def setup(self, sources: Sources) -> None:
        for domain, share in enumerate(self.bank.tensor_split(self.run.n_domains)):
            if len(share):
                share.copy_(self.encoded(sources, domain, len(share)))

    def own_optimizers(self) -> dict[str, Optimizer]:
        return {"bank": self.config.bank_optimizer}

    def loss(self, batch: Batch) -> Tensor:
        queries, keys = self.queries_and_keys(batch)
        config, keys = self.config, batch.gather(keys.float())
        # The encoder descends InfoNCE over the batch's keys and the bank; the bank ascends it, more sharply.
        encoder_loss = batch_info_nce(queries, torch.cat([keys, self.bank.detach()]), config.temperature, batch.first)
        bank_gain = batch_info_nce(queries.detach(), torch.cat([keys, self.bank]), config.bank_temperature, batch.first)
        return encoder_loss + ascend(bank_gain)
