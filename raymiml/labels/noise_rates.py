"""Label noise: estimate its rates from scores that did not train on the labels, or inject it.

An absent label is recorded as 1 at the rate `false_positive`, and a present one as 0 at the rate
`false_negative`. So the share of ones levels off at a floor among low scores, and at a ceiling
among high ones.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import betaincinv, expit

from raymiml.data.dataset import LabeledData
from raymiml.evaluation.metrics import auc
from raymiml.labels.calibration import fit_platt

_FLOOR_SHARE, _CEILING_SHARE = 0.4, 0.1
_WIDENING = 0.5
_FLOOR_AUC, _CEILING_AUC = (0.55, 0.65), (0.8, 0.9)
_MAX_SHARE_OF_ONES, _MAX_SHARE_OF_ZEROS = 0.7, 0.8
_MIN_AUDIT_RATE = 0.02
_TINY = 1e-9
# Of the number of ones: how many of the highest scores a bound on the missing ones is read from.
_TOP_SHARES = np.array([1 / 8, 1 / 4, 1 / 2, 1])
_BOUND_LEVEL, _MIN_MARKS = 0.05, 10

NoiseKind = Literal["weak", "missing", "wrong"]


class NoiseRates(NamedTuple):
    """The rates of class-conditional label noise: P(1 | absent) and P(0 | present)."""

    false_positive: float = 0.0
    false_negative: float = 0.0

    def shares(self, Y: np.ndarray) -> tuple[float, float]:
        """Compute the share of ones that are false, and that of zeros that are missing labels."""
        if not any(self):
            return 0.0, 0.0
        prevalence = float(np.nanmean(Y))
        false_pos, false_neg = self
        present = min(1.0, (prevalence - false_pos) / (1 - false_pos - false_neg))
        share_of_ones = false_pos * (1 - present) / prevalence
        return share_of_ones, min(1, false_neg * present / (1 - prevalence))


def estimate_noise_rates(scores: np.ndarray, Y: np.ndarray) -> NoiseRates:
    """Estimate the noise rates from the labels of the lowest and the highest scores.

    The floor is read from as many entries as `_FLOOR_SHARE` of the zeros, and the ceiling from
    `_CEILING_SHARE` of the ones. Each is lowered by half a standard error, so that few entries
    show no noise. Weak scores give a floor and a ceiling on clean labels too, so the weight of
    each rises from 0 to 1 between the two values of `_FLOOR_AUC` or `_CEILING_AUC`.
    """
    checked = ~np.isnan(Y)
    observed = Y[checked][np.argsort(scores[checked], kind="stable")].astype(np.float64)
    n_ones = int(observed.sum())
    if not 0 < n_ones < len(observed):
        return NoiseRates()
    prevalence, ranking_auc = n_ones / len(observed), auc(Y, scores)
    floor = 0.0
    for _ in range(2):
        # The scores learn some of the noise, so the very lowest understate it. The more noise
        # there is, the wider a stretch can be read before true labels count for much in it.
        share = _FLOOR_SHARE + _WIDENING * min(1, floor / prevalence)
        floor = _rate_lower_bound(observed[: 1 + int(share * (len(observed) - n_ones))])
    false_positive = min(floor, _MAX_SHARE_OF_ONES * prevalence)
    false_positive *= np.interp(ranking_auc, _FLOOR_AUC, (0, 1))
    # False labels score as zeros do, and pull the AUC toward one half.
    ranking_auc = 0.5 + (ranking_auc - 0.5) / (1 - false_positive / prevalence)
    ceiling_gap = _rate_lower_bound(1 - observed[-1 - int(_CEILING_SHARE * n_ones) :])
    false_negative = min(ceiling_gap, _MAX_SHARE_OF_ZEROS * (1 - prevalence))
    false_negative *= np.interp(ranking_auc, _CEILING_AUC, (0, 1))
    return NoiseRates(float(false_positive), float(false_negative))


def _rate_lower_bound(events: np.ndarray) -> float:
    """Compute the mean of 0/1 events, less half a standard error."""
    return float(max(0, events.sum() - np.sqrt(1 + len(events) * events.var()) / 2) / len(events))


class NoiseModel(NamedTuple):
    """A logistic model of the true labels, with the rates at which they are flipped.

    An entry is really present with the probability sigmoid(slope * score + offset).
    """

    slope: float
    offset: float
    rates: NoiseRates

    def posterior(self, scores: np.ndarray, Y: np.ndarray) -> np.ndarray:
        """Compute each entry's probability of being present, given `Y` too. NaN stays NaN."""
        false_positive, false_negative = self.rates
        p = np.clip(expit(self.slope * scores + self.offset), _TINY, 1 - _TINY)
        if_present = p * np.where(Y == 1, 1 - false_negative, false_negative)
        if_absent = (1 - p) * np.where(Y == 1, false_positive, 1 - false_positive)
        return np.where(np.isnan(Y), np.nan, if_present / (if_present + if_absent))


