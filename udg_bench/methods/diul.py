"""DIUL, later named DARLING: Zhang et al., "Towards Unsupervised Domain Generalization", CVPR 2022.

Reconstructed: we found no code, and could not check the loss against the paper. Our choices:
the domain predictor is a two-layer convolutional network with its own AdamW, which sees the
query's view; the banks split the negatives equally, and are trained as AdCo's is; everything
else is MoCo v2's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.config.schema import Positive
from udg_bench.config.settings import Optimizer
from udg_bench.data.sampler import Sources
from udg_bench.methods.base import Batch
from udg_bench.methods.momentum_contrast import AdversarialConfig, MomentumContrast
from udg_bench.nn.contrastive import ascend, positive_log_probability
from udg_bench.nn.information import SmallConvNet


@dataclass(frozen=True)
class DIULConfig(AdversarialConfig):
    temperature: Positive = 0.07
    predictor_lr: Positive = 3e-3


def weighted_info_nce(queries: Tensor, keys: Tensor, banks: Tensor, log_weights: Tensor, temperature: float) -> Tensor:
    """Compute the mean of -log sum_d w_d p_d, where p_d is InfoNCE's probability against domain d's bank.

    `banks` is (n_domains, K, D), and `log_weights` (B, n_domains).
    """
    log_p = torch.stack([positive_log_probability(queries, keys, bank, temperature) for bank in banks], dim=1)
    return -(log_weights + log_p).logsumexp(dim=1).mean()


class DIUL(MomentumContrast):
    Config = DIULConfig
    config: DIULConfig

    def build(self) -> None:
        super().build()
        n_domains = self.run.n_domains
        per_domain = max(1, self.n_negatives // n_domains)
        self.details["negatives"] = per_domain * n_domains
        self.banks = nn.Parameter(torch.randn(n_domains, per_domain, self.config.output_width))
        self.domain_predictor = SmallConvNet(n_domains)

    def setup(self, sources: Sources) -> None:
        for domain in range(self.run.n_domains):
            self.banks[domain] = self.encoded(sources, domain, self.banks.shape[1])

    def own_optimizers(self) -> dict[str, Optimizer]:
        return {"banks": self.config.bank_optimizer, "domain_predictor": Optimizer(lr=self.config.predictor_lr)}

    def loss(self, batch: Batch) -> Tensor:
        config = self.config
        queries, keys = self.queries_and_keys(batch)
        domain_logits = self.domain_predictor(batch.views[0]).float()  # (B, n_domains)
        log_weights = domain_logits.detach().log_softmax(dim=1)
        encoder_loss = weighted_info_nce(queries, keys, self.banks.detach(), log_weights, config.temperature)
        bank_gain = weighted_info_nce(queries.detach(), keys, self.banks, log_weights, config.bank_temperature)
        return encoder_loss + ascend(bank_gain) + F.cross_entropy(domain_logits, batch.domains)
