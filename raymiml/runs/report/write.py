"""Assemble each task's report from its sections, and write it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from raymiml.core.errors import counted, listing
from raymiml.core.progress import stage
from raymiml.core.version import VERSION
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.targets import Targets
from raymiml.estimators.coasl_predictor import CoASLPredictor
from raymiml.estimators.encoding import open_encoder
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.fitted import FittedModel, Predictor
from raymiml.estimators.spec import MethodSpec
from raymiml.evaluation.metrics import LOWER_IS_BETTER
from raymiml.labels.decision_rule import MIN_NEAREST_PROBABILITY, NO_EMPTY_RECORDINGS, has_no_label
from raymiml.runs.auditing.findings import ErrorCounts, describe_errors, format_range
from raymiml.runs.baseline_check import (
    baseline_cautions,
    baseline_scores,
    describe_scored,
    size_caution,
)
from raymiml.runs.comparison.results import ComparisonResults
from raymiml.runs.inputs.trusted_files import TrustedCounts
from raymiml.runs.report import examples, plots
from raymiml.runs.report.page import METRIC_TITLES, Section, render
from raymiml.runs.report.privacy import folder_remover, without_shared_folder
from raymiml.runs.report.review import Entry, Locate, review_section
from raymiml.runs.run import Run
from raymiml.runs.summary import MIN_SUPPORT
from raymiml.runs.tuning.sweep import Sweep, Verdict
from raymiml.storage.location import Location

_MAX_CURVES, _N_CONFUSIONS = 6, 10
_K_AND_D = {"subset_size": "k (subset_size)", "n_subtasks": "d (n_subtasks)"}
# For each plot of Co-ASL's training, the keys in its history and their names.
_CURVES = {
    "Validation mAP": {"map": "model", "map_peer1": "peer 1", "map_peer2": "peer 2"},
    "Training loss": {"loss": "loss"},
    "Share dropped as noise": {"forget_rate": "of those given", "missing_rate": "of the rest"},
    "Share of right labels": {"purity": "learned from", "purity_dropped": "dropped"},
}


@stage("Report")
def report_model(
    run: Run,
    spec: MethodSpec,
    model: FittedModel,
    scored: Mapping[str, Evaluation],
    sweep: Sequence[Section],
) -> None:
    """Report a model's scores on the test data or, for want of any, on the validation data.

    sweep: its verdict, which leads the page, and its other sections.
    """
    train, aim = run.splits.train, spec.settings.get("threshold", "f1_micro")
    unsupported = model.rule.describe_unsupported(aim, train.label_names)
    part, held_out = list(scored.items())[-1] if scored else ("", None)
    rule = {"rule": model.rule, "min_nearest": MIN_NEAREST_PROBABILITY}
    labels = _labels_section(train, held_out, has_bags=kind_of(train).has_instances, **rule)
    training = _training_sections(model.predictor, spec.settings)
    if held_out:
        # The run has encoded them for their scores.
        encoded = model.encode(held_out.data, run.context)
        cautions, command = [*run.splits.notes, unsupported], run.cross_validation_command()
        sections = [
            *sweep[:1],
            *_score_sections(held_out, part, train, cautions, command),
            labels,
            *sweep[1:],
            *examples.example_sections(model, held_out, encoded, run.job.report_details),
            *training,
        ]
        if training:
            sections.append(examples.suspects_section(model, held_out, encoded, part))
    else:
        sections = [Section("unscored", "Scores", unsupported=unsupported), labels, *training]
    _write(run, spec, f"{spec.title} {'sweep ' if sweep else ''}on", sections)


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
    splits, train, with_details = run.splits, run.splits.train, run.job.report_details
    encoder = open_encoder(run.job.spec, train, run.context) if kind_of(train).is_timed else None
    config, errors = encoder.config if encoder else run.job.spec.settings, describe_errors(noise)
    ranges = [[format_range(row, kind) for kind in ("false", "missing")] for row in noise.values()]
    sections = [
        review_section(splits, config, p_wrong, to_check, errors, arguments, locate, with_details),
        *_score_sections(out_of_fold, "out-of-fold", train, splits.notes),
        _labels_section(train, out_of_fold, error_ranges=ranges),
    ]
    _write(run, run.job.spec, "Audit of", sections)


@stage("Report")
def report_comparison(run: Run, results: ComparisonResults, pooled: Evaluation) -> None:
    job, own, cautions = run.job, results.reference, [*run.splits.notes, size_caution(pooled)]
    drawn = [
        plots.by_model({m: results.values(m, key) for m in results.scores}, METRIC_TITLES[key])
        for key in ("f1_micro", "f1_macro", "map", "auc_macro")
    ]
    content = {"results": results, "job": job, "is_exclusive": job.spec.is_exclusive(pooled.data)}
    sections = [
        Section("comparison", "Comparison", cautions=cautions, **content),
        Section("splits", "Split by split", drawn=drawn),
        Section("mean_scores", f"Scores of {own}", results=results, pooled=pooled),
        *_decision_sections(pooled),
        _labels_section(run.splits.train, pooled, pooled_from=own),
    ]
    _write(run, job.spec, "Comparison on", sections)


_FEW_SAMPLES = "A good model may get that warning if few samples were scored."


def _write(run: Run, spec: MethodSpec, title: str, sections: list[Section]) -> None:
    """Add the lead, the trusted labels and the settings, and write the page."""
    job, train, parts = run.job, run.splits.train, run.splits.by_name()
    n_samples, n_labels = sum(map(len, parts.values())), train.Y.shape[1]
    lead = f"{counted(n_samples, kind_of(train).noun)} with {counted(n_labels, 'label')}"
    if len(parts) > 1:
        lead += f" ({listing(f'{len(data):,} {name}' for name, data in parts.items())})"
    if job.noise.rate:
        lead += f", with {job.noise.kind} noise injected at a rate of {job.noise.rate:g}"
    lead += f". Seed {job.seed}, raymiml {VERSION}."
    if train.trusted is not None:
        rows = {name: [len(data), *TrustedCounts.of(data)] for name, data in parts.items()}
        sections.append(Section("trusted", "Trusted labels", rows=rows, n_added=run.splits.n_added))
    sources = {"given": run.given_settings, "tuned": job.search.space if job.search else ()}
    settings = Section("settings", "Settings", values=spec.effective_settings(train), **sources)
    name = Location.of(source).name if "/" in (source := train.origin.source) else source
    ids = (each for data in parts.values() for each in data.ids)
    hide = str if job.report_details else folder_remover(job, ids)
    page = render(f"{title} {name}", lead, [*sections, settings], hide)
    (run.directory / "report.html").write(page)


def _score_sections(
    scored: Evaluation,
    part: str,
    train: LabeledData,
    cautions: Sequence[str | None],
    command: Sequence[str] = (),
) -> Iterator[Section]:
    """List the metrics with their intervals beside the baseline's, and then show the decisions.

    part: what was scored, such as "test". command: one that would cross-validate.
    """
    baseline = baseline_scores(scored.data, train, scored.scorer)
    may_have_no_label = kind_of(train).is_timed and len(scored.scorer.classes) != train.Y.shape[1]
    false_alarms = scored.describe_false_alarms(part)
    if may_have_no_label and not (false_alarms or has_no_label(train).any()):
        cautions = [*cautions, NO_EMPTY_RECORDINGS]
    if not (too_few := size_caution(scored, part)):
        doubts = list(baseline_cautions(scored, baseline).values())
        cautions = [*cautions, *doubts, *([_FEW_SAMPLES] if doubts else [])]
    yield Section(
        "scores",
        "Scores",
        scored=scored,
        part=part,
        samples=describe_scored(scored, part),
        baseline=baseline,
        false_alarms=false_alarms,
        cautions=cautions,
        too_few=too_few,
        command=command,
    )
    yield from _decision_sections(scored)


def _decision_sections(scored: Evaluation) -> Iterator[Section]:
    """Show the confusion matrix, if there are classes, and draw precision against recall."""
    scorer, names, counts = scored.scorer, scored.data.label_names, scored.confusion
    if scorer.classes:
        cells = ((true, other, n) for true, row in counts.items() for other, n in row.items())
        errors = [(true, other, n) for true, other, n in cells if n and true != other]
        commonest = sorted(errors, key=lambda error: -error[2])[:_N_CONFUSIONS]
        yield Section("confusion", "Confusion matrix", counts=counts, commonest=commonest)
    Y, (_, logits, labels) = scored.data.Y, scored.predictions
    supports = (Y == 1).sum(axis=0)
    order = np.argsort(-supports, kind="stable")
    shown = [scorer.positive] if len(scorer.classes) == len(names) == 2 else order[:_MAX_CURVES]
    if curves := {names[n]: (Y[:, n], logits[:, n], labels[:, n]) for n in shown if supports[n]}:
        title = "The commonest labels" if len(names) > _MAX_CURVES else "By label"
        drawn = [plots.precision_recall(curves, title if len(curves) > 1 else next(iter(curves)))]
        if len(shown) > 1:
            pooled = {"all": (Y.ravel(), logits.ravel(), labels.ravel())}
            drawn.insert(0, plots.precision_recall(pooled, "All labels together"))
        yield Section("tradeoff", "Precision and recall", drawn=drawn, classes=scorer.classes)


def _labels_section(train: LabeledData, scored: Evaluation | None, **of_task: Any) -> Section:
    """Plot the labels' counts, and list each label's metrics and what the task adds to them."""
    counts = (Targets.of(train).marks == 1).sum(axis=0)
    order = np.argsort(-counts, kind="stable").tolist()
    supports = (scored.data.Y[scored.jackknife.is_first] == 1).sum(axis=0) if scored else []
    return Section(
        "labels",
        "Labels",
        rows=[(label, train.label_names[label], int(counts[label])) for label in order],
        median=np.median(counts),
        plot=plots.label_counts([train.label_names[label] for label in order], counts[order]),
        scored=scored,
        n_rare=sum(int(support < MIN_SUPPORT) for support in supports),
        min_support=MIN_SUPPORT,
        **of_task,
    )


def _training_sections(model: Predictor, settings: Mapping[str, Any]) -> list[Section]:
    """Plot Co-ASL's curves over the epochs, and state the noise that it estimated."""
    if not isinstance(model, CoASLPredictor):
        return []
    drawn = []
    for title, names in _CURVES.items():
        lines = {name: [epoch.get(key) for epoch in model.history] for key, name in names.items()}
        if lines := {name: values for name, values in lines.items() if any(values)}:
            drawn.append(plots.curves(lines, title, model.epoch))
    return [Section("training", "Training and noise", model=model, settings=settings, drawn=drawn)]


