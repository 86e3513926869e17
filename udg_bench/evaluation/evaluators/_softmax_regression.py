"""scikit-learn's multinomial logistic regression, solved faster where there are many classes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from udg_bench.evaluation.base import Classes

Matrix = NDArray[np.float64]
_MAX_CG_STEPS = 200


def solve(features: Matrix, labels: Classes, c: float, tolerance: float, max_steps: int) -> Matrix:
    """The weights (classes, width + 1) with the intercepts last. The caller checks that they are the optimum.

    It is Newton's method with conjugate gradients, as scikit-learn's `newton-cg` is, and stops by the same rule.
    Along the centred features' principal axes the Hessian is nearly diagonal, so its diagonal is a good
    preconditioner. Directions are found in float32; the gradient, which decides the answer, is in float64.
    """
    x, y = torch.from_numpy(features), torch.from_numpy(labels)[:, None]
    axes = torch.block_diag(torch.linalg.eigh(x.T @ x).eigenvectors, x.new_ones(1, 1))
    x = torch.cat([x @ axes[:-1, :-1], x.new_ones(len(x), 1)], dim=1)
    rough, penalty = x.float(), torch.cat([x.new_full([x.shape[1] - 1], 1 / c), x.new_zeros(1)])
    weights = x.new_zeros(int(y.max()) + 1, x.shape[1])
    logits = x.new_zeros(len(x), len(weights))

    def objective(logits: Tensor, weights: Tensor) -> Tensor:
        return (penalty * weights.square()).sum() / 2 - logits.log_softmax(dim=1).gather(1, y).sum()

    for _ in range(max_steps):
        errors = logits.softmax(dim=1)
        p = errors.float()
        gradient = errors.scatter_add_(1, y, -x.new_ones(len(x), 1)).T @ x + penalty * weights
        largest = float((gradient @ axes.T).abs().max()) / len(x)
        if largest <= tolerance:
            break
        # No penalty holds an intercept, so that of a class whose probability has vanished would take a boundless step.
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
    """The same shift of every class changes no probability, so the search leaves such shifts out."""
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
