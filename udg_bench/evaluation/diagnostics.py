"""What frozen features say about an encoder, without class labels.

A kNN score on source images during pretraining, for watching only. It changes no weight and chooses nothing.
"""

from collections.abc import Sequence

import numpy as np
import torch

from udg_bench.data.augment import whole
from udg_bench.data.pixels import PixelCache
from udg_bench.data.subsets import Subset
from udg_bench.evaluation.evaluators.knn import KNN
from udg_bench.evaluation.evaluators.linear import fit_logistic
from udg_bench.evaluation.features import Features
from udg_bench.nn.encoder import Encoder

MOST_IMAGES = 1500
_KNN_HELD_OUT = 3  # one image in this many
_NEIGHBOURS = 20
_AT_ONCE = 64


class OnlineKNN:
    """Of the labelled images among those that pretraining sees anyway, two thirds vote on the rest."""

    def __init__(self, images: Subset, pixels: PixelCache, decoded_size: int) -> None:
        labelled = [sample for sample in images if sample.label]
        chosen = images.only(set(labelled[:: max(1, -(-len(labelled) // MOST_IMAGES))]))  # content order is random
        classes, self._labels = np.unique([sample.label for sample in chosen], return_inverse=True)
        self.is_possible, self._n_classes = len(classes) > 1 and len(chosen) >= _KNN_HELD_OUT, len(classes)
        self._images = pixels.rows(chosen, decoded_size) if self.is_possible else None

    def accuracy(self, encoder: Encoder) -> float:
        assert self._images
        batches = (self._images[start : start + _AT_ONCE] for start in range(0, len(self._images), _AT_ONCE))
        images = (whole(torch.from_numpy(batch).to(encoder.mean.device) / 255, encoder.image_size) for batch in batches)
        features = np.nan_to_num(torch.cat([encoder.embed(batch) for batch in images]).cpu().numpy())
        asked = np.arange(len(features)) % _KNN_HELD_OUT == 0
        knn = KNN(KNN.Config(k=_NEIGHBOURS), self._n_classes)
        knn.fit(features[~asked], self._labels[~asked])
        return 100 * float(np.mean(knn.predict(features[asked]) == self._labels[asked]))


_PER_DOMAIN = 1000
_HELD_OUT = 5  # one image in this many
_C = 0.1


def effective_rank(features: Features) -> float:
    """How many directions the centred features use (Roy and Vetterli, 2007); 0 if they are constant.

    It is the exponential of the entropy of the singular values, scaled to sum to one.
    """
    values = np.linalg.svd(features - features.mean(axis=0, dtype=np.float64), compute_uv=False)
    shares = values[values > 1e-6 * np.linalg.norm(features)]  # below this is float32 rounding
    if not len(shares):
        return 0.0
    shares /= shares.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))


def domain_accuracy(by_domain: Sequence[Features]) -> float | None:
    """How well a linear probe tells the domains apart, in per cent, on images that it was not fitted on.

    Every domain gives the same number of images, so invariant features score 100 / n_domains.
    """
    count = min(_PER_DOMAIN, *map(len, by_domain))
    if len(by_domain) < 2 or count < _HELD_OUT:
        return None
    features = np.concatenate([part[np.linspace(0, len(part) - 1, count).round().astype(int)] for part in by_domain])
    domains = np.repeat(np.arange(len(by_domain)), count)
    held_out = np.tile(np.arange(count) % _HELD_OUT == 0, len(by_domain))
    probe = fit_logistic(features[~held_out], domains[~held_out], _C)
    return float(100 * (probe.predict(features[held_out].astype(np.float64)) == domains[held_out]).mean())
