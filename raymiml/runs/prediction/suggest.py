"""`raymiml suggest`: find in unlabelled data the entries that are most worth a person's answer."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from raymiml.cluster.connection import refuse_temporary
from raymiml.config.data_section import DataSection
from raymiml.config.job import load_job
from raymiml.core.errors import InputError, counted, quoted
from raymiml.core.executor import SerialExecutor
from raymiml.data.copies import content_keys
from raymiml.data.dataset import LabeledData, as_bags, is_nonempty, kind_of, loaded
from raymiml.data.kinds.base import digest
from raymiml.data.kinds.recordings import Part
from raymiml.data.readers.dispatch import read_samples
from raymiml.estimators.context import FitContext
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.inputs import recognise
from raymiml.labels.questions import draw_entries, drawing_keys, in_turns, new_sample_weights
from raymiml.runs.auditing.findings import TO_CHECK
from raymiml.runs.inputs.trusted_files import checked_part, content_name, options_cell
from raymiml.runs.prediction import predict
from raymiml.runs.prediction.chunks import Samples, map_chunks, require_any_readable
from raymiml.runs.prediction.places import instance_spans
from raymiml.runs.prediction.prediction_tables import sample_paths
from raymiml.runs.report.review import N_SHOWN, Question, suggestions_page
from raymiml.storage.location import Location
from raymiml.storage.tables import csv_lines

log = logging.getLogger(__name__)

_N_ENTRIES = 1000
# An entry with a lower probability is not worth an answer, even if its label has no other.
_MIN_PROBABILITY = 0.02


class _Candidate(NamedTuple):
    """An entry, the key by which it competes within its label, and its sample's `content_name`."""

    key: float
    question: Question
    content: str | None


class _Search(NamedTuple):
    """What to look for: the detections of some labels, the like of some examples, or anything.

    examples: (n, n_features) of unit length, as `_directions` gives them.
    """

    seed: str
    labels: list[int]
    keeps_to_detections: bool
    examples: np.ndarray | None = None


def suggest(
    model_path: str,
    data_path: str,
    reader: DataSection,
    output: str,
    ray: str = "auto",
    threshold: str | None = None,
    label: Sequence[str] = (),
    like: str | None = None,
) -> list[str]:
    """Write to_check.csv and a review page into a new folder, and list the samples' problems."""
    refuse_temporary(folder := Location.of(output))
    if folder.is_file() or folder.names():
        raise InputError(
            f"{folder}: this is no empty folder, and may hold answers. Name a new one."
        )
    model, data = predict.open_model(model_path, threshold), Location.of(data_path)
    search = _Search(model.key, predict.label_columns(model, label), bool(label))
    search = _with_examples(search, model, like, reader) if like else search
    find = partial(_best, model, search)
    best, n_samples, problems = predict.on_samples(find, model, data_path, reader, ray)
    require_any_readable(n_samples, problems)
    if not best:
        names = quoted(model.schema.label_names[n] for n in search.labels)
        sought = f"no detection of {names}. A lower --threshold finds more" if label else "nothing"
        raise InputError(f"{data}: beside its training samples, the model finds {sought}.")
    source, options = predict.absolute_source(data_path), options_cell(reader)
    answers = [_row(candidate, model, source, options) for candidate in best]
    header, rows = list(answers[0]), [list(row.values()) for row in answers]
    (folder / TO_CHECK).write(csv_lines([[*header, "checked"], *([*row, None] for row in rows)]))
    lead = f"{counted(len(rows), 'question')} on {counted(n_samples, model.source_kind.noun)}."
    shown = [candidate.question for candidate in best[:N_SHOWN]], header, rows[:N_SHOWN]
    title, arguments = f"What to check in {data.name}", _training_arguments(model_path)
    page = suggestions_page(title, lead, model, *shown, model_path, arguments)
    (folder / "report.html").write(page)
    return problems


def _row(candidate: _Candidate, model: FittedModel, source: str, options: str) -> dict[str, object]:
    """Give a question's cells. Those from `path` on let `--trusted` find its sample again."""
    sample, label, chance, place = candidate.question
    row: dict[str, object] = {"id": sample.ids[0], "label": model.schema.label_names[label]}
    if model.source_kind.is_timed:
        row["start"], row["end"] = (round(float(time), 3) for time in place)
    row |= {"score": round(chance, 6), "path": sample_paths(sample, source)[0]}
    row |= {"group": sample.groups[0]} if sample.groups else {}
    if candidate.content:
        row |= {"content": candidate.content} | ({"options": options} if options else {})
    return row


def _training_arguments(model_path: str) -> list[str]:
    """Give the arguments that train the model again, as far as its run's folder tells them."""
    folder = Location.of(model_path)
    for file in (folder / "best.yaml", folder / "job.yaml") if folder.is_dir() else ():
        if file.is_file():
            earlier = load_job(file.absolute).data.trusted_paths
            return ["--job", str(file), *(word for path in earlier for word in ("--trusted", path))]
    return ["TRAINING-DATA"]


def _with_examples(search: _Search, model: FittedModel, path: str, reader: DataSection) -> _Search:
    """Seek the like of each sample in a file. The question is of its likeliest label."""
    if not (model.encoder or model.schema.n_features):
        raise InputError(
            "--like needs a model whose encoder is frozen, and this one is fine-tuned."
        )
    samples = predict.read_for(model, path, replace(reader, root=None), read_samples)
    bags = loaded(model.encode(samples), with_instance_columns=True)
    if not is_nonempty(bags).any():
        raise InputError(f"{Location.of(path)}: this example is empty.")
    scores, names = _scores(model, bags, FitContext())[0], model.schema.label_names
    label = search.labels[int(np.concatenate(scores).max(axis=0)[search.labels].argmax())]
    log.info('Each match will be asked for "%s". --label names another.', names[label])
    pairs = zip(scores, _directions(model, bags), strict=True)
    examples = np.array([own[p[:, label].argmax()] for p, own in pairs if len(own)])
    return _Search(search.seed, [label], False, examples)


