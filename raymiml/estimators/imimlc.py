"""The `IMIMLC` estimator."""

import logging
import warnings
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from raymiml.cluster.connection import worth_starting
from raymiml.cluster.resources import Resources
from raymiml.core.errors import DataWarning, InputError
from raymiml.core.executor import Executor, SerialExecutor
from raymiml.core.memory import gigabytes, require_memory
from raymiml.core.messages import counted
from raymiml.data.dataset import LabeledData, as_bags
from raymiml.estimators.base import Estimator
from raymiml.estimators.settings import Auto, Count, Positive
from raymiml.imimlc import cost, recipes
from raymiml.imimlc.auto import AutoModel
from raymiml.imimlc.config import IMIMLCConfig, mixture_sizes, resolve_settings
from raymiml.imimlc.paper import PaperModel
from raymiml.labels.decision_rule import DecisionRule
from raymiml.labels.thresholds import Objective
from raymiml.storage.model_file import Arrays

log = logging.getLogger(__name__)

Model = AutoModel | PaperModel


class IMIMLC(Estimator):
    """Imbalanced multi-instance multi-label learning with a coded ensemble of SVMs.

    It learns from bags, and treats plain vectors as bags of one.

    recipe: "paper" is the method of Zhang, Luo, Liu and Hou (2024). "auto" gives its three stages
        richer kernels, a model of instances and out-of-fold scores, and needs no validation data.
    subset_size: the paper's k, the number of labels in a subtask.
    n_subtasks: the paper's d; "auto" is twice the number of labels, or four times with "paper".
    n_components: the size of the mixture; "auto" is 4, or with "paper" the best of 1, 2, 4, 8 and
        16 by micro F1 on the validation data, if there is any.
    kernel_gamma: of the base SVMs' RBF kernel, on Fisher vectors of unit length.
    base_cost, threshold_cost: the SVMs' penalties for violating the margin.
    threshold: what decisions aim at: "f1_micro", "f1_macro", "hamming", {"precision": p} or
        {"recall": r}.
    rank: "exact" uses whole kernel matrices. A number takes the large-data path, with so many
        landmark bags. "auto" chooses from a memory estimate.
    resources: None fits in this process; with `Resources` the SVMs are Ray tasks.

    After a fit, `subset_size_`, `n_subtasks_` and `n_components_` are the values that were used.
    """

    _method = "imimlc"
    _kinds = _explains = ("bags", "vectors")
    _short_names: ClassVar = {"k": "subset_size", "d": "n_subtasks"}
    _search_metric = "f1_micro"
    _has_epochs = False
    _shared_by = ("recipe", "n_components", "rank")

    def __init__(
        self,
        recipe: Literal["auto", "paper"] = "auto",
        *,
        subset_size: Count = 3,
        n_subtasks: Count | Auto = "auto",
        n_components: Count | Auto = "auto",
        kernel_gamma: Positive = 0.5,
        base_cost: Positive = 10.0,
        threshold_cost: Positive | Auto = "auto",
        threshold: Objective = "f1_micro",
        rank: Count | Literal["auto", "exact"] = "auto",
        random_state: Any = None,
        resources: Resources | None = None,
    ) -> None:
        self.recipe = recipe
        self.subset_size = subset_size
        self.n_subtasks = n_subtasks
        self.n_components = n_components
        self.kernel_gamma = kernel_gamma
        self.base_cost = base_cost
        self.threshold_cost = threshold_cost
        self.threshold = threshold
        self.rank = rank
        self.random_state = random_state
        self.resources = resources

    def _check_trainable(self, data: LabeledData) -> None:
        super()._check_trainable(data)
        if self._checked_settings()["subset_size"] == 1 < data.Y.shape[1]:
            raise InputError(
                "subset_size is 1, which leaves a subtask no label to tell its own from. "
                "Give 2 or more."
            )

    def _shape(self, data: LabeledData) -> cost.ProblemSize:
        chosen, n_instances = self._effective_settings(data), sum(map(len, as_bags(data)))
        n_columns = chosen["subset_size"] * chosen["n_subtasks"]
        return cost.ProblemSize(len(data), n_instances, data.n_features, data.Y.shape[1], n_columns)

    def _rank(self, data: LabeledData) -> int | None:
        return cost.resolve_rank(self._shape(data), self.recipe, self._checked_settings()["rank"])

    def _check_memory(self, data: LabeledData) -> None:
        rank = self._rank(data)
        mend = f"Lower rank, which is {rank}" if rank else f"Set rank to {cost.DEFAULT_RANK}"
        n_bytes = cost.fit_bytes(self._shape(data), self.recipe, rank)
        require_memory(n_bytes, f"{mend}, or train on a part of the data with data.subsample.")

    def _fit(
        self, data: LabeledData, validation: LabeledData | None, chosen: dict[str, Any], seed: int
    ) -> DecisionRule:
        plan = IMIMLCConfig.of(chosen, data.Y.shape[1], validation is not None, seed)
        plan = replace(plan, rank=self._rank(data))
        if plan.rank and chosen["rank"] == "auto":
            exact = gigabytes(cost.fit_bytes(self._shape(data), chosen["recipe"], None))
            log.info(
                "Taking the large-data path at rank %d: exact kernels need %s.", plan.rank, exact
            )
        _warn_of_caps(data.Y.shape[1], plan.subtasks.shape[1], len(plan.subtasks), chosen)
        rest = plan, chosen["threshold"], self._executor(data), self._shared or {}
        model: Model
        if chosen["recipe"] == "paper":
            model, verdict = recipes.fit_paper(data, validation, *rest)
        else:
            model, verdict = recipes.fit_auto(data, *rest)
        self._adopt(model)
        return verdict

    def _add_shared(
        self,
        data: LabeledData,
        validation: LabeledData,
        chosen: dict[str, Any],
        seed: int,
        searched: set[str],
    ) -> None:
        assert self._shared is not None
        if self._rank(data):
            return
        plan = IMIMLCConfig.of(chosen, data.Y.shape[1], True, seed)
        gamma_varies = "kernel_gamma" in searched
        if chosen["recipe"] == "paper":
            recipes.precompute_paper(data, validation, plan, gamma_varies, self._shared)
        else:
            recipes.precompute_auto(data, plan, gamma_varies, self._executor(data), self._shared)

    def _search_space(self, data: LabeledData) -> dict[str, Any]:
        return {
            "subset_size": [2, 3, 4, 5, 6],
            "n_subtasks": [multiple * data.Y.shape[1] for multiple in (1, 2, 3, 4)],
            "kernel_gamma": {"low": 0.1, "high": 4, "log": True},
            "base_cost": {"low": 1, "high": 100, "log": True},
            "threshold_cost": {"low": 0.1, "high": 10, "log": True},
        }

    def _effective_settings(self, data: LabeledData) -> dict[str, Any]:
        return resolve_settings(self._checked_settings(), data.Y.shape[1])

    def _worker_resources(self, data: LabeledData) -> Resources:
        assert self.resources is not None
        # SVMs have no use for a GPU, so none is held for them.
        return replace(self.resources, gpus_per_worker=0)

    def _executor(self, data: LabeledData) -> Executor:
        if self.resources is None:
            return SerialExecutor()
        from raymiml.cluster.executor import RayExecutor

        return RayExecutor(self._worker_resources(data))

    def _fit_seconds(self, data: LabeledData, has_validation: bool) -> float:
        chosen = self._effective_settings(data)
        seconds = cost.svm_seconds(data.Y, chosen["subset_size"], chosen["n_subtasks"])
        if chosen["recipe"] == "paper":
            return len(mixture_sizes(chosen, has_validation)) * seconds
        n_instances = sum(map(len, as_bags(data)))
        one_fold = seconds + cost.auto_seconds(data.Y, n_instances)
        return recipes.N_FOLDS * one_fold

    def _gains_from_ray(self, data: LabeledData, has_validation: bool) -> bool:
        return worth_starting(self._fit_seconds(data, has_validation))

    def _adopt(self, model: Model) -> None:
        self._model = model
        self.n_components_ = len(model.mixture.weights)
        self.n_subtasks_, self.subset_size_ = model.subtasks.shape

    def _raw_scores(self, data: LabeledData) -> np.ndarray:
        return self._model.scores(as_bags(data))

    def _explain(self, data: LabeledData) -> list[np.ndarray]:
        return self._model.explain(as_bags(data))

    def _state(self) -> tuple[dict[str, Any], Arrays]:
        return {}, self._model.to_arrays()

    def _restore(self, header: dict[str, Any], arrays: Arrays) -> None:
        self._adopt((PaperModel if self.recipe == "paper" else AutoModel).from_arrays(arrays))


def _warn_of_caps(n_labels: int, k: int, d: int, chosen: dict[str, Any]) -> None:
    changes = []
    if k != chosen["subset_size"]:
        changes.append(f"subset_size is capped at {k}, from {chosen['subset_size']}")
    if chosen["n_subtasks"] != "auto" and d < chosen["n_subtasks"]:
        changes.append(f"n_subtasks is capped at {d}, from {chosen['n_subtasks']}")
    elif chosen["n_subtasks"] != "auto" and d > chosen["n_subtasks"]:
        changes.append(f"n_subtasks is raised to {d}, from {chosen['n_subtasks']}, to cover them")
    if changes:
        message = f"With {counted(n_labels, 'label')}, {' and '.join(changes)}."
        warnings.warn(message, DataWarning, stacklevel=4)
