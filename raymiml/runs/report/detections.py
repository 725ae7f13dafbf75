"""The report's section that draws some samples' detections on their spectrograms or texts."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from raymiml.core.messages import listing
from raymiml.data.dataset import LabeledData
from raymiml.data.kinds.recordings import part_around, sound_of
from raymiml.data.targets import Targets
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.fitted import FittedModel
from raymiml.runs.prediction.events import events_table
from raymiml.runs.report import plots
from raymiml.runs.report.page import Example, Passage, Section
from raymiml.runs.report.previews import spectrogram_pieces

_N_EXAMPLES, _MAX_SECONDS, _MAX_CHARACTERS = 6, 20, 3000


def detection_sections(
    model: FittedModel, scored: Evaluation, encoded: LabeledData
) -> list[Section]:
    """Show samples with a predicted label, taken at even steps so as not to pick the best."""
    labelled = np.flatnonzero(scored.predictions.labels.any(axis=1))
    if not (model.encoder and scored.data.kind in _DRAWINGS and len(labelled)):
        return []
    rows = labelled[:: -(-len(labelled) // _N_EXAMPLES)]
    data, bags = scored.data[rows], encoded[rows]
    (draw, marking), examples = _DRAWINGS[data.kind], []
    for row, sample in enumerate(data.X):
        table = events_table(model, bags[row], model.score_instances(bags[row]).probabilities)
        events, given = table.to_pylist(), _given_labels(data[row])
        found = dict.fromkeys(event["label"] for event in events)
        note = f"Given: {listing(given) or 'none'}. Found: {listing(found)}."
        examples.append(
            Example(data.ids[row], note, **draw(sample, events, given, model.encoder.config))
        )
    note = f"{marking} “raymiml predict --events” lists them for any file."
    return [Section("detections", "Detections", [note], examples=examples)]


def _given_labels(sample: LabeledData) -> list[str]:
    return [sample.label_names[n] for n in np.flatnonzero(Targets.of(sample).marks[0] == 1)]


def _passages(text: str, events: Sequence[dict], *_: Any) -> dict[str, Any]:
    """Cut a text wherever a detection starts or ends. Of a long one, show the first detection."""
    first = (
        0 if len(text) <= _MAX_CHARACTERS or not events else max(0, int(events[0]["start"]) - 300)
    )
    last = min(len(text), first + _MAX_CHARACTERS)
    cuts = {int(event[key]) for event in events for key in ("start", "end")}
    edges = [first, *sorted(cut for cut in cuts if first < cut < last), last]
    passages = [
        Passage(text[a:b], [e["label"] for e in events if e["start"] <= a < e["end"]])
        for a, b in pairwise(edges)
    ]
    # The space between two sentences lies inside any detection that goes on.
    passages = [own if own.text.strip() else Passage(own.text, []) for own in passages]
    more = [Passage(" … ", [])]
    return {"passages": more * (first > 0) + passages + more * (last < len(text))}


def _spectrogram(
    reference: str, events: Sequence[dict], given: list[str], config: dict
) -> dict[str, Any]:
    """Draw and play the part around the best detection, from windows as the model sees them."""
    from raymiml.encoders.spectrograms import band_edges

    best = max(events, key=lambda event: event["score"], default={"start": 0, "end": 0})
    part = part_around(reference, (best["start"], best["end"]), _MAX_SECONDS)
    pieces, band = spectrogram_pieces(part, config), tuple(config["band"])
    window = pieces[0][1] - pieces[0][0]
    shown = pieces[0][0], max(pieces[-1][3], pieces[0][0] + window / 10)
    picture = plots.spectrogram(
        [p[:3] for p in pieces], shown, band_edges(band)[1:-1], events, given
    )
    return {"picture": picture, "sound": sound_of(part)}


# For each kind whose detections can be drawn: the fields of its `Example`, and their legend.
_DRAWINGS: dict[str, tuple[Callable[..., dict[str, Any]], str]] = {
    "texts": (_passages, "The marked sentences are those in which a label was found."),
    "recordings": (
        _spectrogram,
        "Each bar is a detection and its score: blue if the label was given, orange if not.",
    ),
}
