"""Fit models on several splits of one data set, and predict the samples that each leaves out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from raymiml.core.executor import SerialExecutor
from raymiml.core.progress import run_silently, stage
from raymiml.data.dataset import LabeledData, loaded, pieces
from raymiml.data.gaps import filled_from_first
from raymiml.data.targets import with_trusted_marks
from raymiml.data.votes.own_consensus import with_own_consensus
from raymiml.encoders.base import Encoder
from raymiml.estimators.baselines import BagVectorBaseline, Baseline
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import encode_to_fit, fit_encoder
from raymiml.estimators.spec import MethodSpec
from raymiml.labels.decision_rule import Predictions
from raymiml.runs.prediction.events import best_spans
from raymiml.storage.location import Location
from raymiml.storage.model_file import Arrays

Candidate = MethodSpec | Baseline

# The numbers of a candidate and a split.
_Pair = tuple[int, int]
# A candidate, the data as it takes it in one split, and the context of that fit.
_FitInputs = tuple[Candidate, LabeledData, FitContext]


class CVSplit(NamedTuple):
    """The rows to train on, validate on and predict, with that fit's seed and use of validation.

    finds_locations: the fit also stores what `read_locations` gives.
    """

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    seed: int
    may_train_on_validation: bool = False
    finds_locations: bool = False


def cross_validate(
    candidates: Sequence[Candidate],
    data: LabeledData,
    splits: Sequence[CVSplit],
    context: FitContext,
    stage_name: str,
) -> list[list[Location]]:
    """Fit every candidate on every split, and give the files of their predictions.

    The files are in the context's checkpoint folder, and one that is whole is not made again. On
    Ray, light fits run side by side, and one that needs all workers gets them in turn.
    """
    folder = context.checkpoint_dir
    assert folder
    inputs = {
        (c, s): (candidates[c], own, fit_context)
        for c, (by_split, fit_context) in enumerate(_prepare(candidates, data, splits, context))
        for s, own in enumerate(by_split)
    }
    files = [
        [folder / f"model{c}-split{s}.safetensors" for s in range(len(splits))]
        for c in range(len(candidates))
    ]
    pairs = [(c, s) for s in range(len(splits)) for c in range(len(candidates))]
    missing = [(c, s) for c, s in pairs if not _is_stored(files[c][s])]
    heavy = [pair for pair in missing if inputs[pair][2].resources]
    light = [pair for pair in missing if pair not in heavy]
    has_gpus = bool(context.resources and context.resources.gpus_per_worker)
    can_use_gpu = [isinstance(own, MethodSpec) and own.can_use_gpu for own in candidates]
    on_gpus = [(c, s) for c, s in light if has_gpus and can_use_gpu[c]]
    on_cpus = [pair for pair in light if pair not in on_gpus]
    executors = context.executor, context.torch_executor, SerialExecutor()
    with stage(stage_name, total=len(pairs)) as progress:
        progress.advance(len(pairs) - len(missing))
        for executor, todo in zip(executors, (on_cpus, on_gpus, heavy), strict=True):
            items = [((c, s), splits[s]) for c, s in todo]
            results = progress.track(executor.map(_fit_and_predict, inputs, items)) if todo else ()
            for (c, s), arrays in zip(todo, results, strict=True):
                files[c][s].write(safetensors.numpy.save(arrays))
    return files


def _is_stored(file: Location) -> bool:
    try:
        return file.is_file() and bool(read_predictions(file))
    except (safetensors.SafetensorError, KeyError):
        return False


def read_predictions(file: Location) -> Predictions:
    arrays = safetensors.numpy.load(file.read_bytes())
    return Predictions(*(arrays[key] for key in Predictions._fields))


def read_locations(file: Location) -> np.ndarray | None:
    """Give for each test sample and label its best span or its cells' scores, if it has either."""
    return safetensors.numpy.load(file.read_bytes()).get("locations")


def _prepare(
    candidates: Sequence[Candidate],
    data: LabeledData,
    splits: Sequence[CVSplit],
    context: FitContext,
) -> Iterator[tuple[list[LabeledData], FitContext]]:
    """Yield each candidate's data for each split, and the context of its fits.

    The data is encoded once for all that have the same encoder. An encoder that learns from the
    samples sees only a split's training rows.
    """
    encoded: dict[str, LabeledData] = {}
    as_given, first_encoded = [data] * len(splits), None
    methods = [own for own in candidates if not isinstance(own, Baseline)]
    takes_backgrounds = any(own.takes_backgrounds(data) for own in methods)

    def encode_once(encoder: Encoder) -> LabeledData:
        if encoder.key not in encoded:
            encoded[encoder.key] = encode_to_fit(encoder, data, context, takes_backgrounds)
        return encoded[encoder.key]

    for candidate in candidates:
        if isinstance(candidate, Baseline):
            # A baseline learns from the features of the job's own model.
            yield first_encoded or as_given, FitContext()
        elif candidate.trains_backbone(data):
            yield as_given, FitContext(context.resources)
        elif encoder := fit_encoder(candidate, data, context):
            encoders = [encoder] * len(splits)
            if encoder.depends_on_samples:
                own = (fit_encoder(candidate, data[split.train], context) for split in splits)
                encoders = list(filter(None, own))
            by_split = list(map(encode_once, encoders))
            first_encoded = first_encoded or by_split
            yield by_split, FitContext()
        else:
            yield as_given, FitContext()


def _fit_and_predict(inputs: dict[_Pair, _FitInputs], item: tuple[_Pair, CVSplit]) -> Arrays:
    (candidate, data, context), split = inputs[item[0]], item[1]
    train, test = data[split.train], data[split.test]
    validation = data[split.validation] if len(split.validation) else None
    train, validation, test = run_silently(
        filled_from_first, [train, validation, test], context.executor
    )
    if isinstance(candidate, Baseline):
        train, validation = with_own_consensus(train, validation)
        if isinstance(candidate, BagVectorBaseline):
            train, test, validation = loaded(train), loaded(test), validation and loaded(validation)
        baseline = replace(candidate, random_state=split.seed)
        parts = with_trusted_marks(train), validation and with_trusted_marks(validation)
        return _to_arrays(run_silently(lambda: baseline.fit(*parts).predict(test)))
    spec = type(candidate)(candidate.settings, split.seed, split.may_train_on_validation)
    model = run_silently(lambda: spec.fit(train, validation, context))
    arrays = _to_arrays(run_silently(lambda: model.predict(test, context)))
    if split.finds_locations and model.source_kind.has_spans:
        arrays["locations"] = run_silently(lambda: best_spans(model, test))
    elif split.finds_locations and model.n_cells:
        arrays["locations"] = np.zeros((*test.Y.shape, model.n_cells), np.uint8)
        for rows, piece in pieces(test):
            scores = np.array(run_silently(model.explain, piece)).mT
            arrays["locations"][rows] = 255 * scores / scores.max(axis=2, keepdims=True).clip(1e-30)
    return arrays


def _to_arrays(predictions: Predictions) -> Arrays:
    return {key: np.ascontiguousarray(array) for key, array in predictions._asdict().items()}
