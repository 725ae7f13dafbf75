"""Find where in each recording or text a label scores highest, so that a page can show that."""

import numpy as np

from raymiml.data.dataset import LabeledData
from raymiml.estimators.encoding import without_silence
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.instance_scores import score_instances
from raymiml.runs.prediction.events import instance_spans


def best_spans(model: FittedModel, samples: LabeledData) -> np.ndarray:
    """Give the (n_samples, n_labels, 2) starts and ends of the best instances, or 0 for none."""
    bags = without_silence(model.encode(samples))
    scores = score_instances(model.predictor, model.rule, bags, model.stretches_of(bags), True)
    found = np.zeros((len(bags), len(model.schema.label_names), 2))
    for row, (spans, own) in enumerate(
        zip(instance_spans(bags), scores.probabilities, strict=True)
    ):
        if len(own):
            found[row] = spans[own.argmax(axis=0)]
    return found
