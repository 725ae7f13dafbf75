"""The scikit-learn interface that both estimators share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from raymiml.cluster.connection import require_usable
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError
from raymiml.core.progress import Stage, listening
from raymiml.data.dataset import LabeledData, require_loadable
from raymiml.data.readers.shards.reader import is_ray_dataset, reading_on
from raymiml.data.targets import Targets
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import open_encoder
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.inputs import (
    align_for_scoring,
    as_data,
    with_trusted,
    with_validation,
    without_shared,
)
from raymiml.estimators.onnx_export import export_onnx, is_onnx_name
from raymiml.estimators.settings import check_settings, settings_of
from raymiml.estimators.spec import MethodSpec
from raymiml.evaluation import metrics
from raymiml.labels.decision_rule import Predictions
from raymiml.labels.thresholds import Objective
from raymiml.storage.location import Location, PathLike
from raymiml.storage.model_file import require_model_or_nothing
from raymiml.storage.outputs import Output


class Estimator(ClassifierMixin, BaseEstimator, ABC):
    """A multi-label classifier that fits through its `MethodSpec`, and holds the result."""

    random_state: Any
    resources: Resources | None
    _model: FittedModel

    @abstractmethod
    def _spec_class(self) -> type[MethodSpec]: ...

    def fit(
        self,
        X: Any,
        Y: Any = None,
        *,
        y: Any = None,
        label_names: Any = None,
        feature_names: Any = None,
        groups: Any = None,
        validation: Any = None,
        trusted: Any = None,
        callback: Callable[[dict[str, Any]], object] | None = None,
    ) -> Self:
        """Learn from labelled samples.

        Parameters
        ----------
        X : LabeledData, list of arrays, array of shape (n_samples, n_features), paths, or Texts
            A data set with its labels, which may be a `ray.data.Dataset`; or bags, vectors,
            pictures, recordings or texts.
        Y, y : array of shape (n_samples, n_labels), optional
            1 for present, 0 or -1 for absent, and NaN for not checked. Or, of shape (n_samples,), a
            class for each sample, as text or whole numbers. A flat `y` of 0 and 1, or of -1 and 1,
            is one label unless `exclusive` is set. Give it by either name.
        label_names, feature_names : list of str, optional
            By default those of a `LabeledData`, or of a data frame's columns.
        groups : list of str, optional
            A name per sample. The model's own splits keep samples that share one together.
        validation : LabeledData or tuple (X, Y), optional
            Held-out data for the model's own choices. It is never trained on, nor are its copies.
        trusted : array of shape (n_samples, n_labels) or LabeledData, optional
            An expert's answers, with NaN where no expert looked. They override `Y`, and teach how
            to correct the rest of it. A `LabeledData` is matched by id, and may add samples.
        callback : callable, optional
            Gets a dict after each epoch of Co-ASL's peers, with its `epoch` and validation `map`,
            or after each `stage` of IMIMLC. `ray.tune.report` will do. An exception ends the fit.

        Returns
        -------
        self
        """
        spec = self._spec_class()(settings_of(self), self.random_state)
        names = {"label_names": label_names, "feature_names": feature_names, "groups": groups}
        context = FitContext(self._resources_for(X))
        with reading_on(context.executor):
            data = as_data(X, Y, y, classes=[] if spec.settings.get("exclusive") else None, **names)
        n_given, data = len(data), with_trusted(data, trusted)
        spec = spec.with_settings({"exclusive": True}) if data.origin.classes else spec
        spec.check_data(data)
        if validation is not None:
            data, validation = with_validation(data, n_given, validation, spec.is_exclusive(data))
        parts = [data, validation] if validation else [data]
        open_encoder(spec, data, context)
        context.digests.update(require_loadable(parts))
        spec.check_resources(parts, context.resources)
        if validation:
            data = without_shared(data, validation, context)
            validation = spec.earlier.unlearned(validation, context) if spec.earlier else validation

        def report(stage: Stage) -> None:
            is_wanted = (stage.name == "Epoch") == spec.has_epochs
            if callback and is_wanted and stage.seconds is not None:
                callback({"stage": stage.name, **stage.details, "seconds": stage.seconds})

        with listening(report):
            model = spec.fit(data, validation, context)
        if hasattr(self, "_model"):
            model = replace(model, reader_options=self._model.reader_options)
        return self._set_model(model)

    def decision_function(self, X: Any) -> np.ndarray:
        """Score each label of each sample. A label is predicted from 0 up.

        Parameters
        ----------
        X : LabeledData, or samples as for `fit`

        Returns
        -------
        ndarray of shape (n_samples, n_labels)
            After a fit on two classes, of shape (n_samples,): the scores of the second.
        """
        margins = self._predict(X).margins
        return margins[:, 1] if len(fitted_model(self).classes or ()) == 2 else margins

    def predict(self, X: Any) -> np.ndarray:
        """Predict each sample's labels.

        Parameters
        ----------
        X : LabeledData, or samples as for `fit`

        Returns
        -------
        ndarray of shape (n_samples, n_labels)
            1 for present and 0 for absent, in the order of `label_names_`. After a fit on classes,
            of shape (n_samples,): each sample's class, or None for a bag without instances.
        """
        margins, _, labels = self._predict(X)
        if not self._model.classes:
            return labels.astype(int)
        classes, has_class = self.classes_[margins.argmax(axis=1)], labels.any(axis=1)
        if not has_class.all():
            classes = classes.astype(object)
            classes[~has_class] = None
        return np.asarray(classes)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimate the probability that each label is present. Those of classes sum to 1.

        Parameters
        ----------
        X : LabeledData, or samples as for `fit`

        Returns
        -------
        ndarray of shape (n_samples, n_labels)
        """
        return np.asarray(expit(self._predict(X).logits))

    def predict_dataset(self, dataset: Any) -> Any:
        """Predict a Ray Dataset lazily, on a pool of actors that each hold the model.

        Parameters
        ----------
        dataset : ray.data.Dataset
            With a row per sample: its `id`, and its `features`, `instances`, `path` or text.

        Returns
        -------
        ray.data.Dataset
            Of `id`, `labels`, and a probability `p_NAME` for each label.
        """
        from raymiml.estimators.dataset_prediction import predict_dataset

        if not is_ray_dataset(dataset) or not (resources := self._resources_for(dataset)):
            raise InputError("predict_dataset takes a ray.data.Dataset. For others use predict.")
        return predict_dataset(fitted_model(self), dataset, resources)

    def explain(self, X: Any) -> list[np.ndarray]:
        """Score how much each instance of each bag shows each label.

        Parameters
        ----------
        X : LabeledData, or bags as for `fit`

        Returns
        -------
        list of ndarrays of shape (n_instances, n_labels)
            From 0 to 1. They rank the instances within one bag.
        """
        return fitted_model(self).explain(as_data(X), FitContext(self.resources))

    def predict_instances(self, X: Any) -> list[np.ndarray]:
        """Estimate the probability that each instance of each bag shows each label.

        Unlike the scores of `explain`, these can be compared between bags.

        Parameters
        ----------
        X : LabeledData, or bags, recordings or texts as for `fit`

        Returns
        -------
        list of ndarrays of shape (n_instances, n_labels)
            A recording's instances are its windows, and a text's its sentences, in their order.
        """
        return fitted_model(self).predict_instances(as_data(X), FitContext(self.resources))

    def score(self, X: Any, y: Any = None, *, Y: Any = None) -> float:
        """Compute micro F1, which `GridSearchCV` maximises when it is given no other score.

        For exclusive classes, that is the accuracy.

        Parameters
        ----------
        X, y, Y : LabeledData, or samples and labels as for `fit`

        Returns
        -------
        float
        """
        model = fitted_model(self)
        data = align_for_scoring(as_data_for(model, X, Y, y), model.schema, model.rule.exclusive)
        marks, predictions = Targets.of(data).marks, self._predict(data)
        if model.rule.exclusive:
            return model.scorer(marks, *predictions[1:])["class_accuracy"] or 0.0
        return float(metrics.f1(marks, predictions.labels))

    def with_threshold(self, threshold: Objective) -> Self:
        """Copy the fitted model with other thresholds, without fitting it again.

        They are tuned on the held-out scores that the model keeps. No probability changes.

        Parameters
        ----------
        threshold : str, dict or float
            "f1_micro", "f1_macro", "hamming", {"precision": p}, {"recall": r}, or the probability
            from which a label is predicted. A model without held-out scores takes only the last.

        Returns
        -------
        A fitted estimator
        """
        checked = check_settings(type(self), {"threshold": threshold})
        model = fitted_model(self).with_threshold(checked["threshold"])
        return copy(self).set_params(threshold=threshold)._set_model(model)  # noqa: SLF001

    def save(self, path: PathLike) -> None:
        """Write the model as one safetensors file, which every later release can load.

        Parameters
        ----------
        path : str or path
            A local path, or a URI such as `s3://bucket/model.safetensors`. A name that ends in
            `.onnx` exports the model as `raymiml export` does. raymiml cannot load that file.
            An earlier model is replaced, and any other file is refused.
        """
        if is_onnx_name(target := Location.of(path)):
            return export_onnx(fitted_model(self), Output.checked(target, "export"))
        require_model_or_nothing(target)
        fitted_model(self).save(target)

    def _resources_for(self, X: Any) -> Resources | None:
        """Check the resources. Without any, a Ray Dataset gets what its cluster has."""
        require_usable(self.resources)
        return self.resources or (Resources(None) if is_ray_dataset(X) else None)

    def _predict(self, X: Any) -> Predictions:
        model = fitted_model(self)
        return model.predict(as_data_for(model, X), FitContext(self.resources))

    def _set_model(self, model: FittedModel) -> Self:
        self._model = model
        self.label_names_ = model.schema.label_names
        self.feature_names_ = model.schema.feature_names
        self.n_features_in_ = model.schema.n_features
        # A pair of classes per label. With a flat array, scorers take two labels for two classes.
        self.classes_ = np.array(model.classes or [[0, 1]] * len(self.label_names_))
        for name, value in model.predictor.fitted_attributes().items():
            setattr(self, name, value)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = not getattr(self, "exclusive", False)
        tags.target_tags.multi_output = tags.input_tags.sparse = True
        return tags


# These are functions, since a method of the estimator would be public for good.


def fitted_model(estimator: Estimator) -> FittedModel:
    """Give the model that an estimator holds, or raise `NotFittedError`."""
    check_is_fitted(estimator)
    return estimator._model  # noqa: SLF001


def as_data_for(model: FittedModel, X: Any, Y: Any = None, y: Any = None) -> LabeledData:
    """Read a method's arguments as the samples and the classes that a model knows."""
    classes = (model.classes or []) if model.rule.exclusive else None
    return as_data(X, Y, y, classes, model.schema)


def as_estimator(model: FittedModel, estimator_class: type) -> Estimator:
    """Wrap a model in a fitted estimator with its parameters."""
    return estimator_class(**model.parameters)._set_model(model)  # noqa: SLF001
