"""Co-ASL's trained blend as a `Predictor`. torch is imported only when it is loaded or run."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from raymiml.coasl.config import Architecture, EpochRecord
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.outliers import OutlierCompressor
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import run_network
from raymiml.storage.model_file import Arrays, add_prefix, from_arrays, strip_prefix, to_arrays

if TYPE_CHECKING:
    from raymiml.coasl.inference import Blend, InferenceNetwork


@dataclass(frozen=True)
class CoASLPredictor:
    """Scores a sample by the mean of the peers' logits, blended with those of other networks.

    compressor: maps the features that the networks take.
    epoch: the one whose weights were kept.
    forget_rate, missing_rate: the shares of ones and of zeros that the last epoch dropped.
    history: a record per epoch. The model file does not keep it.
    """

    blend: "Blend"
    compressor: OutlierCompressor
    epoch: int
    forget_rate: float
    missing_rate: float
    history: list[EpochRecord] = field(default_factory=list)

    @property
    def can_explain(self) -> bool:
        return self.blend.peers.config.takes_bags

    @property
    def backbone(self) -> dict[str, Any] | None:
        """The config of the encoder that was fine-tuned, if one was."""
        return self.blend.peers.config.backbone

    def raw_scores(self, data: LabeledData, context: FitContext) -> np.ndarray:
        if not (kind := kind_of(data)).is_file:
            X = self.compressor.transform(data.X)
            return self.blend.scores(lambda net: net.placed(context.may_use_gpu).outputs(X))

        def on_files(network: "InferenceNetwork") -> np.ndarray:
            files = kind.for_workers(data.X)
            parts = run_network(type(network).outputs, network, files, kind, "Predicting", context)
            return np.concatenate(list(parts), axis=-2)

        return self.blend.scores(on_files)

    def explain(self, data: LabeledData) -> list[np.ndarray]:
        return self.blend.explain(self.compressor.transform(data.X), FitContext().may_use_gpu)

    instance_shares = explain

    def fitted_attributes(self) -> dict[str, Any]:
        return {
            "history_": self.history,
            "epoch_": self.epoch,
            "blend_": self.blend.cross_entropy_share,
            "forget_rate_": self.forget_rate,
            "missing_rate_": self.missing_rate,
        }

    def to_file(self) -> tuple[dict[str, Any], Arrays]:
        header: dict[str, Any] = {
            "architecture": asdict(self.blend.peers.config),
            "epoch": self.epoch,
            "forget_rate": self.forget_rate,
            "missing_rate": self.missing_rate,
        }
        arrays = add_prefix("network", self.blend.peers.stored_weights())
        arrays |= to_arrays(self.compressor, "outliers")
        for number, (network, weight, held_out_weight) in enumerate(self.blend.others):
            entry = {"architecture": asdict(network.config), "weight": weight}
            header.setdefault("blended", []).append(entry | {"held_out_weight": held_out_weight})
            arrays |= add_prefix(f"blended.{number}", network.stored_weights())
        return header, arrays

    @classmethod
    def from_file(cls, header: dict[str, Any], arrays: Arrays) -> Self:
        from raymiml.coasl.inference import Blend, InferenceNetwork, Member

        def load(entry: dict[str, Any], prefix: str) -> InferenceNetwork:
            architecture = Architecture(**entry["architecture"])
            return InferenceNetwork.from_stored(architecture, strip_prefix(prefix, arrays))

        others = tuple(
            Member(load(own, f"blended.{n}"), float(own["weight"]), float(own["held_out_weight"]))
            for n, own in enumerate(header.get("blended", []))
        )
        compressor = from_arrays(OutlierCompressor, arrays, "outliers")
        rates = header["forget_rate"], header["missing_rate"]
        return cls(Blend(load(header, "network"), others), compressor, header["epoch"], *rates)
