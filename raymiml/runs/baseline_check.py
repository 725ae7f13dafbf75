"""Tell whether a model scores better than a baseline that ignores the features."""

import logging

from raymiml.data.dataset import LabeledData
from raymiml.data.targets import Targets
from raymiml.estimators.evaluation import Evaluation
from raymiml.evaluation import metrics
from raymiml.evaluation.scorer import Scorer

log = logging.getLogger(__name__)

_CHECKED = {"f1_micro": "Micro F1", "auc_macro": "Macro AUC"}
_CHECKED_OF_CLASSES = {"balanced_accuracy": "balanced accuracy", "auc_macro": "Macro AUC"}


def baseline_scores(data: LabeledData, train: LabeledData, scorer: Scorer) -> metrics.Scores:
    """Score giving every sample of `data` the commonest labels of `train`."""
    return scorer.baseline(Targets.of(train).marks, Targets.of(data).marks)


def baseline_cautions(scored: Evaluation, baseline: metrics.Scores) -> dict[str, str]:
    """Give a sentence for each main metric whose 95% interval does not lie above the baseline."""
    return {
        key: f"By {title}, the model is not clearly better than the baseline."
        for key, title in (_CHECKED_OF_CLASSES if scored.scorer.classes else _CHECKED).items()
        if (span := scored.intervals[key]) and span[0] <= (baseline[key] or 0)
    }


def log_baseline_cautions(scored: Evaluation, train: LabeledData, samples: str) -> None:
    """Log the report's cautions with their figures. `samples` is such as "118 test bags"."""
    baseline = baseline_scores(scored.data, train, scored.scorer)
    for key, caution in baseline_cautions(scored, baseline).items():
        low, high = scored.intervals[key] or (0, 0)
        log.warning(
            f"Warning: {caution} On {samples} it scores {scored.overall[key]:.3f} (95% interval "
            f"{low:.3f} to {high:.3f}), and always naming the {scored.scorer.baseline_name} "
            f"scores {baseline[key] or 0:.3f}."
        )
