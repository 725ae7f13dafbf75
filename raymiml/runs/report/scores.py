"""The sections of every report: the overall metrics, and those of each label."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raymiml.core.messages import counted
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.targets import Targets
from raymiml.estimators.evaluation import Evaluation
from raymiml.evaluation.intervals import Interval, format_interval
from raymiml.labels.false_alarms import NO_EMPTY_RECORDINGS, has_no_label
from raymiml.runs.baseline_check import (
    baseline_cautions,
    baseline_scores,
    describe_scored,
    size_caution,
)
from raymiml.runs.inputs.data_splits import DataSplits
from raymiml.runs.inputs.trusted_files import TrustedCounts
from raymiml.runs.report import plots
from raymiml.runs.report.page import Estimate, HighlightedCell, Section, Table
from raymiml.runs.summary import MIN_SUPPORT

# The title of each metric, and what it asks.
METRIC_TITLES = {
    "f1_micro": ("Micro F1", "Are the labels that it names right and complete?"),
    "f1_macro": ("Macro F1", "The same, with rare labels counting as much as common ones"),
    "map": ("mAP", "For each label, do its samples head the ranking?"),
    "auc_macro": ("Macro AUC", "For each label, does a sample with it outscore one without?"),
    "f1_samples": ("Sample F1", "F1 of each sample's own labels"),
    "auc_micro": ("Micro AUC", "AUC over all entries at once"),
    "hamming_loss": ("Hamming loss", "The share of wrong entries. Lower is better"),
    "one_error": ("One-error", "How often the top label is wrong. Lower is better"),
    "ranking_loss": ("Ranking loss", "Pairs of labels in the wrong order. Lower is better"),
}
_ADDED_TITLES = {
    "precision": ("Precision", "How many of the labels that it names are right?"),
    "recall": ("Recall", "How many of the true labels does it name?"),
    "class_accuracy": ("Accuracy", "How many samples get their class?"),
    "balanced_accuracy": ("Balanced accuracy", "The same, with each class counting equally"),
    "sensitivity": ("Sensitivity", "How many samples of that class are found?"),
    "specificity": ("Specificity", "How many of the others are left alone?"),
}
_MAX_CLASSES, _MAX_CURVES = 40, 6
_LABEL_COLUMNS = {
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "auc": "AUC",
    "average_precision": "AP",
}


def interval_cell(interval: Interval | None) -> str | HighlightedCell:
    return (
        format_interval(interval) if interval else HighlightedCell("too few samples", "undefined")
    )


def scores_section(
    scored: Evaluation,
    part: str,
    train: LabeledData,
    cautions: Sequence[str],
    command: Sequence[str] = (),
) -> Section:
    """List the metrics with their intervals, beside the baseline's.

    part: what was scored, such as "test". command: one that would cross-validate.
    """
    data, intervals, scorer = scored.data, scored.intervals, scored.scorer
    baseline, titles = baseline_scores(data, train, scorer), _ADDED_TITLES | METRIC_TITLES
    n_samples, n_units = scored.jackknife.n_samples, scored.jackknife.n_units
    unchecked = f", without {len(data) - n_samples:,} of which no label was checked"
    notes = [
        f"Scored on {describe_scored(scored, part)}{unchecked * (n_samples < len(data))}. The "
        f"baseline ignores the features, and gives every sample the {scorer.baseline_name} of "
        "training. An interval says where the score would lie on many more "
        f"{'groups' if n_units < n_samples else 'samples'} of this kind."
    ]
    if false_alarms := scored.describe_false_alarms(part):
        notes.append(false_alarms)
    elif kind_of(train).is_timed and len(scorer.classes) != train.Y.shape[1]:
        cautions = [*cautions, *[NO_EMPTY_RECORDINGS] * (not has_no_label(train).any())]
    if too_few := size_caution(scored, part):
        cautions = [*cautions, too_few + " This command cross-validates:" * bool(command)]
    else:
        cautions, command = [*cautions, *baseline_cautions(scored, baseline).values()], ()
    rows = [
        [
            title + scorer.note(key),
            asks,
            scored.overall[key],
            interval_cell(intervals[key]),
            baseline[key],
        ]
        for key, (title, asks) in titles.items()
        if key in scorer.shown
    ]
    header = ["Metric", "Asks", "Model", "95% interval", scorer.baseline_name.capitalize()]
    table = Table(header, rows, bars=["Model", header[-1]], n_texts=2)
    return Section("scores", "Scores", notes, [table], cautions=cautions, command=command)


def decision_sections(scored: Evaluation) -> list[Section]:
    """Show the confusion matrix, if there are classes, and draw precision against recall."""
    sections, scorer, names = [], scored.scorer, scored.data.label_names
    if 0 < len(scorer.classes) <= _MAX_CLASSES:
        rows = [[name, *row.values()] for name, row in scored.confusion.items()]
        note = "A row per true class, with its samples counted by the class that was predicted."
        table = Table(["True class", *next(iter(scored.confusion.values()))], rows)
        sections.append(Section("confusion", "Confusion matrix", [note], [table]))
    Y, (_, logits, labels) = scored.data.Y, scored.predictions
    counts = (Y == 1).sum(axis=0)
    commonest = np.argsort(-counts, kind="stable")[:_MAX_CURVES]
    shown = [scorer.positive] if len(scorer.classes) == len(names) == 2 else commonest
    by_label = {names[n]: (Y[:, n], logits[:, n], labels[:, n]) for n in shown if counts[n]}
    if not by_label:
        return sections
    title = "The commonest labels" if len(names) > _MAX_CURVES else "By label"
    pictures = [
        plots.precision_recall(by_label, title if len(by_label) > 1 else next(iter(by_label)))
    ]
    if len(shown) > 1:
        pooled = {"all": (Y.ravel(), logits.ravel(), labels.ravel())}
        pictures.insert(0, plots.precision_recall(pooled, "All labels together"))
    note = "A curve shows what other thresholds would give, and a dot what the model does now."
    if len(scorer.classes) <= 2:
        note += " “--threshold recall=0.9” moves it when you predict, without training again."
    return [*sections, Section("tradeoff", "Precision and recall", [note], plots=pictures)]


def trusted_sections(splits: DataSplits) -> list[Section]:
    """Count each part's trusted entries, if the run has any."""
    if splits.train.trusted is None:
        return []
    notes = [
        "A trusted entry says that a label is truly present (1) or absent (0), and overrides the "
        "given mark. Held-out samples are scored against it, and those of the test part teach "
        "nothing. Scores against different trusted entries are not strictly comparable."
    ]
    if splits.n_added:
        notes.append(f"The trusted files add {counted(splits.n_added, 'training sample')}.")
    rows = [[name, len(data), *TrustedCounts.of(data)] for name, data in splits.by_name().items()]
    header = ["Part", "Samples", "Trusted entries", "Override the given mark", "Had no given mark"]
    return [Section("trusted", "Trusted labels", notes, [Table(header, rows)])]


