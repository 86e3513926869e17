"""DiMAE: Yang et al., "Domain Invariant Masked Autoencoders for Self-supervised Learning from
Multi-domains", ECCV 2022.

Our choices where the paper is silent: lambda is uniform for each image and style; mu is flat
Dirichlet over the other domains; style donors come from the same batch; the mixed view is
clipped to [0, 1]; and masking, decoders and crops are MAE's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.config import Share
from udg_bench.methods.base import Batch
from udg_bench.methods.mae import MAE, AutoencoderConfig
from udg_bench.nn.stylemix import other_domain_weights, style_mix


@dataclass(frozen=True)
class DiMAEConfig(AutoencoderConfig):
    normalize_patches: bool = False  # it would remove the style that the decoders must restore
    max_lambda: Share = 1.0  # lambda ~ U(0, max_lambda)


class DiMAE(MAE):
    Config = DiMAEConfig
    config: DiMAEConfig

    def build_decoders(self) -> None:
        self.decoders = nn.ModuleList(self.new_decoder() for _ in range(self.run.n_domains))

    def prepare(self, batch: Batch) -> None:
        """Step 1 (Eqs. 1 and 2): add the style-mixed view v beside the image x."""
        lam = self.config.max_lambda * batch.rand(self.run.n_domains)
        mu = other_domain_weights(batch.rand(self.run.n_domains))
        batch.views.append(style_mix(batch.views[0], lam, mu))

    def image_losses(self, batch: Batch) -> Tensor:
        """(B,): each image's reconstruction error."""
        x, v = batch.views
        visible, masked = self.mask(batch)
        # Step 2 (Eq. 3): the content of the visible patches of v.
        z = self.encoder.encode_visible(v, visible)  # (B, prefix + V, D)
        # Step 3 (Eq. 4): decoder j reconstructs the images of domain j, which are every n-th of the batch.
        n = self.run.n_domains
        by_domain = [decoder(z[j::n], visible[j::n], masked[j::n]) for j, decoder in enumerate(self.decoders)]
        predicted = torch.stack(by_domain, dim=1).flatten(0, 1)  # (B, M, 3 * patch * patch)
        # Step 4 (Eq. 5): compare with the masked patches of x, the image before mixing.
        return F.mse_loss(predicted.float(), self.target(x, masked), reduction="none").mean(dim=(1, 2))

    def loss(self, batch: Batch) -> Tensor:
        return self.image_losses(batch).mean()
