"""`MethodSpec`: what fits, sweeps and comparisons need to know of a method."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, warn_of_data
from raymiml.data.align import Schema, require_whole_grids
from raymiml.data.copies import with_copy_keys
from raymiml.data.dataset import LabeledData, bag_sizes, concatenate, is_nonempty, kind_of
from raymiml.data.kinds import KINDS
from raymiml.data.kinds.base import digest
from raymiml.data.kinds.texts import PATHS_HINT
from raymiml.data.label_lists import positive_class, with_others_absent
from raymiml.data.targets import Targets
from raymiml.data.votes.own_consensus import with_own_consensus
from raymiml.estimators import encoding, inputs
from raymiml.estimators.coasl_predictor import EarlierModel
from raymiml.estimators.context import FitContext
from raymiml.estimators.fitted import BagSizes, FittedModel, Predictor
from raymiml.estimators.inputs import digest_samples, recognise
from raymiml.estimators.settings import Settings, check_settings, default_settings
from raymiml.labels.correction import correct_labels
from raymiml.labels.decision_rule import (
    NO_EMPTY_RECORDINGS,
    DecisionRule,
    Predictions,
    check_class_objective,
    has_no_label,
)

log = logging.getLogger(__name__)

_MARKS = "Y", "weights", "trusted"


@dataclass(frozen=True)
class MethodSpec(ABC):
    """A method with its checked settings and its seed: an unfitted model, as a run holds it.

    A subclass sets the class variables, and implements `fit_predictor`, `search_space` and
    `estimate_seconds`. The other methods have defaults.

    name, title: the method in job and model files, and in reports.
    estimator: the scikit-learn class, whose signature defines the settings and their defaults.
    predictor: the class of what `fit_predictor` returns, which loads itself from a model file.
    kinds: the arrays that it learns from, "bags" or "vectors". It also takes every kind of sample
        that is encoded as those, if the estimator has the settings of that kind's encoder.
    search_metric: what a sweep chooses by, unless its job says otherwise.
    has_epochs: whether a sweep can stop a trial early.
    can_use_gpu: whether its fits should reserve the GPUs that a job asks for.
    feature_settings: the settings that `precompute` depends on, beside the encoder's.
    ranking_settings: cheaper ones, for fits that only rank a sweep's trials or an audit's entries.

    `may_train_on_validation` is set by a run that has itself split the validation data from the
    training file. A method that has no other use for that data can then learn from it.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    estimator: ClassVar[type]
    predictor: ClassVar[type[Predictor]]
    kinds: ClassVar[tuple[str, ...]]
    search_metric: ClassVar[str] = "f1_micro"
    has_epochs: ClassVar[bool] = False
    can_use_gpu: ClassVar[bool] = False
    feature_settings: ClassVar[tuple[str, ...]] = ()
    ranking_settings: ClassVar[Mapping[str, Any]] = {}

    settings: Settings
    random_state: Any = None
    may_train_on_validation: bool = False

    @classmethod
    def create(cls, random_state: Any = None, **settings: Any) -> Self:
        """Make a spec with the estimator's defaults, changed by `settings`."""
        return cls(default_settings(cls.estimator), random_state).with_settings(settings)

    def with_settings(self, changes: Mapping[str, Any]) -> Self:
        return replace(self, settings=self.settings | check_settings(self.estimator, changes))

    @cached_property
    def seed(self) -> int:
        """The integer from which all of a fit's randomness follows. It is drawn once."""
        state = self.random_state
        state = state.randint(2**31) if isinstance(state, np.random.RandomState) else state
        try:
            return int(np.random.default_rng(state).integers(2**31))
        except (TypeError, ValueError):
            raise InputError(
                f"random_state is {state!r}. Give a whole number of 0 or more, or None."
            ) from None

    def fit(
        self, data: LabeledData, validation: LabeledData | None, context: FitContext
    ) -> FittedModel:
        """Encode the samples, correct their labels, learn, and set the thresholds.

        `validation` is aligned to `data`, and the slow checks have been made.
        """
        data, validation = with_own_consensus(data, validation)
        self.check_data(data)
        learned = [data, validation] if validation and self.may_train_on_validation else [data]
        if any(part.origin.copy_keys is None for part in learned):
            data, *rest = learned = with_copy_keys(learned, context.digests, context.executor)
            validation = rest[0] if rest else validation
        schema, trained_on = Schema.of(data), digest_samples(learned)
        # What an earlier model has learned, as keys: encoding may drop rows, and hides the content.
        inherited = data.origin.copy_keys[:0]
        if self.earlier and (before := self.earlier.model.trained_on) is not None:
            trained_on = np.union1d(trained_on, before)
            if not validation:
                inherited = data.origin.copy_keys[recognise(data, before, context)]

        samples = data.X
        data, validation, encoder = encoding.encode_for_training(self, data, validation, context)
        if encoder:
            encoder.warn_if_unsuited(samples)
            self.check_data(data)

        joined = [validation] if validation and self.trains_on(validation) else []
        sizes, is_held_out = _given_bag_sizes([data, *joined]), np.zeros(len(data), bool)
        if not validation:
            is_held_out = self.held_out_rows(data, np.isin(data.origin.copy_keys, inherited))
        data, validation = self.with_corrected_labels(data, validation, context)

        validation = validation and inputs.drop_unchecked(validation)
        joined = [validation] if validation and self.trains_on(validation) else []
        inputs.warn_of_rare_labels(concatenate([data, *joined]) if joined else data)
        may_be_empty = data.origin.seconds is not None and not self.is_exclusive(data)
        if may_be_empty and not any(has_no_label(part).any() for part in (data, *joined)):
            log.info("%s", NO_EMPTY_RECORDINGS)
        spec = self
        if is_held_out.any():
            data, validation = data[~is_held_out], data[is_held_out]
            spec = replace(self, may_train_on_validation=True)
        train = self.with_backgrounds(inputs.drop_unchecked(data))
        train = concatenate([train, *joined]) if joined else train
        predictor, rule = spec.fit_predictor(train, validation, self.seed, context)

        state = int(self.random_state) if isinstance(self.random_state, Integral) else None
        parameters = dict(sorted(self.settings.items())) | {"random_state": state}
        rule = _finished_rule(self, rule, data)
        model = FittedModel(self.name, parameters, schema, predictor, rule, encoder=encoder)
        return replace(model, bag_sizes=sizes, classes=data.origin.classes, trained_on=trained_on)

    def with_corrected_labels(
        self,
        data: LabeledData,
        validation: LabeledData | None,
        context: FitContext,
        keep: bool = False,
    ) -> tuple[LabeledData, LabeledData | None]:
        """Correct the labels of encoded data. `keep` them in the context for a sweep's trials."""
        if self.is_exclusive(data):
            data = _trusted_as_classes(data)
            validation = validation and _trusted_as_classes(validation)
        backbone, is_split = encoding.fit_encoder(self, data, context), self.may_train_on_validation
        marks = (getattr(part, name) for part in (data, validation) if part for name in _MARKS)
        facts = [self.seed, is_split, backbone.key if backbone else data.origin.encoder_key]
        is_shared = keep or context.corrected
        key = digest([own for own in marks if own is not None], facts) if is_shared else ""
        if known := context.corrected.get(key):
            return replace(data, **known[0]), validation and replace(validation, **known[1])

        def as_arrays(part: LabeledData) -> LabeledData:
            return encoding.training_arrays(backbone, part, context) if backbone else part

        parts = correct_labels(data, validation, as_arrays, self.seed, is_split, context.executor)
        if keep and parts[0] is not data:
            context.corrected[key] = [{n: getattr(p, n) for n in _MARKS} for p in parts if p]
        return parts

    @cached_property
    def earlier(self) -> EarlierModel | None:
        """The model that training starts from, if there is one."""
        return EarlierModel.named_by(self.settings.get("pretrained"))

    def is_exclusive(self, data: LabeledData) -> bool:
        """Tell whether each sample has one class. A lone label is present or absent anyway."""
        return bool(self.settings.get("exclusive")) and data.Y.shape[1] > 1

    def takes_backgrounds(self, data: LabeledData) -> bool:
        """Tell whether it adds the encoder's generated samples, which have no label or class."""
        return not self.is_exclusive(data)

    def with_backgrounds(self, data: LabeledData) -> LabeledData:
        return encoding.with_backgrounds(data) if self.takes_backgrounds(data) else data

    def trains_on(self, validation: LabeledData) -> bool:
        """Tell whether `fit_predictor` gets these samples at the end of its training data too."""
        return False

    def trains_backbone(self, data: LabeledData) -> bool:
        """Tell whether `fit_predictor` gets the files themselves, to fine-tune their encoder."""
        return False

    def encoder_settings(self, data: LabeledData) -> Settings:
        """Give the settings that the encoder of these samples is opened with."""
        return {name: self.settings[name] for name in kind_of(data).encoder_settings}

    def held_out_rows(self, data: LabeledData, is_learned: np.ndarray) -> np.ndarray:
        """Mark the samples to validate on if a fit gets none. `earlier` knows `is_learned`."""
        return np.zeros(len(data), dtype=bool)

    def predict_validation(
        self, model: FittedModel, validation: LabeledData, context: FitContext
    ) -> Predictions:
        """Predict the validation data of `model`'s fit, by scores that did not train on it."""
        return model.predict(validation, context)

    @abstractmethod
    def fit_predictor(
        self, data: LabeledData, validation: LabeledData | None, seed: int, context: FitContext
    ) -> tuple[Predictor, DecisionRule]:
        """Learn from samples that each have a checked entry. `Targets.of` gives what to learn."""

    @abstractmethod
    def search_space(self, data: LabeledData) -> Settings:
        """Give the space that a sweep searches by default, as a job file would put it."""

    @abstractmethod
    def estimate_seconds(self, data: LabeledData, has_validation: bool) -> float:
        """Estimate a fit's time on one core, closely enough to tell seconds from minutes."""

    def effective_settings(self, data: LabeledData) -> Settings:
        """Resolve the settings, so that they are equal for specs that would fit the same model."""
        unused = {name for kind in KINDS.values() for name in kind.encoder_settings}
        unused -= set(kind_of(data).encoder_settings)
        return {name: value for name, value in self.settings.items() if name not in unused}

    def check_data(self, data: LabeledData) -> None:
        """Refuse data that the method cannot learn from. This check is quick."""
        source = data.origin.source
        require_kind(self, data)
        inputs.require_labels(data)
        if self.earlier and not data.origin.encoder_key:
            self.earlier.require_suited(data, self.settings)
        require_whole_grids(data, data.origin.encoding)
        if not is_nonempty(data).any():
            raise InputError(f"{source}: no bag has an instance.")
        if np.fmax.reduce(Targets.of(data).marks, axis=None, initial=0) < 1:
            raise InputError(f"{source}: no sample has a label, so there is nothing to learn.")
        if data.origin.classes and data.Y.shape[1] == 1:
            raise InputError(f'{source}: all samples are of the one class "{data.label_names[0]}".')
        if self.is_exclusive(data):
            inputs.require_one_class(data)
            check_class_objective(self.settings["threshold"], data.Y.shape[1])

    def check_resources(self, parts: Sequence[LabeledData], resources: Resources | None) -> None:
        """Refuse a fit on `parts[0]` that this machine or the connected Ray cannot do."""
        if resources is not None:
            from raymiml.cluster import capacity, shared_files

            capacity.refuse_excess(resources)
            if paths := [path for part in parts for path in kind_of(part).files(part.X)]:
                shared_files.require_shared(paths, resources)

    def worker_resources(self, data: LabeledData, resources: Resources) -> Resources:
        """Resolve `resources` as a fit would use them on the connected Ray."""
        return resources

    def precompute(  # noqa: B027
        self, data: LabeledData, validation: LabeledData, searched: set[str], context: FitContext
    ) -> None:
        """Keep in the context the work on encoded data that a sweep's trials have in common."""


