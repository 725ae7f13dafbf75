"""Find where in each recording or text a label scores highest, so that a page can show that."""

import numpy as np

from raymiml.data.dataset import LabeledData
from raymiml.estimators.encoded_bags import without_silence
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.instance_scores import score_instances
from raymiml.runs.prediction.events import instance_spans


def best_instances(model: FittedModel, bags: LabeledData) -> np.ndarray:
    """Give the place of each label's best instance in each encoded bag, and 0 in an empty one."""
    scores = score_instances(model.predictor, model.rule, bags, model.stretches_of(bags), True)
    places = np.zeros((len(bags), len(model.schema.label_names)), dtype=np.int64)
    for row, probabilities in enumerate(scores.probabilities):
        if len(probabilities):
            places[row] = probabilities.argmax(axis=0)
    return places


def spans_at(bags: LabeledData, places: np.ndarray) -> np.ndarray:
    """Give the (n_bags, n_labels, 2) starts and ends of places among the audible instances."""
    found = np.zeros((*places.shape, 2))
    for row, (bag, spans) in enumerate(zip(bags.X, instance_spans(bags), strict=True)):
        if len(audible := spans[bag.any(axis=1)]):
            found[row] = audible[places[row]]
    return found


def best_spans(model: FittedModel, samples: LabeledData) -> np.ndarray:
    """Give the start and the end of each label's best instance in some recordings or texts."""
    bags = model.encode(samples)
    return spans_at(bags, best_instances(model, without_silence(bags)))
