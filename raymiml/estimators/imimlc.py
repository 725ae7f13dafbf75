"""The `IMIMLC` estimator, its predictor and its spec."""

import logging
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, counted, warn_of_data
from raymiml.core.memory import gigabytes, require_memory
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, as_bags, bag_sizes, concatenate, is_nonempty
from raymiml.data.kinds.base import digest
from raymiml.data.outliers import OutlierCompressor
from raymiml.data.targets import is_checked
from raymiml.estimators.base import Estimator
from raymiml.estimators.context import FitContext
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.settings import (
    Auto,
    Band,
    BoolOrPath,
    Count,
    ImageSize,
    NameOrPath,
    Positive,
    SampleRate,
    Settings,
    Span,
    SpansByDepth,
    default_settings,
)
from raymiml.estimators.spec import MethodSpec
from raymiml.imimlc import cost, recipes, sampling
from raymiml.imimlc.auto import AutoModel
from raymiml.imimlc.config import IMIMLCConfig, mixture_sizes, resolve_settings
from raymiml.imimlc.features import instance_selection
from raymiml.imimlc.paper import PaperModel
from raymiml.imimlc.paths import Checkpoints, ExactPath, FitPath, LowRankPath, Precomputed
from raymiml.labels.decision_rule import DecisionRule, Predictions
from raymiml.labels.thresholds import N_FOLDS, Objective, needs_folds
from raymiml.storage.model_file import Arrays, from_arrays, to_arrays

log = logging.getLogger(__name__)


@dataclass(repr=False, eq=False)
class IMIMLC(Estimator):
    """Imbalanced multi-instance multi-label learning with a coded ensemble of SVMs.

    It learns from bags, and treats plain vectors as bags of one. A frozen encoder turns pictures
    into bags of cells, recordings into bags of windows, and texts into bags of sentences.

    Parameters
    ----------
    recipe : {"auto", "paper"}, default="auto"
        "paper" is the method of Zhang, Luo, Liu and Hou (2024). "auto" gives its three stages
        richer kernels, a model of instances and out-of-fold scores, and needs no validation data.
    subset_size : int, default=3
        The paper's k, the number of labels in a subtask.
    n_subtasks : int or "auto", default="auto"
        The paper's d. "auto" is the number of labels, or four times that with "paper".
    k, d : int, optional
        The paper's names for `subset_size` and `n_subtasks`. If given, they take their place.
    n_components : int or "auto", default="auto"
        The size of the Gaussian mixture. "auto" is 4, or with "paper" the best of 1, 2, 4, 8 and
        16 by micro F1 on the validation data, if there is any.
    kernel_gamma : float, default=0.5
        Of the base SVMs' RBF kernel, on Fisher vectors of unit length.
    base_cost : float, default=10.0
        The base SVMs' penalty for violating the margin.
    threshold_cost : float or "auto", default="auto"
        The same for the threshold SVMs. "auto" is 3, or 1 with "paper".
    threshold : str, dict or float, default="f1_micro"
        What the thresholds are tuned for: "f1_micro", "f1_macro", "hamming", {"precision": p}
        or {"recall": r}. A number is the probability from which a label is predicted.
    rank : int, "auto" or "exact", default="auto"
        "exact" uses whole kernel matrices. A number takes the large-data path, with so many
        landmark bags. "auto" chooses from estimates of time and memory.
    encoder : str or path, default="auto"
        The frozen network: a timm name, a Hugging Face name or folder, or a .onnx file. "auto" is
        DINOv2-small for pictures, ResNet-18 for recordings, and all-MiniLM-L6-v2 for texts.
    sample_rate : int or "auto", default="auto"
        The rate in Hz that a .onnx sound model hears. Other models declare theirs.
    window, hop : float or "auto", default="auto"
        The seconds in each window of a recording, and between windows. "auto" is the encoder's own
        window or else a second, and three quarters of a window.
    band : pair of floats or "auto", default="auto"
        The lowest and highest frequency that is heard in a recording. "auto" is 20 to 16,000 Hz,
        or as far as the training recordings' sample rate allows.
    pretrained : bool or path, default=True
        True fetches a timm network's weights by name, and a path reads them from a file.
    image_size : int or "auto", default="auto"
        The side of the square that pictures are resized to. "auto" is the encoder's own.
    pixel_range : pair of floats, dict or "auto", default="auto"
        The values that become black and white in pictures of more than 8 bits, as for `CoASL`.
    mixed_precision : bool, default=True
        Encode in bfloat16 where the hardware has it.
    exclusive : bool, default=False
        Each sample has exactly one of the labels, and exactly one is predicted. A `y` of classes
        implies it.
    random_state : int, optional
        The seed of all randomness.
    resources : Resources, optional
        With these the SVMs are Ray tasks. Without them it fits in this process.

    Attributes
    ----------
    label_names_, feature_names_ : list of str
        The columns of the outputs, and of the inputs if they had names.
    subset_size_, n_subtasks_, n_components_ : int
        The values that the fit used.

    Examples
    --------
    >>> from raymiml import IMIMLC, read_dataset
    >>> data = read_dataset("demo:bags")
    >>> model = IMIMLC(random_state=0).fit(data[:200])
    >>> model.predict(data[200:205]).shape
    (5, 10)
    >>> model.explain(data[200])[0].shape == (len(data.X[200]), 10)
    True
    """

    recipe: Literal["auto", "paper"] = "auto"
    _: KW_ONLY
    subset_size: Count = 3
    n_subtasks: Count | Auto = "auto"
    k: Count | None = None
    d: Count | Auto | None = None
    n_components: Count | Auto = "auto"
    kernel_gamma: Positive = 0.5
    base_cost: Positive = 10.0
    threshold_cost: Positive | Auto = "auto"
    threshold: Objective = "f1_micro"
    rank: Count | Literal["auto", "exact"] = "auto"
    encoder: NameOrPath = "auto"
    sample_rate: SampleRate | Auto = "auto"
    window: Positive | Auto = "auto"
    hop: Positive | Auto = "auto"
    band: Band | Auto = "auto"
    pretrained: BoolOrPath = True
    image_size: ImageSize | Auto = "auto"
    pixel_range: Span | SpansByDepth | Auto = "auto"
    mixed_precision: bool = True
    exclusive: bool = False
    random_state: Any = None
    resources: Resources | None = None

    def _spec_class(self) -> type[MethodSpec]:
        return IMIMLCSpec


