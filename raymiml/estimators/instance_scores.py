"""Give each instance a probability on the scale of the bags', so that one threshold serves both.

A bag's best instance gets the bag's probability, and the others less, by their share in it. So a
bag has a label exactly if one of its instances reaches the threshold.

A long recording or text is scored in short, overlapping segments. A bag's embedding is a mean over
its instances, and a noisy-OR a product over them, so neither means in an hour what it does
in a clip.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from raymiml.core.executor import batch_slices
from raymiml.data.dataset import Checked, LabeledData
from raymiml.data.kinds.base import SampleKind
from raymiml.data.stored_samples import split_rows
from raymiml.estimators.context import FitContext
from raymiml.estimators.predictor import Predictor
from raymiml.labels.decision_rule import DecisionRule, Predictions

_BAGS_PER_BATCH = 128
_MIN_PROBABILITY = 1e-12
# A bag is far larger than training's from this many times their largest, and this many more.
_FAR_LARGER, _MIN_EXCESS = 4, 20
# A bag is long from this many times training's largest.
_LONG = 1.5
# Of the median length. A training clip is cut around its calls, and a segment is not.
_SEGMENT_SHARE = 0.4

Bags = list[np.ndarray]


class BagSizes(NamedTuple):
    """The median and the largest number of instances among the training bags."""

    median: int
    largest: int

    def is_far_exceeded(self, sizes: np.ndarray) -> np.ndarray:
        return np.asarray(sizes > max(_FAR_LARGER * self.largest, self.largest + _MIN_EXCESS))


class InstanceScorer(NamedTuple):
    """Scores the bags of one model and their instances.

    kind: of the samples that the bags were made from.
    trained: the sizes of the training bags. Without them no bag is taken for long.
    """

    predictor: Predictor
    rule: DecisionRule
    kind: SampleKind
    trained: BagSizes | None
    context: FitContext

    def raw_scores(self, bags: Bags) -> np.ndarray:
        """Score the bags alone. A long one gets the scores of its best instances."""
        return self._score(bags, with_instances=False)[0]

    def score(self, bags: Bags) -> tuple[np.ndarray, Bags]:
        """Give the bags' (n, L) raw scores, and each one's (n_i, L) instance probabilities."""
        return self._score(bags, with_instances=True)

    def decide(self, raw_scores: np.ndarray, sizes: np.ndarray) -> Predictions:
        """Apply the rule. Classes exclude each other in a segment, but not in a long bag."""
        rule, is_long = self.rule, sizes[:, None] > self._longest_whole
        whole = rule.predict(raw_scores, sizes > 0)
        if not rule.exclusive or not is_long.any():
            return whole
        by_events = DecisionRule(rule.raw_scores(rule.thresholds), rule.calibration)
        pairs = zip(by_events.predict(raw_scores, sizes > 0), whole, strict=True)
        return Predictions(*(np.where(is_long, *pair) for pair in pairs))

    @property
    def _longest_whole(self) -> float:
        return _LONG * self.trained.largest if self.trained and self.kind.has_spans else math.inf

    def _score(self, bags: Bags, with_instances: bool) -> tuple[np.ndarray, Bags]:
        raw_scores = np.empty((len(bags), len(self.rule.thresholds)))
        probabilities = [raw_scores[:0]] * len(bags)
        limit = self._longest_whole
        if rows := [row for row, bag in enumerate(bags) if len(bag) <= limit]:
            raw_scores[rows] = self._of_whole(short := [bags[row] for row in rows])
            for row, shares in (
                zip(rows, self._shares(short), strict=True) if with_instances else ()
            ):
                probabilities[row] = self._spread(raw_scores[row], shares)
        for row in (row for row, bag in enumerate(bags) if len(bag) > limit):
            probabilities[row] = self._in_segments(bags[row])
            raw_scores[row] = self.rule.raw_scores(logit(_clipped(probabilities[row].max(axis=0))))
        return raw_scores, probabilities

    def _of_whole(self, bags: Bags) -> np.ndarray:
        return np.vstack([self.predictor.raw_scores(own, self.context) for own in _batches(bags)])

    def _shares(self, bags: Bags) -> Bags:
        """Estimate how much each instance shows each label, given that its bag has it.

        A window or a sentence gets the mean of three logits: the method's own, that of the
        instance as a bag, and that of it with its two neighbours.
        """
        if not self.kind.has_spans:
            return [
                own for batch in _batches(bags) for own in self.predictor.instance_shares(batch)
            ]
        total = logit(_clipped(np.concatenate(self._explain(bags))))
        for reach in (0, 1) if len(total) else ():
            small = [
                bag[max(0, n - reach) : n + reach + 1] for bag in bags for n in range(len(bag))
            ]
            total += self.rule.logits(self._of_whole(small))
        return split_rows(expit(total / 3), np.array([len(bag) for bag in bags]))

    def _explain(self, bags: Bags) -> Bags:
        return [own for batch in _batches(bags) for own in self.predictor.explain(batch)]

    def _spread(self, raw_scores: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Give one bag's probabilities to its best instances, and less to the others."""
        relative = shares / shares.max(axis=0, initial=1e-300)
        # Windows overlap, so a call's neighbours hear some of it.
        power = 2 if self.kind.is_timed else 1
        return np.asarray(expit(self.rule.logits(raw_scores[None])) * relative**power)

    def _in_segments(self, bag: np.ndarray) -> np.ndarray:
        """Give each instance the mean of its probabilities in the segments that hold it."""
        assert self.trained
        size = math.ceil(_SEGMENT_SHARE * self.trained.median)
        starts = [*range(0, len(bag) - size, max(1, size // 2)), len(bag) - size]
        sums, counts = np.zeros((len(bag), len(self.rule.thresholds))), np.zeros((len(bag), 1))
        for rows in batch_slices(len(starts), _BAGS_PER_BATCH):
            first, segments = starts[rows][0], [bag[n : n + size] for n in starts[rows]]
            [shares] = self._explain([bag[first : starts[rows][-1] + size]])
            for start, raw_scores in zip(starts[rows], self._of_whole(segments), strict=True):
                own = _clipped(shares[start - first :][:size])
                sums[start : start + size] += self._spread(raw_scores, own)
                counts[start : start + size] += 1
        return sums / counts


def _batches(bags: Bags) -> Iterator[LabeledData]:
    """Batch bags that may overlap, so that no more than a batch of them is ever copied."""
    return (LabeledData(Checked(bags[rows])) for rows in batch_slices(len(bags), _BAGS_PER_BATCH))


def _clipped(probabilities: np.ndarray) -> np.ndarray:
    return probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
