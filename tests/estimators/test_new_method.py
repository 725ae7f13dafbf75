"""A method is three classes and one entry in the registry, as docs/architecture.md says."""

from dataclasses import dataclass

import numpy as np
import pytest

from raymiml import load_model, run
from raymiml.estimators.base import Estimator
from raymiml.estimators.registry import METHODS
from raymiml.estimators.settings import Positive
from raymiml.estimators.spec import MethodSpec
from raymiml.labels.decision_rule import DecisionRule
from tests.helpers import separable_vectors, write_native


class Ridge(Estimator):
    def __init__(self, alpha: Positive = 1.0, random_state: int = 0, resources: None = None):
        self.alpha, self.random_state, self.resources = alpha, random_state, resources

    def _spec_class(self):
        return RidgeSpec


@dataclass
class RidgePredictor:
    weights: np.ndarray
    can_explain = False

    def raw_scores(self, data, context):
        return data.X @ self.weights[:-1] + self.weights[-1]

    def fitted_attributes(self):
        return {"coef_": self.weights[:-1].T}

    def to_file(self):
        return {}, {"weights": self.weights}

    @classmethod
    def from_file(cls, header, arrays):
        return cls(arrays["weights"])


class RidgeSpec(MethodSpec):
    name, title, estimator, predictor = "ridge", "Ridge", Ridge, RidgePredictor
    kinds = ("vectors",)

    def fit_predictor(self, data, validation, seed, context):
        X = np.column_stack([data.X, np.ones(len(data))])
        gram = X.T @ X + self.settings["alpha"] * np.eye(X.shape[1])
        weights = np.linalg.solve(gram, X.T @ (2 * data.Y - 1))
        return RidgePredictor(weights), DecisionRule(np.zeros(data.Y.shape[1]))

    def search_space(self, data):
        return {"alpha": [1e9, 1]}

    def estimate_seconds(self, data, has_validation):
        return 0.0


@pytest.mark.parametrize("task", ["train", "tune", "compare", "audit"])
def test_every_task_takes_a_registered_method(task, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "ridge", RidgeSpec)
    data = separable_vectors()
    job = {"task": task, "model": {"method": "ridge"}, "compare": {"rivals": ["frequency"]}}
    job["data"] = {"train": write_native(tmp_path / "data.parquet", data)}
    assert all(s["f1_micro"] > 0.9 for s in run(job, tmp_path / "run").values())
    if task in ("train", "tune"):
        assert load_model(tmp_path / "run").score(data) > 0.9
        assert load_model(tmp_path / "run").coef_.shape == Ridge().fit(data).coef_.shape
