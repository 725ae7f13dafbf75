"""The consensus of annotators' votes, by Dawid and Skene's model with two classes per label."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

# The prior variance of an annotator's rate around the crowd's, in logits.
_PRIOR_VARIANCE = 2
# How many votes' worth of the crowd's rate an annotator's reported rates start with.
_N_PRIOR_VOTES = 4
# The crowd itself starts with this many votes of each class, of which this share is wrong.
_N_CROWD_PRIOR_VOTES, _PRIOR_ERROR = 10, 0.15
# With fewer entries that have several votes, no estimate may overrule a majority.
_MIN_COMPARED_ENTRIES = 100
_MIN_WEIGHT = 0.01
_MAX_ITERATIONS, _TOLERANCE = 100, 1e-3


class Votes(NamedTuple):
    """Who said what of each entry.

    present: sparse, with a row per sample and label and a column per annotator and label. A value
        is 1 for a vote of present, or a fraction if that annotator also voted absent.
    cast: 1 for each vote, laid out as `present`. If every ballot covers all labels it is
        (n_samples, n_annotators) instead, so that the labels left unticked take no memory.
    """

    present: sparse.csr_array
    cast: sparse.csr_array
    n_labels: int

    @classmethod
    def of_marks(
        cls, index: tuple[np.ndarray, ...], marks: np.ndarray, shape: tuple[int, int, int]
    ) -> "Votes":
        """Collect single votes. One annotator's several votes on an entry count as their mean.

        index, shape: the samples, annotators and labels of the `marks`, and the numbers of each.
        """
        counts = _sum_by_entry(index, np.ones(len(marks)), shape)
        present = _sum_by_entry(index, marks, shape).multiply(counts.power(-1))
        return cls(present.tocsr(), counts.sign(), shape[2])

    @classmethod
    def of_ballots(
        cls,
        ballots: tuple[np.ndarray, ...],
        ticks: tuple[np.ndarray, ...],
        shape: tuple[int, int, int],
    ) -> "Votes":
        """Collect ballots, each of which votes absent on every label that it does not tick.

        ballots: their samples and annotators.
        ticks: the samples, annotators and labels of the votes of present.
        """
        cast = sparse.csr_array((np.ones(len(ballots[0])), ballots), shape=shape[:2])
        present = _sum_by_entry(ticks, np.ones(len(ticks[0])), shape)
        return cls(present.sign(), cast.sign(), shape[2])

    def per_entry(self, matrix: sparse.csr_array, values: np.ndarray) -> np.ndarray:
        """Sum (n_annotators, n_labels) values over each entry's votes in `present` or `cast`."""
        return np.asarray(matrix @ values.reshape(matrix.shape[1], -1)).reshape(-1, self.n_labels)

    def per_annotator(self, matrix: sparse.csr_array, values: np.ndarray) -> np.ndarray:
        """Sum (n_samples, n_labels) values over each annotator's votes, label by label."""
        return self.per_entry(matrix.T, values)

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Count each entry's votes of present, and all its votes."""
        ones = np.ones(self.present.shape[1])
        return self.per_entry(self.present, ones), self.per_entry(self.cast, ones)


class Annotators(NamedTuple):
    """Each annotator's number of votes, and reliability over all labels.

    sensitivity, specificity: NaN for one who shares no entry with another.
    """

    names: list[str]
    n_votes: np.ndarray
    sensitivity: np.ndarray
    specificity: np.ndarray


def _sum_by_entry(
    index: tuple[np.ndarray, ...], values: np.ndarray, shape: tuple[int, int, int]
) -> sparse.csr_array:
    samples, annotators, labels = (codes.astype(np.int64) for codes in index)
    n_samples, n_annotators, n_labels = shape
    places = samples * n_labels + labels, annotators * n_labels + labels
    size = n_samples * n_labels, n_annotators * n_labels
    return sparse.csr_array((values.astype(float), places), shape=size)


def consensus(votes: Votes, names: list[str]) -> tuple[np.ndarray, Annotators]:
    """Estimate the probability that each entry is present, and each annotator's reliability.

    The probabilities are (n_samples, n_labels), and NaN where nobody voted. Unanimous votes are
    never overruled. If no entry has two votes, nothing shows an error, and each vote is certain.
    """
    n_present, n_cast = votes.counts()
    shares, is_compared = n_present / np.maximum(n_cast, 1), n_cast > 1
    probabilities = shares
    if is_compared.any():
        probabilities = _expectation_maximisation(votes, shares, is_compared)
        is_binding = np.isin(shares, (0, 1)) | (is_compared.sum() < _MIN_COMPARED_ENTRIES)
        lowest = np.where(is_binding & (shares > 0.5), 0.5 + _MIN_WEIGHT / 2, 0)
        highest = np.where(is_binding & (shares < 0.5), 0.5 - _MIN_WEIGHT / 2, 1)
        probabilities = np.clip(probabilities, lowest, highest)
    n_votes = votes.per_annotator(votes.cast, np.ones(shares.shape)).sum(axis=1).astype(int)
    voted = np.flatnonzero(n_votes)
    rates = (rate[voted] for rate in _reliabilities(votes, probabilities, is_compared))
    annotators = Annotators([names[n] for n in voted], n_votes[voted], *rates)
    return np.where(n_cast > 0, probabilities, np.nan), annotators


