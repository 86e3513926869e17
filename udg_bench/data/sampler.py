"""Data order and random draws as pure functions of the seed and the step.

Nothing here carries state from step to step or touches a global generator, so one seed gives
every method the same images in the same order.

Moving small tensors to a device without making the host wait for it.
"""

import copy
import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from udg_bench.data.pixels import CHUNK, ImageRows, Pixels


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from ordinary memory would first wait for all that the GPU has queued."""
    if device.type == "cuda" and not tensor.is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


_ORDER, _DRAWS = 0, 1  # separate random streams


@lru_cache(maxsize=64)
def _permutation(size: int, seed: int, stream: int, lap: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, _ORDER, stream, lap]).permutation(size)


def shuffled_rows(size: int, count: int, step: int, seed: int, stream: int = 0) -> NDArray[np.int64]:
    """The `count` rows of one step, from an endless chain of shuffles of `range(size)`."""
    first_lap, offset = divmod(step * count, size)
    pieces, left, lap = [], count, first_lap
    while left:
        pieces.append(_permutation(size, seed, stream, lap)[offset : offset + left])
        left, lap, offset = left - len(pieces[-1]), lap + 1, 0
    return np.concatenate(pieces)


class Draws:
    """One step's random numbers. Row `i` of each draw belongs to position `first + i` of the global batch."""

    def __init__(self, seed: int, step: int, batch_size: int, first: int = 0) -> None:
        self._key, self._calls = [seed, _DRAWS, step], itertools.count(1)
        self._rows = slice(first, first + batch_size)
        self._shared = False

    def shared(self) -> "Draws":
        """The same stream, giving every position the numbers of the first."""
        twin = copy.copy(self)
        twin._shared = True
        return twin

    def generator(self) -> np.random.Generator:
        """For one draw that belongs to the whole batch."""
        return np.random.default_rng([*self._key, next(self._calls)])

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        """(batch, *shape) float32 on the CPU."""
        numbers = self.generator().random((self._rows.stop, *shape), dtype=np.float32)
        if self._shared:
            numbers[:] = numbers[0]
        return low + (high - low) * torch.from_numpy(numbers[self._rows])


class Sources:
    """All that pretraining can see: the source domains' train and unlabelled images, without labels."""

    def __init__(self, pixels: Sequence[Pixels | ImageRows]) -> None:
        self._pixels = tuple(pixels)
        self._resident: list[Tensor] = []

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Images in each domain. A domain's id is its position here."""
        return tuple(map(len, self._pixels))

    def images(self, domain: int, rows: Sequence[int] | NDArray[np.int64]) -> Tensor:
        """(len(rows), 3, S, S) uint8."""
        return torch.from_numpy(np.array(self._pixels[domain][np.asarray(rows)]))

    def balanced_rows(self, per_domain: int, step: int, seed: int) -> NDArray[np.int64]:
        """(per_domain, n_domains): which images of each domain one step takes."""
        return np.stack([shuffled_rows(n, per_domain, step, seed, d) for d, n in enumerate(self.sizes)], axis=1)

    def interleaved(self, rows: NDArray[np.int64]) -> Tensor:
        """The images of some `balanced_rows`, uint8. Position `i` holds an image of domain `i % n_domains`."""
        if self._resident:
            places = send(torch.from_numpy(rows), self._resident[0].device)
            drawn = [images.index_select(0, places[:, domain]) for domain, images in enumerate(self._resident)]
        else:
            drawn = [self.images(domain, own) for domain, own in enumerate(rows.T)]
        return torch.stack(drawn, dim=1).flatten(0, 1)

    def keep_on(self, device: torch.device) -> None:
        """Copy every image to a GPU once, so that batches are drawn there."""
        shape = self.images(0, [0]).shape[1:]
        self._resident = [torch.empty(size, *shape, dtype=torch.uint8, device=device) for size in self.sizes]
        for domain, images in enumerate(self._resident):
            for start in range(0, len(images), CHUNK):
                images[start : start + CHUNK] = self.images(domain, range(start, min(start + CHUNK, len(images))))

    def balanced(self, per_domain: int, step: int, seed: int) -> Tensor:
        """One step's images."""
        return self.interleaved(self.balanced_rows(per_domain, step, seed))
