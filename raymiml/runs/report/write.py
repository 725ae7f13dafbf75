"""Assemble each task's report from its sections, and write it."""

from collections.abc import Mapping, Sequence

import numpy as np

from raymiml.core.messages import counted, listing
from raymiml.core.progress import stage
from raymiml.core.version import VERSION
from raymiml.data.dataset import kind_of
from raymiml.estimators.encoding import open_encoder
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.spec import MethodSpec
from raymiml.labels.decision_rule import MIN_NEAREST_PROBABILITY
from raymiml.labels.noise_rates import error_probabilities
from raymiml.runs.auditing.error_counts import ErrorCounts, describe_errors, format_range
from raymiml.runs.baseline_check import size_caution
from raymiml.runs.comparison.results import ComparisonResults
from raymiml.runs.report import diagnostics
from raymiml.runs.report.detections import detection_sections
from raymiml.runs.report.heat_maps import heat_map_sections, slide_sections
from raymiml.runs.report.model_selection import comparison_sections
from raymiml.runs.report.page import Section, Table, render
from raymiml.runs.report.privacy import folder_remover
from raymiml.runs.report.review import Entry, Locate, review_section
from raymiml.runs.report.scores import (
    decision_sections,
    labels_section,
    scores_section,
    trusted_sections,
)
from raymiml.runs.run import Run
from raymiml.storage.location import Location

FILE_NAME = "report.html"

_SUPPORT = (
    "Support is the number of scored samples with the label. Precision is undefined for a label "
    "that was never predicted, and recall for one without support."
)


@stage("Report")
def report_model(
    run: Run,
    spec: MethodSpec,
    model: FittedModel,
    scored: Mapping[str, Evaluation],
    sweep: Sequence[Section],
) -> None:
    """Report a model's scores on the test data or, for want of any, on the validation data."""
    train, kind = run.splits.train, kind_of(run.splits.train)
    thresholds = {"Threshold": model.rule.threshold_probabilities.tolist()}
    rule = "A label is predicted where its probability reaches the threshold."
    if model.rule.always_label:
        rule += " A sample that reaches none gets the nearest, if its probability is at least "
        rule += f"{MIN_NEAREST_PROBABILITY}."
    if model.rule.exclusive:
        rule = "Each sample gets the class whose odds lie farthest above those of its threshold."
        rule += " An empty bag gets none." * kind.has_instances
    curves = diagnostics.training_sections(model.predictor, spec.settings)
    title = f"{spec.title} {'sweep ' if sweep else ''}on"
    aim = spec.settings.get("threshold", "f1_micro")
    unsupported = [*filter(None, [model.rule.describe_unsupported(aim, train.label_names)])]
    if not scored:
        cautions = ["No sample was held out to score.", *unsupported]
        nothing = Section("scores", "Scores", cautions=cautions)
        labels = labels_section(train, None, thresholds, rule)
        _write(run, spec, title, [nothing, labels, *sweep, *curves])
        return
    part, held_out = list(scored.items())[-1]
    caution = "There is no test part, and choices made on these samples flatter the scores."
    cautions = [*run.splits.notes, *([] if part == "test" else [caution]), *unsupported]
    # The run has encoded them for their scores.
    encoded = model.encode(held_out.data, run.context)
    sections = [
        scores_section(held_out, part, train, cautions, run.cross_validation_command()),
        *decision_sections(held_out),
        labels_section(train, held_out, thresholds, f"{_SUPPORT} {rule}"),
        *sweep,
        *slide_sections(model, held_out),
        *diagnostics.key_instance_sections(model, held_out, run.job.report_details),
        *detection_sections(model, held_out, encoded),
        *heat_map_sections(model, held_out, encoded),
        *curves,
    ]
    if curves:
        note = (
            f"The entries of the {part} part that are likeliest to be wrong. "
            "“raymiml audit” checks every sample."
        )
        p_wrong = error_probabilities(held_out.predictions.logits, held_out.data.Y)
        sections.append(
            diagnostics.suspects_section(model, held_out.data, encoded, p_wrong, [note])
        )
    _write(run, spec, title, sections)


