"""Tell what a run's scores can bear: too few samples, or no gain over a baseline."""

import logging
import shlex
from collections.abc import Sequence

import numpy as np

from raymiml.core.errors import counted, listing
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.targets import Targets
from raymiml.estimators.evaluation import Evaluation
from raymiml.evaluation import metrics
from raymiml.evaluation.intervals import Intervals, format_interval
from raymiml.evaluation.metrics import Scorer

log = logging.getLogger(__name__)

_CHECKED = {"f1_micro": "Micro F1", "auc_macro": "Macro AUC"}
_CHECKED_OF_CLASSES = {"balanced_accuracy": "balanced accuracy", "auc_macro": "Macro AUC"}
# Scores say nothing if they rest on fewer units, or if a main one has a wider interval.
_MIN_UNITS, _MAX_WIDTH = 4, 0.5


def _main_metrics(scorer: Scorer) -> dict[str, str]:
    return _CHECKED_OF_CLASSES if scorer.classes else _CHECKED


def baseline_scores(data: LabeledData, train: LabeledData, scorer: Scorer) -> metrics.Scores:
    """Score giving every sample of `data` the commonest labels of `train`."""
    return scorer.baseline(Targets.of(train).marks, Targets.of(data).marks)


def describe_scored(scored: Evaluation, part: str = "") -> str:
    """Count the samples that the metrics rest on, as in "118 test bags in 9 groups"."""
    n_samples, n_units = scored.jackknife.n_samples, scored.jackknife.n_units
    samples = counted(n_samples, f"{part} {kind_of(scored.data).noun}".strip())
    return samples + f" in {counted(n_units, 'group')}" * (n_units < n_samples)


def size_caution(scored: Evaluation, part: str = "") -> str | None:
    """Give a sentence if the scored samples are too few to say anything."""
    intervals = filter(None, map(scored.intervals.get, _main_metrics(scored.scorer)))
    width = max(map(np.ptp, intervals), default=1)
    if scored.jackknife.n_units >= _MIN_UNITS and width <= _MAX_WIDTH:
        return None
    return (
        f"With only {describe_scored(scored, part)}, the scores cannot say how good the model is."
    )


def baseline_cautions(scored: Evaluation, baseline: metrics.Scores) -> dict[str, str]:
    """Give a sentence for each main metric whose 95% interval does not lie above the baseline."""
    return {
        key: f"By {title}, the model is not clearly better than the baseline."
        for key, title in _main_metrics(scored.scorer).items()
        if (span := scored.intervals[key]) and span[0] <= (baseline[key] or 0)
    }


def log_intervals(lead: str, scores: metrics.Scores, intervals: Intervals, scorer: Scorer) -> None:
    """Log those of the main scores that have an interval."""
    figures = [
        f"{title} {scores[key]:.3f} (95% interval {format_interval(interval)})"
        for key, title in _main_metrics(scorer).items()
        if (interval := intervals[key])
    ]
    if figures:
        log.info("%s: %s.", lead, listing(figures))


def log_scores(
    scored: Evaluation, train: LabeledData, part: str = "", command: Sequence[str] = ()
) -> None:
    """Log the main scores, and the report's cautions. `command` would cross-validate."""
    samples = describe_scored(scored, part)
    log_intervals(f"On {samples}", scored.overall, scored.intervals, scored.scorer)
    if false_alarms := scored.describe_false_alarms(part):
        log.info("%s", false_alarms)
    if caution := size_caution(scored, part):
        advice = "Score more, or cross-validate all labelled samples with `raymiml compare`."
        advice = f"To cross-validate:\n  {shlex.join(command)}" if command else advice
        log.warning("Warning: %s %s", caution, advice)
        return
    baseline = baseline_scores(scored.data, train, scored.scorer)
    for key, caution in baseline_cautions(scored, baseline).items():
        log.warning(
            f"Warning: {caution} On {samples} it scores {scored.overall[key]:.3f}, and always "
            f"naming the {scored.scorer.baseline_name} scores {baseline[key] or 0:.3f}."
        )
