"""A linear probe: logistic regression on standardised frozen features."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from udg_bench.config.schema import Positive
from udg_bench.errors import DivergedError
from udg_bench.evaluation.base import Classes, Evaluator
from udg_bench.evaluation.evaluators._softmax_regression import Matrix, solve
from udg_bench.evaluation.features import Features

if TYPE_CHECKING:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import Pipeline

_MAX_ITERATIONS, _TOLERANCE = 500, 1e-7
_ACCEPTED_GRADIENT = 1e-5  # rounding can stop a solver a little short of its tolerance
_MANY_CLASSES = 32


def fit_logistic(features: Features, labels: Classes, c: float) -> "Pipeline":
    """Multinomial logistic regression on standardised features, solved to convergence."""
    # scikit-learn takes seconds to import, and a run that is all cached does not need it.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    classes, numbers = np.unique(labels, return_inverse=True)
    # With two classes scikit-learn fits one weight vector, whose penalty is twice that of the multinomial's two.
    c = 2 * c if len(classes) == 2 else c
    scaler = StandardScaler()
    model = LogisticRegression(C=c, solver="newton-cg", tol=_TOLERANCE, max_iter=_MAX_ITERATIONS)
    standardised = scaler.fit_transform(features.astype(np.float64))
    if len(classes) >= _MANY_CLASSES:
        weights = solve(standardised, numbers, c, _TOLERANCE, _MAX_ITERATIONS)
        model.classes_, model.coef_, model.intercept_ = classes, weights[:, :-1], weights[:, -1]
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", message=".*[Ll]ine [Ss]earch.*")
            model.fit(standardised, labels)
    if not _largest_gradient(model, standardised, numbers) <= _ACCEPTED_GRADIENT:
        raise DivergedError("the linear probe did not converge; lower linear.c")
    return make_pipeline(scaler, model)


def _largest_gradient(model: "LogisticRegression", features: Matrix, numbers: Classes) -> float:
    """Of the objective, for each image. It is zero at the optimum, whatever made the solver stop."""
    errors = model.predict_proba(features)
    errors[np.arange(len(numbers)), numbers] -= 1
    errors = errors[:, -len(model.coef_) :]  # of two classes, only the second has weights
    of_weights = errors.T @ features + model.coef_ / model.C
    of_intercepts = errors.sum(axis=0)
    return float(max(np.abs(of_weights).max(), np.abs(of_intercepts).max()) / len(features))


class LinearProbe(Evaluator):
    @dataclass(frozen=True)
    class Config:
        c: Positive = 0.1  # inverse strength of the L2 penalty, as in scikit-learn

    @classmethod
    def version_for(cls, n_classes: int) -> int:
        """The solver for many classes is one version ahead. Its first could stop far from the optimum."""
        return cls.version + 1 if n_classes >= _MANY_CLASSES else cls.version

    def fit(self, inputs: Features, labels: Classes) -> None:
        self._model = fit_logistic(inputs, labels, self.config.c)

    def predict(self, inputs: Features) -> Classes:
        return np.asarray(self._model.predict(inputs.astype(np.float64)))


EVALUATOR = LinearProbe
