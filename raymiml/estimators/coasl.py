"""The `CoASL` estimator and its spec. torch is imported only when it fits or predicts."""

import logging
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np

from raymiml.cluster.resources import Resources
from raymiml.coasl.config import Recipe
from raymiml.coasl.decisions import fit_decision_rule
from raymiml.coasl.inputs import build_inputs, held_out_rows, resolve_settings
from raymiml.core.errors import InputError
from raymiml.core.memory import require_memory
from raymiml.data.dataset import LabeledData, bag_sizes, kind_of
from raymiml.encoders.names import FINE_TUNED_BACKBONE, is_onnx, picture_network
from raymiml.estimators.base import Estimator
from raymiml.estimators.coasl_predictor import CoASLPredictor
from raymiml.estimators.context import FitContext, check_own_gpu
from raymiml.estimators.encoding import fit_encoder
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.settings import (
    Auto,
    Band,
    BoolOrPath,
    Count,
    ImageSize,
    NameOrPath,
    NonNegative,
    Positive,
    SampleRate,
    Settings,
    Share,
    Span,
    SpansByDepth,
    Whole,
)
from raymiml.estimators.spec import MethodSpec
from raymiml.labels.decision_rule import DecisionRule, Predictions
from raymiml.labels.thresholds import N_FOLDS, Objective, joined_folds, needs_folds, threshold_folds

log = logging.getLogger(__name__)

Selection = Literal["entry", "sample", "coteaching_plus", "decoupling", "none"]

_SECONDS_PER_VECTOR = 1e-4


