"""Give each instance probabilities that compare between bags, and find those that are events."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from raymiml.core.executor import batch_slices
from raymiml.data.dataset import Checked, LabeledData, bag_sizes
from raymiml.data.stored_samples import split_rows
from raymiml.estimators.context import FitContext
from raymiml.estimators.predictor import Predictor
from raymiml.estimators.stretches import Stretches
from raymiml.labels.decision_rule import DecisionRule

_BAGS_PER_BATCH = 128
_MIN_PROBABILITY = 1e-12


class InstanceScores(NamedTuple):
    """Per bag, each instance's (n_i, L) probabilities, and whether it is part of an event."""

    probabilities: list[np.ndarray]
    is_detected: list[np.ndarray]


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
    predicted = rule.predict(stretches.highest(raw_scores), sizes > 0).labels
    thresholds = rule.threshold_probabilities
    # A predicted label has at least one event.
    is_detected = [
        labels & (own >= np.minimum(thresholds, own.max(axis=0, initial=0)))
        for own, labels in zip(stretches.mean(relative, sizes), predicted, strict=True)
    ]
    return InstanceScores(stretches.mean((p * own for p, own in pairs), sizes), is_detected)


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
