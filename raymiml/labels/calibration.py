"""Calibrate held-out scores as probabilities.

`Y` holds marks or probabilities, and NaN for an entry to leave out.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit


def fit_logistic(
    features: np.ndarray, Y: np.ndarray, start: Sequence[float] | None = None
) -> np.ndarray:
    """Fit one logistic regression for all labels on (n_samples, n_labels, n_features) features.

    Returns the weights, then the intercept. A unit Gaussian prior holds them near `start`, or 0.
    """
    checked = ~np.isnan(Y)
    X, y = features[checked], Y[checked]
    prior_mean = np.zeros(X.shape[1] + 1) if start is None else np.array(start, dtype=float)

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits, deviation = X @ coefficients[:-1] + coefficients[-1], coefficients - prior_mean
        error = expit(logits) - y
        total = (np.logaddexp(0, logits) - y * logits).sum() + (deviation**2).sum() / 2
        # einsum, since a threaded product would round differently on each machine.
        return float(total), np.append(np.einsum("n,nf->f", error, X), error.sum()) + deviation

    return np.asarray(minimize(loss, prior_mean, jac=True, method="L-BFGS-B", tol=1e-10).x)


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

    bounds = [(0.1, 20), (None, None) if offset else (0, 0)]
    fitted = minimize(loss, [1, 0], jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-12)
    return float(fitted.x[0]), float(fitted.x[1])