def labels_section(
    train: LabeledData,
    scored: Evaluation | None,
    extra: Mapping[str, Any],
    note: str,
) -> Section:
    """Plot the labels' counts, and list each label's metrics.

    extra: further columns by their titles, each with a value per label.
    """
    counts = (Targets.of(train).marks == 1).sum(axis=0)
    columns = {"Label": train.label_names, "Samples": counts.tolist()}
    cautions = []
    if scored:
        rows = scored.by_label.values()
        columns |= {"Support": [row["support"] for row in rows], **extra}
        pairs = list(zip(rows, scored.jackknife.by_label(), strict=True))
        for key, title in _LABEL_COLUMNS.items():
            columns[title] = [Estimate(row[key], intervals[key]) for row, intervals in pairs]
        supports = (scored.data.Y[scored.jackknife.is_first] == 1).sum(axis=0)
        note += " Under a score is its 95% interval, if enough samples define one."
        if n_rough := sum(support < MIN_SUPPORT for support in supports):
            cautions.append(
                f"{n_rough:,} of {counted(len(counts), 'label')} had fewer than {MIN_SUPPORT} "
                "scored samples. Averages leave out the scores that are undefined."
            )
    else:
        columns |= extra
    order = np.argsort(-counts, kind="stable")
    cells = [[column[label] for column in columns.values()] for label in order]
    table = Table(list(columns), cells, is_sortable=True, bars=list(_LABEL_COLUMNS.values()))
    lead = (
        f"In the training data, the commonest label has {counted(counts.max(), 'sample')}, the "
        f"median one {np.median(counts):,g}, and the rarest {counts.min():,}. Click a heading to "
        "sort."
    )
    plot = plots.label_counts([train.label_names[label] for label in order], counts[order])
    return Section("labels", "Labels", [lead, note], [table], [plot], cautions=cautions)
