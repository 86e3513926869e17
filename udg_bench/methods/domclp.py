"""DomCLP: Lee, Kim and Lee, "DomCLP: Domain-wise Contrastive Learning with Prototype Mixup for
Unsupervised Domain Generalization", AAAI 2025. Checked against the authors' code.

As in that code, an image's similarity to itself stays in the contrastive term's denominator.
Departures: batches are balanced across domains, clustering sees whole images rather than
center crops, RandAugment follows the grey conversion, and the learning rate's cosine starts at
once rather than after 100 of 1000 epochs. The learning rate grows with the batch, so on a ResNet
at `paper` it is three times the authors' 3e-4, which `--set optimizer.lr_batch=0` gives. The
backbone is scored; `--set method.scored=projection` scores the projection, as the authors do.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.config.schema import Count, NonNegative, OpenUnitInterval, Positive, Width
from udg_bench.data.augment import View
from udg_bench.data.sampler import Sources
from udg_bench.errors import UserError
from udg_bench.methods.base import Batch, LoopMethod
from udg_bench.methods.views import moco_views
from udg_bench.nn.contrastive import Prototypes, paired_info_nce, unit
from udg_bench.nn.information import mlp


@dataclass(frozen=True)
class DomCLPConfig:
    hidden_width: Width | None = None  # the encoder's width, unless set
    output_width: Width = 128
    temperature: Positive = 0.07
    self_in_denominator: bool = True
    clusters: tuple[Count, ...] = (7, 14, 28)  # in each domain; a clustering for each
    prototype_temperature: Positive = 0.2  # the mean over a domain's clusters
    cluster_every: Positive = 1.0  # epochs
    mixup_beta: Positive = 4.0
    min_crop: OpenUnitInterval = 0.2
    colour: NonNegative = 1.0
    rand_augment: Annotated[int, Field(ge=0, le=16)] = 5
    # The backbone, unless set. An unset value keeps a record in the row of those that lack this key.
    scored: Literal["backbone", "projection"] | None = None


class DomCLP(LoopMethod):
    Config = DomCLPConfig
    config: DomCLPConfig

    def build(self) -> None:
        config, sizes, width = self.config, self.run.domain_sizes, self.encoder.width
        if not config.clusters:
            raise UserError("method.clusters needs at least one number.")
        if min(sizes) < max(config.clusters):
            raise UserError(
                f"it looks for {max(config.clusters)} clusters in each source domain, and the smallest has "
                f"{min(sizes)} images. Ask for fewer, such as with --set 'method.clusters=[{min(sizes)}]'."
            )
        self.projector = mlp(width, config.hidden_width or width, config.output_width)
        self.prototypes = nn.ModuleList(Prototypes(sizes, count, config.output_width) for count in config.clusters)
        if config.scored == "projection":  # a copy, so that the projector still trains as a head
            self.encoder.end_with(copy.deepcopy(self.projector).requires_grad_(False))

    def views(self) -> Sequence[View]:
        config = self.config
        return [
            replace(v, blur=0, rand_augment=config.rand_augment) for v in moco_views(config.min_crop, config.colour)
        ]

    def project(self, images: Tensor) -> Tensor:
        return unit(self.projector(self.encoder.pooled(images)))

    def before_step(self, sources: Sources, step: int) -> None:
        if step % max(1, round(self.config.cluster_every * self.run.n_images / self.run.batch_size)) == 0:
            for domain in range(self.run.n_domains):
                embeddings = self.map_images(self.project, sources, domain)
                for prototypes in cast(Sequence[Prototypes], self.prototypes):
                    prototypes.fit(domain, embeddings, self.config.prototype_temperature, self.run.seed)

    def prepare(self, batch: Batch) -> None:
        """Mix the first view with that of a random partner, with one weight for the whole batch."""
        beta = self.config.mixup_beta
        weight = batch.draws.generator().beta(beta, beta)
        weight, partners = max(weight, 1 - weight), batch.own(batch.gather(batch.rand()).argsort())
        batch.views.append(weight * batch.views[0] + (1 - weight) * batch.gather(batch.views[0])[partners])
        batch.extras |= {"partners": partners, "weight": torch.full_like(partners, weight, dtype=torch.float32)}

    def loss(self, batch: Batch) -> Tensor:
        config, weight = self.config, batch.extras["weight"][:, None]
        z1, z2, mixed = self.project(torch.cat(batch.views)).chunk(3)  # (B, output) each
        # Domain-wise contrast: each domain's images are a set of their own, (n_domains, per domain, output).
        first, second = (batch.gather(z).unflatten(0, (-1, self.run.n_domains)).transpose(0, 1) for z in (z1, z2))
        contrast = paired_info_nce(first, second, config.temperature, config.self_in_denominator)
        terms = []
        for prototypes in cast(Sequence[Prototypes], self.prototypes):
            cluster = prototypes.assignments[batch.domains, batch.rows]
            own = prototypes.centres[batch.domains, cluster]
            target = weight * own + (1 - weight) * batch.gather(own)[batch.extras["partners"]]
            pull = (mixed * unit(target)).sum(dim=1).mean()
            terms.append(F.cross_entropy(prototypes.logits(z1, batch.domains), cluster) - pull)
        return contrast + torch.stack(terms).mean()

    def after_step(self, progress: float) -> None:
        if self.config.scored == "projection":
            self.encoder.backbone.scored_projection.load_state_dict(self.projector.state_dict())
