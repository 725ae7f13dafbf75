"""`Predictor`: a method's own part of a fitted model."""

from typing import Any, Protocol, Self

import numpy as np

from raymiml.data.dataset import LabeledData
from raymiml.estimators.context import FitContext
from raymiml.storage.model_file import Arrays


class Predictor(Protocol):
    """Turns samples into raw scores, and writes and reads its part of the model file."""

    @property
    def can_explain(self) -> bool: ...

    def raw_scores(self, data: LabeledData, context: FitContext) -> np.ndarray:
        """Score (n, L) entries, before thresholds and calibration."""

    def explain(self, data: LabeledData) -> list[np.ndarray]:
        """Score each bag's (n_i, L) instances from 0 to 1."""

    def instance_shares(self, data: LabeledData) -> list[np.ndarray]:
        """Score each bag's (n_i, L) instances so that all which show a label are near the best."""

    def fitted_attributes(self) -> dict[str, Any]:
        """Give the attributes that the estimator shows after a fit, such as `epoch_`."""

    def to_file(self) -> tuple[dict[str, Any], Arrays]:
        """Give the method's own header entries and arrays of the model file."""

    @classmethod
    def from_file(cls, header: dict[str, Any], arrays: Arrays) -> Self: ...
