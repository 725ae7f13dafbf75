"""A trained Co-ASL model: as a `Predictor`, and as the start of a fit whose labels may be others.

torch is imported only when it is loaded or run.
"""

import os
import re
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from raymiml.coasl.config import Architecture, EpochRecord, TrainingInputs
from raymiml.core.errors import InputError, warn_of_data
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.outliers import OutlierCompressor
from raymiml.encoders.base import Encoder, encoder_class
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import run_network
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.inputs import recognise
from raymiml.estimators.settings import Settings
from raymiml.storage.location import Location
from raymiml.storage.model_file import (
    FILE_NAME,
    Arrays,
    add_prefix,
    from_arrays,
    is_model,
    strip_prefix,
    to_arrays,
)

if TYPE_CHECKING:
    from raymiml.coasl.inference import Blend, InferenceNetwork

# These weights have a row for each label.
_BY_LABEL = re.compile(r"peers\.\d\.(head|attention|cell_head)\.")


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


@dataclass(frozen=True)
class EarlierModel:
    """The model that `pretrained` names, with its file's name for messages."""

    model: FittedModel
    predictor: CoASLPredictor
    source: str

    @classmethod
    def named_by(cls, pretrained: Any) -> "EarlierModel | None":
        """Open a model file or a run's folder. Any other value is left to the encoder."""
        if not isinstance(pretrained, str | os.PathLike):
            return None
        file = Location.of(pretrained)
        file = file / FILE_NAME if file.is_dir() else file
        if not file.is_file() or not is_model(file):
            return None
        info = file.filesystem.get_file_info(file.path)
        return _opened(file.absolute, (info.size, info.mtime_ns))

    def require_suited(self, data: LabeledData, settings: Settings) -> None:
        """Refuse other samples than the model's, and settings that ask for another network."""
        schema, problem = self.model.schema, f"pretrained is {self.source}, "
        if kind_of(data).name != schema.kind:
            raise InputError(f"{problem}which takes {schema.kind}, and the data has {data.kind}.")
        if (data.n_features, data.feature_names) != (schema.n_features, schema.feature_names):
            raise InputError(f"{problem}so the data needs its features, in the same order.")
        if "backbone" not in settings:
            raise InputError(f"{problem}which only Co-ASL can start from. Set model.method=coasl.")
        fixed = "backbone", "freeze_backbone", "hidden_size", *kind_of(data).encoder_settings
        for name in (name for name in fixed if name != "pretrained"):
            if settings[name] not in ("auto", self.model.parameters.get(name)):
                raise InputError(f"{problem}which decides {name}. Leave that setting out.")

    def unlearned(
        self,
        data: LabeledData,
        context: FitContext,
        part: str = "validation",
        is_all_scored: bool = False,
    ) -> LabeledData:
        """Leave out a part's samples that the model was trained on, unless that is all of them.

        is_all_scored: the run scores every sample, and so can leave none out.
        """
        if not (is_learned := recognise(data, self.model.trained_on, context)).any():
            return data
        problem = f"{self.source} was trained on {is_learned.sum():,} of the {part} samples"
        if is_all_scored or (is_learned.all() and part == "test"):
            raise InputError(f"{problem}, so their scores would be too high. Give other data.")
        if is_learned.all():
            warn_of_data(f"{problem}, which is all. Its scores and thresholds are too hopeful.")
            return data
        warn_of_data(f"{problem}. Those are left out.")
        return data[~is_learned]

    def encoder(self, data: LabeledData) -> Encoder:
        if self.model.encoder:
            return self.model.encoder
        weights = strip_prefix("peers.0.encoder.body", self.predictor.blend.peers.stored_weights())
        return encoder_class(kind_of(data))(self.predictor.backbone, weights)

    def as_start(self, inputs: TrainingInputs, label_names: list[str]) -> TrainingInputs:
        """Give the peers the earlier ones' weights. Those of a new label stay random."""
        known, weights = self.model.schema.label_names, dict(self.predictor.blend.peers.weights)
        rows = [known.index(name) if name in known else -1 for name in label_names]
        for key, array in list(weights.items()):
            if _BY_LABEL.match(key):
                weights[key] = np.concatenate([array, np.full_like(array[:1], np.nan)])[rows]
            # A single network starts both peers.
            weights.setdefault(key.replace("peers.0.", "peers.1."), weights[key])
        return inputs._replace(initial=weights)


@lru_cache(maxsize=1)
def _opened(reference: str, version: object) -> EarlierModel:
    from raymiml.estimators.base import fitted_model
    from raymiml.estimators.registry import load_model

    model, source = fitted_model(load_model(reference)), str(Location.of(reference))
    if not isinstance(model.predictor, CoASLPredictor):
        raise InputError(f"pretrained is {source}, and only a model of Co-ASL can be trained on.")
    return EarlierModel(model, model.predictor, source)
