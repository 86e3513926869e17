"""Stores of negatives for contrastive losses."""

import torch
from torch import Tensor, nn

from udg_bench.nn.contrastive import unit


class Queue(nn.Module):
    """The latest `size` keys, at unit length. It starts with random ones."""

    keys: Tensor
    position: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", unit(torch.randn(size, width)))
        self.register_buffer("position", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def push(self, keys: Tensor) -> None:
        size = len(self.keys)
        keys = keys[-size:]
        self.keys.index_copy_(0, (self.position + torch.arange(len(keys), device=keys.device)) % size, unit(keys))
        self.position.add_(len(keys)).remainder_(size)


def ascend(loss: Tensor) -> Tensor:
    """Zero, with the gradient of `-loss`. Added to another loss, one backward pass serves both players."""
    return loss.detach() - loss
