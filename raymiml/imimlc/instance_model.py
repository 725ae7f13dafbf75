"""The instance model: which label each instance shows, learned from the bags' labels alone.

An instance is one of the L labels or background, by a softmax. A bag has a label unless none of
its instances does: the noisy-OR.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from raymiml.imimlc.ragged import RaggedBags

_ITERATIONS = 40
# About p(1 - p) for a typical entry. It only sets the scale in which the optimiser works.
_CURVATURE = 0.02
_ALMOST_ONE = 1 - 1e-6


class InstanceProblem(NamedTuple):
    """`features` are those of `conditioned`, and `penalties` each one's weight in the L2 term."""

    features: RaggedBags
    penalties: np.ndarray
    Y: np.ndarray
    folds: np.ndarray


def conditioned(features: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Coordinates in which the objective is about equally curved, so that L-BFGS is quick.

    Returns the (N, R + 1) new features, whose last is constant, their penalties, and the
    (R + 1, R + 1) matrix that turns weights for them into weights and a bias for `features`.
    """
    center = features.mean(axis=0, dtype=np.float64)
    centered = features - center.astype(np.float32)
    spread, axes = np.linalg.eigh((centered.T @ centered).astype(np.float64))
    curvature = _CURVATURE * np.maximum(spread, 0) + penalty
    turn, constant = axes / np.sqrt(curvature), 1 / np.sqrt(_CURVATURE * len(features))
    back = np.block([[turn, np.zeros((len(turn), 1))], [-center @ turn, constant]])
    ones = np.full((len(features), 1), constant, dtype=np.float32)
    return (
        np.hstack([centered @ turn.astype(np.float32), ones]),
        np.append(penalty / curvature, 0),
        back,
    )


def shares(logits: np.ndarray) -> np.ndarray:
    """(N, L) probabilities. Background has the logit 0."""
    top = np.maximum(logits.max(axis=1, keepdims=True), 0)
    odds = np.exp(np.maximum(logits - top, -40))
    return np.asarray(
        np.minimum(odds / (odds.sum(axis=1, keepdims=True) + np.exp(-top)), _ALMOST_ONE)
    )


def _log_absent(probabilities: RaggedBags) -> np.ndarray:
    logs = probabilities.holding(np.log1p(-probabilities.values)).reduce(np.add)
    return np.asarray(logs.astype(np.float64) - 1e-9)


def bag_logits(probabilities: RaggedBags) -> np.ndarray:
    log_absent = _log_absent(probabilities)
    return np.asarray(np.log(-np.expm1(log_absent)) - log_absent)


def objective(
    flat: np.ndarray, features: RaggedBags, penalties: np.ndarray, Y: np.ndarray
) -> tuple[float, np.ndarray]:
    """Minus the log-likelihood of the checked entries plus the L2 term, and its gradient."""
    weights = flat.reshape(-1, Y.shape[1])
    p = shares(features.values @ weights.astype(features.values.dtype))
    log_absent = _log_absent(features.holding(p))
    loss = -np.log(-np.expm1(log_absent[Y == 1])).sum() - log_absent[Y == 0].sum()
    by_bag = np.where(Y == 1, -1 / np.expm1(np.minimum(-log_absent, 40)), Y == 0)
    pull = np.repeat(by_bag.astype(p.dtype), features.sizes, axis=0) * p / (1 - p)
    pull -= p * pull.sum(axis=1, keepdims=True)
    decay = penalties[:, None] * weights
    return float(loss + (decay * weights).sum() / 2), ((pull.T @ features.values).T + decay).ravel()


def fit_instances(problem: InstanceProblem, fold: int) -> tuple[np.ndarray, np.ndarray]:
    """Weights from the bags outside `fold`, and the bag logits that they give inside it."""
    held = problem.folds == fold
    features, Y = problem.features[~held], problem.Y[~held]
    start = np.zeros((len(problem.penalties), Y.shape[1]))
    start[-1] = np.log(((Y == 1).sum(axis=0) + 0.5) / len(features.values)) / features.values[0, -1]
    fitted = minimize(
        objective,
        start.ravel(),
        (features, problem.penalties, Y),
        "L-BFGS-B",
        jac=True,
        options={"maxiter": _ITERATIONS, "ftol": 1e-5},
    )
    weights = fitted.x.reshape(start.shape)
    if not held.any():
        return weights, np.empty((0, Y.shape[1]))
    rest = problem.features[held]
    return weights, bag_logits(rest.holding(shares(rest.values @ weights)))
