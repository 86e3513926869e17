"""Data order and random draws as pure functions of the seed and the step.

Nothing here carries state from step to step or touches a global generator, so one seed gives
every method the same images in the same order.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from udg_bench.data.pixels import ImageRows, Pixels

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
    """One step's random numbers. Row `i` of each draw belongs to position `i` of the batch."""

    def __init__(self, seed: int, step: int, batch_size: int) -> None:
        self._key, self._batch_size, self._calls = [seed, _DRAWS, step], batch_size, 0

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        """(batch, *shape) float32 on the CPU."""
        self._calls += 1
        rng = np.random.default_rng([*self._key, self._calls])
        return low + (high - low) * torch.from_numpy(rng.random((self._batch_size, *shape), dtype=np.float32))


class Sources:
    """All that pretraining can see: the source domains' train and unlabelled images, without labels."""

    def __init__(self, pixels: Sequence[Pixels | ImageRows]) -> None:
        self._pixels = tuple(pixels)

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Images in each domain. A domain's id is its position here."""
        return tuple(map(len, self._pixels))

    def images(self, domain: int, rows: Sequence[int] | NDArray[np.int64]) -> Tensor:
        """(len(rows), 3, S, S) uint8."""
        return torch.from_numpy(np.array(self._pixels[domain][np.asarray(rows)]))

    def balanced(self, per_domain: int, step: int, seed: int) -> Tensor:
        """One step's images, uint8. Position `i` holds an image of domain `i % n_domains`."""
        drawn = [self.images(d, shuffled_rows(n, per_domain, step, seed, d)) for d, n in enumerate(self.sizes)]
        return torch.stack(drawn, dim=1).flatten(0, 1)
