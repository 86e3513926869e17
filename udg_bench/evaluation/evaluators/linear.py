"""Linear probe: logistic regression on standardized frozen features."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from udg_bench.config.schema import Positive, UnitInterval
from udg_bench.errors import DivergedError
from udg_bench.evaluation.base import Classes, Evaluator
from udg_bench.evaluation.features import Features
from udg_bench.nn.classifier import Classifier
from udg_bench.nn.encoder import Encoder

Matrix = NDArray[np.float64]
_MIN_STD = 0.1  # chosen in results/development.md
_MAX_ITERATIONS, _MAX_CG_STEPS, _TOLERANCE = 500, 200, 1e-7
_ACCEPTED_GRADIENT = 1e-5  # rounding can stop a solver a little short of its tolerance
_MANY_CLASSES = 32


@dataclass(frozen=True)
class LinearModel:
    """A fitted logistic regression on raw features: the standardization is folded into its weights."""

    classes: Classes  # the labels seen in training
    weight: Matrix  # (classes, width)
    bias: Matrix  # (classes,)

    def logits(self, features: Features) -> Matrix:
        return features.astype(np.float64) @ self.weight.T + self.bias

    def predict(self, features: Features) -> Classes:
        return np.asarray(self.classes[self.logits(features).argmax(axis=1)])


class LinearProbe(Evaluator):
    @dataclass(frozen=True)
    class Config:
        c: Positive = 0.1  # inverse strength of the L2 penalty
        min_std: UnitInterval = _MIN_STD  # floor of the features' standard deviations, relative to their RMS

    @classmethod
    def version_for(cls, n_classes: int, varies_evenly: bool) -> int:
        """Version 2 corrects the solver for many classes. Version 3 adds `min_std`, which even features clear."""
        if not varies_evenly:
            return cls.version + 2
        return cls.version + 1 if n_classes >= _MANY_CLASSES else cls.version

    def fit(self, inputs: Features, labels: Classes) -> None:
        self.model = fit_logistic(inputs, labels, self.config.c, self.config.min_std)

    def predict(self, inputs: Features) -> Classes:
        return self.model.predict(inputs)

    def classifier(self, encoder: Encoder, class_names: Sequence[str]) -> Classifier:
        """Return the encoder and the probe as one model, for the classes that had labels."""
        model = Classifier(encoder, len(self.model.classes)).cpu()
        model.head.load_state_dict({"weight": torch.tensor(self.model.weight), "bias": torch.tensor(self.model.bias)})
        model.classes = [class_names[index] for index in self.model.classes]
        return model


def fit_logistic(features: Features, labels: Classes, c: float, min_std: float = _MIN_STD) -> LinearModel:
    """Fit multinomial logistic regression on standardized features, to convergence.

    Standard deviations are floored at `min_std` times their root mean square. Otherwise a feature that barely varies
    on the labeled images, such as a rarely active ReLU, is scaled up until it dominates on a new domain.
    """
    classes, indices = np.unique(labels, return_inverse=True)
    values = features.astype(np.float64)
    mean, std = values.mean(axis=0), values.std(axis=0)
    scale = np.maximum(std, min_std * np.sqrt(np.mean(std**2)))
    scale[scale == 0] = 1
    standardized = (values - mean) / scale

    solve = _solve_preconditioned if len(classes) >= _MANY_CLASSES else _solve_with_scikit_learn
    solution = solve(standardized, indices, c)  # (classes, width + 1), with the intercepts last
    weight, bias = solution[:, :-1], solution[:, -1]
    if not _largest_gradient(weight, bias, standardized, indices, c) <= _ACCEPTED_GRADIENT:
        raise DivergedError("the linear probe did not converge; lower linear.c")
    return LinearModel(classes, weight / scale, bias - (weight / scale) @ mean)


def _largest_gradient(weight: Matrix, bias: Matrix, features: Matrix, labels: Classes, c: float) -> float:
    """Return the largest entry of the objective's gradient, per image. It is zero at the optimum."""
    errors = torch.from_numpy(features @ weight.T + bias).softmax(dim=1).numpy()
    errors[np.arange(len(labels)), labels] -= 1
    weight_gradient, bias_gradient = errors.T @ features + weight / c, errors.sum(axis=0)
    return float(max(np.abs(weight_gradient).max(), np.abs(bias_gradient).max()) / len(features))


