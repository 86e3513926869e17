"""DisMAE: Zhang, Wang, Wang and Chua, "Disentangling Masked Autoencoders for Unsupervised Domain
Generalization", ECCV 2024. Checked against the authors' code.

The semantic encoder is the one that is scored. Departures: the decoder has no final sigmoid,
which could not reach standardized pixels; the swap's error covers masked patches only; the
domain classifier reads the backbone's pooled features, and trains at every step rather than in
epochs of its own; views are MAE's crops; and the learning rate follows a cosine, where the
authors' is constant (`--set optimizer.schedule=constant`).
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from udg_bench.config.schema import Count, Depth, NonNegative, OpenUnitInterval, Positive
from udg_bench.config.settings import Optimizer
from udg_bench.methods.base import Batch
from udg_bench.methods.mae import MAE, AutoencoderConfig
from udg_bench.nn.decoder import transformer, xavier_init
from udg_bench.nn.information import mlp
from udg_bench.nn.patches import count_visible, random_mask


@dataclass(frozen=True)
class DisMAEConfig(AutoencoderConfig):
    mask_ratio: OpenUnitInterval = 0.8
    decoder_depth: Depth = 1
    decoder_heads: Count = 8
    normalize_patches: bool = False
    variation_depth: Depth = 6
    variation_mask_ratio: OpenUnitInterval = 0.7
    swap_weight: NonNegative = 1e-3
    temperature: Positive = 0.4
    margin: NonNegative = 8e-3  # a squared error below this counts as none
    min_confidence: OpenUnitInterval = 0.15  # bounds the weight of an image whose semantics already hide its domain


class DisMAE(MAE):
    Config = DisMAEConfig
    config: DisMAEConfig
    takes_stored_decoder = False  # its decoder is one block by design, and also reads the variation token

    def build(self) -> None:
        super().build()
        config, width = self.config, self.encoder.width
        self.n_varied = count_visible(self.encoder.grid**2, config.variation_mask_ratio, "variation_mask_ratio")
        heads = self.encoder.backbone.blocks[0].attn.num_heads
        self.variation_encoder = transformer(width, config.variation_depth, heads).apply(xavier_init)
        self.domain_classifier = mlp(width, 3 * width, self.run.n_domains)

    def own_optimizers(self) -> dict[str, Optimizer]:
        return {"domain_classifier": Optimizer("sgd", lr=5e-4, momentum=0.99, warmup=0.0, schedule="constant")}

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        batch.extras["varied"], _ = random_mask(batch.rand(self.encoder.grid**2), self.n_varied)

    def encode(self, batch: Batch) -> Tensor:
        """Return the variation token, then the semantic tokens. Both encoders share the embedding and final norm."""
        tokens = self.variation_encoder(self.encoder.embed_visible(batch.views[0], batch.extras["varied"]))
        return torch.cat([self.encoder.final_norm(tokens[:, :1]), super().encode(batch)], dim=1)

    def loss(self, batch: Batch) -> Tensor:
        (images,), config, n = batch.views, self.config, self.run.n_domains
        visible, masked = self.mask(batch)
        tokens, target = self.encode(batch), self.target(images, masked)
        variation, semantics = tokens[:, :1], tokens[:, 1:]
        predicted = self.decoder(tokens, visible, masked)
        domain_logits = self.domain_classifier(self.encoder.backbone.pool(semantics.detach())).float()

        def anchors(rows: Tensor) -> Tensor:
            """Replace each row by that of its domain's anchor, the domain's first image in the global batch."""
            return batch.gather(rows[:n])[:n].repeat(len(rows) // n, *[1] * (rows.ndim - 1))

        # Decode each anchor with the variation of every image of its domain. Its own must fit best.
        swapped = self.decoder(torch.cat([variation, anchors(semantics)], dim=1), anchors(visible), anchors(masked))
        errors = ((swapped.float() - anchors(target)).square() - config.margin).relu().mean(dim=(1, 2))  # (B,)
        fit = (-batch.gather(errors).view(-1, n) / config.temperature).log_softmax(dim=0)[0]  # (n_domains,)
        confidence = anchors(domain_logits.detach())[:n].softmax(dim=1).diagonal().clamp(min=config.min_confidence)
        return (
            F.mse_loss(predicted.float(), target)
            - config.swap_weight * (fit / confidence).sum()
            + F.cross_entropy(domain_logits, batch.domains)
        )
