"""Classifiers on frozen features. Each takes labelled features and returns a predictor."""

import warnings
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from udg_bench.errors import JobError
from udg_bench.evaluation.features import Features

Classes = NDArray[np.int64]
Predictor = Callable[[Features], Classes]
_MAX_ITERATIONS = 500
_QUERIES_AT_ONCE = 1024


def fit_logistic(features: Features, labels: Classes, c: float) -> Pipeline:
    """Multinomial logistic regression on standardised features, solved to convergence."""
    # With two classes scikit-learn fits one weight vector, whose penalty is twice that of the multinomial's two.
    c = 2 * c if len(np.unique(labels)) == 2 else c
    model = make_pipeline(
        StandardScaler(), LogisticRegression(C=c, solver="newton-cg", tol=1e-7, max_iter=_MAX_ITERATIONS)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", message=".*[Ll]ine [Ss]earch.*")  # it is at the optimum, to rounding
        model.fit(features.astype(np.float64), labels)
    if model[-1].n_iter_.max() >= _MAX_ITERATIONS:
        raise JobError(f"the linear probe did not converge in {_MAX_ITERATIONS} iterations; lower linear.c")
    return model


def linear(features: Features, labels: Classes, c: float) -> Predictor:
    model = fit_logistic(features, labels, c)
    return lambda queries: np.asarray(model.predict(queries.astype(np.float64)))


def nearest_neighbour(features: Features, labels: Classes) -> Predictor:
    """1-NN by cosine."""
    known = normalize(features.astype(np.float64)).T

    def predict(queries: Features) -> Classes:
        chunks = (queries[start : start + _QUERIES_AT_ONCE] for start in range(0, len(queries), _QUERIES_AT_ONCE))
        return np.asarray(labels[np.concatenate([(chunk @ known).argmax(axis=1) for chunk in chunks])])

    return predict