def require_kind(spec: MethodSpec, data: LabeledData) -> None:
    """Refuse a kind of sample that the method cannot learn from."""
    taken = [
        name
        for name, kind in KINDS.items()
        if ("bags" if kind.has_instances else "vectors") in spec.kinds
        and spec.settings.keys() >= set(kind.encoder_settings)
    ]
    if data.kind not in taken:
        kind, kinds = kind_of(data), " or ".join(filter(None, [", ".join(taken[:-1]), taken[-1]]))
        is_path = kind.is_file and isinstance(data.X[0], str)
        is_prose = is_path and not any(map(kind.has_name, data.X[:100]))
        raise InputError(
            f"{data.origin.source} holds {data.kind}, and {spec.estimator.__name__} learns from "
            f"{kinds}." + f" {PATHS_HINT}" * is_prose
        )


def _finished_rule(spec: MethodSpec, rule: DecisionRule, data: LabeledData) -> DecisionRule:
    """Apply what is the same for all methods: exclusive classes, and a fixed probability."""
    objective = spec.settings.get("threshold", "f1_micro")
    if spec.is_exclusive(data):
        rule = replace(rule, thresholds=0 * rule.thresholds, exclusive=True)
    if (rule.exclusive or not rule.held_out) and rule.can_tune(objective):
        rule = rule.tuned(objective, positive_class(data.label_names))
    rule = rule.summarised()
    if unsupported := rule.describe_unsupported(objective, data.label_names):
        warn_of_data(unsupported)
    return rule


def _given_bag_sizes(parts: list[LabeledData]) -> BagSizes | None:
    """Measure the bags. Checked detections have any length, so added samples stay out."""
    if not kind_of(parts[0]).has_instances:
        return None
    sizes = np.concatenate([bag_sizes(part) for part in parts])
    is_given = np.concatenate([~np.isnan(np.fmax.reduce(part.Y, axis=1)) for part in parts])
    usual = sizes[is_given] if sizes[is_given].any() else sizes
    return BagSizes(int(np.ceil(np.median(usual[usual > 0]))), int(usual.max()))


def _trusted_as_classes(data: LabeledData) -> LabeledData:
    return data if data.trusted is None else replace(data, trusted=with_others_absent(data.trusted))
