"""The sections on what a model found: key instances, noise, and suspect labels."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from raymiml.core.messages import counted, listing
from raymiml.data.dataset import LabeledData
from raymiml.data.pictures import open_picture
from raymiml.estimators.base import Estimator
from raymiml.estimators.coasl import CoASL
from raymiml.labels.noise_rates import top_suspects
from raymiml.runs.prediction_tables import explanations
from raymiml.runs.report import plots
from raymiml.runs.report.page import Card, Marked, Picture, Section, Table
from raymiml.runs.scoring import Scored

_N_BAGS, _LABELS_PER_BAG, _N_SUSPECTS, _THUMBNAIL = 10, 4, 24, 240
_MIN_DOUBT = 0.2
_OUTCOMES = {1: Marked("yes", "good"), 0: Marked("no", "bad")}


def key_instances(model: Estimator, scored: Scored) -> list[Section]:
    """For bags taken at even steps, so that they are no pick of the best."""
    labelled = np.flatnonzero(scored.outputs.predicted.any(axis=1))
    if not len(labelled):
        return []
    rows, carried = [], []
    for number in labelled[:: -(-len(labelled) // _N_BAGS)]:
        bag, scores = scored.data[number], scored.outputs.scores[number]
        is_top = np.isin(range(len(scores)), np.argsort(-scores)[:_LABELS_PER_BAG])
        table = explanations(model, bag, (scored.outputs.predicted[number] & is_top)[None])[1]
        carried = table.column_names[5:]
        best = [row for row in table.to_pylist() if row["rank"] == 1]
        for place, row in enumerate(best):
            mark = bag.Y[0, bag.label_names.index(row["label"])]
            title = "" if place else f"{bag.ids[0]} ({counted(len(bag.X[0]), 'instance')})"
            cells = [title, row["label"], _OUTCOMES.get(mark, "not checked"), row["instance"]]
            rows.append([*cells, row["score"], *(str(row[name]) for name in carried)])
    header = ["Bag", "Predicted", "Given?", "Key instance", "Its score", *carried]
    note = (
        "For some of the scored bags, the instance that shows each predicted label most: by "
        "its id, or else its row in a table or its place in the bag. “raymiml predict --explain” "
        "names them for any file."
    )
    table = Table(header, rows, bars=["Its score"], n_texts=4)
    return [Section("instances", "Key instances", [note], [table])]


def training(model: CoASL) -> Section:
    def drawn(title: str, **names: str) -> list[Picture]:
        lines: Any = {name: [r.get(key) for r in model.history_] for key, name in names.items()}
        lines = {name: values for name, values in lines.items() if any(values)}
        return [plots.curves(lines, title, model.epoch_)] if lines else []

    notes = [f"The dotted line marks epoch {model.epoch_}, whose weights were kept."]
    is_alone = model.selection == "none"
    if model.selection == "entry" and model.forget_rate == "auto":
        notes.append(
            f"Estimated noise: {model.forget_rate_:.1%} of the labels given were taken to be "
            f"false, and {model.missing_rate_:.1%} of those not given to be missing. The estimate "
            "backs off to 0 where the data cannot tell noise from difficulty."
        )
    elif model.forget_rate_:
        how = "estimated" if model.forget_rate == "auto" else "set by the job"
        notes.append(f"The share that was dropped, {model.forget_rate_:.1%}, was {how}.")
    pictures = [
        *drawn(
            "Validation mAP",
            map="model" if is_alone else "pair",
            map_peer1="peer 1",
            map_peer2="peer 2",
        ),
        *drawn("Training loss", loss="loss"),
        *drawn("Share dropped as noise", forget_rate="of those given", missing_rate="of the rest"),
        *drawn("Share of right labels", purity="learned from", purity_dropped="dropped"),
    ]
    return Section("training", "Training and noise", notes, plots=pictures)


def suspects(data: LabeledData, doubt: np.ndarray, notes: Sequence[str]) -> Section:
    rows, cards = [], []
    for sample, label in zip(*top_suspects(doubt, data.Y, _N_SUSPECTS), strict=True):
        name, chance = data.label_names[label], float(doubt[sample, label])
        if chance < _MIN_DOUBT:
            break
        advice = "Remove" if data.Y[sample, label] == 1 else "Add"
        given = listing((data.label_names[n] for n in np.flatnonzero(data.Y[sample] == 1)), 6)
        rows.append([data.ids[sample], advice, name, given or "none", chance])
        if data.kind == "pictures":
            lines = [f"Chance {chance:.0%}", f"Given: {given or 'none'}", data.ids[sample]]
            cards.append(Card(_thumbnail(data, sample), f"{advice} {name}?", lines))
    header = ["Sample", "Suggestion", "Label", "Labels given", "Chance"]
    tables = [Table(header, rows, bars=["Chance"], n_texts=4)] if rows and not cards else []
    if not rows:
        notes = [*notes, f"No entry has a chance of {_MIN_DOUBT:.0%} or more to be wrong."]
    return Section("suspects", "Suspect labels", notes, tables, cards=cards)


def _thumbnail(data: LabeledData, sample: int) -> Picture:
    picture, content = open_picture(data.X[sample], _THUMBNAIL), io.BytesIO()
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    # A picture's own comment and profile have no place in a page that may be passed on.
    picture.info.clear()
    picture.save(content, "JPEG", quality=85)
    return Picture(content.getvalue(), "image/jpeg", data.ids[sample])
