"""`FittedModel`: what a fit of any method returns, predicts with and saves."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from scipy.special import expit, logit

from raymiml.core.errors import InputError, counted, quoted, warn_of_data
from raymiml.core.executor import batch_slices
from raymiml.data.align import Schema, align_features
from raymiml.data.dataset import (
    Checked,
    LabeledData,
    as_bags,
    bag_sizes,
    is_on_storage,
    loaded,
    pieces,
)
from raymiml.data.encoding import n_cells
from raymiml.data.kinds import KINDS
from raymiml.data.kinds.base import SampleKind
from raymiml.data.label_lists import positive_class
from raymiml.data.outliers import IDENTITY
from raymiml.data.passes import map_to_rows, split_rows
from raymiml.encoders.base import Encoder, encoder_class
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import encode, without_silence
from raymiml.evaluation.metrics import Scorer
from raymiml.labels.decision_rule import DecisionRule, Predictions
from raymiml.labels.thresholds import Objective
from raymiml.storage import model_file
from raymiml.storage.location import Location
from raymiml.storage.model_file import Arrays, add_prefix, from_arrays, strip_prefix, to_arrays

_BAGS_PER_BATCH = 128
_MIN_PROBABILITY = 1e-12
# A bag is far larger than training's from this many times their largest, and this many more.
_FAR_LARGER, _MIN_EXCESS = 4, 20
# A bag is long from this many times training's largest.
_LONG = 1.5
# Of the median length. A training clip is cut around its calls, and a segment is not.
_SEGMENT_SHARE = 0.4

Bags = list[np.ndarray]
_SCHEMA_KEYS = ("kind", "n_features", "feature_names", "label_names", "encoding")


class Predictor(Protocol):
    """Turns samples into raw scores, and writes and reads its part of the model file."""

    @property
    def can_explain(self) -> bool: ...

    def raw_scores(self, data: LabeledData, context: FitContext) -> np.ndarray:
        """Score (n, L) entries, before thresholds and calibration."""

    def explain(self, data: LabeledData) -> list[np.ndarray]:
        """Score each bag's (n_i, L) instances from 0 to 1."""

    def instance_shares(self, data: LabeledData) -> list[np.ndarray]:
        """Score each bag's (n_i, L) instances so that all which show a label are near the best."""

    def fitted_attributes(self) -> dict[str, Any]:
        """Give the attributes that the estimator shows after a fit, such as `epoch_`."""

    def to_file(self) -> tuple[dict[str, Any], Arrays]:
        """Give the method's own header entries and arrays of the model file."""

    @classmethod
    def from_file(cls, header: dict[str, Any], arrays: Arrays) -> Self: ...


class BagSizes(NamedTuple):
    """The median and the largest number of instances among the training bags."""

    median: int
    largest: int


