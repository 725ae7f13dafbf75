"""`FittedModel`: what a fit of any method returns, predicts with and saves."""

from dataclasses import astuple, dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from raymiml.core.errors import InputError
from raymiml.data.align import Schema, align_features
from raymiml.data.dataset import LabeledData, is_nonempty, is_on_storage, loaded
from raymiml.data.passes import batch_rows, map_to_rows
from raymiml.estimators.context import FitContext
from raymiml.labels.decision_rule import DecisionRule, Predictions
from raymiml.storage.location import Location
from raymiml.storage.model_file import Arrays, add_prefix, strip_prefix, write_model

_SCHEMA_KEYS = ("kind", "n_features", "feature_names", "label_names")


class Predictor(Protocol):
    """A method's own part of a fitted model, which turns samples into raw scores."""

    @property
    def can_explain(self) -> bool: ...

    def raw_scores(self, data: LabeledData, context: FitContext) -> np.ndarray:
        """Score (n, L) entries, before thresholds and calibration."""

    def explain(self, data: LabeledData) -> list[np.ndarray]:
        """Score each bag's (n_i, L) instances from 0 to 1."""

    def fitted_attributes(self) -> dict[str, Any]:
        """Give the attributes that the estimator shows after a fit, such as `epoch_`."""

    def to_file(self) -> tuple[dict[str, Any], Arrays]:
        """Give the method's own header entries and arrays of the model file."""

    @classmethod
    def from_file(cls, header: dict[str, Any], arrays: Arrays) -> Self: ...


@dataclass(frozen=True)
class FittedModel:
    """A predictor with its decision rule, and what it was trained on and with.

    parameters: the estimator's, without `resources`.
    reader_options: the keywords that the training file was read with. Later files get them too.
    """

    method: str
    parameters: dict[str, Any]
    schema: Schema
    predictor: Predictor
    rule: DecisionRule
    reader_options: dict[str, Any] = field(default_factory=dict)

    def predict(self, data: LabeledData, context: FitContext | None = None) -> Predictions:
        data, context = align_features(data, self.schema), context or FitContext()
        if is_on_storage(data):
            executor = context.executor
            raw_scores = map_to_rows("Predicting", _raw_scores, self.predictor, data.X, executor)
        else:
            raw_scores = self.predictor.raw_scores(data, context)
        return self.rule.predict(raw_scores, is_nonempty(data))

    def explain(self, data: LabeledData) -> list[np.ndarray]:
        data = align_features(data, self.schema)
        self.require_explanations()
        if not is_on_storage(data):
            return self.predictor.explain(data)
        by_row: dict[int, np.ndarray] = {}
        for rows in batch_rows(data.X):
            by_row.update(
                zip(rows.tolist(), self.predictor.explain(loaded(data[rows])), strict=True)
            )
        return [by_row[row] for row in range(len(data))]

    def require_explanations(self) -> None:
        if not self.predictor.can_explain:
            raise InputError(
                f"An explanation names a bag's instances, and this model takes {self.schema.kind}."
            )

    def save(self, target: Location) -> None:
        """Write the model file. docs/files.md lists its keys, which no release may change."""
        own_header, own_arrays = self.predictor.to_file()
        header = {
            "method": self.method,
            "parameters": self.parameters,
            **dict(zip(_SCHEMA_KEYS, astuple(self.schema), strict=True)),
            **own_header,
            "reading": self.reader_options,
        }
        write_model(target, header, own_arrays | add_prefix("verdict", self.rule.to_arrays()))

    @classmethod
    def from_file(cls, header: dict[str, Any], arrays: Arrays, own: type[Predictor]) -> Self:
        """Rebuild a model from the content of its file. `own` is its method's predictor."""
        schema = Schema(*(header[key] for key in _SCHEMA_KEYS))
        rule = DecisionRule.from_arrays(strip_prefix("verdict", arrays))
        method, parameters = header["method"], header["parameters"]
        return cls(
            method, parameters, schema, own.from_file(header, arrays), rule, header["reading"]
        )


def _raw_scores(predictor: Predictor, X: Any) -> np.ndarray:
    return predictor.raw_scores(LabeledData(X, _verified=X), FitContext())
