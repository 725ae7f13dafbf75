"""From scores on held-out entries to probabilities. NaN in `Y` marks an entry to leave out."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit


def fit_logistic(
    features: np.ndarray, Y: np.ndarray, start: Sequence[float] | None = None
) -> np.ndarray:
    """One logistic model for all labels, from (n, L, F) features: F weights, then the bias.

    A unit Gaussian prior holds them near `start`, or near 0.
    """
    checked = ~np.isnan(Y)
    X, y = features[checked], Y[checked]
    center = np.zeros(X.shape[1] + 1) if start is None else np.array(start, dtype=float)

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits, away = X @ line[:-1] + line[-1], line - center
        error = expit(logits) - y
        total = (np.logaddexp(0, logits) - y * logits).sum() + (away**2).sum() / 2
        # einsum, since a threaded product would round differently on each machine.
        return float(total), np.append(np.einsum("n,nf->f", error, X), error.sum()) + away

    return np.asarray(minimize(loss, center, jac=True, method="L-BFGS-B", tol=1e-10).x)


def fit_platt(scores: np.ndarray, Y: np.ndarray, offset: bool = True) -> tuple[float, float]:
    """The a > 0 and b for which sigmoid(a * score + b) fits the checked entries best.

    The targets are softened as Platt (1999) proposed, which keeps a finite on separable data.
    """
    checked = ~np.isnan(Y)
    scores, present = scores[checked].astype(np.float64), Y[checked] == 1
    n_present, n_absent = present.sum(), (~present).sum()
    target = np.where(present, (n_present + 1) / (n_present + 2), 1 / (n_absent + 2))

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = line[0] * scores + line[1]
        error = expit(logits) - target
        gradient = np.array([np.mean(error * scores), np.mean(error)])
        return float(np.mean(np.logaddexp(0, logits) - target * logits)), gradient

    bounds = [(0.1, 20), (None, None) if offset else (0, 0)]
    fitted = minimize(loss, [1, 0], jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-12)
    return float(fitted.x[0]), float(fitted.x[1])
