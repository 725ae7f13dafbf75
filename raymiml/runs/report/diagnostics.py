"""The report's sections on key instances, training curves and suspect labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raymiml.core.messages import counted, listing
from raymiml.data.dataset import LabeledData, bag_sizes, kind_of
from raymiml.data.targets import Targets
from raymiml.estimators.coasl_predictor import CoASLPredictor
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.predictor import Predictor
from raymiml.labels.noise_rates import rank_suspects
from raymiml.runs.auditing.suspects_file import without_trusted
from raymiml.runs.prediction.events import best_spans
from raymiml.runs.prediction.prediction_tables import find_key_instances
from raymiml.runs.report import plots
from raymiml.runs.report.heat_maps import heat_map_of
from raymiml.runs.report.page import EmbeddedMedia, HighlightedCell, Section, Table, ThumbnailCard
from raymiml.runs.report.privacy import shown_columns

_N_BAGS, _LABELS_PER_BAG, _N_SUSPECTS = 10, 4, 24
_MIN_P_WRONG = 0.2
# A thumbnail's side and its bytes.
_THUMBNAIL_LIMITS = 240, 50_000
_OUTCOMES = {1: HighlightedCell("yes", "good"), 0: HighlightedCell("no", "bad")}


def key_instance_sections(
    model: FittedModel, scored: Evaluation, with_details: bool
) -> list[Section]:
    """List the key instances of some bags, taken at even steps so as not to pick the best."""
    labelled = np.flatnonzero(scored.predictions.labels.any(axis=1))
    if model.encoder or not kind_of(scored.data).has_instances or not len(labelled):
        return []
    rows, carried = [], []
    for number in labelled[:: -(-len(labelled) // _N_BAGS)]:
        bag, scores = scored.data[number], scored.predictions.logits[number]
        is_top = np.isin(range(len(scores)), np.argsort(-scores)[:_LABELS_PER_BAG])
        _, table = find_key_instances(model, bag, scored.predictions.labels[[number]] & is_top)
        carried = shown_columns(table.column_names[5:], with_details)
        best = [row for row in table.to_pylist() if row["rank"] == 1]
        for place, row in enumerate(best):
            mark = Targets.of(bag).marks[0, bag.label_names.index(row["label"])]
            title = "" if place else f"{bag.ids[0]} ({counted(bag_sizes(bag)[0], 'instance')})"
            cells = [title, row["label"], _OUTCOMES.get(mark, "not checked"), row["instance"]]
            texts = ("" if row[name] is None else str(row[name]) for name in carried)
            rows.append([*cells, row["score"], *texts])
    header = ["Bag", "Predicted", "Given?", "Key instance", "Its score", *carried]
    note = (
        "For some of the scored bags, the instance that shows each predicted label most: by "
        "its id, or else its row in a table or its place in the bag. “raymiml predict --explain” "
        "names them for any file."
    )
    table = Table(header, rows, bars=["Its score"], n_texts=4)
    return [Section("instances", "Key instances", [note], [table])]


def training_sections(model: Predictor, settings: Mapping[str, Any]) -> list[Section]:
    """Plot Co-ASL's curves over the epochs, and state the noise that it estimated."""
    if not isinstance(model, CoASLPredictor):
        return []

    def plot(title: str, **names: str) -> list[EmbeddedMedia]:
        lines: Any = {name: [r.get(key) for r in model.history] for key, name in names.items()}
        lines = {name: values for name, values in lines.items() if any(values)}
        return [plots.curves(lines, title, model.epoch)] if lines else []

    notes = [f"The dotted line marks epoch {model.epoch}, whose weights were kept."]
    is_alone = settings["selection"] == "none"
    if settings["selection"] == "entry" and settings["forget_rate"] == "auto":
        notes.append(
            f"Estimated noise: {model.forget_rate:.1%} of the labels given were taken to be "
            f"false, and {model.missing_rate:.1%} of those not given to be missing. The estimate "
            "backs off to 0 where the data cannot tell noise from difficulty."
        )
    elif model.forget_rate:
        how = "estimated" if settings["forget_rate"] == "auto" else "set by the job"
        notes.append(f"The share that was dropped, {model.forget_rate:.1%}, was {how}.")
    if settings["selection"] == "entry" and settings["blend"]:
        refit = " Both then went on to learn the validation samples too." * model.blend.is_refitted
        share = model.blend.cross_entropy_share
        notes.append(
            f"By validation mAP the model is {1 - share:.0%} the peers and {share:.0%} "
            f"a network that learned by plain cross-entropy.{refit} The curves are the peers'. "
            "“model.blend=false” leaves the peers alone."
        )
    pictures = [
        *plot(
            "Validation mAP",
            map="model" if is_alone else "pair",
            map_peer1="peer 1",
            map_peer2="peer 2",
        ),
        *plot("Training loss", loss="loss"),
        *plot("Share dropped as noise", forget_rate="of those given", missing_rate="of the rest"),
        *plot("Share of right labels", purity="learned from", purity_dropped="dropped"),
    ]
    return [Section("training", "Training and noise", notes, plots=pictures)]


def suspects_section(
    model: FittedModel,
    data: LabeledData,
    encoded: LabeledData,
    p_wrong: np.ndarray,
    notes: Sequence[str],
) -> Section:
    """Show the entries that are likeliest to be wrong, as pictures if the samples have any."""
    kind, rows, cards = kind_of(data), [], []
    for sample, label in rank_suspects(without_trusted(p_wrong, data), _N_SUSPECTS):
        name, chance = data.label_names[label], float(p_wrong[sample, label])
        if chance < _MIN_P_WRONG:
            break
        advice = "Remove" if data.Y[sample, label] == 1 else "Add"
        given = listing((data.label_names[n] for n in np.flatnonzero(data.Y[sample] == 1)), 6)
        rows.append([data.ids[sample], advice, name, given or "none", chance])
        if kind.has_spans:
            span = best_spans(model, encoded[sample])[0, label]
            rows[-1].insert(1, kind.preview(data.X[sample], span, _N_SUSPECTS))
        shown = [data.X[sample] if kind.is_file else None]
        if jpeg := kind.load_thumbnails(shown, *_THUMBNAIL_LIMITS, model.encoder_config)[0]:
            lines = [f"Chance {chance:.0%}", f"Given: {given or 'none'}", data.ids[sample]]
            thumbnail = EmbeddedMedia(jpeg, "image/jpeg", data.ids[sample])
            heat_map = heat_map_of(model, encoded[sample], label, thumbnail)
            cards.append(ThumbnailCard(thumbnail, f"{advice} {name}?", lines, heat_map))
    header = ["Sample", "Suggestion", "Label", "Labels given", "Chance"]
    header[1:1] = [kind.noun.capitalize()] * kind.has_spans
    tables = (
        [Table(header, rows, bars=["Chance"], n_texts=len(header) - 1)]
        if rows and not cards
        else []
    )
    if not rows:
        notes = [*notes, f"No entry has a chance of {_MIN_P_WRONG:.0%} or more to be wrong."]
    return Section("suspects", "Suspect labels", notes, tables, cards=cards)
