"""The consensus of annotators' votes, by Dawid and Skene's model with two classes per label."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from raymiml.data.votes.layout import VoteLayout, Votes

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


class Annotators(NamedTuple):
    """Each annotator's number of votes, and reliability over all labels.

    sensitivity, specificity: NaN for one who shares no entry with another.
    """

    names: list[str]
    n_votes: np.ndarray
    sensitivity: np.ndarray
    specificity: np.ndarray


class Consensus(NamedTuple):
    """What the votes come to.

    Y, weights: (n_samples, n_labels) marks, NaN where nobody voted, and how sure each is.
    """

    Y: np.ndarray
    weights: np.ndarray
    annotators: Annotators


class FileVotes(NamedTuple):
    """A file's votes, with the names of their labels and the consensus of them all."""

    votes: Votes
    label_names: list[str]
    consensus: Consensus


class SampleVotes(NamedTuple):
    """Where one sample's votes are."""

    file: FileVotes
    row: int


def consensus(votes: Votes) -> Consensus:
    """Estimate which entries are present, and each annotator's reliability.

    Unanimous votes are never overruled. If no entry has two votes, nothing shows an error, and
    each vote is certain.
    """
    layout = VoteLayout(votes)
    ones = np.ones(len(layout.annotator_of_rater))
    n_present, n_cast = layout.present @ ones, layout.over_raters(ones)
    shares, n_compared = n_present / np.maximum(n_cast, 1), layout.n_entries * (n_cast > 1)
    probabilities = shares
    if n_compared.any():
        probabilities = _expectation_maximisation(layout, shares, n_compared)
        is_binding = np.isin(shares, (0, 1)) | (n_compared.sum() < _MIN_COMPARED_ENTRIES)
        lowest = np.where(is_binding & (shares > 0.5), 0.5 + _MIN_WEIGHT / 2, 0)
        highest = np.where(is_binding & (shares < 0.5), 0.5 - _MIN_WEIGHT / 2, 1)
        probabilities = np.clip(probabilities, lowest, highest)
    # Rounded, so that a run resumes on a machine whose last digits differ.
    weights = np.where(n_cast > 0, abs(2 * probabilities - 1), 1).round(4)
    marks = np.where(n_cast > 0, (probabilities > 0.5) & (weights > 0), np.nan)
    annotators = _rate_annotators(layout, probabilities, n_compared, votes.annotator_names)
    return Consensus(layout.as_matrix(marks), layout.as_matrix(weights), annotators)


def _expectation_maximisation(
    layout: VoteLayout, shares: np.ndarray, n_compared: np.ndarray
) -> np.ndarray:
    """Estimate rates and probabilities in turn, starting from each item's share of the votes.

    Only entries with several votes teach the rates, since a lone vote always agrees with itself.
    Unlike Dawid and Skene, an annotator who is worse than chance is ignored and not reversed, so
    that the two classes cannot change places.
    """
    probabilities, tiers = shares, layout.tier_of_item
    n_of_tier = np.bincount(tiers, n_compared)
    n_cast, n_present = layout.tallies(n_compared)
    for _ in range(_MAX_ITERATIONS):
        present = probabilities * n_compared
        pooled = (present.sum() + 1) / (n_compared.sum() + 2)
        prevalence = (np.bincount(tiers, present) + pooled) / (n_of_tier + 1)
        n_true, n_hits = layout.tallies(present)
        # A rare label is as seldom invented as it is missed, and so is a common one's absence.
        odds = prevalence / (1 - prevalence)
        hit = _shrunk_rates(layout, n_hits, n_true, 1 - _PRIOR_ERROR * np.minimum(1 / odds, 1))
        prior = _PRIOR_ERROR * np.minimum(odds, 1)
        alarm = np.minimum(_shrunk_rates(layout, n_present - n_hits, n_cast - n_true, prior), hit)
        for_absent = np.log1p(-hit) - np.log1p(-alarm)
        log_odds = logit(prevalence)[tiers] + layout.over_raters(for_absent)
        log_odds += layout.present @ (np.log(hit / alarm) - for_absent)
        before, probabilities = probabilities, expit(log_odds)
        if abs(probabilities - before)[layout.n_entries > 0].max() < _TOLERANCE:
            break
    return probabilities


def _shrunk(
    n_present: np.ndarray, n_cast: np.ndarray, prior: np.ndarray, n: np.ndarray | int
) -> np.ndarray:
    """Estimate a rate as if `n` more votes had the rate `prior`."""
    return np.asarray(np.clip((n_present + n * prior) / (n_cast + n), 1e-9, 1 - 1e-9))


def _shrunk_rates(
    layout: VoteLayout, n_present: np.ndarray, n_cast: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Estimate how often each rater votes present, among one class of entries.

    A rate is shrunk toward the crowd's on that tier of labels, shifted by as many logits as the
    annotator differs from the crowd on the other labels.
    """
    tiers, annotators = layout.tier_of_rater, layout.annotator_of_rater
    n_yes, n_all = (np.bincount(tiers, counts, len(prior)) for counts in (n_present, n_cast))
    crowd = _shrunk(n_yes, n_all, prior, _N_CROWD_PRIOR_VOTES)[tiers]

    def on_other_labels(counts: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(annotators, counts)[annotators] - counts)

    def toward(prior: np.ndarray, n_yes: np.ndarray, n_all: np.ndarray) -> np.ndarray:
        # It takes more votes to move a rate near 0 or 1, or one slip would make it far worse.
        return _shrunk(n_yes, n_all, prior, 1 / (_PRIOR_VARIANCE * prior * (1 - prior)))

    n_others = on_other_labels(n_cast)
    own = toward(crowd, on_other_labels(n_present), n_others)
    expected = toward(crowd, on_other_labels(n_cast * crowd), n_others)
    shifted = expit(np.clip(logit(crowd) + logit(own) - logit(expected), -20, 20))
    return toward(shifted, n_present, n_cast)


def _rate_annotators(
    layout: VoteLayout, probabilities: np.ndarray, n_compared: np.ndarray, names: list[str]
) -> Annotators:
    """Count each annotator's votes, and give their rates, pooled over the labels."""
    voters, voter_of_rater = np.unique(layout.annotator_of_rater, return_inverse=True)

    def tallies(weights: np.ndarray) -> list[np.ndarray]:
        return [np.bincount(voter_of_rater, counts) for counts in layout.tallies(weights)]

    def rate(weights: np.ndarray) -> np.ndarray:
        n_cast, n_present = tallies(weights * n_compared)
        crowd = (n_present.sum() + 0.5) / (n_cast.sum() + 1)
        return np.where(has_compared, _shrunk(n_present, n_cast, crowd, _N_PRIOR_VOTES), np.nan)

    n_votes, has_compared = tallies(layout.n_entries)[0].astype(int), tallies(n_compared)[0] > 0
    rates = rate(probabilities), 1 - rate(1 - probabilities)
    return Annotators([names[n] for n in voters], n_votes, *rates)