def _solve_with_scikit_learn(features: Matrix, labels: Classes, c: float) -> Matrix:
    # scikit-learn takes seconds to import, and a fully cached run does not need it.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    # With two classes scikit-learn fits one weight vector, whose penalty is twice that of the multinomial's two.
    is_binary = labels.max() == 1
    model = LogisticRegression(solver="newton-cg", tol=_TOLERANCE, max_iter=_MAX_ITERATIONS)
    with warnings.catch_warnings():  # the caller checks convergence
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", message=".*[Ll]ine [Ss]earch.*")
        # Sample weights of c give the objective of `C=c`, a parameter that scikit-learn 1.10 deprecates.
        model.fit(features, labels, sample_weight=np.full(len(labels), 2 * c if is_binary else c))
    solution = np.column_stack([model.coef_, model.intercept_])
    return np.vstack([-solution / 2, solution / 2]) if is_binary else solution


def _solve_preconditioned(features: Matrix, labels: Classes, c: float) -> Matrix:
    """Fit by Newton-CG with scikit-learn's stopping rule, faster than scikit-learn when there are many classes.

    The Hessian is nearly diagonal along the features' principal axes, so its diagonal is a good preconditioner.
    Search directions are computed in float32. The gradient, which determines the solution, is in float64.
    """
    x, y = torch.from_numpy(features), torch.from_numpy(labels)[:, None]
    axes = torch.block_diag(torch.linalg.eigh(x.T @ x).eigenvectors, x.new_ones(1, 1))
    x = torch.cat([x @ axes[:-1, :-1], x.new_ones(len(x), 1)], dim=1)
    rough, penalty = x.float(), torch.cat([x.new_full([x.shape[1] - 1], 1 / c), x.new_zeros(1)])
    weights = x.new_zeros(int(y.max()) + 1, x.shape[1])
    logits = x.new_zeros(len(x), len(weights))

    def objective(logits: Tensor, weights: Tensor) -> Tensor:
        return (penalty * weights.square()).sum() / 2 - logits.log_softmax(dim=1).gather(1, y).sum()

    for _ in range(_MAX_ITERATIONS):
        errors = logits.softmax(dim=1)
        p = errors.float()
        gradient = errors.scatter_add_(1, y, -x.new_ones(len(x), 1)).T @ x + penalty * weights
        largest = float((gradient @ axes.T).abs().max()) / len(x)
        if largest <= _TOLERANCE:
            break
        # Intercepts are not penalized. Without damping, a class with vanishing probability takes an unbounded step.
        damping = penalty.float()
        damping[-1] = gradient[:, -1].abs().max()
        direction = _newton_direction(rough, p, damping, gradient.float(), min(0.5, largest**0.25)).double()
        change, before, slope, length = x @ direction.T, objective(logits, weights), (gradient * direction).sum(), 1.0
        while objective(logits + length * change, weights + length * direction) > before + 1e-4 * length * slope:
            length = length / 2
            if length < 1e-8:
                return np.asarray((weights @ axes.T).numpy())
        logits, weights = logits.add_(change, alpha=length), weights + length * direction
    return np.asarray((weights @ axes.T).numpy())


def _newton_direction(x: Tensor, p: Tensor, penalty: Tensor, gradient: Tensor, accuracy: float) -> Tensor:
    """Solve for a Newton step by conjugate gradients, excluding shifts of all logits, which change no probability."""
    p = p.masked_fill(p < 1e-12, 0)  # subnormal products are slow
    diagonal = (p * (1 - p)).T @ x.square() + penalty + 1e-8

    def preconditioned(residual: Tensor) -> Tensor:
        scaled = residual / diagonal
        return scaled - scaled.sum(dim=0) / (diagonal * diagonal.reciprocal().sum(dim=0))

    solution, residual = torch.zeros_like(gradient), -gradient
    search = preconditioned(residual)
    first = size = (residual * search).sum()
    for _ in range(_MAX_CG_STEPS):
        if not size > accuracy**2 * first:
            break
        moved = (x @ search.T).mul_(p)
        curved = moved.addcmul_(p, moved.sum(dim=1, keepdim=True), value=-1).T @ x + penalty * search
        length = size / (search * curved).sum()
        solution, residual = solution + length * search, residual - length * curved
        towards = preconditioned(residual)
        size, before = (residual * towards).sum(), size
        search = towards + size / before * search
    return solution


EVALUATOR = LinearProbe