@dataclass(repr=False, eq=False)
class CoASL(Estimator):
    """Two networks with the asymmetric loss, each of which selects what the other learns from.

    It learns from pictures through a frozen encoder's cells or a backbone that it fine-tunes, from
    vectors through an MLP, and from bags through an MLP with attention over the instances.
    Recordings and texts become bags first. A setting of "auto" follows from the kind and the number
    of training samples.

    Parameters
    ----------
    selection : {"entry", "sample", "coteaching_plus", "decoupling", "none"}, default="entry"
        "entry" drops single doubtful labels. "sample" is the method of Marinov et al.
        "coteaching_plus" and "decoupling" learn where the peers disagree. "none" is plain ASL.
    blend : bool, default=True
        With "entry", also train a network with plain cross-entropy, and blend the two as the
        validation data favours. An MLP then also learns from the samples that it held out itself.
    forget_rate : float or "auto", default="auto"
        The share that is dropped. "auto" estimates the share of false labels, and for "entry"
        that of missing ones too.
    ramp_epochs : int or "auto", default="auto"
        The epochs over which the dropped share rises to `forget_rate`.
    gamma_pos, gamma_neg : float, default=0.0 and 4.0
        The loss's focusing parameters, for present and for absent labels.
    margin : float, default=0.05
        The loss's probability margin m.
    m : float, optional
        The paper's name for `margin`. If given, it is used in its place.
    backbone : str or path, default="auto"
        The network for pictures: a timm name, a Hugging Face name or folder, or a .onnx file.
        "auto" is `encoder` if it is frozen, and ResNet-50 if it is fine-tuned.
    pretrained : bool or path, default=True
        True fetches a timm network's weights by name, and a path reads them from a file. If that
        is a model of Co-ASL or its run, training starts from it, also with other labels.
    freeze_backbone : bool or "auto", default="auto"
        Encode the pictures once, and learn from those features. "auto" does so unless `backbone`
        or `pretrained` is set. A .onnx file is always frozen.
    image_size : int or "auto", default="auto"
        The side of the square that pictures are resized to. "auto" is the network's own.
    pixel_range : pair of floats, dict or "auto", default="auto"
        The values that become black and white in pictures of more than 8 bits. "auto" learns them
        from the training pictures. A dict gives "integer" or "float" pictures a pair for each band.
    augment : bool, default=True
        Apply Cutout and RandAugment while a backbone is trained.
    hidden_size : int or "auto", default="auto"
        The width of the MLP.
    dropout : float or "auto", default="auto"
        The dropout rate before the last layer.
    n_epochs : int or "auto", default="auto"
        The number of passes over the training data.
    batch_size : int or "auto", default="auto"
        The samples in a step, over all workers together.
    learning_rate : float or "auto", default="auto"
        The peak of the one-cycle schedule.
    weight_decay : float, default=1e-4
        AdamW's weight decay.
    ema_decay : float, default=0.9997
        The decay of the moving average of the weights, which is what is scored and saved.
    keep : {"best", "last"}, default="best"
        The epoch whose weights become the model. The best is chosen by validation mAP.
    validation_fraction : float, default=0.1
        Held out for the thresholds and the best epoch, if `fit` gets no validation data. Of
        shards, it is at most 20,000 samples.
    threshold : str, dict or float, default="f1_micro"
        What the thresholds are tuned for: "f1_micro", "f1_macro", "hamming", {"precision": p}
        or {"recall": r}. A number is the probability from which a label is predicted.
    mixed_precision : bool, default=True
        Train in bfloat16 or float16 on a GPU, and encode in bfloat16 where the hardware has it.
    compile : bool, default=False
        Run the networks through `torch.compile`.
    sync_batch_norm : bool, default=False
        Share batch statistics between GPUs.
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
    exclusive : bool, default=False
        Each sample has exactly one of the labels, and exactly one is predicted. A `y` of classes
        implies it.
    random_state : int, optional
        The seed of all randomness.
    resources : Resources, optional
        Workers for Ray Train. Without them it fits in this process, on a GPU if there is one.

    Attributes
    ----------
    label_names_, feature_names_ : list of str
        The columns of the outputs, and of the inputs if they had names.
    history_ : list of dict
        A record per epoch. It is empty in a loaded model.
    epoch_ : int
        The epoch that was kept.
    blend_ : float
        The share of cross-entropy in the model.
    forget_rate_, missing_rate_ : float
        The shares of ones and of zeros that the last epoch dropped.

    Examples
    --------
    >>> import numpy as np
    >>> from raymiml import CoASL
    >>> X = np.random.default_rng(0).normal(size=(400, 2))
    >>> model = CoASL(n_epochs=20, random_state=0).fit(X, X > 0, label_names=["east", "north"])
    >>> model.predict([[2.0, -2.0], [2.0, 2.0]]).tolist()
    [[1, 0], [1, 1]]
    """

    selection: Selection = "entry"
    _: KW_ONLY
    blend: bool = True
    forget_rate: Share | Auto = "auto"
    ramp_epochs: Whole | Auto = "auto"
    gamma_pos: NonNegative = 0.0
    gamma_neg: NonNegative = 4.0
    margin: Share = 0.05
    m: Share | None = None
    backbone: NameOrPath = "auto"
    pretrained: BoolOrPath = True
    freeze_backbone: bool | Auto = "auto"
    image_size: ImageSize | Auto = "auto"
    pixel_range: Span | SpansByDepth | Auto = "auto"
    augment: bool = True
    hidden_size: Count | Auto = "auto"
    dropout: Share | Auto = "auto"
    n_epochs: Count | Auto = "auto"
    batch_size: Count | Auto = "auto"
    learning_rate: Positive | Auto = "auto"
    weight_decay: NonNegative = 1e-4
    ema_decay: Share = 0.9997
    keep: Literal["best", "last"] = "best"
    validation_fraction: Share = 0.1
    threshold: Objective = "f1_micro"
    mixed_precision: bool = True
    compile: bool = False
    sync_batch_norm: bool = False
    encoder: NameOrPath = "auto"
    sample_rate: SampleRate | Auto = "auto"
    window: Positive | Auto = "auto"
    hop: Positive | Auto = "auto"
    band: Band | Auto = "auto"
    exclusive: bool = False
    random_state: Any = None
    resources: Resources | None = None

    def _spec_class(self) -> type[MethodSpec]:
        return CoASLSpec


