"""How often labels are false or missing, from scores that did not train on them.

An absent label is still marked at the rate `spurious`, and a present one is left unmarked at the
rate `missed`. So marks level off at a floor among low scores, and at a ceiling among high ones.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from raymiml.evaluation.metrics import auc
from raymiml.labels.calibration import fit_platt

_FLOOR_SHARE, _CEILING_SHARE = 0.4, 0.1
_WIDENING = 0.5
_FLOOR_AUC, _CEILING_AUC = (0.55, 0.65), (0.8, 0.9)
_MAX_FALSE, _MAX_MISSED = 0.7, 0.8
_MIN_DOUBT = 0.02
_TINY = 1e-9


class NoiseRates(NamedTuple):
    spurious: float = 0.0
    missed: float = 0.0

    def shares(self, Y: np.ndarray) -> tuple[float, float]:
        """The share of ones that are false, and the share of zeros that are missing labels."""
        if not any(self):
            return 0.0, 0.0
        marked = float(np.nanmean(Y))
        present = min(1.0, (marked - self.spurious) / (1 - self.spurious - self.missed))
        return self.spurious * (1 - present) / marked, min(1, self.missed * present / (1 - marked))


def estimate_noise_rates(scores: np.ndarray, Y: np.ndarray) -> NoiseRates:
    """Each is lowered by half a standard error, so that few entries show no noise."""
    checked = ~np.isnan(Y)
    marks = Y[checked][np.argsort(scores[checked], kind="stable")].astype(np.float64)
    n_ones = int(marks.sum())
    if not 0 < n_ones < len(marks):
        return NoiseRates()
    marked, strength = n_ones / len(marks), auc(Y, scores)
    floor = 0.0
    for _ in range(2):
        # The scores learn some of the noise, so the very lowest understate it. The more noise
        # there is, the wider a stretch can be read before true labels count for much in it.
        share = _FLOOR_SHARE + _WIDENING * min(1, floor / marked)
        floor = _at_least(marks[: 1 + int(share * (len(marks) - n_ones))])
    spurious = min(floor, _MAX_FALSE * marked) * np.interp(strength, _FLOOR_AUC, (0, 1))
    # False labels score as zeros do, and pull the AUC toward one half.
    strength = 0.5 + (strength - 0.5) / (1 - spurious / marked)
    gap = _at_least(1 - marks[-1 - int(_CEILING_SHARE * n_ones) :])
    missed = min(gap, _MAX_MISSED * (1 - marked)) * np.interp(strength, _CEILING_AUC, (0, 1))
    return NoiseRates(float(spurious), float(missed))


def _at_least(events: np.ndarray) -> float:
    return float(max(0, events.sum() - np.sqrt(1 + len(events) * events.var()) / 2) / len(events))


class NoiseModel(NamedTuple):
    """An entry is really present with the probability sigmoid(slope * score + offset)."""

    slope: float
    offset: float
    rates: NoiseRates

    def posterior(self, scores: np.ndarray, Y: np.ndarray) -> np.ndarray:
        """The chance that each entry is really present, given its mark too. NaN stays NaN."""
        spurious, missed = self.rates
        p = np.clip(expit(self.slope * scores + self.offset), _TINY, 1 - _TINY)
        if_present = p * np.where(Y == 1, 1 - missed, missed)
        if_absent = (1 - p) * np.where(Y == 1, spurious, 1 - spurious)
        return np.where(np.isnan(Y), np.nan, if_present / (if_present + if_absent))


def fit_noise_model(scores: np.ndarray, Y: np.ndarray, rates: NoiseRates) -> NoiseModel:
    """The line under which the marks are likeliest, at these rates."""
    if not (Y == 1).any() or not (Y == 0).any():
        return NoiseModel(1.0, 0.0, rates)
    start = fit_platt(scores, Y)
    if not any(rates):
        return NoiseModel(*start, rates)
    checked = ~np.isnan(Y)
    values, marks = scores[checked].astype(np.float64), Y[checked] == 1
    span = 1 - rates.spurious - rates.missed

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        p = expit(line[0] * values + line[1])
        q = np.clip(rates.spurious + span * p, _TINY, 1 - _TINY)
        pull = np.where(marks, -1 / q, 1 / (1 - q)) * span * p * (1 - p)
        total = -np.log(np.where(marks, q, 1 - q)).mean()
        return float(total), np.array([(pull * values).mean(), pull.mean()])

    fitted = minimize(loss, start, jac=True, bounds=[(0.1, 20), (None, None)], tol=1e-10)
    return NoiseModel(float(fitted.x[0]), float(fitted.x[1]), rates)


def error_probabilities(scores: np.ndarray, Y: np.ndarray) -> np.ndarray:
    """The chance that each entry's mark is wrong."""
    found, marked = estimate_noise_rates(scores, Y), float(np.nanmean(Y))
    rates = NoiseRates(max(found.spurious, _MIN_DOUBT * marked), max(found.missed, _MIN_DOUBT))
    return np.abs(Y - fit_noise_model(scores, Y, rates).posterior(scores, Y))


def top_suspects(doubt: np.ndarray, Y: np.ndarray, most: int) -> tuple[np.ndarray, ...]:
    """The samples and the labels of checked entries, highest doubt first."""
    order = np.argsort(-np.nan_to_num(doubt, nan=-1), axis=None, kind="stable")
    return np.unravel_index(order[: min(most, (~np.isnan(Y)).sum())], doubt.shape)
