"""Retrieval: each target image queries the labeled source images; precision at 1, 5 and 15.

Precision at k is the fraction of the k nearest neighbors in the query's class, averaged over the queries.
The accuracy is precision at 1.
"""

from dataclasses import dataclass

import numpy as np

from udg_bench.evaluation.base import Classes, Evaluator
from udg_bench.evaluation.evaluators.knn import Metric, nearest
from udg_bench.evaluation.features import Features

RANKS = (1, 5, 15)


class Retrieval(Evaluator):
    @dataclass(frozen=True)
    class Config:
        metric: Metric = "cosine"

    def fit(self, inputs: Features, labels: Classes) -> None:
        self._gallery, self._labels = inputs, labels

    def _retrieved(self, queries: Features, k: int) -> Classes:
        """Return the classes (N, k) of each query's nearest neighbors."""
        return np.concatenate(
            [self._labels[rows] for _, rows in nearest(queries, self._gallery, k, self.config.metric)]
        )

    def predict(self, inputs: Features) -> Classes:
        return self._retrieved(inputs, 1)[:, 0]

    def metrics(self, inputs: Features, labels: Classes) -> dict[str, float]:
        """Return the precision at each k that does not exceed the size of the gallery."""
        right = self._retrieved(inputs, max(RANKS)) == labels[:, None]
        return {f"precision_at_{k}": 100 * float(right[:, :k].mean()) for k in RANKS if k <= len(self._labels)}


EVALUATOR = Retrieval
