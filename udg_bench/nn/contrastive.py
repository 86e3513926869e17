"""InfoNCE, as pure functions of unnormalised embeddings. They compute in float32."""

import torch
from torch import Tensor
from torch.nn import functional as F


def unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1)


def cosines(queries: Tensor, keys: Tensor) -> Tensor:
    """(B, D) and (K, D) to (B, K). At a temperature of 0.02, bf16 would blur the logits."""
    with torch.autocast(queries.device.type, enabled=False):
        return unit(queries) @ unit(keys).mT


def batch_info_nce(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """Query `i` must pick key `i`. `keys` may be longer than `queries`: the rest are negatives."""
    return F.cross_entropy(cosines(queries, keys) / temperature, torch.arange(len(queries), device=queries.device))


def positive_log_probability(queries: Tensor, keys: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    """(B,): log of the probability that each query picks its own key before any of `negatives` (K, D)."""
    positive = (unit(queries) * unit(keys)).sum(dim=1, keepdim=True)
    return (torch.cat([positive, cosines(queries, negatives)], dim=1) / temperature).log_softmax(dim=1)[:, 0]