@dataclass(frozen=True)
class IMIMLCPredictor:
    """The three fitted stages of either recipe, as a `Predictor`.

    out_of_fold: the predictions for the validation bags that it trained on. They are not saved.
    """

    compressor: OutlierCompressor
    stages: AutoModel | PaperModel
    out_of_fold: Predictions | None = None
    can_explain = True

    def raw_scores(self, data: LabeledData, context: FitContext) -> np.ndarray:
        return self.stages.scores(as_bags(self.compressor.apply(data)))

    def explain(self, data: LabeledData) -> list[np.ndarray]:
        return self.stages.explain(as_bags(self.compressor.apply(data)))

    def instance_shares(self, data: LabeledData) -> list[np.ndarray]:
        return self.stages.instance_shares(as_bags(self.compressor.apply(data)))

    def fitted_attributes(self) -> dict[str, Any]:
        (d, k), n_components = self.stages.subtasks.shape, len(self.stages.mixture.weights)
        return {"n_components_": n_components, "n_subtasks_": d, "subset_size_": k}

    def to_file(self) -> tuple[dict[str, Any], Arrays]:
        return {}, to_arrays(self.compressor, "outliers") | to_arrays(self.stages, "stages")

    @classmethod
    def from_file(cls, header: dict[str, Any], arrays: Arrays) -> Self:
        model_class = PaperModel if header["parameters"]["recipe"] == "paper" else AutoModel
        compressor = from_arrays(OutlierCompressor, arrays, "outliers")
        return cls(compressor, from_arrays(model_class, arrays, "stages"))


