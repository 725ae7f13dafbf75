"""Co-ASL's trained peers as a `Predictor`. torch is imported only when they are loaded or run."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from raymiml.coasl.config import Architecture, EpochRecord
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.outliers import OutlierCompressor
from raymiml.encoders.config import BackboneConfig
from raymiml.estimators.context import FitContext
from raymiml.storage.model_file import Arrays, add_prefix, strip_prefix

if TYPE_CHECKING:
    from raymiml.coasl.inference import InferenceNetwork


@dataclass(frozen=True)
class CoASLPredictor:
    """Scores a sample by the mean of the peers' logits.

    frozen: the backbone whose features the peers take, if it was frozen.
    compressor: maps the features that the peers take.
    epoch: the one whose weights were kept.
    forget_rate, missing_rate: the shares of ones and of zeros that the last epoch dropped.
    history: a record per epoch. The model file does not keep it.
    """

    peers: "InferenceNetwork"
    frozen: "InferenceNetwork | None"
    compressor: OutlierCompressor
    epoch: int
    forget_rate: float
    missing_rate: float
    history: list[EpochRecord] = field(default_factory=list)

    @property
    def can_explain(self) -> bool:
        return isinstance(self.peers.shape, Architecture) and self.peers.shape.takes_bags

    def raw_scores(self, data: LabeledData, context: FitContext) -> np.ndarray:
        return np.asarray(self._peer_logits(data, context).mean(axis=0, dtype=np.float64))

    def _peer_logits(self, data: LabeledData, context: FitContext) -> np.ndarray:
        peers = self.peers.placed(context.may_use_gpu)
        if not (kind := kind_of(data)).is_stored:
            return peers.outputs(self.compressor.transform(data.X))
        from raymiml.estimators.picture_features import network_outputs, precomputed_features

        outputs = precomputed_features(self.frozen, data, context) if self.frozen else None
        if outputs is None:
            paths = kind.for_workers(data.X)
            outputs = network_outputs(self.frozen or self.peers, paths, "Predicting", context)
        return peers.outputs(self.compressor.transform(outputs)) if self.frozen else outputs

    def explain(self, data: LabeledData) -> list[np.ndarray]:
        peers = self.peers.placed(FitContext().may_use_gpu)
        return peers.explain(self.compressor.transform(data.X))

    def fitted_attributes(self) -> dict[str, Any]:
        rates = {"forget_rate_": self.forget_rate, "missing_rate_": self.missing_rate}
        return {"history_": self.history, "epoch_": self.epoch, **rates}

    def to_file(self) -> tuple[dict[str, Any], Arrays]:
        header = {
            "architecture": self.peers.shape.to_dict(),
            "frozen_backbone": self.frozen and self.frozen.shape.to_dict(),
            "epoch": self.epoch,
            "forget_rate": self.forget_rate,
            "missing_rate": self.missing_rate,
        }
        frozen = add_prefix("frozen", self.frozen.weights) if self.frozen else {}
        return header, add_prefix(
            "network", self.peers.weights
        ) | frozen | self.compressor.to_arrays()

    @classmethod
    def from_file(cls, header: dict[str, Any], arrays: Arrays) -> Self:
        from raymiml.coasl.inference import InferenceNetwork

        architecture, frozen = Architecture.from_dict(header["architecture"]), None
        peers = InferenceNetwork(architecture, strip_prefix("network", arrays))
        peers.check_size()
        if header["frozen_backbone"]:
            backbone = BackboneConfig.from_dict(header["frozen_backbone"])
            frozen = InferenceNetwork(backbone, strip_prefix("frozen", arrays))
            frozen.check_size()
        rates = header["forget_rate"], header["missing_rate"]
        return cls(peers, frozen, OutlierCompressor.from_arrays(arrays), header["epoch"], *rates)
