"""DiMAE: Yang et al., "Domain Invariant Masked Autoencoders for Self-supervised Learning from
Multi-domains", ECCV 2022.

Our choices where the paper is silent: lambda is uniform for each image and style; mu is flat
Dirichlet over the other domains; style donors come from the same batch; the mixed view is
clipped to [0, 1]; and masking, decoders, crops, AdamW's betas and the warm-up are MAE's.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.config.schema import UnitInterval
from udg_bench.methods.base import Batch
from udg_bench.methods.mae import MAE, AutoencoderConfig
from udg_bench.nn.stylemix import Mix, mix, other_domain_weights


@dataclass(frozen=True)
class DiMAEConfig(AutoencoderConfig):
    normalize_patches: bool = False  # it would remove the style that the decoders must restore
    max_lambda: UnitInterval = 1.0  # lambda ~ U(0, max_lambda)
    mix: Mix = "cp-stylemix"  # the others are the ablations of Tables 5 and 6
    decoders: Literal["per-domain", "shared"] = "per-domain"  # Table 7


class DiMAE(MAE):
    Config = DiMAEConfig
    config: DiMAEConfig

    def build_decoders(self) -> None:
        count = self.run.n_domains if self.config.decoders == "per-domain" else 1
        self.decoders = nn.ModuleList(self.new_decoder() for _ in range(count))

    def prepare(self, batch: Batch) -> None:
        """Step 1 (Eqs. 1 and 2): add the style-mixed view v beside the image x."""
        lam = self.config.max_lambda * batch.rand(self.run.n_domains)
        mu = other_domain_weights(batch.rand(self.run.n_domains))
        batch.views.append(mix(self.config.mix, batch.views[0], lam, mu, batch.rand))
        super().prepare(batch)

    def image_losses(self, batch: Batch) -> Tensor:
        """Return each image's reconstruction error (B,)."""
        x, _ = batch.views
        visible, masked = self.mask(batch)
        # Step 2 (Eq. 3): the content of the visible patches of v.
        z = self.encode(batch)  # (B, prefix + V, D)
        # Step 3 (Eq. 4): decoder j reconstructs the images of domain j, which are every n-th of the batch.
        n = len(self.decoders)
        by_domain = [decoder(z[j::n], visible[j::n], masked[j::n]) for j, decoder in enumerate(self.decoders)]
        predicted = torch.stack(by_domain, dim=1).flatten(0, 1)  # (B, M, 3 * patch * patch)
        # Step 4 (Eq. 5): compare with the masked patches of x, the image before mixing.
        return F.mse_loss(predicted.float(), self.target(x, masked), reduction="none").mean(dim=(1, 2))

    def loss(self, batch: Batch) -> Tensor:
        return self.image_losses(batch).mean()
