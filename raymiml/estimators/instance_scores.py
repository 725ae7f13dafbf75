"""Give each instance probabilities that compare between bags, and find those that are events.

A long recording or text is scored in overlapping stretches of about training's length. A bag's
embedding is a mean over its instances, and a noisy-OR a product over them, so neither means in an
hour what it did in a clip.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from raymiml.core.executor import batch_slices
from raymiml.data.dataset import Checked, LabeledData, bag_sizes
from raymiml.data.stored_samples import split_rows
from raymiml.estimators.context import FitContext
from raymiml.estimators.predictor import Predictor
from raymiml.labels.decision_rule import DecisionRule, Predictions

_BAGS_PER_BATCH = 128
_MIN_PROBABILITY = 1e-12
# A bag is far larger than training's from this many times their largest, and this many more.
_FAR_LARGER, _MIN_EXCESS = 4, 20
# Of the median length. A training clip is cut around its calls, and a stretch is not.
_STRETCH_SHARE = 2 / 3


class BagSizes(NamedTuple):
    """The median and the largest number of instances among the training bags."""

    median: int
    largest: int

    @classmethod
    def of(cls, sizes: np.ndarray) -> "BagSizes":
        return cls(int(np.ceil(np.median(sizes[sizes > 0]))), int(sizes.max()))

    def is_far_exceeded(self, sizes: np.ndarray) -> np.ndarray:
        return np.asarray(sizes > max(_FAR_LARGER * self.largest, self.largest + _MIN_EXCESS))


@dataclass(frozen=True)
class Stretches:
    """Bags as stretches. A bag that is not much longer than any of training's is one.

    data: the stretches as a data set. owners, starts: each one's bag, and its first instance there.
    """

    data: LabeledData
    owners: np.ndarray
    starts: np.ndarray

    @classmethod
    def whole(cls, data: LabeledData) -> "Stretches":
        return cls(data, np.arange(len(data)), np.zeros(len(data), dtype=int))

    @classmethod
    def of(cls, data: LabeledData, trained: BagSizes) -> "Stretches":
        size, found = max(1, round(_STRETCH_SHARE * trained.median)), []
        for owner, bag in enumerate(data.X):
            if len(bag) <= 1.5 * trained.largest:
                found.append((owner, 0, bag))
                continue
            starts = [*range(0, len(bag) - size, max(1, size // 2)), len(bag) - size]
            found += [(owner, start, bag[start : start + size]) for start in starts]
        if len(found) == len(data):
            return cls.whole(data)
        owners, firsts, X = map(list, zip(*found, strict=True))
        return cls(LabeledData(Checked(X)), np.array(owners), np.array(firsts))

    def highest(self, scores: np.ndarray) -> np.ndarray:
        """Give each bag its stretches' highest score for each label."""
        return np.maximum.reduceat(scores, np.flatnonzero(np.diff(self.owners, prepend=-1)))

    def mean(self, scores: Iterable[np.ndarray], sizes: np.ndarray) -> list[np.ndarray]:
        """Give each instance the mean of its (n_i, L) scores in the stretches that hold it."""
        sums: dict[int, np.ndarray] = {}
        counts = [np.zeros((size, 1)) for size in sizes]
        for owner, start, own in zip(self.owners, self.starts, scores, strict=True):
            if owner not in sums:
                sums[owner] = np.zeros((sizes[owner], own.shape[1]))
            sums[owner][start : start + len(own)] += own
            counts[owner][start : start + len(own)] += 1
        return [np.divide(sums[n], count, out=sums[n]) for n, count in enumerate(counts)]


class InstanceScores(NamedTuple):
    """Per bag, each instance's (n_i, L) probabilities, and whether it is part of an event.

    predictions: the bags' own, which those follow from.
    """

    probabilities: list[np.ndarray]
    is_detected: list[np.ndarray]
    predictions: Predictions


def score_instances(
    predictor: Predictor,
    rule: DecisionRule,
    bags: LabeledData,
    stretches: Stretches,
    is_ordered: bool,
) -> InstanceScores:
    """Score each instance by its stretch's probability, times its own share in that.

    It is detected if the stretch's probability reaches the threshold when it is multiplied by the
    square of that share over the stretch's best. is_ordered: neighbours follow each other in time.
    """
    raw_scores, sizes = raw_scores_in_batches(predictor, stretches.data.X), bag_sizes(bags)
    parts = (stretches.data[rows] for rows in batch_slices(len(raw_scores), _BAGS_PER_BATCH))
    if is_ordered:
        explained = (scores for part in parts for scores in predictor.explain(part))
        local, shares = _local_logits(predictor, rule, bags), []
        for own, owner, start in zip(explained, stretches.owners, stretches.starts, strict=True):
            # The mean logit of three views: the method's own, and the two local ones.
            mean = (logit(_clipped(own)) + local[owner][start : start + len(own)]) / 3
            shares.append(expit(mean))
    else:
        shares = [own for part in parts for own in predictor.instance_shares(part)]
    pairs = list(zip(expit(rule.logits(raw_scores)), shares, strict=True))
    relative = (p * (own / own.max(axis=0, initial=1e-300)) ** 2 for p, own in pairs)
    predictions = rule.predict(stretches.highest(raw_scores), sizes > 0)
    thresholds = rule.threshold_probabilities
    # A predicted label has at least one event.
    is_detected = [
        labels & (own >= np.minimum(thresholds, own.max(axis=0, initial=0)))
        for own, labels in zip(stretches.mean(relative, sizes), predictions.labels, strict=True)
    ]
    probabilities = stretches.mean((p * own for p, own in pairs), sizes)
    return InstanceScores(probabilities, is_detected, predictions)


def given_any(probabilities: np.ndarray) -> np.ndarray:
    """Condition a bag's (n_i, L) probabilities on its having each label, by the noisy-OR."""
    p = _clipped(probabilities)
    return np.asarray((p / -np.expm1(np.log1p(-p).sum(axis=0))).clip(max=1)) if len(p) else p


def raw_scores_in_batches(
    predictor: Predictor, bags: list[np.ndarray], context: FitContext | None = None
) -> np.ndarray:
    """Score bags that may overlap, so that no more than a batch of them is ever copied."""
    batches = (bags[rows] for rows in batch_slices(len(bags), _BAGS_PER_BATCH))
    context = context or FitContext()
    return np.vstack([predictor.raw_scores(LabeledData(Checked(X)), context) for X in batches])


def _local_logits(predictor: Predictor, rule: DecisionRule, bags: LabeledData) -> list[np.ndarray]:
    """Sum two logits for each instance: as a bag of its own, and as one with its two neighbours."""
    total = np.zeros((bag_sizes(bags).sum(), len(rule.thresholds)))
    for reach in (0, 1) if len(total) else ():
        small = [bag[max(0, n - reach) : n + reach + 1] for bag in bags.X for n in range(len(bag))]
        total += rule.logits(raw_scores_in_batches(predictor, small))
    return split_rows(total, bag_sizes(bags))


def _clipped(probabilities: np.ndarray) -> np.ndarray:
    return probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