def _best(
    model: FittedModel, search: _Search, data: Samples, on_ray: bool
) -> tuple[list[_Candidate], int, list[str]]:
    """Keep the best candidates from chunk to chunk. Also count the samples, and list problems."""
    best, n_samples, problems = list[_Candidate](), 0, list[str]()
    with closing(map_chunks(partial(_candidates, search), model, data, on_ray)) as outcomes:
        for outcome in outcomes:
            best += outcome.result or []
            keys, labels = [own.key for own in best], [own.question.label for own in best]
            best = [best[n] for n in in_turns(np.array(keys), np.array(labels), _N_ENTRIES)]
            n_samples += len(outcome.ids)
            problems += filter(None, outcome.problems)
    return best, n_samples, problems


def _candidates(
    search: _Search, model: FittedModel, samples: LabeledData, context: FitContext
) -> list[_Candidate]:
    """Draw a chunk's best entries. A unit is a window of a recording, or else a whole sample."""
    is_timed = model.source_kind.is_timed
    bags = loaded(model.encode(samples, context), with_instance_columns=is_timed)
    by_sample, instances = _scores(model, bags, context)
    merits = scores = np.concatenate(by_sample)
    owners = np.repeat(range(len(bags)), list(map(len, by_sample)))
    rng = np.random.default_rng(int(digest([], [search.seed, bags.ids]), 16))
    if search.examples is not None:
        likeness = (np.concatenate(_directions(model, bags)) @ search.examples.T).max(axis=1)
        merits = keys = np.broadcast_to(likeness[:, None], scores.shape)
    elif search.keeps_to_detections:
        keys = drawing_keys(1.0 * (scores >= model.rule.threshold_probabilities), rng)
    else:
        keys = drawing_keys(new_sample_weights(scores) * (scores >= _MIN_PROBABILITY), rng)
    is_open = np.isin(range(scores.shape[1]), search.labels) & _is_peak(merits, owners)
    is_open &= (is_nonempty(bags) & ~recognise(samples, model.trained_on, context))[owners, None]
    spans = instance_spans(bags) if instances and model.source_kind.has_spans else None
    # A single sample of a shard would cost the loading of all of it.
    is_file, found = kind_of(samples).is_file, []
    contents = None if is_file else content_keys(samples, {}, SerialExecutor())
    for unit, label in draw_entries(np.where(is_open, keys, -np.inf), _N_ENTRIES):
        row = int(owners[unit])
        place: Any = instances[row][:, label] if instances else None
        if spans:
            place = spans[row][unit - np.searchsorted(owners, row) if is_timed else place.argmax()]
        if is_timed and _was_answered(model, (samples if is_file else bags)[row], place, context):
            continue
        question = Question(samples[row], label, float(scores[unit, label]), place)
        content = None if contents is None else content_name(contents[row])
        found.append(_Candidate(float(keys[unit, label]), question, content))
    return found


def _scores(
    model: FittedModel, bags: LabeledData, context: FitContext
) -> tuple[list[np.ndarray], list[np.ndarray] | None]:
    """Give each sample's (n_units, L) probabilities, and its instances' if a page shows those."""
    if not (model.source_kind.is_timed or (model.encoder and model.predictor.can_explain)):
        return list(expit(model.predict(bags, context).logits)[:, None]), None
    instances, predictions = model.score_instances(bags)
    wholes = list(expit(predictions.logits)[:, None])
    return instances if model.source_kind.is_timed else wholes, instances


def _directions(model: FittedModel, bags: LabeledData) -> list[np.ndarray]:
    """Give each unit's features as a vector of length 1, from the training data's middle."""
    units = as_bags(bags)
    if not model.source_kind.is_timed:
        # A picture's last instance is the whole of it.
        whole = (bag[-1:] if model.n_cells else bag for bag in units)
        units = [own.sum(axis=0, keepdims=True) / max(1, len(own)) for own in whole]
    centred = (own - (0 if model.medians is None else model.medians) for own in units)
    return [own / np.linalg.norm(own, axis=1, keepdims=True).clip(1e-30) for own in centred]


def _is_peak(merits: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Mark the units that no neighbour in their sample beats, so that a call is asked for once."""
    is_peak, are_neighbours = np.ones(merits.shape, bool), (owners[1:] == owners[:-1])[:, None]
    is_peak[1:] &= ~(are_neighbours & (merits[:-1] >= merits[1:]))
    is_peak[:-1] &= ~(are_neighbours & (merits[1:] > merits[:-1]))
    return is_peak


def _was_answered(model: FittedModel, sample: LabeledData, span: Any, context: FitContext) -> bool:
    """Tell whether the model has learned from this very window of a recording."""
    if not kind_of(sample).is_file:
        return bool(recognise(checked_part(sample, span), model.trained_on, context)[0])
    names = sample.X[0], context.digests[sample.X[0]]
    window, content = (Part(Part.of(name).file, *span).reference for name in names)
    context = replace(context, digests={window: content})
    return bool(recognise(LabeledData([window]), model.trained_on, context)[0])
