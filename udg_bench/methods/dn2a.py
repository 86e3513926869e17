"""DN²A: Liu et al., "Promoting Semantic Connectivity: Dual Nearest Neighbors Contrastive Learning for
Unsupervised Domain Generalization", CVPR 2023.

Reconstructed: we found no code and could read only the abstract. It says that strong augmentation
weakens the links within a domain, and that trustworthy nearest neighbors, from other domains and
from an image's own, link the images of a class. The rest is as we recall it, or our choice:

- SimCLR's loss, on views with five RandAugment operations; the head and optimizer are DomCLP's;
- after a tenth of the run, a trusted neighbor of the first view must also pick the second, as in NNCLR;
- neighbors come from a queue of each domain's first views, and pass the tests in `cross_domain`
  and `in_domain` with k = 3. One that fails adds nothing to the loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.config.schema import Count, NonNegative, OpenUnitInterval, Positive, UnitInterval, Width
from udg_bench.data.augment import View
from udg_bench.methods.base import Batch, LoopMethod
from udg_bench.methods.views import moco_views
from udg_bench.nn.clock import Clock
from udg_bench.nn.contrastive import Held, Queue, cosines, paired_info_nce
from udg_bench.nn.information import mlp


@dataclass(frozen=True)
class DN2AConfig:
    hidden_width: Width | None = None  # the encoder's width, unless set
    output_width: Width = 128
    temperature: Positive = 0.07
    support: Count = 8192  # earlier projections of each domain; at most as many as it has images
    k: Count = 3
    neighbours_from: UnitInterval = 0.1  # fraction of the steps
    neighbour_weight: NonNegative = 1.0
    min_crop: OpenUnitInterval = 0.2
    colour: NonNegative = 1.0
    rand_augment: Annotated[int, Field(ge=0, le=16)] = 5


def similarities(queries: Tensor, keys: Tensor, allowed: Tensor) -> Tensor:
    return cosines(queries, keys).masked_fill(~allowed, -torch.inf)


def in_top(k: int, similarity: Tensor, candidates: Tensor) -> Tensor:
    """Return whether each row's candidate is unmasked and among the row's k most similar (B,)."""
    own = similarity.gather(1, candidates[:, None])
    return own[:, 0].isfinite() & ((similarity > own).sum(dim=1) < k)


class DN2A(LoopMethod):
    Config = DN2AConfig
    config: DN2AConfig

    def build(self) -> None:
        config, width = self.config, self.encoder.width
        self.projector = mlp(width, config.hidden_width or width, config.output_width)
        sizes = self.details["support"] = [min(config.support, size) for size in self.run.domain_sizes]
        self.queues = nn.ModuleList(Queue(size, config.output_width, owned=True) for size in sizes)
        self.clock, self.new_keys, self.new_owners = Clock(self.run.steps), Held(), Held()

    def views(self) -> Sequence[View]:
        views = moco_views(self.config.min_crop, self.config.colour)
        return [replace(view, blur=0, rand_augment=self.config.rand_augment) for view in views]

    def support(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the support set: keys (N, output), their domains, and their image indices (-1 if empty)."""
        queues = cast(list[Queue], self.queues)
        owners = [cast(Tensor, queue.owners) for queue in queues]
        domains = torch.cat([torch.full_like(rows, d) for d, rows in enumerate(owners)])
        return torch.cat([queue.keys for queue in queues]), domains, torch.cat(owners)

    def cross_domain(self, z: Tensor, domains: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Find each image's nearest key in another domain, and whether it passes either consistency test."""
        (keys, key_domains, owners), k = self.support(), self.config.k
        across = similarities(z, keys, (domains[:, None] != key_domains) & (owners >= 0))  # (B, N)
        found = across.argmax(dim=1)
        # The image's nearest neighbor within its own domain's batch has that key among its k nearest too.
        mate = similarities(z, z, (domains[:, None] == domains) & (rows[:, None] != rows))
        first = in_top(k, across[mate.argmax(dim=1)], found) & mate.amax(dim=1).isfinite()
        # Or that key's nearest neighbor within its own domain is among the image's k nearest.
        beside = (key_domains[found, None] == key_domains) & (owners[found, None] != owners) & (owners >= 0)
        second = in_top(k, across, similarities(keys[found], keys, beside).argmax(dim=1)) & beside.any(dim=1)
        return keys[found], first | second

    def in_domain(self, z: Tensor, domains: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Find the nearest key of another image in the same domain, and whether the match is cycle-consistent."""
        keys, key_domains, owners = self.support()
        allowed = (domains[:, None] == key_domains) & (rows[:, None] != owners) & (owners >= 0)
        found = keys[similarities(z, keys, allowed).argmax(dim=1)]
        back = similarities(found, z, domains[:, None] == domains)  # (B, B)
        return found, in_top(self.config.k, back, torch.arange(len(z), device=z.device)) & allowed.any(dim=1)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        z1, z2 = self.projector(self.encoder(torch.cat(batch.views))).float().chunk(2)  # (B, output) each
        self.new_keys.add(z1)
        self.new_owners.add(batch.rows)
        z1, z2, domains, rows = map(batch.gather, (z1, z2, batch.domains, batch.rows))
        terms = {"contrast": paired_info_nce(z1[None], z2[None], config.temperature)}
        weight = config.neighbour_weight * self.clock.reached(config.neighbours_from)
        own = torch.arange(len(z2), device=z2.device)
        for name, search in (("cross_domain", self.cross_domain), ("in_domain", self.in_domain)):
            neighbors, trusted = search(z1.detach(), domains, rows)
            losses = F.cross_entropy(cosines(neighbors, z2) / config.temperature, own, reduction="none")
            terms[name] = weight * (trusted * losses).mean()
        return terms

    def after_step(self, progress: float) -> None:
        keys, owners = (self.run.group.gather(held.take()) for held in (self.new_keys, self.new_owners))
        n = self.run.n_domains
        for d, queue in enumerate(cast(list[Queue], self.queues)):
            queue.push(keys[d::n], owners[d::n])
        self.clock.tick()
