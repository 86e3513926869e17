"""CycleMAE: Yang et al., "Cycle-consistent Masked AutoEncoder for Unsupervised Domain Generalization",
ICLR 2023.

Reconstructed: we found no code and could read only the abstract. It says that a masked image
is decoded into another domain and from there back into the original, and that a contrastive
loss keeps the decoders' domains apart. Our choices:

- each decoder also reconstructs its own domain's images, which is what gives it a style;
- an image goes to one other domain, drawn anew at each step, and its style is not mixed first;
- the way back sees only patches that the other decoder drew, and sends no gradient into them.
  With one, our small ViT's features used fewer directions and scored lower;
- the contrast is NT-Xent on the decoders' mean features, within each group of one image per
  domain: two images through one decoder are a pair;
- weights of 1 and 0.1, and DiMAE's masking, decoders and optimizer.
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.config.schema import NonNegative, Positive
from udg_bench.errors import UserError
from udg_bench.methods.base import Batch
from udg_bench.methods.mae import MAE, AutoencoderConfig
from udg_bench.nn.contrastive import paired_info_nce
from udg_bench.nn.decoder import Decoder
from udg_bench.nn.patches import unpatchify


@dataclass(frozen=True)
class CycleMAEConfig(AutoencoderConfig):
    normalize_patches: bool = False
    cycle_weight: NonNegative = 1.0
    contrast_weight: NonNegative = 0.1
    temperature: Positive = 0.2


class CycleMAE(MAE):
    Config = CycleMAEConfig
    config: CycleMAEConfig

    def build_decoders(self) -> None:
        if self.config.normalize_patches:
            raise UserError("method.normalize_patches must be false: the decoders' output is read as an image again.")
        if 2 * self.n_visible > self.encoder.grid**2:
            raise UserError("method.mask_ratio must be at least 0.5: the way back sees only patches that were masked.")
        self.decoders = nn.ModuleList(self.new_decoder() for _ in range(self.run.n_domains))

    def decode(self, tokens: Tensor, visible: Tensor, masked: Tensor, shift: int = 0) -> tuple[Tensor, Tensor]:
        """Decode domain j with decoder j + shift, to pixels (B, M, P) and mean features (B / n, n, width)."""
        n, pixels, means = len(self.decoders), [], []
        for j in range(n):
            decoder = cast(Decoder, self.decoders[(j + shift) % n])
            features = decoder.features(tokens[j::n], visible[j::n], masked[j::n])
            pixels.append(decoder.head(features))
            means.append(features.mean(dim=1))
        return torch.stack(pixels, dim=1).flatten(0, 1).float(), torch.stack(means, dim=1)

    def loss(self, batch: Batch) -> Tensor:
        (x,), config, encoder = batch.views, self.config, self.encoder
        shift = int(batch.draws.generator().integers(1, self.run.n_domains))
        visible, masked = self.mask(batch)
        z = self.encode(batch)
        restored, own_style = self.decode(z, visible, masked)
        converted, other_style = self.decode(z, visible, masked, shift)
        # The way back. Masked patches are in random order, so the first of them are a random choice.
        seen, rest = masked[:, : self.n_visible], torch.cat([masked[:, self.n_visible :], visible], dim=1)
        canvas = converted.new_zeros(len(x), encoder.grid**2, converted.shape[2])
        canvas = canvas.scatter(1, masked[..., None].expand_as(converted), converted.detach())
        y = unpatchify(canvas, encoder.patch_size) * encoder.std + encoder.mean
        returned, _ = self.decode(encoder.encode_visible(y, seen), seen, rest)
        # After the roll, place j of both holds an output of decoder j.
        contrast = paired_info_nce(own_style, other_style.roll(shift, dims=1), config.temperature)
        return (
            F.mse_loss(restored, self.target(x, masked))
            + config.cycle_weight * F.mse_loss(returned, self.target(x, rest))
            + config.contrast_weight * contrast
        )
