"""Find where in each recording or text a label scores highest, so that a page can show that."""

import numpy as np

from raymiml.data.dataset import LabeledData
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.instance_scores import score_instances
from raymiml.estimators.stretches import Stretches


def best_instances(model: FittedModel, bags: LabeledData) -> np.ndarray:
    """Give the place of each label's best instance in each encoded bag, and 0 in an empty one."""
    scores = score_instances(model.predictor, model.rule, bags, Stretches.whole(bags), True)
    places = np.zeros((len(bags), len(model.schema.label_names)), dtype=np.int64)
    for row, probabilities in enumerate(scores.probabilities):
        if len(probabilities):
            places[row] = probabilities.argmax(axis=0)
    return places
