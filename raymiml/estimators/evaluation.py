"""`evaluate`: score a fitted model on labelled data."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted

from raymiml.core.errors import DataWarning, InputError
from raymiml.core.messages import counted, quoted
from raymiml.data.align import align
from raymiml.data.dataset import LabeledData
from raymiml.estimators.base import Estimator
from raymiml.estimators.inputs import as_data
from raymiml.evaluation import metrics


class Assessment(NamedTuple):
    overall: metrics.Scores
    by_label: dict[str, metrics.Scores]

    @classmethod
    def of(cls, data: LabeledData, scores: np.ndarray, predicted: np.ndarray) -> "Assessment":
        per_label = metrics.by_label(data.Y, scores, predicted)
        by_name = dict(zip(data.label_names, per_label, strict=True))
        return cls(metrics.overall(data.Y, scores, predicted), by_name)

    @property
    def undefined(self) -> str | None:
        """A sentence on the labels that the averages leave out, if there are any."""
        names = [name for name, scores in self.by_label.items() if scores["auc"] is None]
        if not names:
            return None
        return (
            f"AUC is undefined for {counted(len(names), 'label')} with one class only in the "
            f"scored data: {quoted(names)}. An average leaves out the labels where it is undefined."
        )


def assess(model: Estimator, data: LabeledData) -> Assessment:
    data = align(data, model._schema)
    return Assessment.of(data, *model._outputs(data))


def evaluate(model: Estimator, X: Any, Y: Any = None) -> metrics.Scores:
    """The metrics of `model` on a `LabeledData`, or on samples X with labels Y.

    Each is between 0 and 1, or None if the data does not define it.
    """
    if not isinstance(model, Estimator):
        raise InputError(
            f"evaluate takes a fitted raymiml model, not a {type(model).__name__}. "
            "Open a saved one with load_model."
        )
    check_is_fitted(model)
    assessment = assess(model, as_data(X, Y))
    if assessment.undefined:
        warnings.warn(assessment.undefined, DataWarning, stacklevel=2)
    return assessment.overall
