"""The report's sections that show samples: where their labels are, and which may be wrong."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import expit

from raymiml.data.dataset import LabeledData, bag_sizes, kind_of, loaded
from raymiml.data.kinds.base import EmbeddedMedia
from raymiml.data.kinds.recordings import part_around, sound_of
from raymiml.data.targets import Targets
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.fitted import FittedModel
from raymiml.labels.noise_rates import error_probabilities, rank_suspects
from raymiml.runs.auditing.findings import without_trusted
from raymiml.runs.prediction.events import best_spans, events_table
from raymiml.runs.prediction.places import instance_boxes
from raymiml.runs.prediction.prediction_tables import find_key_instances
from raymiml.runs.report import plots
from raymiml.runs.report.page import Section
from raymiml.runs.report.previews import heat_map, names_given, spectrogram_pieces
from raymiml.runs.report.privacy import shown_columns

# What a macro shows of one sample, or of one of its labels.
Example = dict[str, Any]

_N_BAGS, _N_DETECTED, _N_PICTURES, _N_SLIDES, _N_SUSPECTS = 10, 6, 8, 6, 24
_LABELS_PER_BAG, _LABELS_PER_PICTURE = 4, 2
_MAX_SECONDS, _MAX_CHARACTERS = 20, 3000
_MIN_P_WRONG = 0.2
# A picture's side and its bytes.
_PICTURE_LIMITS, _THUMBNAIL_LIMITS = (320, 30_000), (240, 50_000)


def example_sections(
    model: FittedModel, scored: Evaluation, encoded: LabeledData, with_details: bool
) -> Iterator[Section]:
    """Show where the predicted labels are in some of the scored samples."""
    kind = kind_of(scored.data)
    if not scored.predictions.labels.any():
        return
    if model.encoder and kind.name in ("texts", "recordings"):
        found = [_detections(model, scored.data[n], encoded[n]) for n in _pick(scored, _N_DETECTED)]
        yield Section("detections", "Detections", examples=found)
    elif model.encoder and model.n_cells:
        cards = list(_pictures(model, scored, encoded))
        yield Section("heat_maps", "Where the labels are", cards=cards)
    elif not model.encoder:
        has_patches = model.predictor.can_explain and not model.n_cells
        if has_patches and (cards := list(_slides(model, scored))):
            yield Section("slides", "Heat maps", cards=cards)
        if kind.has_instances:
            bags = [_key_instances(model, scored, n, with_details) for n in _pick(scored, _N_BAGS)]
            yield Section("instances", "Key instances", bags=bags)


def _pick(scored: Evaluation, n_samples: int) -> np.ndarray:
    """Take samples with a predicted label at even steps, so as not to pick the best."""
    labelled = np.flatnonzero(scored.predictions.labels.any(axis=1))
    return labelled[:: math.ceil(len(labelled) / n_samples)]


def _likeliest_labels(scored: Evaluation, row: int) -> Iterator[tuple[int, Example]]:
    """Yield the first of a sample's predicted labels, each with its caption."""
    sample, (_, logits, is_predicted) = scored.data[row], scored.predictions
    order, [given] = np.argsort(-logits[row]), Targets.of(sample).marks
    for label in order[is_predicted[row, order]][:_LABELS_PER_PICTURE]:
        caption = {"id": sample.ids[0], "label": sample.label_names[label], "given": given[label]}
        yield label, caption | {"probability": expit(logits[row, label])}


def _pictures(model: FittedModel, scored: Evaluation, encoded: LabeledData) -> Iterator[Example]:
    for row in _pick(scored, _N_PICTURES):
        sample, [scores] = scored.data[row], model.explain(encoded[row])
        [jpeg] = kind_of(sample).load_thumbnails(sample.X, *_PICTURE_LIMITS, model.encoder_config)
        assert jpeg
        picture = EmbeddedMedia(jpeg, "image/jpeg", sample.ids[0])
        for label, caption in _likeliest_labels(scored, row):
            over = heat_map(scores[:, label], caption["label"], picture)
            yield caption | {"picture": picture, "heat_map": over}


def _slides(model: FittedModel, scored: Evaluation) -> Iterator[Example]:
    """Draw the bags whose instances have coordinates."""
    for row in _pick(scored, _N_SLIDES):
        slide = loaded(model.encode(scored.data[row]), with_instance_columns=True)
        if boxes := instance_boxes(slide):
            [scores] = model.score_instances(slide).probabilities
            for label, caption in _likeliest_labels(scored, row):
                yield caption | {"picture": plots.slide(boxes[0], scores[:, label])}


