"""Co-ASL's trained peers as a `Predictor`. torch is imported only when they are loaded or run."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from raymiml.coasl.config import Architecture, EpochRecord
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.outliers import OutlierCompressor
from raymiml.encoders.config import BackboneConfig
from raymiml.estimators.context import FitContext
from raymiml.storage.model_file import Arrays, add_prefix, strip_prefix

if TYPE_CHECKING:
    from raymiml.coasl.inference import InferenceNetwork

_BLENDED_KEYS = ("architecture", "weight", "held_out_weight")


class BlendedNetwork(NamedTuple):
    """A network whose logits are blended with the peers', and its share of the blend.

    held_out_weight: its share in the blend of the networks that did not see the validation data.
    """

    network: "InferenceNetwork"
    weight: float
    held_out_weight: float


@dataclass(frozen=True)
class CoASLPredictor:
    """Scores a sample by the mean of the peers' logits, blended with those of other networks.

    frozen: the backbone whose features the peers take, if it was frozen.
    compressor: maps the features that the peers take.
    epoch: the one whose weights were kept.
    forget_rate, missing_rate: the shares of ones and of zeros that the last epoch dropped.
    history: a record per epoch. The model file does not keep it.
    blended: the other networks. The peers have the share that these leave.
    """

    peers: "InferenceNetwork"
    frozen: "InferenceNetwork | None"
    compressor: OutlierCompressor
    epoch: int
    forget_rate: float
    missing_rate: float
    history: list[EpochRecord] = field(default_factory=list)
    blended: tuple[BlendedNetwork, ...] = ()

    @property
    def blend(self) -> float:
        """The share of cross-entropy: before the refit, its network is the only blended one."""
        return sum(member.held_out_weight for member in self.blended)

    @property
    def is_refitted(self) -> bool:
        return not all(member.held_out_weight for member in self.blended)

    def before_refit(self) -> "CoASLPredictor":
        """Give the blend of the networks that did not train on the validation data."""
        held_out = (m._replace(weight=m.held_out_weight) for m in self.blended)
        return replace(self, blended=tuple(member for member in held_out if member.weight))

    def weighted_networks(self, may_use_gpu: bool) -> list[tuple[float, "InferenceNetwork"]]:
        own = 1 - sum(member.weight for member in self.blended)
        pairs = [(own, self.peers), *((m.weight, m.network) for m in self.blended)]
        return [(weight, network.placed(may_use_gpu)) for weight, network in pairs]

    @property
    def can_explain(self) -> bool:
        return isinstance(self.peers.shape, Architecture) and self.peers.shape.takes_bags

    def raw_scores(self, data: LabeledData, context: FitContext) -> np.ndarray:
        from raymiml.estimators.picture_features import features_to_score, network_outputs

        kind = kind_of(data)
        X = kind.for_workers(data.X)
        if kind.is_file and self.frozen:
            X = features_to_score(self.frozen, data, context)
        takes_files = kind.is_file and not self.frozen
        X = X if takes_files else self.compressor.transform(X)

        def logits(network: "InferenceNetwork") -> np.ndarray:
            if takes_files:
                return network_outputs(network, X, "Predicting", context)
            return network.outputs(X)

        networks = self.weighted_networks(context.may_use_gpu)
        return np.sum([w * logits(n).mean(axis=0, dtype=np.float64) for w, n in networks], axis=0)

    def explain(self, data: LabeledData) -> list[np.ndarray]:
        bags = self.compressor.transform(data.X)
        weights, networks = zip(*self.weighted_networks(FitContext().may_use_gpu), strict=True)
        by_bag = zip(*(network.explain(bags) for network in networks), strict=True)
        return [np.tensordot(weights, scores, axes=1).clip(0, 1) for scores in by_bag]

    def instance_shares(self, data: LabeledData) -> list[np.ndarray]:
        return self.explain(data)

    def fitted_attributes(self) -> dict[str, Any]:
        rates = {"forget_rate_": self.forget_rate, "missing_rate_": self.missing_rate}
        return {"history_": self.history, "epoch_": self.epoch, "blend_": self.blend, **rates}

    def to_file(self) -> tuple[dict[str, Any], Arrays]:
        header: dict[str, Any] = {
            "architecture": self.peers.shape.to_dict(),
            "frozen_backbone": self.frozen and self.frozen.shape.to_dict(),
            "epoch": self.epoch,
            "forget_rate": self.forget_rate,
            "missing_rate": self.missing_rate,
        }
        frozen = add_prefix("frozen", self.frozen.weights) if self.frozen else {}
        arrays = add_prefix("network", self.peers.weights) | frozen | self.compressor.to_arrays()
        for number, (network, *weights) in enumerate(self.blended):
            entry = dict(zip(_BLENDED_KEYS, (network.shape.to_dict(), *weights), strict=True))
            header.setdefault("blended", []).append(entry)
            arrays |= add_prefix(f"blended.{number}", network.weights)
        return header, arrays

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
        blended = []
        for number, entry in enumerate(header.get("blended", [])):
            shape, *weights = (entry[key] for key in _BLENDED_KEYS)
            own_arrays = strip_prefix(f"blended.{number}", arrays)
            network = InferenceNetwork(Architecture.from_dict(shape), own_arrays)
            network.check_size()
            blended.append(BlendedNetwork(network, *map(float, weights)))
        compressor = OutlierCompressor.from_arrays(arrays)
        return cls(peers, frozen, compressor, header["epoch"], *rates, [], tuple(blended))