class CoASLSpec(MethodSpec):
    """How Co-ASL is fitted, searched and placed on workers."""

    name, title, estimator, predictor = "coasl", "Co-ASL", CoASL, CoASLPredictor
    kinds = ("bags", "vectors")
    search_metric, has_epochs = "map", True
    can_use_gpu = True
    feature_settings = ("backbone", "freeze_backbone")
    ranking_settings: ClassVar = {"blend": False}

    @property
    def blends(self) -> bool:
        return bool(self.settings["blend"] and self.settings["selection"] == "entry")

    def trains_backbone(self, data: LabeledData) -> bool:
        settings = self.settings
        if not _has_backbone(data):
            return False
        if self.earlier:
            return bool(self.earlier.predictor.backbone)
        if is_onnx(settings["encoder" if settings["backbone"] == "auto" else "backbone"]):
            if settings["freeze_backbone"] is False:
                raise InputError("An .onnx file cannot be fine-tuned. Leave freeze_backbone out.")
            return False
        if settings["freeze_backbone"] == "auto":
            has_own_weights = settings["pretrained"] is not True and settings["encoder"] == "auto"
            return settings["backbone"] != "auto" or has_own_weights
        return not settings["freeze_backbone"]

    def encoder_settings(self, data: LabeledData) -> Settings:
        settings = super().encoder_settings(data)
        if self.earlier:
            config = self.earlier.model.encoder_config
            own = {name: config[name] for name in settings if name in config}
            return settings | own | {"encoder": config.get("name", "auto"), "pretrained": True}
        if _has_backbone(data) and self.settings["backbone"] != "auto":
            return settings | {"encoder": self.settings["backbone"]}
        if self.trains_backbone(data) and settings["encoder"] == "auto":
            return settings | {"encoder": FINE_TUNED_BACKBONE}
        return settings

    def held_out_rows(self, data: LabeledData, is_learned: np.ndarray) -> np.ndarray:
        return held_out_rows(data, self.settings["validation_fraction"], self.seed, is_learned)

    def fit_predictor(
        self, data: LabeledData, validation: LabeledData | None, seed: int, context: FitContext
    ) -> tuple[CoASLPredictor, DecisionRule]:
        from raymiml.estimators.coasl_training import run_recipe

        settings, backbone, compressor = self.settings, fit_encoder(self, data, context), None
        if start := self.earlier and self.earlier.predictor:
            settings = settings | {"hidden_size": start.blend.peers.config.hidden_size}
            compressor = start.compressor
        inputs, compressor = build_inputs(
            data, validation, settings, seed, context.executor, backbone, compressor
        )
        inputs = self.earlier.as_start(inputs, data.label_names) if self.earlier else inputs
        # A backbone takes too long to be trained again, for a refit or for folds.
        refits = self.may_train_on_validation and not backbone
        has_folds = not backbone and needs_folds(settings["threshold"], data, validation)
        folds = threshold_folds(data, seed) if has_folds else []
        trained = run_recipe(Recipe(inputs, settings["keep"], self.blends, refits, folds), context)
        blend, epoch, history, scores, fold_scores = trained
        rates = history[-1]["forget_rate"], history[-1].get("missing_rate", 0.0)
        if settings["forget_rate"] == "auto" and settings["selection"] == "entry":
            message = "Taken for noise: %.0f%% of the labels given, and %.1f%% of those not given."
            log.info(message, 100 * rates[0], 100 * rates[1])
        out_of_fold = joined_folds(folds, fold_scores) if folds else None
        rule = fit_decision_rule(data, validation, scores, settings["threshold"], out_of_fold)
        return CoASLPredictor(blend, compressor, epoch, *rates, history), rule

    def predict_validation(
        self, model: FittedModel, validation: LabeledData, context: FitContext
    ) -> Predictions:
        assert isinstance(model.predictor, CoASLPredictor)
        predictor = replace(model.predictor, blend=model.predictor.blend.before_refit())
        return replace(model, predictor=predictor).predict(validation, context)

    def search_space(self, data: LabeledData) -> Settings:
        rate = self.effective_settings(data)["learning_rate"]
        space = {
            "gamma_pos": [0, 1],
            "gamma_neg": [1, 2, 3, 4, 6],
            "margin": [0, 0.05, 0.1, 0.2],
            "learning_rate": {"low": rate / 4, "high": rate * 8, "log": True},
        }
        rates = {"forget_rate": ["auto", 0, 0.1, 0.2, 0.35, 0.5]}
        return space if self.settings["selection"] in ("none", "decoupling") else space | rates

    def estimate_seconds(self, data: LabeledData, has_validation: bool) -> float:
        n_inputs = int(bag_sizes(data).sum()) * self.effective_settings(data)["n_epochs"]
        first, refit = (1.5, 0.15) if self.blends else (1, 0)
        if self.trains_backbone(data):
            from raymiml.encoders.picture_encoder import picture_seconds

            # Each of two peers makes a forward pass, and a backward pass that costs twice as much.
            return n_inputs * picture_seconds(self.encoder_settings(data), n_passes=6) * first
        n_folds = N_FOLDS if needs_folds(self.settings["threshold"], data, None) else 0
        return n_inputs * _SECONDS_PER_VECTOR * (first * (1 + n_folds) + refit)

    def effective_settings(self, data: LabeledData) -> Settings:
        trains_backbone = self.trains_backbone(data)
        settings = resolve_settings(super().effective_settings(data), data, trains_backbone)
        unused = {"forget_rate", "ramp_epochs"} if settings["selection"] == "none" else set()
        unused |= {"forget_rate"} if settings["selection"] == "decoupling" else set()
        unused |= set() if settings["selection"] == "entry" else {"blend"}
        unused |= {"hidden_size"} if trains_backbone else {"augment"}
        unused |= {"encoder"} if _has_backbone(data) else {"backbone", "freeze_backbone"}
        if _has_backbone(data):
            name = picture_network(self.encoder_settings(data))
            settings |= {"backbone": name, "freeze_backbone": not trains_backbone}
        return {name: value for name, value in settings.items() if name not in unused}

    def check_resources(self, parts: Sequence[LabeledData], resources: Resources | None) -> None:
        """Also check the GPU, and the memory for a backbone on this machine's CPUs.

        A GPU that is too small fails at the first step.
        """
        if resources is None:
            is_on_local_cpus = not check_own_gpu()
        else:
            from raymiml.cluster.capacity import is_local, refuse_excess

            refuse_excess(resources)
            # Before the check of the pictures, for which an autoscaler would start any node.
            resources = self.worker_resources(parts[0], resources)
            is_on_local_cpus = is_local() and not resources.gpus_per_worker
        super().check_resources(parts, resources)
        if is_on_local_cpus and self.trains_backbone(parts[0]):
            from raymiml.encoders.backbones import activation_bytes

            settings = self.effective_settings(parts[0])
            size, n_peers = settings["batch_size"], 1 if settings["selection"] == "none" else 2
            each = activation_bytes(settings["backbone"], settings["image_size"])
            remedy = f"Lower batch_size, which is {size}, or set freeze_backbone."
            require_memory(min(size, len(parts[0])) * n_peers * each, remedy)

    def worker_resources(self, data: LabeledData, resources: Resources) -> Resources:
        from raymiml.cluster.capacity import for_backbone

        size = self.effective_settings(data)["batch_size"]
        return for_backbone(resources, size) if self.trains_backbone(data) else resources


def _has_backbone(data: LabeledData) -> bool:
    """Tell whether the samples' encoder is the one that `backbone` names."""
    return "image_size" in kind_of(data).encoder_settings
