"""The consensus of annotators' votes, by Dawid and Skene's model with two classes per label.

Votes are held sparsely, and laid out so that a sum over them costs as much as the ballots do.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

_MAX_TIERS = 24
# More labels than that share tiers if they would make more raters than these. Ballots on very many
# labels also do so if they would make more items than these.
_MAX_RATERS, _MANY_LABELS, _MAX_ITEMS = 200_000, 100, 2_000_000

# Each vote's sample, annotator and label, and the numbers of those three.
_Index = tuple[np.ndarray, ...]
_Shape = tuple[int, int, int]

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
    """Who said what of each sample.

    present: a row per sample, and a column per annotator and label. A value is 1 for a vote of
        present, or a fraction if that annotator also voted absent.
    cast: 1 for each vote, laid out as `present`. If every ballot covers all labels it has a column
        per annotator instead, so that the labels left unticked take no memory.
    """

    present: sparse.csr_array
    cast: sparse.csr_array
    annotator_names: list[str]

    @classmethod
    def of_marks(cls, index: _Index, marks: np.ndarray, shape: _Shape, names: list[str]) -> Self:
        """Collect single votes. One annotator's several votes on an entry count as their mean."""
        counts, present = (_sum_by_vote(index, v, shape) for v in (np.ones(len(marks)), marks))
        present.data /= counts.data
        present.eliminate_zeros()
        return cls(present, counts.sign(), names)

    @classmethod
    def of_ballots(
        cls, ballots: _Index, ticks: _Index, shape: _Shape, names: list[str], averages: bool = False
    ) -> Self:
        """Collect ballots, each of which votes absent on every label that it does not tick.

        ballots: their samples and annotators.
        ticks: the samples, annotators and labels of the votes of present.
        averages: one annotator's several ballots count as their mean, and not as their union.
        """
        counts = sparse.csr_array((np.ones(len(ballots[0])), ballots), shape=shape[:2])
        present = _sum_by_vote(ticks, np.ones(len(ticks[0])), shape)
        if averages and present.nnz:
            samples, columns = present.tocoo().coords
            present.data /= counts[samples, columns // shape[2]]
        return cls(present if averages else present.sign(), counts.sign(), names)

    @property
    def n_labels(self) -> int:
        return int(self.present.shape[1] // len(self.annotator_names))

    @property
    def are_ballots(self) -> bool:
        return bool(self.cast.shape[1] < self.present.shape[1])

    def take(self, rows: np.ndarray) -> "Votes":
        return self._replace(present=self.present[rows], cast=self.cast[rows])

    def index_of(self, matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give the sample, the annotator and the label of each value of `present` or `cast`."""
        samples, columns = (codes.astype(np.int64) for codes in matrix.tocoo().coords)
        return samples, *np.divmod(columns, self.n_labels)


def _sum_by_vote(index: _Index, values: np.ndarray, shape: _Shape) -> sparse.csr_array:
    samples, annotators, labels = (codes.astype(np.int64) for codes in index)
    n_samples, n_annotators, n_labels = shape
    places = samples, annotators * n_labels + labels
    size = n_samples, n_annotators * n_labels
    return sparse.csr_array((values.astype(float), places), shape=size)


class VoteLayout:
    """Votes as those of raters on items.

    A tier is one label or, among very many, those that are ticked about as often. A rater is an
    annotator on one tier. An item is an entry, or stands for the `n_entries` that are alike: those
    of a sample and tier that nobody ticked or, among single votes, those of a tier without a vote.

    present: the votes of present, with a row per item and a column per rater.
    """

    def __init__(self, votes: Votes) -> None:
        self._shape = n_samples, n_labels = votes.present.shape[0], votes.n_labels
        self._tiers = tiers = _tier_of_label(votes)
        sizes, n_tiers = np.bincount(tiers), tiers.max() + 1

        def keys(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
            """Number the entry and the rater of each vote."""
            samples, annotators, labels = votes.index_of(matrix)
            return samples * n_labels + labels, annotators * n_tiers + tiers[labels]

        def by_item_and_rater(matrix: sparse.csr_array) -> sparse.csr_array:
            places = tuple(map(np.searchsorted, (self._entries, raters), keys(matrix)))
            return sparse.csr_array((matrix.data, places), (len(self.n_entries), len(raters)))

        if votes.are_ballots:
            voters = np.unique(votes.cast.indices).astype(np.int64)
            raters = (voters[:, None] * n_tiers + np.arange(n_tiers)).ravel()
            self._entries = np.unique(keys(votes.present)[0])
            n_rest = np.tile(sizes, n_samples)
        else:
            self._entries, raters = map(np.unique, keys(votes.cast))
            n_rest = sizes * n_samples
        samples, labels = np.divmod(self._entries, n_labels)
        # The place among the other items of the one from which each entry stands apart.
        cells = (samples * n_tiers + tiers[labels]) % len(n_rest)
        n_rest -= np.bincount(cells, minlength=len(n_rest))
        self.n_entries = np.append(np.ones(len(cells)), n_rest)
        self._cells = np.append(cells, np.arange(len(n_rest)))
        self.tier_of_item = self._cells % n_tiers
        self.annotator_of_rater, self.tier_of_rater = np.divmod(raters, n_tiers)
        self.present = by_item_and_rater(votes.present)
        if votes.are_ballots:
            self._cast, self._width = votes.cast[:, voters], n_tiers
        else:
            self._cast, self._width = by_item_and_rater(votes.cast), 1
            self._cells = np.arange(len(self.n_entries))

    def over_raters(self, values: np.ndarray) -> np.ndarray:
        """Sum, for each item, the values of the raters who voted on it."""
        return np.asarray((self._cast @ values.reshape(-1, self._width)).ravel()[self._cells])

    def tallies(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sum the items' weights over each rater's votes, and over those of present."""
        by_cell = np.bincount(self._cells, weights).reshape(-1, self._width)
        return (self._cast.T @ by_cell).ravel(), self.present.T @ weights

    def as_matrix(self, values: np.ndarray) -> np.ndarray:
        """Give each entry of the (n_samples, n_labels) matrix the value of its item."""
        own, rest = np.split(values.astype(np.float32), [len(self._entries)])
        matrix = np.empty(self._shape, np.float32)
        matrix[:] = rest.reshape(-1, self._tiers.max() + 1)[:, self._tiers]
        matrix.flat[self._entries] = own
        return matrix


def _tier_of_label(votes: Votes) -> np.ndarray:
    """Give each label a tier of its own or, if that would cost too much, one by its rank.

    The most ticked labels then still have one each, and the tiers grow toward the rare ones.
    """
    n_labels, n_raters, n_items = votes.n_labels, len(np.unique(votes.cast.indices)), 0
    if votes.are_ballots:
        n_raters, n_items = n_raters * n_labels, votes.cast.shape[0] * n_labels
    is_costly = n_raters > _MAX_RATERS or (n_labels > _MANY_LABELS and n_items > _MAX_ITEMS)
    if n_labels <= _MAX_TIERS or not is_costly:
        return np.arange(n_labels)
    n_ticks = np.bincount(votes.index_of(votes.present)[2], minlength=n_labels)
    ranks = n_labels - np.searchsorted(np.sort(n_ticks), n_ticks)
    tiers = np.floor(_MAX_TIERS * np.log(ranks) / np.log(n_labels + 1))
    return np.unique(tiers, return_inverse=True)[1]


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
