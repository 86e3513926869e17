"""k nearest neighbours among the labelled images; by default the single nearest by cosine.

Neighbours vote with the weight exp(similarity / temperature), as in Wu et al., CVPR 2018.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from udg_bench.config.schema import Count, Positive
from udg_bench.evaluation.base import Classes, Evaluator
from udg_bench.evaluation.features import Features

Metric = Literal["cosine", "correlation"]
Matrix = NDArray[np.float64]
_PAIRS_AT_ONCE = 1 << 23


def nearest(queries: Features, known: Features, k: int, metric: Metric) -> Iterator[tuple[Matrix, Classes]]:
    """For chunks of the queries, the similarities and the rows (B, k) of their neighbours, nearest first.

    Of equally near images the earlier one comes first.
    """
    from sklearn.preprocessing import normalize  # slow to import

    def unit(features: Features) -> Matrix:
        centre = features.mean(axis=1, keepdims=True, dtype=np.float64) if metric == "correlation" else 0.0
        return np.asarray(normalize(features.astype(np.float64) - centre))

    gallery, chunk = unit(known).T, max(1, _PAIRS_AT_ONCE // len(known))
    for start in range(0, len(queries), chunk):
        similarity = unit(queries[start : start + chunk]) @ gallery
        rows = similarity.argmax(1, keepdims=True) if k == 1 else np.argsort(-similarity, 1, "stable")[:, :k]
        yield np.take_along_axis(similarity, rows, 1), rows


class KNN(Evaluator):
    @dataclass(frozen=True)
    class Config:
        k: Count = 1  # with fewer labels than this, all of them vote
        temperature: Positive = 0.07
        metric: Metric = "cosine"

    def fit(self, inputs: Features, labels: Classes) -> None:
        self._known, self._labels = inputs, labels

    def predict(self, inputs: Features) -> Classes:
        chosen = []
        for similarity, rows in nearest(inputs, self._known, self.config.k, self.config.metric):
            weights = np.exp((similarity - similarity[:, :1]) / self.config.temperature)
            votes = np.zeros((len(rows), self.n_classes))
            np.add.at(votes, (np.arange(len(rows))[:, None], self._labels[rows]), weights)
            chosen.append(votes.argmax(axis=1))
        return np.concatenate(chosen)


EVALUATOR = KNN
