"""The `CoASL` estimator. torch is imported only when it fits or predicts."""

import logging
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from scipy.special import expit

from raymiml import calibration
from raymiml.cluster.connection import is_connected
from raymiml.cluster.resources import Resources
from raymiml.coasl import defaults
from raymiml.coasl.plan import Architecture, Backbone, Lesson, Plan, Samples, Snapshot, Trained
from raymiml.data.dataset import LabeledData, absolute_paths
from raymiml.data.pictures import require_pictures
from raymiml.data.splits import stratified_parts
from raymiml.errors import InputError
from raymiml.estimators.base import Estimator
from raymiml.estimators.journal import Journal
from raymiml.estimators.settings import Count, NonNegative, Positive, Share, SwitchOrPath, Whole
from raymiml.mapping import map_here
from raymiml.progress import stage
from raymiml.storage.model_file import Arrays, nested, section

if TYPE_CHECKING:
    from raymiml.coasl.inference import Network

log = logging.getLogger(__name__)

Auto = Literal["auto"]

_SECONDS_PER_VECTOR = 1e-4
_SECONDS_PER_PICTURE = 0.05


class CoASL(Estimator):
    """Two networks with the asymmetric loss, each of which picks what the other learns from.

    It learns from pictures through a timm backbone, and from vectors through an MLP.

    selection: "sample" is the method of Marinov et al.; "none" is plain ASL, with one network.
    forget_rate, ramp_epochs: the share that is dropped, and the epochs over which it rises to that.
    gamma_pos, gamma_neg, margin: the loss's two gammas and its m.
    pretrained: True fetches the backbone's weights by name; a path reads them from a file.
    freeze_backbone: compute its features once, and train an MLP on them.
    batch_size: over all workers together.
    keep: the epoch whose weights become the model: the "best" by validation mAP, or the "last".
    validation_fraction: held out for the threshold and the best epoch, if `fit` gets no such data.
    resources: None fits in this process, on a GPU if there is one; `Resources` uses Ray Train.

    "auto" suits a setting to the kind and the amount of training data. After a fit, `history_`
    has a record per epoch, and `epoch_` is the one that was kept.
    """

    method = "coasl"
    kinds = ("vectors", "pictures")
    short_names: ClassVar = {"m": "margin"}
    search_metric = "map"
    has_epochs = True
    shared_by = ("backbone", "image_size", "pretrained", "freeze_backbone")

    def __init__(
        self,
        selection: Literal["sample", "none"] = "sample",
        *,
        forget_rate: Share = 0.2,
        ramp_epochs: Whole | Auto = "auto",
        gamma_pos: NonNegative = 0.0,
        gamma_neg: NonNegative = 4.0,
        margin: Share = 0.05,
        backbone: str = "resnet50",
        pretrained: SwitchOrPath = True,
        freeze_backbone: bool = False,
        image_size: Count = 224,
        augment: bool = True,
        hidden_size: Count = 512,
        dropout: Share | Auto = "auto",
        n_epochs: Count | Auto = "auto",
        batch_size: Count | Auto = "auto",
        learning_rate: Positive | Auto = "auto",
        weight_decay: NonNegative = 1e-4,
        ema_decay: Share = 0.9997,
        keep: Literal["best", "last"] = "best",
        validation_fraction: Share = 0.1,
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
        self.mixed_precision = mixed_precision
        self.compile = compile
        self.sync_batch_norm = sync_batch_norm
        self.random_state = random_state
        self.resources = resources

    def _check_ready(self, parts: list[LabeledData]) -> None:
        if parts[0].kind == "pictures":
            self._open_backbone(self._checked_settings(), seed=0)
            require_pictures([path for part in parts for path in part.X])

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
    ) -> None:
        if validation is None:
            rng = np.random.default_rng(seed)
            data, validation = _hold_out(data, chosen["validation_fraction"], rng)
        lesson, frozen = self._lesson(data, validation, chosen, seed)
        trained = self._train(lesson)
        self._keep(getattr(trained, chosen["keep"]), lesson, frozen)
        self.history_ = trained.history

    def _lesson(
        self, data: LabeledData, validation: LabeledData | None, chosen: dict[str, Any], seed: int
    ) -> "tuple[Lesson, Network | None]":
        """What the workers need, and the frozen backbone if the peers learn from its features."""
        from raymiml.coasl.inference import Network

        backbone, weights, frozen = None, None, None
        if data.kind == "pictures":
            backbone, weights = self._open_backbone(chosen, seed)
            if chosen["freeze_backbone"]:
                frozen, backbone = Network(backbone, weights), None

        def samples(part: LabeledData) -> Samples:
            X = self._frozen_features(frozen, part) if frozen else _inputs(part)
            return Samples(X, part.Y, part._true_Y)

        train = samples(data)
        settings = defaults.filled_in(chosen, len(data), trains_backbone=backbone is not None)
        architecture = Architecture(
            n_peers=1 if chosen["selection"] == "none" else 2,
            n_features=backbone.n_features if backbone else train.X.shape[1],
            n_labels=data.Y.shape[1],
            hidden_size=settings["hidden_size"],
            dropout=settings["dropout"],
            backbone=backbone,
        )
        settings |= {"architecture": architecture, "seed": seed}
        plan = Plan(**{field.name: settings[field.name] for field in fields(Plan)})
        pretrained = weights if backbone and chosen["pretrained"] else None
        return Lesson(plan, train, samples(validation) if validation else None, pretrained), frozen

    def _frozen_features(self, frozen: "Network", data: LabeledData) -> np.ndarray:
        from raymiml.coasl.feature_cache import cached_features

        def compute(paths: list[str]) -> np.ndarray:
            return self._picture_outputs(frozen, paths, "Frozen features")

        assert frozen.backbone
        if (known := self._known_features(frozen, data)) is not None:
            return known
        return cached_features(frozen.backbone, frozen.weights, _inputs(data), compute)

    def _known_features(self, frozen: "Network", data: LabeledData) -> np.ndarray | None:
        known = (self._shared or {}).get("features", [])
        return next((X for w, paths, X in known if w is frozen.weights and paths == data.X), None)

    def _open_backbone(self, chosen: dict[str, Any], seed: int) -> tuple[Backbone, Arrays]:
        from raymiml.coasl.backbones import open_backbone

        key = _backbone_key(chosen)
        return (self._shared or {}).get(key) or open_backbone(*key, seed)

    def _add_shared(
        self,
        data: LabeledData,
        validation: LabeledData,
        chosen: dict[str, Any],
        seed: int,
        searched: set[str],
    ) -> None:
        assert self._shared is not None
        if data.kind == "pictures":
            self._shared[_backbone_key(chosen)] = self._open_backbone(chosen, seed)
            lesson, frozen = self._lesson(data, validation, chosen, seed)
            if frozen and lesson.validation:
                for part, samples in ((data, lesson.train), (validation, lesson.validation)):
                    self._shared.setdefault("features", []).append(
                        (frozen.weights, part.X, samples.X)
                    )

    def _search_space(self, data: LabeledData) -> dict[str, Any]:
        rate = self._effective_settings(data)["learning_rate"]
        space = {
            "gamma_pos": [0, 1],
            "gamma_neg": [1, 2, 3, 4, 6],
            "margin": [0, 0.05, 0.1, 0.2],
            "learning_rate": {"low": rate / 4, "high": rate * 8, "log": True},
        }
        return (
            space if self.selection == "none" else space | {"forget_rate": {"low": 0, "high": 0.5}}
        )

    def _effective_settings(self, data: LabeledData) -> dict[str, Any]:
        settings = defaults.filled_in(
            self._checked_settings(), len(data), self._trains_backbone(data)
        )
        unused = {"forget_rate", "ramp_epochs"} if self.selection == "none" else set()
        unused |= {"hidden_size"} if self._trains_backbone(data) else {"augment"}
        unused |= set() if data.kind == "pictures" else set(self.shared_by)
        return {name: value for name, value in settings.items() if name not in unused}

    def _trains_backbone(self, data: LabeledData) -> bool:
        return data.kind == "pictures" and not self._checked_settings()["freeze_backbone"]

    def _worker_resources(self, data: LabeledData) -> Resources:
        from raymiml.cluster.capacity import for_pictures

        assert self.resources is not None
        if not self._trains_backbone(data):
            return self.resources
        return for_pictures(self.resources, self._effective_settings(data)["batch_size"])

    def _fit_seconds(self, data: LabeledData, has_validation: bool) -> float:
        per_sample = _SECONDS_PER_PICTURE if self._trains_backbone(data) else _SECONDS_PER_VECTOR
        return float(per_sample * len(data) * self._effective_settings(data)["n_epochs"])

    def _train(self, lesson: Lesson) -> Trained:
        n_steps = lesson.plan.n_steps(len(lesson.train.Y))
        with stage("Training", total=n_steps, n_epochs=lesson.plan.n_epochs) as training:
            journal = Journal(training, self._scratch)
            if self.resources is not None:
                from raymiml.cluster.capacity import for_pictures
                from raymiml.cluster.train import train_on_ray

                resources = self.resources
                if lesson.plan.architecture.backbone:
                    resources = for_pictures(resources, lesson.plan.batch_size)
                return train_on_ray(lesson, resources, journal, journal.saved())

            from raymiml.coasl import batches, inference, loop

            device = inference.default_device()
            training.facts["device"] = device.type
            seat = batches.Seat.alone(device)
            return loop.train(lesson, seat, journal, journal.saved(), self._scratch is not None)

    def _keep(self, kept: Snapshot, lesson: Lesson, frozen: "Network | None") -> None:
        from raymiml.coasl.inference import Network

        self._peers, self._frozen = Network(lesson.plan.architecture, kept.weights), frozen
        self.epoch_ = kept.epoch
        self._cut, self._line = 0.0, (1.0, 0.0)
        if lesson.validation and kept.logits is not None:
            scores = kept.logits.mean(axis=0, dtype=np.float64)
            if (cut := calibration.f1_cut(scores, lesson.validation.Y)) is not None:
                self._cut, self._line = cut, calibration.platt(scores - cut, lesson.validation.Y)

    def _picture_outputs(self, network: "Network", paths: list[str], name: str) -> np.ndarray:
        from raymiml.coasl.inference import picture_outputs

        with stage(name, total=len(paths)) as progress:
            if self.resources is None or not is_connected():
                return picture_outputs(network, paths, map_here, True, progress)
            from raymiml.cluster.capacity import for_pictures
            from raymiml.cluster.tasks import RayMap

            resources = for_pictures(self.resources, len(paths))
            on_gpu = resources.gpus_per_worker > 0
            return picture_outputs(network, paths, RayMap(resources), on_gpu, progress)

    def _logits(self, data: LabeledData) -> np.ndarray:
        """(peers, n, L)."""
        if data.kind != "pictures":
            return self._peers.outputs(data.X)
        if self._frozen and (known := self._known_features(self._frozen, data)) is not None:
            return self._peers.outputs(known)
        outputs = self._picture_outputs(self._frozen or self._peers, _inputs(data), "Predicting")
        return self._peers.outputs(outputs) if self._frozen else outputs

    def _scores(self, data: LabeledData) -> np.ndarray:
        return np.asarray(self._logits(data).mean(axis=0, dtype=np.float64) - self._cut)

    def _decide(self, scores: np.ndarray, data: LabeledData) -> np.ndarray:
        return scores >= 0

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(expit(self._line[0] * scores + self._line[1]))

    def _state(self) -> tuple[dict[str, Any], Arrays]:
        header = {
            "architecture": asdict(self._peers.shape),
            "frozen_backbone": self._frozen and asdict(self._frozen.shape),
            "epoch": self.epoch_,
        }
        arrays = {
            **nested("network", self._peers.weights),
            **nested("frozen", self._frozen.weights if self._frozen else {}),
            "cut": np.array(self._cut),
            "line": np.array(self._line),
        }
        return header, arrays

    def _restore(self, header: dict[str, Any], arrays: Arrays) -> None:
        from raymiml.coasl.inference import Network

        shape, frozen = header["architecture"], header["frozen_backbone"]
        backbone = shape["backbone"] and Backbone(**shape["backbone"])
        architecture = Architecture(**shape | {"backbone": backbone})
        self._peers = Network(architecture, section("network", arrays))
        self._frozen = frozen and Network(Backbone(**frozen), section("frozen", arrays))
        self._cut, self._line = float(arrays["cut"]), tuple(arrays["line"].tolist())
        self.epoch_ = header["epoch"]


def _inputs(data: LabeledData) -> Any:
    return absolute_paths(data) if data.kind == "pictures" else data.X


def _backbone_key(chosen: dict[str, Any]) -> tuple[str, int, bool | str]:
    return chosen["backbone"], chosen["image_size"], chosen["pretrained"]


def _hold_out(
    data: LabeledData, share: float, rng: np.random.Generator
) -> tuple[LabeledData, LabeledData | None]:
    if share == 0:
        return data, None
    try:
        held = stratified_parts(data.Y, [1 - share, share], rng, data.groups) == 1
    except InputError:
        log.info("One sample or group is too little to hold any out, so the threshold is 0.5.")
        return data, None
    return data[~held], data[held]
