"""Calibrate held-out scores as probabilities.

`Y` holds marks or probabilities, and NaN for an entry to leave out.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit

from raymiml.core.executor import thread_limit

# With more entries, a fit starts from that to a part of them.
_MAX_ENTRIES_AT_FIRST, _STRIDE = 100_000, 11
_MIN_SLOPE, _MAX_SLOPE = 0.1, 20
# Of the Gaussian prior on how far a label's offset lies from what its frequency suggests.
_OFFSET_VARIANCE = 0.25


def fit_logistic(
    features: np.ndarray, Y: np.ndarray, start: Sequence[float] | None = None
) -> np.ndarray:
    """Fit one logistic regression for all labels on (n_samples, n_labels, n_features) features.

    Returns the weights, then the intercept. A unit Gaussian prior holds them near `start`, or 0.
    """
    checked = ~np.isnan(Y)
    X, y = np.column_stack([features[checked], np.ones(checked.sum())]), Y[checked].astype(float)
    prior_mean = np.zeros(X.shape[1]) if start is None else np.array(start, dtype=float)

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits, deviation = X @ coefficients, coefficients - prior_mean
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-abs(logits)))
        total = softplus.sum() - y @ logits + deviation @ deviation / 2
        return float(total), (expit(logits) - y) @ X + deviation

    def hessian(coefficients: np.ndarray) -> np.ndarray:
        p = expit(X @ coefficients)
        weighted = X * np.sqrt(p * (1 - p))[:, None]
        return np.asarray(weighted.T @ weighted + np.eye(len(coefficients)))

    first = prior_mean
    if len(y) > _MAX_ENTRIES_AT_FIRST:
        first = fit_logistic(X[::_STRIDE, :-1], y[::_STRIDE], start)
    options = {"initial_trust_radius": 10, "gtol": 1e-7 * len(y) + 1e-6}
    # On one thread, since a threaded product would round differently on each machine.
    with thread_limit(1):
        fitted = minimize(
            loss, first, jac=True, hess=hessian, method="trust-exact", options=options
        )
    return np.asarray(fitted.x)


def fit_platt(scores: np.ndarray, Y: np.ndarray, offset: bool = True) -> tuple[float, float]:
    """Fit Platt scaling: the a > 0 and b for which sigmoid(a * score + b) fits `Y` best.

    The targets are softened as Platt (1999) proposed, which keeps a finite on separable data.
    """
    checked = ~np.isnan(Y)
    scores, present = scores[checked].astype(np.float64), Y[checked].astype(np.float64)
    n_present, n_absent = present.sum(), (1 - present).sum()
    target = present * ((n_present + 1) / (n_present + 2)) + (1 - present) / (n_absent + 2)

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = coefficients[0] * scores + coefficients[1]
        error = expit(logits) - target
        gradient = np.array([np.mean(error * scores), np.mean(error)])
        return float(np.mean(np.logaddexp(0, logits) - target * logits)), gradient

    bounds = [(_MIN_SLOPE, _MAX_SLOPE), (None, None) if offset else (0, 0)]
    fitted = minimize(loss, [1, 0], jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-12)
    return float(fitted.x[0]), float(fitted.x[1])


def label_log_odds(Y: np.ndarray) -> np.ndarray:
    """Compute the log-odds of each label's frequency."""
    return np.log((np.nansum(Y, axis=0, dtype=float) + 0.5) / (np.nansum(1 - Y, axis=0) + 0.5))


def calibrate_labels(
    logits: np.ndarray, Y: np.ndarray, log_odds: np.ndarray
) -> tuple[float, np.ndarray]:
    """Refine logits that were calibrated together, by a slope and an offset for each label.

    A rare label has too few positives here for an offset of its own. So the offsets first follow
    the labels' `log_odds` in training, and then each moves as far as its own entries show.
    """
    log_odds = log_odds - log_odds.mean()
    rows = slice(None, None, 1 + logits.size // (_STRIDE * _MAX_ENTRIES_AT_FIRST))
    features = np.dstack(np.broadcast_arrays(logits[rows], log_odds))
    slope, trend, intercept = fit_logistic(features, Y[rows], start=[1, 0, 0])
    slope, offsets = max(slope, _MIN_SLOPE), trend * log_odds + intercept

    def gradient(move: float, own: np.ndarray, truth: np.ndarray) -> float:
        return float(np.nansum(expit(own + move) - truth) + move / _OFFSET_VARIANCE)

    columns = zip((slope * logits + offsets).T, Y.T, strict=True)
    return slope, offsets + [brentq(gradient, -len(Y), len(Y), column) for column in columns]
