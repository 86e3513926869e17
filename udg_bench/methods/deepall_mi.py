"""DeepAll+MI: Feng, Xu and Tao, "Self-Supervised Representation Learning From Multi-Domain Data", ICCV 2019.

A pretext task on the pooled domains, with two constraints: features should say little about
the domain, and much about the image within each domain.

Reconstructed: we found no code and could read only the abstract. Our choices are a domain
classifier behind gradient reversal, Deep InfoMax's Jensen-Shannon bound with a small
convolutional critic, weights of 0.1 for both, and the optimizer.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from udg_bench.config.schema import NonNegative, OpenUnitInterval, Width
from udg_bench.data.augment import View
from udg_bench.methods.base import Batch, LoopMethod
from udg_bench.nn.information import InformationConstraints


@dataclass(frozen=True)
class DeepAllConfig:
    domain_weight: NonNegative = 0.1
    information_weight: NonNegative = 0.1
    hidden_width: Width = 512
    min_crop: OpenUnitInterval = 0.7


class DeepAllMI(LoopMethod):
    config: DeepAllConfig

    def build(self) -> None:
        self.constraints = InformationConstraints(self.encoder.width, self.config.hidden_width, self.run.n_domains)

    def views(self) -> Sequence[View]:
        return [View(min_crop=self.config.min_crop)]

    def penalty(self, images: Tensor, features: Tensor, batch: Batch) -> Tensor:
        """Compute the two mutual-information terms that are added to the pretext loss."""
        domain_loss = self.constraints.domain_loss(features, batch.domains)
        summary = self.constraints.image_summary(images)
        other = batch.own(batch.gather(summary).roll(self.run.n_domains, dims=0))  # another image of the same domain
        information = self.constraints.information(summary, other, features)
        return self.config.domain_weight * domain_loss - self.config.information_weight * information