@stage("Report")
def report_audit(
    run: Run,
    out_of_fold: Evaluation,
    p_wrong: np.ndarray,
    to_check: Sequence[Entry],
    locate: Locate | None,
    noise: ErrorCounts,
    arguments: Sequence[str],
) -> None:
    """Report an audit. `review_section` describes its `locate` and `arguments`."""
    notes = [
        f"{describe_errors(noise)} A range starts at 0, since a label that the model cannot learn "
        "looks like a wrong one. It counts slips, and no mistake that is made so consistently that "
        "the model learns it.",
        "suspects.csv and to_check.csv have the long lists: to clean, and to teach.",
    ]
    train, with_details = run.splits.train, run.job.report_details
    if train.trusted is not None:
        notes.append("The trusted entries are left out, of the list and of those ranges.")
    columns = {
        kind.capitalize(): [format_range(row, kind) for row in noise.values()]
        for kind in ("false", "missing")
    }
    estimates = "“False” and “Missing” are the numbers of wrong entries that there may be."
    encoder = open_encoder(run.job.spec, train, run.context) if kind_of(train).is_timed else None
    config = encoder.config if encoder else run.job.spec.settings
    sections = [
        review_section(
            run.splits, config, p_wrong, to_check, notes, arguments, locate, with_details
        ),
        scores_section(out_of_fold, "out-of-fold", train, run.splits.notes),
        *decision_sections(out_of_fold),
        labels_section(train, out_of_fold, columns, f"{_SUPPORT} {estimates}"),
    ]
    _write(run, run.job.spec, "Audit of", sections)


@stage("Report")
def report_comparison(run: Run, results: ComparisonResults, pooled: Evaluation) -> None:
    n_splits = len(results.scores[results.reference])
    splits = counted(n_splits, "fold" if run.job.split.n_folds else "random split")
    note = (
        f"The scores are those of {results.reference}, pooled over the splits. Support counts a "
        "sample once for each split that tests it, and every split sets its own thresholds."
    )
    cautions = [*run.splits.notes, *filter(None, [size_caution(pooled)])]
    protocol = f"All models were fitted on the same {splits}."
    if run.job.spec.is_exclusive(pooled.data):
        protocol += " Each names one class for a sample, so micro F1 is its accuracy."
    sections = [
        *comparison_sections(results, results.intervals(pooled), protocol, cautions),
        *decision_sections(pooled),
        labels_section(run.splits.train, pooled, {}, note),
    ]
    _write(run, run.job.spec, "Comparison on", sections)


def _write(run: Run, spec: MethodSpec, title: str, sections: Sequence[Section]) -> None:
    """Add the lead and the table of settings, and write the page."""
    job, train = run.job, run.splits.train
    sizes = {name: len(data) for name, data in run.splits.by_name().items()}
    n_labels = counted(train.Y.shape[1], "label")
    lead = f"{counted(sum(sizes.values()), kind_of(train).noun)} with {n_labels}"
    if len(sizes) > 1:
        lead += f" ({listing(f'{size:,} {name}' for name, size in sizes.items())})"
    if job.noise.rate:
        lead += f", with {job.noise.kind} noise injected at a rate of {job.noise.rate:g}"
    settings = spec.effective_settings(train)
    rows = [[k, str(v), "yes" if k in run.given_settings else ""] for k, v in settings.items()]
    table = Table(["Setting", "Value", "Set by the job"], rows, n_texts=3)
    sections = [
        *sections,
        *trusted_sections(run.splits),
        Section("settings", "Settings", tables=[table]),
    ]
    name = Location.of(source).name if "/" in (source := train.origin.source) else source
    ids = (each for data in run.splits.by_name().values() for each in data.ids)
    hide = str if job.report_details else folder_remover(job, ids)
    lead += f". Seed {job.seed}, raymiml {VERSION}."
    (run.directory / FILE_NAME).write(render(f"{title} {name}", lead, sections, hide))
