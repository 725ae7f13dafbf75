"""The cleaner: a logistic model of an entry's true label, fitted on the trusted entries.

The idea is that of Veit et al. (2017). Ours has weights that all labels share, and each label's
own deviations from them, so that a label with few trusted entries is corrected as the others are.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from raymiml.labels.ridge import RidgeScores

# Prior standard deviations, in logits: of a shared weight; of a label's own intercepts and slopes;
# and of what all of a sample's marks, its scores and its features add to a label.
_SHARED_PRIOR = 3
_OWN_PRIORS = (1, 1, 0.3, 0.3)
_MARKS_PRIOR, _SCORES_PRIOR, _FEATURES_PRIOR = 1.7, 0.7, 2
_SCORE_CLIP = 0.01


class CleanerInputs(NamedTuple):
    """What the cleaner knows of each entry.

    offsets: (n, L) logits that the weights are added to.
    shared, own: (n, L, F) features whose weights all labels share, and those with a weight a label.
    per_sample: (n, D) features of the whole sample, with a weight a label.

    All are centred and scaled by the first `n_train` samples, so that the others teach nothing.
    """

    offsets: np.ndarray
    shared: np.ndarray
    own: np.ndarray
    per_sample: np.ndarray

    @classmethod
    def of_marks(
        cls, given: np.ndarray, ridge: RidgeScores, X: np.ndarray, n_train: int
    ) -> "CleanerInputs":
        """Describe entries by their `given` probabilities, their scores and kernel features `X`.

        Each feature of an entry stands twice: for a mark of present, and for one of absent.
        """
        given = np.where(np.isnan(given), ridge.scores.clip(0, 1), given)
        scores = _standardised(score_logits(ridge), n_train)
        prevalence = logit(ridge.means.clip(_SCORE_CLIP / 5, 1 - _SCORE_CLIP))
        n_others = np.log1p(given.sum(axis=1, keepdims=True) - given)
        terms = 1, scores, prevalence - prevalence.mean(), n_others - n_others[:n_train].mean()
        shared = np.dstack([term * mark for term in terms for mark in (given, 1 - given)])
        own = shared[..., : len(_OWN_PRIORS)] * np.array(_OWN_PRIORS, np.float32)
        marks = _MARKS_PRIOR * _unit_variance(given, n_train)
        per_sample = np.hstack([marks, _sample_features(ridge, X, n_train)])
        return cls(np.zeros_like(given), _SHARED_PRIOR * shared, own, per_sample)

    @classmethod
    def of_scores(cls, ridge: RidgeScores, X: np.ndarray, n_train: int) -> "CleanerInputs":
        """Describe entries without their marks. With no weights the result is the scores."""
        offsets = score_logits(ridge)
        scores = _standardised(offsets, n_train)
        shared = np.dstack([np.ones_like(scores), scores])
        own = shared * np.array(_OWN_PRIORS[::2], np.float32)
        return cls(offsets, shared, own, _sample_features(ridge, X, n_train))

    def logits(self, weights: np.ndarray) -> np.ndarray:
        n_shared, n_labels = self.shared.shape[2], self.shared.shape[1]
        shared, own, per_sample = np.split(weights, [n_shared, n_shared + self.own[0].size])
        logits = self.offsets + self.shared @ shared
        logits += np.einsum("nlf,lf->nl", self.own, own.reshape(n_labels, -1))
        return np.asarray(logits + self.per_sample @ per_sample.reshape(-1, n_labels))

    def gradient(self, errors: np.ndarray) -> np.ndarray:
        """Turn a loss's (n, L) derivatives by the logits into those by the weights."""
        shared = np.einsum("nl,nlf->f", errors, self.shared)
        own = np.einsum("nl,nlf->lf", errors, self.own)
        return np.concatenate([shared, own.ravel(), (self.per_sample.T @ errors).ravel()])


def score_logits(ridge: RidgeScores) -> np.ndarray:
    """Turn ridge scores into logits. A rare label's floor is a share of its prevalence."""
    floor = np.clip(ridge.means / 5, 1e-5, _SCORE_CLIP)
    return np.asarray(logit(ridge.scores.clip(floor, 1 - _SCORE_CLIP)))


def _sample_features(ridge: RidgeScores, X: np.ndarray, n_train: int) -> np.ndarray:
    scores = _SCORES_PRIOR * _unit_variance(ridge.scores, n_train)
    return np.hstack([scores, _FEATURES_PRIOR * _unit_variance(X, n_train)])


def _standardised(values: np.ndarray, n_train: int) -> np.ndarray:
    """Centre and scale all entries alike."""
    return _unit_variance(values.reshape(-1, 1), values[:n_train].size).reshape(values.shape)


def _unit_variance(values: np.ndarray, n_train: int) -> np.ndarray:
    """Centre the columns, and scale them together to a total variance of 1."""
    train = values[:n_train]
    return np.asarray((values - train.mean(axis=0)) / (np.sqrt(train.var(axis=0).sum()) + 1e-6))


def fit_predict(inputs: CleanerInputs, Y: np.ndarray, sample_weights: np.ndarray) -> np.ndarray:
    """Fit the cleaner to `Y`, and give every entry's probability of being present.

    `Y` and `sample_weights` have a value an entry, and cover the first samples of `inputs`.
    """
    rows = np.flatnonzero(sample_weights.any(axis=1))
    train = CleanerInputs(*(array[rows].astype(np.float64) for array in inputs))
    targets, entry_weights = np.nan_to_num(Y[rows]), sample_weights[rows]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = train.logits(weights)
        total = (entry_weights * (np.logaddexp(0, logits) - targets * logits)).sum()
        gradient = train.gradient(entry_weights * (expit(logits) - targets))
        return float(total + weights @ weights / 2), gradient + weights

    start = np.zeros_like(train.gradient(targets))
    weights = minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-7}).x
    return np.asarray(expit(inputs.logits(weights.astype(np.float32))))