def _expectation_maximisation(
    votes: Votes, shares: np.ndarray, is_compared: np.ndarray
) -> np.ndarray:
    """Estimate rates and probabilities in turn, starting from each entry's share of the votes.

    Only entries with several votes teach the rates, since a lone vote always agrees with itself.
    Unlike Dawid and Skene, an annotator who is worse than chance is ignored and not reversed, so
    that the two classes cannot change places.
    """
    probabilities = shares
    n_compared = is_compared.sum(axis=0)
    n_cast, n_present = _tallies(votes, is_compared.astype(float))
    for _ in range(_MAX_ITERATIONS):
        present = probabilities * is_compared
        pooled = (present.sum() + 1) / (n_compared.sum() + 2)
        prevalence = (present.sum(axis=0) + pooled) / (n_compared + 1)
        n_true, n_hits = _tallies(votes, present)
        # A rare label is as seldom invented as it is missed, and so is a common one's absence.
        odds = prevalence / (1 - prevalence)
        hit = _shrunk_rates(n_hits, n_true, 1 - _PRIOR_ERROR * np.minimum(1 / odds, 1))
        alarm = _shrunk_rates(
            n_present - n_hits, n_cast - n_true, _PRIOR_ERROR * np.minimum(odds, 1)
        )
        alarm = np.minimum(alarm, hit)
        for_absent = np.log1p(-hit) - np.log1p(-alarm)
        log_odds = logit(prevalence) + votes.per_entry(votes.cast, for_absent)
        log_odds += votes.per_entry(votes.present, np.log(hit / alarm) - for_absent)
        before, probabilities = probabilities, expit(log_odds)
        if abs(probabilities - before).max() < _TOLERANCE:
            break
    return probabilities


def _tallies(votes: Votes, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sum the entries' weights over each annotator's votes, and over those of present."""
    return votes.per_annotator(votes.cast, weights), votes.per_annotator(votes.present, weights)


def _shrunk(
    n_present: np.ndarray, n_cast: np.ndarray, prior: np.ndarray, n: np.ndarray | int
) -> np.ndarray:
    """Estimate a rate as if `n` more votes had the rate `prior`."""
    return np.asarray(np.clip((n_present + n * prior) / (n_cast + n), 1e-9, 1 - 1e-9))


def _shrunk_rates(n_present: np.ndarray, n_cast: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Estimate how often each annotator votes present on each label, among one class of entries.

    A rate is shrunk toward the crowd's on that label, shifted by as many logits as the annotator
    differs from the crowd on the other labels.
    """
    crowd = _shrunk(n_present.sum(axis=0), n_cast.sum(axis=0), prior, _N_CROWD_PRIOR_VOTES)

    def on_other_labels(counts: np.ndarray) -> np.ndarray:
        return np.asarray(counts.sum(axis=1, keepdims=True) - counts)

    def toward(prior: np.ndarray, n_yes: np.ndarray, n_all: np.ndarray) -> np.ndarray:
        # It takes more votes to move a rate near 0 or 1, or one slip would make it far worse.
        return _shrunk(n_yes, n_all, prior, 1 / (_PRIOR_VARIANCE * prior * (1 - prior)))

    n_others = on_other_labels(n_cast)
    own = toward(crowd, on_other_labels(n_present), n_others)
    expected = toward(crowd, on_other_labels(n_cast * crowd), n_others)
    shifted = expit(np.clip(logit(crowd) + logit(own) - logit(expected), -20, 20))
    return toward(shifted, n_present, n_cast)


def _reliabilities(
    votes: Votes, probabilities: np.ndarray, is_compared: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give each annotator's sensitivity and specificity, pooled over the labels."""
    has_compared = votes.per_annotator(votes.cast, is_compared.astype(float)).any(axis=1)

    def rate(weights: np.ndarray) -> np.ndarray:
        n_cast, n_present = (n.sum(axis=1) for n in _tallies(votes, weights * is_compared))
        crowd = (n_present.sum() + 0.5) / (n_cast.sum() + 1)
        return np.where(has_compared, _shrunk(n_present, n_cast, crowd, _N_PRIOR_VOTES), np.nan)

    return rate(probabilities), 1 - rate(1 - probabilities)
