"""The `IMIMLC` estimator."""

import warnings
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from raymiml.cluster.connection import worth_starting
from raymiml.cluster.resources import Resources
from raymiml.data.dataset import LabeledData
from raymiml.errors import DataWarning, InputError, counted
from raymiml.estimators.base import Estimator
from raymiml.estimators.settings import Count, Positive
from raymiml.imimlc import coding, cost, paper
from raymiml.mapping import TaskMap, map_here
from raymiml.storage.model_file import Arrays

_SUBTASKS_PER_LABEL = 4


class IMIMLC(Estimator):
    """Imbalanced multi-instance multi-label learning with a coded ensemble of SVMs.

    It learns from bags, and treats plain vectors as bags of one.

    recipe: "paper" is the method of Zhang, Luo, Liu and Hou (2024).
    subset_size: the paper's k, the number of labels in a subtask.
    n_subtasks: the paper's d; "auto" is four times the number of labels.
    n_components: the size of the mixture; "auto" picks from 1, 2, 4, 8 and 16 by micro F1 on the
        validation data, and is 4 when there is none.
    kernel_gamma: of the base SVMs' RBF kernel, on Fisher vectors of unit length.
    base_cost, threshold_cost: the SVMs' penalties for violating the margin.
    resources: None fits in this process; with `Resources` the SVMs are Ray tasks.

    After a fit, `subset_size_`, `n_subtasks_` and `n_components_` are the values that were used.
    """

    method = "imimlc"
    kinds = ("bags", "vectors")
    short_names: ClassVar = {"k": "subset_size", "d": "n_subtasks"}
    search_metric = "f1_micro"
    has_epochs = False
    shared_by = ("n_components",)

    def __init__(
        self,
        recipe: Literal["paper"] = "paper",
        *,
        subset_size: Count = 3,
        n_subtasks: Count | Literal["auto"] = "auto",
        n_components: Count | Literal["auto"] = "auto",
        kernel_gamma: Positive = 0.5,
        base_cost: Positive = 10.0,
        threshold_cost: Positive = 1.0,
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
        self.random_state = random_state
        self.resources = resources

    def _check_trainable(self, data: LabeledData) -> None:
        super()._check_trainable(data)
        if not any(len(bag) for bag in _bags(data)):
            raise InputError(f"{data._source}: no bag has an instance.")
        if self._checked_settings()["subset_size"] == 1 < data.Y.shape[1]:
            raise InputError(
                "subset_size is 1, which leaves a subtask no label to tell its own from. "
                "Give 2 or more."
            )

    def _fit(
        self,
        data: LabeledData,
        validation: LabeledData | None,
        chosen: dict[str, Any],
        seed: int,
    ) -> None:
        task_map = self._task_map(data)
        n_labels = data.Y.shape[1]
        k, d = _code_size(n_labels, chosen)
        _warn_of_caps(n_labels, k, d, chosen)
        plan = paper.Plan(
            coding.draw_subtasks(n_labels, k, d, np.random.default_rng(seed)),
            _component_choices(chosen, validation is not None),
            seed,
            chosen["kernel_gamma"],
            chosen["base_cost"],
            chosen["threshold_cost"],
        )
        held_out = None if validation is None else (_bags(validation), validation.Y)
        self._adopt(
            paper.fit_paper(_bags(data), data.Y, held_out, plan, task_map, self._shared or {})
        )

    def _add_shared(
        self,
        data: LabeledData,
        validation: LabeledData,
        chosen: dict[str, Any],
        seed: int,
        searched: set[str],
    ) -> None:
        assert self._shared is not None
        gamma = None if "kernel_gamma" in searched else chosen["kernel_gamma"]
        for size in _component_choices(chosen, has_validation=True):
            if size not in self._shared:
                self._shared[size] = paper.embed(_bags(data), _bags(validation), size, seed, gamma)

    def _search_space(self, data: LabeledData) -> dict[str, Any]:
        return {
            "subset_size": [2, 3, 4, 5, 6],
            "n_subtasks": [multiple * data.Y.shape[1] for multiple in (1, 2, 3, 4)],
            "kernel_gamma": {"low": 0.1, "high": 4, "log": True},
            "base_cost": {"low": 1, "high": 100, "log": True},
            "threshold_cost": {"low": 0.1, "high": 10, "log": True},
        }

    def _effective_settings(self, data: LabeledData) -> dict[str, Any]:
        chosen = self._checked_settings()
        k, d = _code_size(data.Y.shape[1], chosen)
        return chosen | {"subset_size": k, "n_subtasks": d}

    def _worker_resources(self, data: LabeledData) -> Resources:
        assert self.resources is not None
        # SVMs have no use for a GPU, so none is held for them.
        return replace(self.resources, gpus_per_worker=0)

    def _task_map(self, data: LabeledData) -> TaskMap:
        if self.resources is None:
            return map_here
        from raymiml.cluster.tasks import RayMap

        return RayMap(self._worker_resources(data))

    def _fit_seconds(self, data: LabeledData, has_validation: bool) -> float:
        chosen = self._checked_settings()
        n_fits = len(_component_choices(chosen, has_validation))
        return n_fits * cost.svm_seconds(data.Y, *_code_size(data.Y.shape[1], chosen))

    def _gains_from_ray(self, data: LabeledData, has_validation: bool) -> bool:
        return worth_starting(self._fit_seconds(data, has_validation))

    def _adopt(self, model: paper.PaperModel) -> None:
        self._model = model
        self.n_subtasks_, self.subset_size_ = model.ensemble.subtasks.shape
        self.n_components_ = len(model.mixture.weights)

    def _scores(self, data: LabeledData) -> np.ndarray:
        return self._model.scores(_bags(data))

    def _decide(self, scores: np.ndarray, data: LabeledData) -> np.ndarray:
        return self._model.decide(scores, _bags(data))

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        return self._model.probabilities(scores)

    def _state(self) -> tuple[dict[str, Any], Arrays]:
        return {}, self._model.to_arrays()

    def _restore(self, header: dict[str, Any], arrays: Arrays) -> None:
        self._adopt(paper.PaperModel.from_arrays(arrays))


def _bags(data: LabeledData) -> paper.Bags:
    return list(data.X[:, None]) if data.kind == "vectors" else data.X


def _code_size(n_labels: int, chosen: dict[str, Any]) -> tuple[int, int]:
    d = _SUBTASKS_PER_LABEL * n_labels if chosen["n_subtasks"] == "auto" else chosen["n_subtasks"]
    return coding.feasible_size(n_labels, chosen["subset_size"], d)


def _component_choices(chosen: dict[str, Any], has_validation: bool) -> tuple[int, ...]:
    if chosen["n_components"] != "auto":
        return (chosen["n_components"],)
    return paper.COMPONENT_CHOICES if has_validation else (paper.COMPONENTS_WITHOUT_VALIDATION,)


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