class IMIMLCSpec(MethodSpec):
    """How IMIMLC is fitted, searched and placed on workers."""

    name, title, estimator, predictor = "imimlc", "IMIMLC", IMIMLC, IMIMLCPredictor
    kinds = ("bags", "vectors")
    feature_settings = ("recipe", "n_components", "rank")

    def trains_on(self, validation: LabeledData) -> bool:
        """Leave out a validation part that is too large to be held out for the last stage."""
        may_join = self.may_train_on_validation and self.settings["recipe"] == "auto"
        return may_join and len(validation) <= sampling.MAX_HELD_OUT

    def takes_backgrounds(self, data: LabeledData) -> bool:
        """Take none for the paper's recipe, whose one mixture would describe little else."""
        return self.settings["recipe"] != "paper" and super().takes_backgrounds(data)

    def fit_predictor(
        self, data: LabeledData, validation: LabeledData | None, seed: int, context: FitContext
    ) -> tuple[IMIMLCPredictor, DecisionRule]:
        settings, (size, rank) = self.settings, self.size_and_rank(data)
        config = IMIMLCConfig.of(settings, size.n_labels, validation is not None, seed)
        _record_path(size, rank, settings)
        _warn_of_caps(size.n_labels, config.subtasks, settings)
        config, executor = replace(config, rank=rank), context.executor
        n_joined = len(validation) if validation and self.trains_on(validation) else 0
        key = digest([config.subtasks], [sorted(settings.items()), seed, rank, size])
        checkpoints = Checkpoints(context.checkpoint_dir if rank else None, key)
        # What a sweep has precomputed is for the training bags alone.
        shared = not n_joined and context.precomputed.get(self._precomputed_key(data))
        path: FitPath = ExactPath(config, executor, shared or Precomputed())
        if rank:
            path = LowRankPath(config, executor, checkpoints)

        find_outliers = OutlierCompressor.fit_sample
        compressor = checkpoints.run("search for outliers", find_outliers, data.X, seed, executor)
        data, validation = compressor.apply(data), validation and compressor.apply(validation)
        objective = settings["threshold"]
        if settings["recipe"] == "paper":
            stages, rule = recipes.fit_paper(data, validation, objective, path)
            return IMIMLCPredictor(compressor, stages), rule
        is_validation = np.arange(len(data)) >= len(data) - n_joined
        model, rule, out_of_fold = recipes.fit_auto(data, is_validation, objective, path)
        return IMIMLCPredictor(compressor, model, out_of_fold), rule

    def predict_validation(
        self, model: FittedModel, validation: LabeledData, context: FitContext
    ) -> Predictions:
        assert isinstance(model.predictor, IMIMLCPredictor)
        predictions, out_of_fold = model.predict(validation, context), model.predictor.out_of_fold
        if out_of_fold and model.rule.exclusive:
            out_of_fold = model.rule.predict(out_of_fold.logits, np.array([True]))
        was_trained_on = is_nonempty(validation) & is_checked(validation)
        for array, own in zip(predictions, out_of_fold or (), strict=False):
            array[was_trained_on] = own
        return predictions

    def search_space(self, data: LabeledData) -> Settings:
        return {
            "subset_size": [2, 3, 4, 5, 6],
            "n_subtasks": [multiple * data.Y.shape[1] for multiple in (1, 2, 3, 4)],
            "kernel_gamma": {"low": 0.1, "high": 4, "log": True},
            "base_cost": {"low": 1, "high": 100, "log": True},
            "threshold_cost": {"low": 0.1, "high": 10, "log": True},
        }

    def estimate_seconds(self, data: LabeledData, has_validation: bool) -> float:
        (size, rank), settings = self.size_and_rank(data), self.settings
        n_fits = len(mixture_sizes(settings, has_validation))
        if settings["recipe"] == "paper" and needs_folds(settings["threshold"], data, None):
            n_fits += N_FOLDS
        return n_fits * cost.estimate_seconds(size, settings["recipe"], rank)

    def effective_settings(self, data: LabeledData) -> Settings:
        return resolve_settings(super().effective_settings(data), data.Y.shape[1])

    def size_and_rank(self, data: LabeledData) -> tuple[cost.ProblemSize, int | None]:
        """Measure the problem, and choose the large-data path's rank, or None for exact kernels."""
        settings, sizes = self.effective_settings(data), bag_sizes(data)
        if settings["recipe"] == "auto":
            sizes = np.minimum(sizes, instance_selection.n_kept(data.Y.shape[1]))
        k, d = settings["subset_size"], settings["n_subtasks"]
        size = cost.ProblemSize.of(data.Y, int(sizes.sum()), data.n_features, k, d)
        return size, cost.resolve_rank(size, settings["recipe"], settings["rank"])

    def check_data(self, data: LabeledData) -> None:
        super().check_data(data)
        if self.settings["subset_size"] == 1 < data.Y.shape[1]:
            raise InputError(
                "subset_size is 1, which leaves a subtask no label to tell its own from. "
                "Give 2 or more."
            )

    def check_resources(self, parts: Sequence[LabeledData], resources: Resources | None) -> None:
        super().check_resources(parts, resources)
        joined = [part for part in parts[1:2] if self.trains_on(part)]
        size, rank = self.size_and_rank(concatenate([parts[0], *joined]))
        remedy = f"Lower rank, which is {rank}" if rank else f"Set rank to {cost.DEFAULT_RANK}"
        n_bytes = cost.estimate_bytes(size, self.settings["recipe"], rank)
        require_memory(n_bytes, f"{remedy}, or train on a part of the data with data.subsample.")

    def worker_resources(self, data: LabeledData, resources: Resources) -> Resources:
        """Hold no GPU, since SVMs have no use for one."""
        return replace(resources, gpus_per_worker=0)

    def precompute(
        self, data: LabeledData, validation: LabeledData, searched: set[str], context: FitContext
    ) -> None:
        # The features depend on the labels, which each fit corrects for itself.
        if self.size_and_rank(data)[1] or data.trusted is not None or data.weights is not None:
            return
        config = IMIMLCConfig.of(self.settings, data.Y.shape[1], True, self.seed)
        compressor = OutlierCompressor.fit_sample(data.X, config.seed, context.executor)
        data, validation = compressor.apply(data), compressor.apply(validation)
        path, is_gamma_fixed = ExactPath(config, context.executor), "kernel_gamma" not in searched
        if self.settings["recipe"] == "paper":
            path.precompute_paper(data, validation, kernels=is_gamma_fixed)
        else:
            path.precompute_auto(data, kernels=is_gamma_fixed)
        context.precomputed[self._precomputed_key(data)] = path.shared

    def _precomputed_key(self, data: LabeledData) -> str:
        return repr([data.origin.encoder_key, *map(self.settings.get, self.feature_settings)])