def fit_noise_model(scores: np.ndarray, Y: np.ndarray, rates: NoiseRates) -> NoiseModel:
    """Fit the slope and the offset by maximum likelihood, at fixed noise rates."""
    if not (Y == 1).any() or not (Y == 0).any():
        return NoiseModel(1.0, 0.0, rates)
    start = fit_platt(scores, Y)
    if not any(rates):
        return NoiseModel(*start, rates)
    checked = ~np.isnan(Y)
    values, observed = scores[checked].astype(np.float64), Y[checked] == 1
    span = 1 - rates.false_positive - rates.false_negative

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        p = expit(coefficients[0] * values + coefficients[1])
        q = np.clip(rates.false_positive + span * p, _TINY, 1 - _TINY)
        gradient = np.where(observed, -1 / q, 1 / (1 - q)) * span * p * (1 - p)
        total = -np.log(np.where(observed, q, 1 - q)).mean()
        return float(total), np.array([(gradient * values).mean(), gradient.mean()])

    fitted = minimize(loss, start, jac=True, bounds=[(0.1, 20), (None, None)], tol=1e-10)
    return NoiseModel(float(fitted.x[0]), float(fitted.x[1]), rates)


def error_probabilities(scores: np.ndarray, Y: np.ndarray) -> np.ndarray:
    """Compute the probability that each entry of `Y` is wrong.

    Every data set is granted a share of `_MIN_AUDIT_RATE` of false labels, and of missed ones.
    """
    minimum = _MIN_AUDIT_RATE * float(np.nanmean(Y)), _MIN_AUDIT_RATE
    rates = NoiseRates(*map(max, estimate_noise_rates(scores, Y), minimum))
    return np.abs(Y - fit_noise_model(scores, Y, rates).posterior(scores, Y))


def max_false_and_missing(scores: np.ndarray, marks: np.ndarray) -> tuple[int | None, int | None]:
    """Bound the numbers of one label's false and missing ones from above, at a level of 95%.

    None says that the scores cannot tell. There is no lower bound, since an entry that the model
    cannot learn looks the same as a wrong one.
    """
    scores, is_one = scores[~np.isnan(marks)], marks[~np.isnan(marks)] == 1
    if min(is_one.sum(), (~is_one).sum()) < _MIN_MARKS:
        return None, None
    return _max_missing(-scores, ~is_one), _max_missing(scores, is_one)


def _max_missing(scores: np.ndarray, is_one: np.ndarray) -> int | None:
    """Bound the missing ones by the share of zeros among the highest scores.

    Even if all of those are truly present, `false_negative` of them are zeros. So that rate is at
    most their share's Clopper-Pearson limit, of which the lowest over several cuts is taken.
    """
    n_ones = is_one.sum()
    cuts = np.sort(scores)[-np.ceil(_TOP_SHARES * n_ones).astype(int)]
    is_top = scores >= cuts[:, None]
    top_ones, top_zeros = (is_top & is_one).sum(axis=1), (is_top & ~is_one).sum(axis=1)
    # The lower limit of the share of ones.
    limits = betaincinv(top_ones, top_zeros + 1, _BOUND_LEVEL / len(cuts))
    given_share = np.nan_to_num(limits).max(initial=_TINY)
    bound = int(np.ceil(n_ones * (1 / given_share - 1)))
    return bound if bound < (~is_one).sum() else None


def rank_suspects(p_wrong: np.ndarray, n_entries: int) -> list[tuple[int, int]]:
    """List the sample and label of the likeliest errors. An entry whose chance is NaN is none."""
    order = np.argsort(-np.nan_to_num(p_wrong, nan=-1), axis=None, kind="stable")
    top = order[: min(n_entries, (~np.isnan(p_wrong)).sum())]
    rows, labels = np.unravel_index(top, p_wrong.shape)
    return list(zip(rows.tolist(), labels.tolist(), strict=True))


def noisy_labels(
    Y: np.ndarray, kind: NoiseKind, rate: float, rng: np.random.Generator
) -> np.ndarray:
    """Corrupt each present label with probability `rate`. Unchecked entries are left alone.

    weak: it turns on an absent label of its sample, as in the Co-ASL paper. missing: it is turned
    off. wrong: both. A sample that runs out of absent labels gains no more.
    """
    selected = (Y == 1) & (rng.random(Y.shape) < rate)
    noisy = Y.copy()
    if kind != "weak":
        noisy[selected] = 0
    if kind != "missing":
        rank = np.where(Y == 0, rng.random(Y.shape), np.inf).argsort(axis=1).argsort(axis=1)
        noisy[(Y == 0) & (rank < selected.sum(axis=1, keepdims=True))] = 1
    return noisy


def with_noise(
    data: LabeledData, kind: NoiseKind, rate: float, rng: np.random.Generator
) -> LabeledData:
    """Copy `data` with noisy labels, and keep the clean ones in its origin."""
    origin = replace(data.origin, clean_Y=data.Y)
    return replace(data, Y=noisy_labels(data.Y, kind, rate, rng), origin=origin)
