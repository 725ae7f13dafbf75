"""The `CoASL` estimator. torch is imported only when it fits or predicts."""

import logging
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from raymiml.cluster.resources import Resources
from raymiml.coasl import defaults
from raymiml.coasl.config import Architecture, TrainingInputs, TrainingResult
from raymiml.core.limits import MAX_IMAGE_SIZE
from raymiml.core.memory import require_memory
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, kind_of, require_loadable
from raymiml.encoders.config import BackboneConfig
from raymiml.estimators.base import Estimator
from raymiml.estimators.callbacks import CheckpointCallback
from raymiml.estimators.settings import (
    Auto,
    Count,
    NonNegative,
    Positive,
    Share,
    SwitchOrPath,
    Whole,
)
from raymiml.labels.decision_rule import DecisionRule
from raymiml.labels.noise_rates import estimate_noise_rates, fit_noise_model
from raymiml.labels.thresholds import Objective, tune_thresholds
from raymiml.storage.model_file import Arrays, add_prefix, strip_prefix

if TYPE_CHECKING:
    from raymiml.coasl.inference import InferenceNetwork
    from raymiml.estimators.picture_work import PictureWork

log = logging.getLogger(__name__)

Selection = Literal["entry", "sample", "coteaching_plus", "decoupling", "none"]

ImageSize = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)]

_SECONDS_PER_VECTOR = 1e-4
_SECONDS_PER_PICTURE = 0.05


