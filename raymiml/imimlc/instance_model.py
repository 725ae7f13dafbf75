"""The instance model, which learns each instance's label from the bags' labels alone.

An instance is one of the labels or background, by a softmax. A bag has a label unless none of
its instances does: the noisy-OR.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from raymiml.imimlc.nystroem import NystroemMap
from raymiml.imimlc.ragged import RaggedBags

_MAX_ITER = 40
_CURVATURE = 0.02
_MAX_PROBABILITY = 1 - 1e-6


@dataclass(frozen=True)
class InstanceModel:
    """A softmax classifier of instances, on their similarities to a Nystroem map's landmarks.

    weights: (M + 1, K) for its K labels, with the bias last.
    """

    nystroem: NystroemMap
    weights: np.ndarray

    def probabilities(self, similarities: RaggedBags) -> RaggedBags:
        """Compute each instance's K probabilities from `nystroem.similarities`."""
        logits = similarities.values @ self.weights[:-1] + self.weights[-1]
        return similarities.with_values(_softmax_with_background(logits))


class InstanceProblem(NamedTuple):
    """The training inputs of one instance model.

    `features` are those of `precondition`, and `penalties` each one's weight in the L2 term.
    """

    features: RaggedBags
    penalties: np.ndarray
    Y: np.ndarray
    folds: np.ndarray


def precondition(features: np.ndarray, l2: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Change to coordinates in which the loss is about equally curved, so that L-BFGS is quick.

    Returns the (N, R + 1) new features, whose last is constant, their L2 penalties, and the
    (R + 1, R + 1) matrix that turns weights for them into weights and a bias for `features`.
    `_CURVATURE` is about p(1 - p) for a typical entry, and only sets the optimiser's scale.
    """
    center = features.mean(axis=0, dtype=np.float64)
    centered = features - center.astype(np.float32)
    eigenvalues, axes = np.linalg.eigh((centered.T @ centered).astype(np.float64))
    curvature = _CURVATURE * np.maximum(eigenvalues, 0) + l2
    W, constant = axes / np.sqrt(curvature), 1 / np.sqrt(_CURVATURE * len(features))
    preconditioner = np.block([[W, np.zeros((len(W), 1))], [-center @ W, constant]])
    ones = np.full((len(features), 1), constant, dtype=np.float32)
    transformed = np.hstack([centered @ W.astype(np.float32), ones])
    return transformed, np.append(l2 / curvature, 0), preconditioner


def _softmax_with_background(logits: np.ndarray) -> np.ndarray:
    """Turn (N, K) logits into probabilities, beside a background class whose logit is 0."""
    max_logit = np.maximum(logits.max(axis=1, keepdims=True), 0)
    odds = np.exp(np.maximum(logits - max_logit, -40))
    total = odds.sum(axis=1, keepdims=True) + np.exp(-max_logit)
    return np.asarray(np.minimum(odds / total, _MAX_PROBABILITY))


def _log_absent(probabilities: RaggedBags) -> np.ndarray:
    """Compute the (n, K) log-probability that no instance of a bag has the label."""
    logs = probabilities.with_values(np.log1p(-probabilities.values)).reduce(np.add)
    return np.asarray(logs.astype(np.float64) - 1e-9)


def bag_logits(probabilities: RaggedBags) -> np.ndarray:
    """Pool the instances' probabilities into (n, K) bag logits by the noisy-OR."""
    log_absent = _log_absent(probabilities)
    return np.asarray(np.log(-np.expm1(log_absent)) - log_absent)


def loss_and_gradient(
    flat_weights: np.ndarray, features: RaggedBags, penalties: np.ndarray, Y: np.ndarray
) -> tuple[float, np.ndarray]:
    """Compute the checked entries' negative log-likelihood plus the L2 term, and its gradient."""
    weights = flat_weights.reshape(-1, Y.shape[1])
    p = _softmax_with_background(features.values @ weights.astype(features.values.dtype))
    log_absent = _log_absent(features.with_values(p))
    loss = -np.log(-np.expm1(log_absent[Y == 1])).sum() - log_absent[Y == 0].sum()
    d_bags = np.where(Y == 1, -1 / np.expm1(np.minimum(-log_absent, 40)), Y == 0)
    d_logits = np.repeat(d_bags.astype(p.dtype), features.sizes, axis=0) * p / (1 - p)
    d_logits -= p * d_logits.sum(axis=1, keepdims=True)
    decay = penalties[:, None] * weights
    gradient = (d_logits.T @ features.values).T + decay
    return float(loss + (decay * weights).sum() / 2), gradient.ravel()


def fit_fold(
    problems: list[InstanceProblem], task: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Fit an instance model outside one fold, and return its weights and that fold's bag logits.

    `task` is the problem's index and the fold. A fold without bags gives the fit on all of them.
    """
    index, fold = task
    problem = problems[index]
    held_out = problem.folds == fold
    features, Y = problem.features[~held_out], problem.Y[~held_out]
    start = np.zeros((len(problem.penalties), Y.shape[1]))
    start[-1] = np.log(((Y == 1).sum(axis=0) + 0.5) / len(features.values)) / features.values[0, -1]
    args, options = (features, problem.penalties, Y), {"maxiter": _MAX_ITER, "ftol": 1e-5}
    fitted = minimize(loss_and_gradient, start.ravel(), args, "L-BFGS-B", jac=True, options=options)
    weights = fitted.x.reshape(start.shape)
    if not held_out.any():
        return weights, np.empty((0, Y.shape[1]))
    test = problem.features[held_out]
    return weights, bag_logits(test.with_values(_softmax_with_background(test.values @ weights)))