class InstanceScorer(NamedTuple):
    """Scores the bags of one model, and their instances on the same scale.

    A bag's best instance gets the bag's probability, and the others less, by their share in it. So
    a bag has a label exactly if one of its instances reaches the threshold.

    A long recording or text is scored in short, overlapping segments. A bag's embedding is a mean
    over its instances, and a noisy-OR a product over them, so neither means in an hour what it does
    in a clip.

    kind: of the samples that the bags were made from.
    trained: the sizes of the training bags. Without them no bag is taken for long.
    """

    predictor: Predictor
    rule: DecisionRule
    kind: SampleKind
    trained: BagSizes | None
    context: FitContext

    def decide(self, raw_scores: np.ndarray, sizes: np.ndarray) -> Predictions:
        """Apply the rule. Classes exclude each other in a segment, but not in a long bag."""
        rule, is_long = self.rule, sizes[:, None] > self._longest_whole
        whole = rule.predict(raw_scores, sizes > 0)
        if not rule.exclusive or not is_long.any():
            return whole
        by_events = DecisionRule(rule.raw_scores(rule.thresholds), rule.calibration)
        pairs = zip(by_events.predict(raw_scores, sizes > 0), whole, strict=True)
        return Predictions(*(np.where(is_long, *pair) for pair in pairs))

    @property
    def _longest_whole(self) -> float:
        return _LONG * self.trained.largest if self.trained and self.kind.has_spans else math.inf

    def score(self, bags: Bags, with_instances: bool = True) -> tuple[np.ndarray, Bags]:
        """Give the bags' (n, L) raw scores, and each one's (n_i, L) instance probabilities.

        A long bag gets the scores of its best instances.
        """
        raw_scores = np.empty((len(bags), len(self.rule.thresholds)))
        probabilities = [raw_scores[:0]] * len(bags)
        limit = self._longest_whole
        if rows := [row for row, bag in enumerate(bags) if len(bag) <= limit]:
            raw_scores[rows] = self._of_whole(short := [bags[row] for row in rows])
            if with_instances:
                for row, shares in zip(rows, self._shares(short), strict=True):
                    probabilities[row] = self._spread(raw_scores[row], shares)
        for row in (row for row, bag in enumerate(bags) if len(bag) > limit):
            probabilities[row] = self._in_segments(bags[row])
            raw_scores[row] = self.rule.raw_scores(logit(_clipped(probabilities[row].max(axis=0))))
        return raw_scores, probabilities

    def _of_whole(self, bags: Bags) -> np.ndarray:
        return np.array(_in_batches(partial(self.predictor.raw_scores, context=self.context), bags))

    def _shares(self, bags: Bags) -> Bags:
        """Estimate how much each instance shows each label, given that its bag has it.

        A window or a sentence gets the mean of three logits: the method's own, that of the
        instance as a bag, and that of it with its two neighbours.
        """
        if not self.kind.has_spans:
            return _in_batches(self.predictor.instance_shares, bags)
        total = logit(_clipped(np.concatenate(_in_batches(self.predictor.explain, bags))))
        places = [(bag, n) for bag in bags for n in range(len(bag))]
        for reach in (0, 1) if places else ():
            small = [bag[max(0, n - reach) : n + reach + 1] for bag, n in places]
            total += self.rule.logits(self._of_whole(small))
        return split_rows(expit(total / 3), np.array([len(bag) for bag in bags]))

    def _spread(self, raw_scores: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Give one bag's probabilities to its best instances, and less to the others."""
        relative = shares / shares.max(axis=0, initial=1e-300)
        # Windows overlap, so a call's neighbours hear some of it.
        power = 2 if self.kind.is_timed else 1
        return np.asarray(expit(self.rule.logits(raw_scores[None])) * relative**power)

    def _in_segments(self, bag: np.ndarray) -> np.ndarray:
        """Give each instance the mean of its probabilities in the segments that hold it."""
        assert self.trained
        size = math.ceil(_SEGMENT_SHARE * self.trained.median)
        starts = [*range(0, len(bag) - size, max(1, size // 2)), len(bag) - size]
        sums, counts = np.zeros((len(bag), len(self.rule.thresholds))), np.zeros((len(bag), 1))
        for rows in batch_slices(len(starts), _BAGS_PER_BATCH):
            first, segments = starts[rows][0], [bag[n : n + size] for n in starts[rows]]
            [shares] = _in_batches(self.predictor.explain, [bag[first : starts[rows][-1] + size]])
            for start, raw_scores in zip(starts[rows], self._of_whole(segments), strict=True):
                own = _clipped(shares[start - first :][:size])
                sums[start : start + size] += self._spread(raw_scores, own)
                counts[start : start + size] += 1
        return sums / counts


def _clipped(probabilities: np.ndarray) -> np.ndarray:
    return probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)


def _in_batches(score: Callable[[LabeledData], Any], bags: Bags) -> list[np.ndarray]:
    """Score bags that may overlap, so that no more than a batch of them is ever copied."""
    batches = (bags[rows] for rows in batch_slices(len(bags), _BAGS_PER_BATCH))
    return [own for batch in batches for own in score(LabeledData(Checked(batch)))]


class InstanceScores(NamedTuple):
    """Per bag, each instance's (n_i, L) probabilities, and the bags' own predictions."""

    probabilities: list[np.ndarray]
    predictions: Predictions


@dataclass(frozen=True)
class FittedModel:
    """A predictor with its decision rule, and what it was trained on and with.

    parameters: the estimator's, without `resources`.
    reader_options: the keywords that the training file was read with. Later files get them too.
    encoder: turns the samples of `schema` into the vectors or bags that the predictor takes.
    bag_sizes: those of training. A model of format 1 does not know them.
    classes: the value that each label stands for, if training had a flat `y` of classes.
    trained_on: a digest of each training sample. A model of format 1 or 2 has none.
    """

    method: str
    parameters: dict[str, Any]
    schema: Schema
    predictor: Predictor
    rule: DecisionRule
    reader_options: dict[str, Any] = field(default_factory=dict)
    encoder: Encoder | None = None
    bag_sizes: BagSizes | None = None
    classes: list[Any] | None = None
    trained_on: np.ndarray | None = None

    @property
    def scorer(self) -> Scorer:
        return Scorer.of(self.parameters, self.schema.label_names)

    @property
    def source_kind(self) -> SampleKind:
        """The kind of sample that training had or, if it had shards, that they were made from."""
        return KINDS[self.schema.encoding["kind"] if self.schema.encoding else self.schema.kind]

    @property
    def encoder_config(self) -> dict[str, Any]:
        """The config of its encoder, whether that is frozen or fine-tuned. Empty without one."""
        config = self.encoder.config if self.encoder else getattr(self.predictor, "backbone", None)
        return config or {}

    @property
    def n_cells(self) -> int:
        """The number of a picture's cells, or 0 if its samples are no bags of cells."""
        return n_cells(self.encoder.config if self.encoder else self.schema.encoding)

    @property
    def gains_from_gpu(self) -> bool:
        """Whether the network that takes its files or texts, frozen or fine-tuned, can use one."""
        return not self.encoder or self.encoder.gains_from_gpu

    @property
    def key(self) -> str:
        """A digest of all that its probabilities depend on."""
        header, arrays = self.predictor.to_file()
        header |= {"labels": self.schema.label_names, "encoder": self.encoder and self.encoder.key}
        return model_file.checksum(header, arrays | to_arrays(self.rule.calibration, "calibration"))

    @property
    def medians(self) -> np.ndarray | None:
        """Each feature's median in training. A model of format 1 does not know them."""
        compressor = getattr(self.predictor, "compressor", IDENTITY)
        return None if compressor.is_identity else compressor.median

    def with_threshold(self, objective: Objective) -> Self:
        """Copy the model with thresholds that are tuned for a checked objective."""
        if not self.rule.can_tune(objective):
            raise InputError(
                f"This model cannot aim at {objective}, since it holds no scores of held-out "
                "samples: it comes from an older raymiml, or had no validation data. Train it "
                "again, or give the threshold as a probability, such as 0.8."
            )
        rule = self.rule.tuned(objective, positive_class(self.schema.label_names))
        if unsupported := rule.describe_unsupported(objective, self.schema.label_names):
            warn_of_data(unsupported)
        return replace(self, rule=rule, parameters=self.parameters | {"threshold": objective})

    def encode(self, data: LabeledData, context: FitContext | None = None) -> LabeledData:
        """Give the samples as the predictor takes them. The other methods accept the result too."""
        if not self.encoder:
            return align_features(data, self.schema)
        if data.origin.encoder_key == self.encoder.key:
            return data
        self.warn_if_unlike_training(data := align_features(data, self.schema))
        return encode(self.encoder, data, context or FitContext())

    def predict(self, data: LabeledData, context: FitContext | None = None) -> Predictions:
        data, context = self.encode(data, context), context or FitContext()
        self.warn_if_unlike_training(data)
        if is_on_storage(data):
            # Workers have no use for the encoder.
            score, bare = FittedModel._batch_scores, replace(self, encoder=None)
            raw_scores = map_to_rows("Predicting", score, bare, data.X, context.executor)
        else:
            data = without_silence(data) if self.source_kind.has_spans else data
            raw_scores = self._raw_scores(data, context)
        return self._scorer(context).decide(raw_scores, bag_sizes(data))

    def _raw_scores(self, data: LabeledData, context: FitContext) -> np.ndarray:
        if not self.source_kind.has_spans:
            return self.predictor.raw_scores(data, context)
        return self._scorer(context).score(data.X, with_instances=False)[0]

    def _scorer(self, context: FitContext) -> InstanceScorer:
        return InstanceScorer(self.predictor, self.rule, self.source_kind, self.bag_sizes, context)

    def _batch_scores(self, X: Any) -> np.ndarray:
        return self._raw_scores(LabeledData(Checked(X)), FitContext())

    def _of_cells(self, by_bag: Bags) -> Bags:
        """Leave out the score of a whole picture, which is the last instance of its bag."""
        return [own[: self.n_cells or None] for own in by_bag]

    def explain(self, data: LabeledData, context: FitContext | None = None) -> Bags:
        self.require_explanations()
        return self._of_cells(_by_bag(self.encode(data, context), self.predictor.explain))

    def predict_instances(self, data: LabeledData, context: FitContext | None = None) -> Bags:
        self.require_explanations()
        self.warn_if_unlike_training(data := self.encode(data, context))
        return _by_bag(data, lambda bags: self.score_instances(bags).probabilities)

    def score_instances(self, bags: LabeledData) -> InstanceScores:
        """Score the instances of encoded bags that are in memory."""
        has_spans = self.source_kind.has_spans
        audible = without_silence(bags) if has_spans else bags
        raw_scores, found = (scorer := self._scorer(FitContext())).score(list(as_bags(audible)))
        found = list(map(_with_silence, bags.X, found)) if has_spans else self._of_cells(found)
        return InstanceScores(found, scorer.decide(raw_scores, bag_sizes(audible)))

    def describe_false_alarms(self) -> str | None:
        """Count those of the thresholds on the samples without labels that its fit held out."""
        if not self.rule.unlabelled or self.rule.exclusive:
            return None
        found = self.rule.unlabelled.false_alarms(self.rule.logits(self.rule.thresholds))
        return found.describe(f"held-out {self.source_kind.noun}")

    def warn_if_unlike_training(self, data: LabeledData) -> None:
        if self.encoder and not data.origin.encoder_key:
            return self.encoder.warn_if_unsuited(data.X)
        if not self.bag_sizes or self.source_kind.has_spans:
            return
        largest = self.bag_sizes.largest
        limit = max(_FAR_LARGER * largest, largest + _MIN_EXCESS)
        if len(rows := np.flatnonzero(bag_sizes(data) > limit)):
            warn_of_data(
                f"{data.origin.source} has {counted(len(rows), 'bag')} far larger than any in "
                f"training, which had up to {counted(largest, 'instance')}: "
                f"{quoted((data.ids[row] for row in rows), 3)}. Labels may be missed there. "
                "Cut such a bag into several of the size of training's."
            )

    def require_explanations(self) -> None:
        if "image_size" in self.encoder_config and not self.n_cells:
            raise InputError(
                "This model sees each picture as a whole, so it has no instances to explain or to "
                "score. Pictures have cells with a frozen encoder that has patch tokens, such as "
                "the default one."
            )
        if not self.predictor.can_explain:
            raise InputError(
                "Only bags have instances to explain or to score, and this model takes "
                f"{self.schema.kind}."
            )

    def save(self, target: Location) -> None:
        """Write the model file. docs/files.md lists its keys."""
        own_header, own_arrays = self.predictor.to_file()
        header = {
            "method": self.method,
            "parameters": self.parameters,
            **dict(zip(_SCHEMA_KEYS, astuple(self.schema), strict=True)),
            **own_header,
            "reading": self.reader_options,
            "bag_sizes": self.bag_sizes,
            "classes": self.classes,
            "encoder": self.encoder and self.encoder.config,
        }
        arrays = own_arrays | add_prefix("encoder", self.encoder.weights if self.encoder else {})
        arrays |= to_arrays(self.trained_on, "trained_on")
        model_file.write_model(target, header, arrays | to_arrays(self.rule.summarised(), "rule"))

    @classmethod
    def from_file(cls, header: dict[str, Any], arrays: Arrays, own: type[Predictor]) -> Self:
        """Rebuild a model from the content of its file. `own` is its method's predictor."""
        schema, encoder = Schema(*(header[key] for key in _SCHEMA_KEYS)), None
        predictor, rule = own.from_file(header, arrays), from_arrays(DecisionRule, arrays, "rule")
        if config := header["encoder"]:
            encoder = encoder_class(schema.sample_kind)(config, strip_prefix("encoder", arrays))
            encoder.check_size()
        sizes = header["bag_sizes"] and BagSizes(*map(int, header["bag_sizes"]))
        of_data = header["reading"], encoder, sizes, header["classes"], arrays.get("trained_on")
        return cls(header["method"], header["parameters"], schema, predictor, rule, *of_data)


def _with_silence(bag: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Put the scores of a bag's audible instances in their places, with 0 for the others."""
    placed = np.zeros((len(bag), scores.shape[1]), scores.dtype)
    placed[bag.any(axis=1)] = scores
    return placed


def _by_bag(data: LabeledData, score: Callable[[LabeledData], Bags]) -> Bags:
    """Give `score(data)`, a batch at a time if the bags are on storage."""
    by_row: dict[int, np.ndarray] = {}
    for rows, piece in pieces(data):
        by_row.update(zip(rows.tolist(), score(loaded(piece)), strict=True))
    return [by_row[row] for row in range(len(data))]