def _key_instances(model: FittedModel, scored: Evaluation, row: int, with_details: bool) -> Example:
    bag, scores = scored.data[row], scored.predictions.logits[row]
    is_top = np.isin(range(len(scores)), np.argsort(-scores)[:_LABELS_PER_BAG])
    _, table = find_key_instances(model, bag, scored.predictions.labels[[row]] & is_top)
    return {
        "id": bag.ids[0],
        "size": bag_sizes(bag)[0],
        "given": dict(zip(bag.label_names, Targets.of(bag).marks[0], strict=True)),
        "columns": shown_columns(table.column_names[5:], with_details),
        "best": [instance for instance in table.to_pylist() if instance["rank"] == 1],
    }


def _detections(model: FittedModel, sample: LabeledData, bag: LabeledData) -> Example:
    events = events_table(model, bag, model.score_instances(bag).probabilities).to_pylist()
    given = names_given(sample, Targets.of(sample).marks[0])
    example = {"id": sample.ids[0], "given": given, "events": events}
    if not kind_of(sample).is_timed:
        return example | {"passages": _passages(sample.X[0], events)}
    from raymiml.encoders.spectrograms import band_edges

    # The part around the best detection is drawn from windows as the model sees them.
    best = max(events, key=lambda event: event["score"], default={"start": 0, "end": 0})
    part = part_around(sample.X[0], (best["start"], best["end"]), _MAX_SECONDS)
    pieces = spectrogram_pieces(part, model.encoder_config)
    frequencies = band_edges(tuple(model.encoder_config["band"]))[1:-1]
    picture = plots.spectrogram(pieces, frequencies, events, given)
    return example | {"picture": picture, "sound": sound_of(part)}


def _passages(text: str, events: Sequence[dict]) -> list[tuple[str, list[str]]]:
    """Cut a text wherever a detection starts or ends, and give each piece with its labels.

    Of a long text, the part with the first detection is shown.
    """
    is_long = len(text) > _MAX_CHARACTERS
    first = max(0, int(events[0]["start"]) - 300) if is_long and events else 0
    last = min(len(text), first + _MAX_CHARACTERS)
    cuts = {int(event[key]) for event in events for key in ("start", "end")}
    passages = []
    for start, end in pairwise([first, *sorted(cut for cut in cuts if first < cut < last), last]):
        labels = [event["label"] for event in events if event["start"] <= start < event["end"]]
        # The space between two sentences lies inside any detection that goes on.
        passages.append((text[start:end], labels if text[start:end].strip() else []))
    more: list[tuple[str, list[str]]] = [(" … ", [])]
    return more * (first > 0) + passages + more * (last < len(text))


def suspects_section(
    model: FittedModel, scored: Evaluation, encoded: LabeledData, part: str
) -> Section:
    """Show the labels that are likeliest to be wrong, each with its picture, sound or text."""
    data, kind, rows = scored.data, kind_of(scored.data), []
    p_wrong = error_probabilities(scored.predictions.logits, data.Y)
    for sample, label in rank_suspects(without_trusted(p_wrong, data), _N_SUSPECTS):
        if (chance := float(p_wrong[sample, label])) < _MIN_P_WRONG:
            break
        row: Example = {"id": data.ids[sample], "label": data.label_names[label], "chance": chance}
        row["given"] = names_given(data, data.Y[sample])
        if kind.has_spans:
            span = best_spans(model, encoded[sample])[0, label]
            row["preview"] = kind.preview(data.X[sample], span, _N_SUSPECTS)
        shown = [data.X[sample] if kind.is_file else None]
        if jpeg := kind.load_thumbnails(shown, *_THUMBNAIL_LIMITS, model.encoder_config)[0]:
            row["picture"] = EmbeddedMedia(jpeg, "image/jpeg", row["id"])
            if model.n_cells:
                [scores] = model.explain(encoded[sample])
                row["heat_map"] = heat_map(scores[:, label], row["label"], row["picture"])
        rows.append(row)
    content = {"rows": rows, "part": part, "noun": kind.noun, "min_chance": _MIN_P_WRONG}
    return Section("suspects", "Suspect labels", **content)