class CoASL(Estimator):
    """Two networks with the asymmetric loss, each of which picks what the other learns from.

    It learns from pictures through a timm backbone, from vectors through an MLP, and from bags
    through an MLP with attention over the instances.

    selection: "entry" drops single doubtful labels; "sample" is the method of Marinov et al.;
        "coteaching_plus" and "decoupling" learn where the peers disagree; "none" is plain ASL.
    forget_rate, ramp_epochs: the share that is dropped, and the epochs over which it rises to that.
        "auto" estimates the share of false labels, and for "entry" that of missing ones too.
    gamma_pos, gamma_neg, margin: the loss's two gammas and its m.
    pretrained: True fetches the backbone's weights by name; a path reads them from a file.
    freeze_backbone: compute its features once, and train an MLP on them.
    batch_size: over all workers together.
    keep: the epoch whose weights become the model: the "best" by validation mAP, or the "last".
    validation_fraction: held out for the threshold and the best epoch, if `fit` gets no such data.
    threshold: what decisions aim at: "f1_micro", "f1_macro", "hamming", {"precision": p} or
        {"recall": r}.
    resources: None fits in this process, on a GPU if there is one; `Resources` uses Ray Train.

    "auto" suits a setting to the kind and the amount of training data. After a fit, `history_`
    has a record per epoch, `epoch_` is the one that was kept, and `forget_rate_` and
    `missing_rate_` are the shares of ones and of zeros that the last epoch dropped.
    """

    _method = "coasl"
    _kinds = ("vectors", "pictures", "bags")
    _explains = ("bags",)
    _short_names: ClassVar = {"m": "margin"}
    _search_metric = "map"
    _has_epochs = True
    _shared_by = ("backbone", "image_size", "pretrained", "freeze_backbone")

    def __init__(
        self,
        selection: Selection = "entry",
        *,
        forget_rate: Share | Auto = "auto",
        ramp_epochs: Whole | Auto = "auto",
        gamma_pos: NonNegative = 0.0,
        gamma_neg: NonNegative = 4.0,
        margin: Share = 0.05,
        backbone: str = "resnet50",
        pretrained: SwitchOrPath = True,
        freeze_backbone: bool = False,
        image_size: ImageSize = 224,
        augment: bool = True,
        hidden_size: Count | Auto = "auto",
        dropout: Share | Auto = "auto",
        n_epochs: Count | Auto = "auto",
        batch_size: Count | Auto = "auto",
        learning_rate: Positive | Auto = "auto",
        weight_decay: NonNegative = 1e-4,
        ema_decay: Share = 0.9997,
        keep: Literal["best", "last"] = "best",
        validation_fraction: Share = 0.1,
        threshold: Objective = "f1_micro",
        mixed_precision: bool = True,
        compile: bool = False,
        sync_batch_norm: bool = False,
        random_state: Any = None,
        resources: Resources | None = None,
    ) -> None:
        self.selection = selection
        self.forget_rate = forget_rate
        self.ramp_epochs = ramp_epochs
        self.gamma_pos = gamma_pos
        self.gamma_neg = gamma_neg
        self.margin = margin
        self.backbone = backbone
        self.pretrained = pretrained
        self.freeze_backbone = freeze_backbone
        self.image_size = image_size
        self.augment = augment
        self.hidden_size = hidden_size
        self.dropout = dropout
        self.n_epochs = n_epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.ema_decay = ema_decay
        self.keep = keep
        self.validation_fraction = validation_fraction
        self.threshold = threshold
        self.mixed_precision = mixed_precision
        self.compile = compile
        self.sync_batch_norm = sync_batch_norm
        self.random_state = random_state
        self.resources = resources

    def _check_ready(self, parts: list[LabeledData]) -> None:
        if parts[0].kind == "pictures":
            self._picture_work().backbone(self._checked_settings(), seed=0)
            require_loadable(parts)

    def _check_memory(self, data: LabeledData) -> None:
        """For a backbone on this machine's CPUs. A GPU fails at the first step if too small."""
        if not self._trains_backbone(data):
            return
        from raymiml.coasl.inference import default_device
        from raymiml.encoders.backbones import activation_bytes

        if self.resources is not None:
            from raymiml.cluster.capacity import is_local

            if not is_local():
                return
        if default_device().type == "cpu":
            chosen = self._effective_settings(data)
            n_passes = min(chosen["batch_size"], len(data)) * (1 if self.selection == "none" else 2)
            n_bytes = n_passes * activation_bytes(chosen["backbone"], chosen["image_size"])
            mend = f"Lower batch_size, which is {chosen['batch_size']}, or set freeze_backbone."
            require_memory(n_bytes, mend)

    def _gains_from_ray(self, data: LabeledData, has_validation: bool) -> bool:
        if data.kind != "pictures":
            return False
        import torch

        return torch.cuda.device_count() > 1

    def _fit(
        self,
        data: LabeledData,
        validation: LabeledData | None,
        chosen: dict[str, Any],
        seed: int,
    ) -> DecisionRule:
        from raymiml.coasl.inference import InferenceNetwork
        from raymiml.estimators.lessons import hold_out

        if validation is None:
            data, validation = hold_out(data, chosen["validation_fraction"], seed)
        lesson, self._frozen = self._lesson(data, validation, chosen, seed)
        trained = self._train(lesson)
        kept, last = getattr(trained, chosen["keep"]), trained.history[-1]
        self._peers = InferenceNetwork(lesson.config.architecture, kept.weights)
        self.history_, self.epoch_ = trained.history, kept.epoch
        self.forget_rate_, self.missing_rate_ = last["forget_rate"], last.get("missing_rate", 0.0)
        if chosen["forget_rate"] == "auto" and chosen["selection"] == "entry":
            log.info(
                "Taken for noise: %.0f%% of the labels given, and %.1f%% of those not given.",
                100 * self.forget_rate_,
                100 * self.missing_rate_,
            )
        if validation is None:
            return DecisionRule(np.zeros(data.Y.shape[1]))
        return _verdict(kept.logits.mean(axis=0, dtype=np.float64), validation.Y, chosen)

    def _picture_work(self, keeps: bool = False) -> "PictureWork":
        from raymiml.estimators.picture_work import PictureWork

        return PictureWork(self.resources, {} if self._shared is None else self._shared, keeps)

    def _lesson(
        self, data: LabeledData, validation: LabeledData | None, chosen: dict[str, Any], seed: int
    ) -> "tuple[TrainingInputs, InferenceNetwork | None]":
        from raymiml.estimators.lessons import prepare

        return prepare(data, validation, chosen, seed, self._picture_work())

    def _add_shared(
        self,
        data: LabeledData,
        validation: LabeledData,
        chosen: dict[str, Any],
        seed: int,
        searched: set[str],
    ) -> None:
        from raymiml.estimators.lessons import prepare

        if data.kind == "pictures":
            prepare(data, validation, chosen, seed, self._picture_work(keeps=True))

    def _simplified(self, data: LabeledData) -> LabeledData:
        if data.kind != "pictures" or self._trains_backbone(data):
            return data
        from raymiml.coasl.inference import InferenceNetwork

        work = self._picture_work()
        frozen = InferenceNetwork(*work.backbone(self._checked_settings(), self._seed()))
        return replace(data, X=work.features(frozen, data))

    def _needs_the_cluster(self, data: LabeledData) -> bool:
        return self._trains_backbone(data)

    def _search_space(self, data: LabeledData) -> dict[str, Any]:
        rate = self._effective_settings(data)["learning_rate"]
        space = {
            "gamma_pos": [0, 1],
            "gamma_neg": [1, 2, 3, 4, 6],
            "margin": [0, 0.05, 0.1, 0.2],
            "learning_rate": {"low": rate / 4, "high": rate * 8, "log": True},
        }
        rates = {"forget_rate": ["auto", 0, 0.1, 0.2, 0.35, 0.5]}
        return space if self.selection in ("none", "decoupling") else space | rates

    def _effective_settings(self, data: LabeledData) -> dict[str, Any]:
        settings = defaults.resolve_settings(self._checked_settings(), data.kind, len(data))
        unused = {"forget_rate", "ramp_epochs"} if self.selection == "none" else set()
        unused |= {"forget_rate"} if self.selection == "decoupling" else set()
        unused |= {"hidden_size"} if self._trains_backbone(data) else {"augment"}
        unused |= set() if data.kind == "pictures" else set(self._shared_by)
        return {name: value for name, value in settings.items() if name not in unused}

    def _trains_backbone(self, data: LabeledData) -> bool:
        return data.kind == "pictures" and not self._checked_settings()["freeze_backbone"]

    def _worker_resources(self, data: LabeledData) -> Resources:
        from raymiml.cluster.capacity import for_backbone

        assert self.resources is not None
        if not self._trains_backbone(data):
            return self.resources
        return for_backbone(self.resources, self._effective_settings(data)["batch_size"])

    def _fit_seconds(self, data: LabeledData, has_validation: bool) -> float:
        per_sample = _SECONDS_PER_PICTURE if self._trains_backbone(data) else _SECONDS_PER_VECTOR
        n_inputs = sum(map(len, data.X)) if data.kind == "bags" else len(data)
        return float(per_sample * n_inputs * self._effective_settings(data)["n_epochs"])

    def _train(self, lesson: TrainingInputs) -> TrainingResult:
        n_steps = lesson.config.n_steps(len(lesson.train.Y))
        with stage("Training", total=n_steps, n_epochs=lesson.config.n_epochs) as training:
            journal = CheckpointCallback(training, self._scratch)
            if self.resources is not None:
                from raymiml.cluster.capacity import for_backbone
                from raymiml.cluster.train import train_on_ray

                resources = self.resources
                if lesson.config.architecture.backbone:
                    resources = for_backbone(resources, lesson.config.batch_size)
                return train_on_ray(lesson, resources, journal, journal.saved())

            from raymiml.coasl import inference, loaders, loop

            device = inference.default_device()
            training.details["device"] = device.type
            seat = loaders.WorkerDevice.alone(device)
            return loop.train(lesson, seat, journal, journal.saved(), self._scratch is not None)

    def _raw_scores(self, data: LabeledData) -> np.ndarray:
        return np.asarray(self._logits(data).mean(axis=0, dtype=np.float64))

    def _logits(self, data: LabeledData) -> np.ndarray:
        """(peers, n, L)."""
        if data.kind != "pictures":
            return self._peers.outputs(data.X)
        work = self._picture_work()
        if self._frozen and (known := work.known_features(self._frozen, data)) is not None:
            return self._peers.outputs(known)
        outputs = work.outputs(
            self._frozen or self._peers, kind_of(data).for_workers(data.X), "Predicting"
        )
        return self._peers.outputs(outputs) if self._frozen else outputs

    def _explain(self, data: LabeledData) -> list[np.ndarray]:
        return self._peers.explain(data.X)

    def _state(self) -> tuple[dict[str, Any], Arrays]:
        header = {
            "architecture": asdict(self._peers.shape),
            "frozen_backbone": self._frozen and asdict(self._frozen.shape),
            "epoch": self.epoch_,
            "forget_rate": self.forget_rate_,
            "missing_rate": self.missing_rate_,
        }
        arrays = {
            **add_prefix("network", self._peers.weights),
            **add_prefix("frozen", self._frozen.weights if self._frozen else {}),
        }
        return header, arrays

    def _restore(self, header: dict[str, Any], arrays: Arrays) -> None:
        from raymiml.coasl.inference import InferenceNetwork

        shape, frozen = header["architecture"], header["frozen_backbone"]
        backbone = shape["backbone"] and BackboneConfig(**shape["backbone"])
        architecture = Architecture(**shape | {"backbone": backbone})
        self._peers = InferenceNetwork(architecture, strip_prefix("network", arrays))
        self._frozen = frozen and InferenceNetwork(
            BackboneConfig(**frozen), strip_prefix("frozen", arrays)
        )
        for network in filter(None, (self._peers, self._frozen)):
            network.check_size()
        self.epoch_ = header["epoch"]
        self.forget_rate_, self.missing_rate_ = header["forget_rate"], header["missing_rate"]


def _verdict(scores: np.ndarray, Y: np.ndarray, chosen: dict[str, Any]) -> DecisionRule:
    """Held-out labels are as noisy as the rest, so the aim is set on what they probably are."""
    noise = fit_noise_model(scores, Y, estimate_noise_rates(scores, Y))
    cuts = tune_thresholds(scores, noise.posterior(scores, Y), chosen["threshold"])
    return DecisionRule(cuts, (noise.slope, noise.offset))
