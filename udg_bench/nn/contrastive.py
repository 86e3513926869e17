"""Parts of contrastive and Siamese methods: losses, queues, prototypes and momentum encoders.

The losses take unnormalized embeddings and compute in float32.
"""

import warnings

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.errors import DivergedError


def unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1)


def cosines(queries: Tensor, keys: Tensor) -> Tensor:
    """Return cosine similarities (B, K), in float32 because bf16 is too coarse at a temperature of 0.02."""
    with torch.autocast(queries.device.type, enabled=False):
        return unit(queries) @ unit(keys).mT


def batch_info_nce(queries: Tensor, keys: Tensor, temperature: float, first: int = 0) -> Tensor:
    """Compute InfoNCE where key `first + i` is the positive of query `i` and all other keys are negatives."""
    positives = torch.arange(first, first + len(queries), device=queries.device)
    return F.cross_entropy(cosines(queries, keys) / temperature, positives)


def nt_xent(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Compute SimCLR's loss on two views (N, D), without synchronizing the host and the device.

    The logits are in the order of lightly's `NTXentLoss`, so that both give the same bits. Call it outside autocast.
    """
    first, second, n = unit(first), unit(second), len(first)
    pairs = ((first, first), (first, second), (second, first), (second, second))
    aa, ab, ba, bb = (torch.einsum("nd,md->nm", x, y) / temperature for x, y in pairs)
    # Drop the diagonals by reshaping. A boolean mask would make the host wait for the device.
    aa, bb = (square.flatten()[1:].view(n - 1, n + 1)[:, :-1].reshape(n, n - 1) for square in (aa, bb))
    logits = torch.cat([torch.cat([ab, aa], dim=1), torch.cat([ba, bb], dim=1)])
    return F.cross_entropy(logits, torch.arange(n, device=first.device).repeat(2))


def paired_info_nce(first: Tensor, second: Tensor, temperature: float, with_self: bool = False) -> Tensor:
    """Compute NT-Xent within each of G separate sets. `first` and `second` (G, N, D) hold the positive pairs.

    `with_self` leaves a vector's similarity to itself in the denominator.
    """
    both, count = torch.cat([first, second], dim=1), first.shape[1]
    logits = cosines(both, both) / temperature  # (G, 2N, 2N)
    if not with_self:
        logits = logits.masked_fill(torch.eye(2 * count, dtype=torch.bool, device=both.device), -torch.inf)
    partner = torch.arange(2 * count, device=both.device).roll(count)
    return F.cross_entropy(logits.flatten(0, 1), partner.repeat(len(both)))


def positive_log_probability(
    queries: Tensor, keys: Tensor, negatives: Tensor, temperature: float, excluded: Tensor | None = None
) -> Tensor:
    """Return the log-softmax (B,) of each query's own key among `negatives` (K, D).

    `excluded` (B, K) masks the negatives that a query ignores.
    """
    others = cosines(queries, negatives)
    others = others if excluded is None else others.masked_fill(excluded, -torch.inf)
    positive = (unit(queries) * unit(keys)).sum(dim=1, keepdim=True)
    return (torch.cat([positive, others], dim=1) / temperature).log_softmax(dim=1)[:, 0]


class Queue(nn.Module):
    """A ring buffer of `size` normalized keys, initialized at random.

    With `owned`, it also stores the index of each key's image.
    """

    keys: Tensor
    position: Tensor
    owners: Tensor | None

    def __init__(self, size: int, width: int, owned: bool = False) -> None:
        super().__init__()
        self.register_buffer("keys", unit(torch.randn(size, width)))
        self.register_buffer("position", torch.zeros((), dtype=torch.long))
        self.register_buffer("owners", torch.full((size,), -1) if owned else None)

    @torch.no_grad()
    def push(self, keys: Tensor, owners: Tensor | None = None) -> None:
        size = len(self.keys)
        keys = keys[-size:]
        indices = (self.position + torch.arange(len(keys), device=keys.device)) % size
        self.keys.index_copy_(0, indices, unit(keys))
        if self.owners is not None and owners is not None:
            self.owners.index_copy_(0, indices, owners[-size:])
        self.position.add_(len(keys)).remainder_(size)


class Held:
    """Collects rows until the step ends, so that micro-batches do not see each other's keys."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        self._parts.append(rows.detach())

    def take(self) -> Tensor:
        parts, self._parts = self._parts, []
        return torch.cat(parts)


def ascend(loss: Tensor) -> Tensor:
    """Return zero with the gradient of `-loss`, so that one backward pass also trains an adversary."""
    return loss.detach() - loss


class LearnedPrototypes(nn.Module):
    """Maps embeddings (..., width) to their cosine similarities (..., count) with the prototypes."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, width).uniform_(-(width**-0.5), width**-0.5))

    def forward(self, embeddings: Tensor, learning: Tensor | None = None) -> Tensor:
        """The prototypes get no gradient while the scalar `learning` is false."""
        weight = self.weight if learning is None else torch.where(learning, self.weight, self.weight.detach())
        return cosines(embeddings, weight)


@torch.no_grad()
def sinkhorn(logits: Tensor, iterations: int, counted: Tensor | None = None) -> Tensor:
    """Return soft assignments (N, K), balanced by Sinkhorn-Knopp so that all prototypes are used equally.

    Only the rows in the mask `counted` (N,) affect the balance. Working in log space avoids overflow.
    """
    weights = torch.zeros_like(logits[:, :1]) if counted is None else counted[:, None].float().log()
    for _ in range(iterations):
        logits = (logits - (logits + weights).logsumexp(dim=0)).log_softmax(dim=1)
    return logits.softmax(dim=1)


def cross_view_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    """Compute the mean cross-entropy from each view's `targets` (T, B, K) to every other view's `logits` (V, B, K).

    The first T of the V views are those that gave the targets.
    """
    log_p = logits.log_softmax(dim=2)
    others = (log_p.sum(dim=0) - log_p[: len(targets)]) / (len(logits) - 1)
    return -(targets * others).sum(dim=2).mean()


class Prototypes(nn.Module):
    """K-means prototypes within each domain, with PCL's concentrations (Li et al., ICLR 2021)."""

    centres: Tensor  # (n_domains, count, width), normalized; the spelling is a key in saved checkpoints
    temperatures: Tensor  # (n_domains, count): a looser cluster has a higher one
    assignments: Tensor  # (n_domains, images of the largest domain)

    def __init__(self, domain_sizes: tuple[int, ...], count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("centres", unit(torch.randn(len(domain_sizes), count, width)))
        self.register_buffer("temperatures", torch.ones(len(domain_sizes), count))
        self.register_buffer("assignments", torch.zeros(len(domain_sizes), max(domain_sizes), dtype=torch.long))

    def fit(self, domain: int, embeddings: Tensor, mean_temperature: float, seed: int) -> None:
        from sklearn.cluster import KMeans  # slow to import
        from sklearn.exceptions import ConvergenceWarning

        points, count = unit(embeddings).cpu().double().numpy(), self.centres.shape[1]
        if not np.isfinite(points).all():
            raise DivergedError("the projections to cluster are not finite; try a lower learning rate")
        # On several threads, scikit-learn adds partial sums in the order in which they finish.
        with threadpool_limits(1, "openmp"), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # fewer distinct points than clusters
            kmeans = KMeans(count, init="random", n_init=5, max_iter=20, random_state=seed).fit(points)
        sizes = np.bincount(kmeans.labels_, minlength=count)
        distances = np.linalg.norm(points - kmeans.cluster_centers_[kmeans.labels_], axis=1)
        spread = np.bincount(kmeans.labels_, distances, count) / np.maximum(sizes, 1) / np.log(sizes + 10)
        spread = np.where(sizes > 1, spread, spread.max())
        spread = np.maximum(spread.clip(*np.percentile(spread, [10, 90])), 1e-6)
        self.centres[domain] = unit(torch.from_numpy(kmeans.cluster_centers_))
        self.temperatures[domain] = torch.from_numpy(mean_temperature * spread / spread.mean())
        self.assignments[domain, : len(points)] = torch.from_numpy(kmeans.labels_)

    def logits(self, embeddings: Tensor, domains: Tensor) -> Tensor:
        """Return logits (B, count) against the prototypes of each image's own domain."""
        return (unit(embeddings)[:, None] * self.centres[domains]).sum(dim=2) / self.temperatures[domains]
