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
from raymiml.runs.auditing.error_counts import ErrorCounts, describe_errors, format_range
from raymiml.runs.baseline_check import size_caution
from raymiml.runs.comparison.results import ComparisonResults
from raymiml.runs.inputs.trusted_files import TrustedCounts
from raymiml.runs.report import examples, scores
from raymiml.runs.report.page import Section, render
from raymiml.runs.report.privacy import folder_remover
from raymiml.runs.report.review import Entry, Locate, review_section
from raymiml.runs.run import Run
from raymiml.storage.location import Location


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
    labels = scores.labels_section(train, held_out, has_bags=kind_of(train).has_instances, **rule)
    training = scores.training_sections(model.predictor, spec.settings)
    if held_out:
        # The run has encoded them for their scores.
        encoded = model.encode(held_out.data, run.context)
        cautions, command = [*run.splits.notes, unsupported], run.cross_validation_command()
        sections = [
            *sweep[:1],
            *scores.score_sections(held_out, part, train, cautions, command),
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
        *scores.score_sections(out_of_fold, "out-of-fold", train, splits.notes),
        scores.labels_section(train, out_of_fold, error_ranges=ranges),
    ]
    _write(run, run.job.spec, "Audit of", sections)


@stage("Report")
def report_comparison(run: Run, results: ComparisonResults, pooled: Evaluation) -> None:
    job, own = run.job, results.reference
    comparison = Section(
        "comparison",
        "Comparison",
        results=results,
        job=job,
        is_exclusive=job.spec.is_exclusive(pooled.data),
        cautions=[*run.splits.notes, size_caution(pooled)],
    )
    sections = [
        comparison,
        scores.splits_section(results),
        Section("mean_scores", f"Scores of {own}", results=results, pooled=pooled),
        *scores.decision_sections(pooled),
        scores.labels_section(run.splits.train, pooled, pooled_from=own),
    ]
    _write(run, job.spec, "Comparison on", sections)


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
    sections.append(
        Section(
            "settings",
            "Settings",
            values=spec.effective_settings(train),
            given=run.given_settings,
            tuned=job.search.space if job.search else (),
        )
    )
    name = Location.of(source).name if "/" in (source := train.origin.source) else source
    ids = (each for data in parts.values() for each in data.ids)
    hide = str if job.report_details else folder_remover(job, ids)
    (run.directory / "report.html").write(render(f"{title} {name}", lead, sections, hide))
