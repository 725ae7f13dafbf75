"""From scores on held-out entries to a decision cut and to probabilities."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit


def f1_cut(scores: np.ndarray, Y: np.ndarray) -> float | None:
    """The one cut with the best F1 over all checked entries, midway between two scores.

    None if the entries are all of one class, or all have one score.
    """
    checked = ~np.isnan(Y)
    order = np.argsort(-scores[checked], kind="stable")
    ranked, present = scores[checked][order], Y[checked][order] == 1
    gaps = np.flatnonzero(ranked[:-1] > ranked[1:])
    if present.all() or not present.any() or not len(gaps):
        return None
    best = gaps[np.argmax(np.cumsum(present)[gaps] / (gaps + 1 + present.sum()))]
    return (float(ranked[best]) + float(ranked[best + 1])) / 2


def platt(scores: np.ndarray, Y: np.ndarray, offset: bool = True) -> tuple[float, float]:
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