def sweep_sections(sweep: Sweep, verdict: Verdict) -> list[Section]:
    """Give a sweep's verdict, and then plot and list its trials."""
    title, ranked = METRIC_TITLES[sweep.metric], sweep.ranked(sweep.trials.values())
    score_of = {trial.number: sweep.score(trial) or 0 for trial in ranked}
    axis = plots.ScoreAxis(title, list(score_of.values()), score_of.get(0), verdict.margin or 0)
    # Worst first, so that the best trial of a cell is the one that stays in it.
    cells = {tuple(map(t.settings.get, _K_AND_D)): score_of[t.number] for t in reversed(ranked)}
    drawn, searched = [], [trial for trial in ranked if trial.number]
    if grid := {(k, d): s for (k, d), s in cells.items() if type(k) is int and type(d) is int}:
        is_loss = sweep.metric in LOWER_IS_BETTER
        drawn.append(plots.heat_map(grid, list(_K_AND_D.values()), axis, is_loss))
    for name, space in sweep.space.items() if searched else ():
        values = [trial.settings[name] for trial in searched]
        if any(isinstance(value, str) for value in values):
            # A drawing is not searched for the folders that a report leaves out.
            values = without_shared_folder(list(map(str, values)))
        scores = [score_of[trial.number] for trial in searched]
        drawn.append(plots.against_setting(name, space, values, scores, axis))
    return [
        Section("tuning", "Tuning", sweep=sweep, verdict=verdict),
        Section("sweep", "Trials", sweep=sweep, axis=axis, drawn=drawn),
    ]
