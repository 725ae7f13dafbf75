"""A Co-ASL model's work on picture files outside its training loop."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raymiml.cluster.connection import is_connected
from raymiml.cluster.resources import Resources
from raymiml.coasl.inference import InferenceNetwork, picture_outputs
from raymiml.core.executor import SerialExecutor
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.encoders.backbones import open_backbone
from raymiml.encoders.config import BackboneConfig
from raymiml.encoders.feature_cache import cached_features
from raymiml.storage.model_file import Arrays


@dataclass(frozen=True)
class PictureWork:
    """`shared` holds what a sweep has done for all its trials, and is added to if `keeps`."""

    resources: Resources | None
    shared: dict[Any, Any]
    keeps: bool = False

    def backbone(self, chosen: dict[str, Any], seed: int) -> tuple[BackboneConfig, Arrays]:
        key = chosen["backbone"], chosen["image_size"], chosen["pretrained"]
        opened: tuple[BackboneConfig, Arrays] = self.shared.get(key) or open_backbone(*key, seed)
        if self.keeps:
            self.shared[key] = opened
        return opened

    def known_features(self, frozen: InferenceNetwork, data: LabeledData) -> np.ndarray | None:
        known = self.shared.get("features", [])
        return next((X for w, paths, X in known if w is frozen.weights and paths == data.X), None)

    def features(self, frozen: InferenceNetwork, data: LabeledData) -> np.ndarray:
        """For training, through the cache on disk."""
        if (X := self.known_features(frozen, data)) is None:
            assert frozen.backbone
            X = cached_features(
                frozen.backbone,
                frozen.weights,
                kind_of(data).for_workers(data.X),
                lambda paths: self.outputs(frozen, paths, "Frozen features"),
            )
            if self.keeps:
                self.shared.setdefault("features", []).append((frozen.weights, data.X, X))
        return X

    def outputs(self, network: InferenceNetwork, paths: list[str], name: str) -> np.ndarray:
        with stage(name, total=len(paths)) as progress:
            if self.resources is None or not is_connected():
                return picture_outputs(network, paths, SerialExecutor(), True, progress)
            from raymiml.cluster.capacity import with_gpu
            from raymiml.cluster.executor import RayExecutor

            resources = with_gpu(self.resources)
            on_gpu = resources.gpus_per_worker > 0
            return picture_outputs(network, paths, RayExecutor(resources), on_gpu, progress)
