"""`evaluate`: score a fitted model on labelled data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raymiml.core.errors import InputError, counted, quoted, warn_of_data
from raymiml.data.dataset import LabeledData, is_nonempty, kind_of
from raymiml.data.passes import take
from raymiml.data.targets import with_trusted_marks
from raymiml.estimators.base import Estimator, as_data_for, fitted_model
from raymiml.estimators.context import FitContext
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.inputs import align_for_scoring, recognise, without_training
from raymiml.evaluation import metrics
from raymiml.evaluation.intervals import Intervals, Jackknife
from raymiml.evaluation.metrics import Scorer
from raymiml.evaluation.splits import split_groups
from raymiml.labels.decision_rule import FalseAlarms, Predictions, has_no_label


@dataclass(frozen=True)
class Evaluation:
    """Labelled samples with a model's predictions for them, and the metrics of those.

    Where the samples have trusted marks, `data` gets them in place of the given ones.

    samples: each row's sample, if some are scored several times.
    """

    data: LabeledData
    predictions: Predictions
    scorer: Scorer
    samples: np.ndarray | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", with_trusted_marks(self.data))

    @classmethod
    def of(cls, model: FittedModel, data: LabeledData, context: FitContext) -> "Evaluation":
        data = align_for_scoring(data, model.schema, model.rule.exclusive)
        return cls(data, model.predict(data, context), model.scorer)

    @cached_property
    def overall(self) -> metrics.Scores:
        return self.scorer(self.data.Y, self.predictions.logits, self.predictions.labels)

    @cached_property
    def confusion(self) -> dict[str, dict[str, int]]:
        """For each true class, the samples by their predicted class. Empty without classes."""
        if not (names := self.scorer.classes):
            return {}
        counts = self.scorer.confusion(self.data.Y, self.predictions.labels)
        columns = [*names, "(no class)"] if counts[:, -1].any() else names
        return {
            name: dict(zip(columns, row.tolist(), strict=False))
            for name, row in zip(names, counts, strict=True)
        }

    @cached_property
    def jackknife(self) -> Jackknife:
        rows = np.arange(len(self.data))
        units = np.unique(split_groups(self.data) or rows, return_inverse=True)[1]
        samples = rows if self.samples is None else self.samples
        is_first = np.isin(rows, np.unique(samples, return_index=True)[1])
        _, logits, labels = self.predictions
        return Jackknife(self.data.Y, logits, labels, units, is_first)

    @cached_property
    def intervals(self) -> Intervals:
        return self.jackknife.overall(self.scorer)

    @cached_property
    def by_label(self) -> dict[str, metrics.Scores]:
        rows = metrics.by_label(self.data.Y, self.predictions.logits, self.predictions.labels)
        return dict(zip(self.data.label_names, rows, strict=True))

    def describe_false_alarms(self, part: str = "") -> str | None:
        """Count the labels given to samples without any, in a sentence, if there are such."""
        is_counted, kind = has_no_label(self.data) & is_nonempty(self.data), kind_of(self.data)
        if not len(rows := np.flatnonzero(is_counted)):
            return None
        seconds = float(kind.seconds(take(self.data.X, rows)).sum())
        found = FalseAlarms(int(self.predictions.labels[rows].sum()), len(rows), seconds)
        return found.describe(f"{part} {kind.noun}".strip())

    def describe_undefined(self) -> str | None:
        """Name the labels that the averages leave out, in a sentence, if there are any."""
        names = [name for name, scores in self.by_label.items() if scores["auc"] is None]
        if not names:
            return None
        return (
            f"AUC is undefined for {counted(len(names), 'label')} with one class only in the "
            f"scored data: {quoted(names)}. An average leaves out the labels where it is undefined."
        )


def evaluate(
    model: Estimator, X: Any, Y: Any = None, *, y: Any = None, include_training: bool = False
) -> metrics.Scores:
    """Compute a fitted model's metrics on labelled samples.

    Parameters
    ----------
    model : IMIMLC or CoASL
        A fitted estimator.
    X, Y, y : LabeledData, or samples and labels as for `fit`
    include_training : bool, default=False
        Also score the samples that the model was trained on. By default they are left out, with a
        warning that counts them.

    Returns
    -------
    dict
        Each metric by its name: from 0 to 1, or None if the data does not define it.

    Examples
    --------
    >>> from raymiml import IMIMLC, evaluate, read_dataset
    >>> data = read_dataset("demo:bags")
    >>> model = IMIMLC("paper", random_state=0).fit(data[:400])
    >>> evaluate(model, data[400:800])["f1_micro"] > 0.7
    True
    """
    if not isinstance(model, Estimator):
        raise InputError(
            f"evaluate takes a fitted raymiml model, not a {type(model).__name__}. "
            "Open a saved one with load_model."
        )
    fitted, context = fitted_model(model), FitContext(model.resources)
    data = align_for_scoring(as_data_for(fitted, X, Y, y), fitted.schema, fitted.rule.exclusive)
    if not include_training:
        was_trained_on = recognise(data, fitted.trained_on, context)
        data = without_training(data, was_trained_on, "include_training=True")
    evaluation = Evaluation(data, fitted.predict(data, context), fitted.scorer)
    if undefined := evaluation.describe_undefined():
        warn_of_data(undefined)
    return evaluation.overall
