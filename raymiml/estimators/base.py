"""What both estimators do alike: take input, predict, and save."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from raymiml.cluster.connection import require_connection
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError
from raymiml.data.align import Schema, align, align_features
from raymiml.data.dataset import LabeledData, is_nonempty, kind_of
from raymiml.estimators import settings
from raymiml.estimators.inputs import (
    as_data,
    as_validation,
    checked_rows,
    require_labels,
    warn_of_rare_labels,
)
from raymiml.evaluation import metrics
from raymiml.labels.decision_rule import DecisionRule
from raymiml.storage.location import Location, PathLike
from raymiml.storage.model_file import Arrays, add_prefix, strip_prefix, write_model

# Parameters that say how a fit runs. A job file sets them outside its `model` section.
NOT_SETTINGS = ("random_state", "resources")


class Estimator(ClassifierMixin, BaseEstimator, ABC):
    _method: ClassVar[str]
    _kinds: ClassVar[tuple[str, ...]]
    _explains: ClassVar[tuple[str, ...]]
    # The papers' letters for parameters, accepted in job files.
    _short_names: ClassVar[dict[str, str]]
    # For sweeps: what to choose by, whether a trial can be stopped early, and the settings that
    # the work in `_shared` depends on.
    _search_metric: ClassVar[str]
    _has_epochs: ClassVar[bool]
    _shared_by: ClassVar[tuple[str, ...]]

    random_state: Any
    resources: Resources | None
    # Set by a run: the reader's keywords that the training file needed.
    _reading: dict[str, Any] | None = None
    # Set by a run: where a fit keeps what it needs to resume.
    _scratch: Location | None = None
    # Set by a run, which has made the slow checks before it wrote anything.
    _is_ready = False
    # Set by a sweep: work that has been done for all its trials, on their data and seed.
    _shared: dict[Any, Any] | None = None

    def fit(
        self,
        X: Any,
        Y: Any = None,
        *,
        label_names: Any = None,
        feature_names: Any = None,
        groups: Any = None,
        validation: Any = None,
    ) -> Self:
        """Learn from a `LabeledData`, or from samples X and an (n, L) label matrix Y.

        validation: held-out data for the model's own choices, as a `LabeledData` or a pair (X, Y).
        """
        data = as_data(X, Y, label_names=label_names, feature_names=feature_names, groups=groups)
        chosen = self._checked_settings()
        self._check_trainable(data)
        schema = Schema.of(data)
        if validation is not None:
            validation = checked_rows(align(as_validation(validation), schema))
        drawn = self._seed()
        if self.resources is not None:
            if not isinstance(self.resources, Resources):
                raise InputError(f"resources is {self.resources!r}. Give a Resources, or None.")
            require_connection()
        if not self._is_ready:
            parts = [data, validation] if validation else [data]
            self._check_ready(parts)
            if self.resources is not None:
                self._check_cluster(parts)
            self._check_memory(data)
        warn_of_rare_labels(data)
        self._verdict = self._fit(checked_rows(data), validation, chosen, drawn)
        seed = int(self.random_state) if isinstance(self.random_state, Integral) else None
        self._remember(schema, chosen | {"random_state": seed})
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """(n, L) scores: higher means more likely, and a label is predicted from 0 up."""
        return self._scores(self._samples(X))

    def predict(self, X: Any) -> np.ndarray:
        """(n, L) of 1 for present and 0 for absent."""
        return self._outputs(X)[1].astype(int)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, L) probabilities that each label is present."""
        scores = self.decision_function(X)
        return self._verdict.probabilities(scores)

    def explain(self, X: Any) -> list[np.ndarray]:
        """For each bag, (n_i, L) scores from 0 to 1: how much each instance shows each label."""
        data = self._samples(X)
        self._require_instances()
        return self._explain(data)

    def score(self, X: Any, y: Any = None) -> float:
        """Micro F1, which is what `GridSearchCV` maximises when it is given no other score."""
        check_is_fitted(self)
        data = align(as_data(X, y), self._schema)
        return float(metrics.f1(data.Y, self.predict(data)))

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, to a path or a URI."""
        check_is_fitted(self)
        extra, arrays = self._state()
        arrays = arrays | add_prefix("verdict", self._verdict.to_arrays())
        header = {"method": self._method, "parameters": self._parameters, **asdict(self._schema)}
        write_model(Location.of(path), header | extra | {"reading": self._reading or {}}, arrays)

    @classmethod
    def _from_file(cls, header: dict[str, Any], arrays: Arrays) -> Self:
        model = cls(**header["parameters"])
        names = ("kind", "n_features", "feature_names", "label_names")
        model._remember(Schema(*(header[name] for name in names)), header["parameters"])
        model._reading = header["reading"]
        model._verdict = DecisionRule.from_arrays(strip_prefix("verdict", arrays))
        model._restore(header, arrays)
        return model

    def _remember(self, schema: Schema, parameters: dict[str, Any]) -> None:
        self._schema, self._parameters = schema, parameters
        self.label_names_ = schema.label_names
        self.feature_names_ = schema.feature_names
        self.n_features_in_ = schema.n_features
        # A pair of classes per label. With a flat array, scorers take two labels for two classes.
        self.classes_ = np.tile([0, 1], (len(schema.label_names), 1))

    def _checked_settings(self) -> dict[str, Any]:
        given = {k: v for k, v in self.get_params(deep=False).items() if k not in NOT_SETTINGS}
        return settings.checked(type(self), given)

    def _check_trainable(self, data: LabeledData) -> None:
        if data.kind not in self._kinds:
            raise InputError(
                f"{data.origin.source} holds {data.kind}, and {type(self).__name__} learns from "
                f"{' or '.join(self._kinds)}."
            )
        require_labels(data)
        if not is_nonempty(data).any():
            raise InputError(f"{data.origin.source}: no bag has an instance.")
        if not (data.Y == 1).any():
            raise InputError(
                f"{data.origin.source}: no sample has a label, so there is nothing to learn."
            )

    def _check_ready(self, parts: list[LabeledData]) -> None:
        """The slow checks: of the files that the data and the settings refer to."""

    def _check_memory(self, data: LabeledData) -> None:
        """Whether the fit can have the memory that it needs."""

    def _check_cluster(self, parts: list[LabeledData]) -> None:
        """Whether the connected Ray can do this fit."""
        from raymiml.cluster import capacity, shared_files

        assert self.resources is not None
        capacity.refuse_excess(self.resources)
        if parts[0].kind == "pictures":
            paths = [path for part in parts for path in kind_of(part).for_workers(part.X)]
            shared_files.require_shared(paths, self.resources)

    def _share(self, data: LabeledData, validation: Any, searched: set[str]) -> None:
        """Add to `_shared` what any fit with the same `_shared_by` settings would compute."""
        parts = checked_rows(data), checked_rows(validation)
        self._add_shared(*parts, self._checked_settings(), self._seed(), searched)

    def _seed(self) -> int:
        return int(_generator(self.random_state).integers(2**31))

    def _simplified(self, data: LabeledData) -> LabeledData:
        """What many fits may take in place of `data`, with the same results."""
        return data

    def _needs_the_cluster(self, data: LabeledData) -> bool:
        """Whether each of many fits should have all the workers in turn, and not one each."""
        return False

    def _samples(self, X: Any) -> LabeledData:
        check_is_fitted(self)
        return align_features(as_data(X), self._schema)

    def _outputs(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Scores and decisions, from one pass over the samples."""
        data = self._samples(X)
        scores = self._scores(data)
        return scores, self._verdict.decide(scores, is_nonempty(data))

    def _scores(self, data: LabeledData) -> np.ndarray:
        scores = self._raw_scores(data) - self._verdict.thresholds
        return np.where(is_nonempty(data)[:, None], scores, np.minimum(scores, -1))

    def _require_instances(self) -> None:
        if self._schema.kind not in self._explains:
            raise InputError(
                f"An explanation names a bag's instances, and this model takes {self._schema.kind}."
            )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def _fit(
        self,
        data: LabeledData,
        validation: LabeledData | None,
        chosen: dict[str, Any],
        seed: int,
    ) -> DecisionRule: ...

    @abstractmethod
    def _add_shared(
        self,
        data: LabeledData,
        validation: LabeledData,
        chosen: dict[str, Any],
        seed: int,
        searched: set[str],
    ) -> None: ...

    @abstractmethod
    def _search_space(self, data: LabeledData) -> dict[str, Any]:
        """What a sweep searches if its job does not say, as a job would put it."""

    @abstractmethod
    def _effective_settings(self, data: LabeledData) -> dict[str, Any]:
        """Equal for two estimators that would fit the same model to `data`."""

    @abstractmethod
    def _worker_resources(self, data: LabeledData) -> Resources:
        """`resources` as a fit would use them on the connected Ray."""

    @abstractmethod
    def _fit_seconds(self, data: LabeledData, has_validation: bool) -> float:
        """A fit's time on one core, closely enough to tell seconds from minutes."""

    @abstractmethod
    def _gains_from_ray(self, data: LabeledData, has_validation: bool) -> bool:
        """Whether a local Ray would save this fit more time than it takes to start."""

    @abstractmethod
    def _raw_scores(self, data: LabeledData) -> np.ndarray: ...

    @abstractmethod
    def _explain(self, data: LabeledData) -> list[np.ndarray]: ...

    @abstractmethod
    def _state(self) -> tuple[dict[str, Any], Arrays]:
        """The method's own part of the model file: header entries and arrays."""

    @abstractmethod
    def _restore(self, header: dict[str, Any], arrays: Arrays) -> None: ...


def _generator(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError):
        raise InputError(
            f"random_state is {random_state!r}. Give a whole number of 0 or more, or None."
        ) from None
