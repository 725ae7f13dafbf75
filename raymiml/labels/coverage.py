"""Measure how well the trusted entries stand for the others.

Reviewed suspects are a few entries whose marks are at odds with their scores. A cleaner that knew
only them would take every mark for wrong.
"""

import numpy as np
from scipy.special import expit
from scipy.stats import rankdata

from raymiml.labels.calibration import fit_logistic

# This many trusted entries of a mark cover half as much as very many do.
_N_AT_HALF_COVERAGE = 2
# An entry is fully covered if it was as likely to be checked as this share of the checked ones.
_TYPICAL_QUANTILE = 0.1
_MAX_UNCHECKED = 20_000


def coverage(scores: np.ndarray, is_trusted: np.ndarray) -> np.ndarray:
    """Give each of some entries a value from 0 to 1: whether entries like it have been checked.

    The entries have the same given mark. Their chance to be checked is modelled from the rank of
    their score. After a random draw all get nearly 1, and after a review only the suspects do.
    """
    n_trusted = int(is_trusted.sum())
    if n_trusted in (0, len(scores)):
        return is_trusted.astype(float)
    ranks = (rankdata(scores) - 0.5) / len(scores)
    features = 1 + np.log(np.column_stack([ranks, 1 - ranks]))
    # Taking every so many of the unchecked ones only shifts the intercept.
    step = 1 + len(scores) // _MAX_UNCHECKED
    is_used = is_trusted | (np.arange(len(scores)) % step == 0)
    start = [0, 0, np.log(n_trusted / (is_used.sum() - n_trusted + 1))]
    weights = fit_logistic(features[is_used, None], is_trusted[is_used, None] * 1.0, start)
    chances = expit(features @ weights[:-1] + weights[-1] - np.log(step))
    typical = np.quantile(chances[is_trusted], _TYPICAL_QUANTILE)
    return np.asarray(np.minimum(chances / typical, 1) / (1 + _N_AT_HALF_COVERAGE / n_trusted))
