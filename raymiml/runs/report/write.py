"""Which sections each kind of run reports."""

from collections.abc import Mapping, Sequence

import numpy as np

from raymiml.core.messages import counted, listing
from raymiml.core.progress import stage
from raymiml.core.version import VERSION
from raymiml.data.dataset import LabeledData
from raymiml.estimators.coasl import CoASL
from raymiml.estimators.evaluation import Assessment
from raymiml.labels.noise_rates import error_probabilities
from raymiml.runs.comparison.results import ComparisonResults
from raymiml.runs.report import diagnostics, model_selection, scores
from raymiml.runs.report.page import Section, Table, render
from raymiml.runs.run import Run
from raymiml.runs.scoring import Scored
from raymiml.storage.location import Location

FILE_NAME = "report.html"

_METHOD_NAMES = {"imimlc": "IMIMLC", "coasl": "Co-ASL"}
_SUPPORT = (
    "Support is the number of scored samples with the label. Precision is undefined for a label "
    "that was never predicted, and recall for one without support."
)


@stage("Report")
def report_model(run: Run, scored: Mapping[str, Scored], search: Sequence[Section]) -> None:
    """Of the test part, or for want of one, of the validation part."""
    model, train = run.model, run.parts.train
    thresholds = {"Threshold": model._verdict.probabilities(np.zeros(train.Y.shape[1])).tolist()}
    rule = "A label is predicted where its probability reaches the threshold." + (
        " A sample that reaches none gets the nearest." if model._verdict.always_label else ""
    )
    curves = [diagnostics.training(model)] if isinstance(model, CoASL) else []
    title = f"{_METHOD_NAMES[model._method]} {'sweep ' if search else ''}on"
    if not scored:
        nothing = Section("scores", "Scores", cautions=["No sample was held out to score."])
        _write(
            run, title, [nothing, scores.labels(train, None, thresholds, rule), *search, *curves]
        )
        return
    part, held = list(scored.items())[-1]
    caution = "There is no test part, and choices made on these samples flatter the scores."
    cautions = [*run.parts.cautions, *([] if part == "test" else [caution])]
    samples = counted(len(held.data), f"{part} {train.kind[:-1]}")
    sections = [
        scores.headline(held, samples, train, cautions),
        scores.labels(train, held.assessment, thresholds, f"{_SUPPORT} {rule}"),
        *search,
        *(diagnostics.key_instances(model, held) if train.kind == "bags" else []),
        *curves,
    ]
    if curves:
        note = (
            f"The entries of the {part} part that are likeliest to be wrong. "
            "“raymiml audit” checks every sample."
        )
        doubt = error_probabilities(held.outputs.logits, held.data.Y)
        sections.append(diagnostics.suspects(held.data, doubt, [note]))
    _write(run, title, sections)


@stage("Report")
def report_audit(
    run: Run,
    out_of_fold: Scored,
    data: LabeledData,
    doubt: np.ndarray,
    noise: Mapping[str, Mapping[str, float]],
) -> None:
    n_false, n_missing = ([row[key] for row in noise.values()] for key in ("n_false", "n_missing"))
    notes = [
        f"Of {counted((data.Y == 1).sum(), 'label')} given, about {sum(n_false):,.0f} are false, "
        f"and about {sum(n_missing):,.0f} more are missing. These are the likeliest, and "
        "suspects.csv has the long list. A label that the model cannot learn looks noisier than it "
        "is, so look before you change one."
    ]
    columns = {"False": list(map(round, n_false)), "Missing": list(map(round, n_missing))}
    train = run.parts.train
    samples = f"{counted(len(train), train.kind[:-1])}, each by a fit that did not see it"
    estimates = "“False” and “Missing” are the estimated numbers of wrong entries."
    sections = [
        diagnostics.suspects(data, doubt, notes),
        scores.headline(out_of_fold, samples, train, []),
        scores.labels(train, out_of_fold.assessment, columns, f"{_SUPPORT} {estimates}"),
    ]
    _write(run, "Audit of", sections)


@stage("Report")
def report_comparison(
    run: Run, standings: ComparisonResults, pooled: Assessment, tested: LabeledData
) -> None:
    n_splits = len(standings.scores[standings.own])
    splits = counted(n_splits, "fold" if run.job.split.n_folds else "random split")
    note = (
        f"The scores are those of {standings.own}, pooled over the splits. Support counts a sample "
        "once for each split that tests it, and every split sets its own thresholds."
    )
    cautions = [*run.parts.cautions, *(scores.of_few_groups(tested) if run.parts.test else [])]
    sections = [
        *model_selection.comparison(
            standings, f"All models were fitted on the same {splits}.", cautions
        ),
        scores.labels(run.parts.train, pooled, {}, note, tested),
    ]
    _write(run, "Comparison on", sections)


def _write(run: Run, title: str, sections: Sequence[Section]) -> None:
    job, train = run.job, run.parts.train
    sizes = {name: len(data) for name, data in run.parts.present().items()}
    lead = (
        f"{counted(sum(sizes.values()), train.kind[:-1])} with {counted(train.Y.shape[1], 'label')}"
    )
    if len(sizes) > 1:
        lead += f" ({listing(f'{size:,} {name}' for name, size in sizes.items())})"
    if job.noise.rate:
        lead += f", with {job.noise.kind} noise injected at a rate of {job.noise.rate:g}"
    settings = run.model._effective_settings(train)
    rows = [
        [name, str(value), "yes" if name in run.given else ""] for name, value in settings.items()
    ]
    table = Table(["Setting", "Value", "Set by the job"], rows, n_texts=3)
    sections = [*sections, Section("settings", "Settings", tables=[table])]
    name = (
        Location.of(train.origin.source).name if "/" in train.origin.source else train.origin.source
    )
    page = render(f"{title} {name}", f"{lead}. Seed {job.seed}, raymiml {VERSION}.", sections)
    (run.directory / FILE_NAME).write(page)