def _record_path(size: cost.ProblemSize, rank: int | None, settings: Settings) -> None:
    """Put the path and the estimates behind it in the run's history, and say if it is not exact."""
    details: dict[str, Any] = {"path": "large-data" if rank else "exact", "rank": rank}
    for name, own in (("exact", None), ("large_data", rank or min(size.n_bags, cost.DEFAULT_RANK))):
        details[f"{name}_seconds"] = round(cost.estimate_seconds(size, settings["recipe"], own))
        details[f"{name}_bytes"] = round(cost.estimate_bytes(size, settings["recipe"], own))
    with stage("Choosing the path", **details):
        if rank and settings["rank"] == "auto":
            log.info(
                "Taking the large-data path at rank %d, for about %s s on one core. Exact kernels "
                "would need about %s s and %s.",
                rank,
                *(f"{details[key]:,}" for key in ("large_data_seconds", "exact_seconds")),
                gigabytes(details["exact_bytes"]),
            )


def _warn_of_caps(n_labels: int, subtasks: np.ndarray, settings: Settings) -> None:
    """Warn if the number of labels has changed the k or the d that the user has set."""
    (d, k), changes = subtasks.shape, []
    asked_k, asked_d = settings["subset_size"], settings["n_subtasks"]
    if asked_k not in (k, default_settings(IMIMLC)["subset_size"]):
        changes.append(f"subset_size is capped at {k}, from {asked_k}")
    if asked_d != "auto" and d < asked_d:
        changes.append(f"n_subtasks is capped at {d}, from {asked_d}")
    elif asked_d != "auto" and d > asked_d:
        changes.append(f"n_subtasks is raised to {d}, from {asked_d}, to cover them")
    if changes:
        warn_of_data(f"With {counted(n_labels, 'label')}, {' and '.join(changes)}.")
