"""`evaluate`: score a fitted model on labelled data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted, quoted
from raymiml.data.dataset import LabeledData
from raymiml.data.targets import with_trusted_marks
from raymiml.estimators.base import Estimator, as_data_for, fitted_model
from raymiml.estimators.context import FitContext
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.inputs import align_for_scoring
from raymiml.evaluation import metrics, uncertainty
from raymiml.evaluation.scorer import Scorer
from raymiml.evaluation.splits import bootstrap_units
from raymiml.labels.decision_rule import Predictions


@dataclass(frozen=True)
class Evaluation:
    """Labelled samples with a model's predictions for them, and the metrics of those.

    Where the samples have trusted marks, `data` gets them in place of the given ones.
    """

    data: LabeledData
    predictions: Predictions
    scorer: Scorer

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
        names = self.scorer.classes
        counts = self.scorer.confusion(self.data.Y, self.predictions.labels) if names else ()
        return {
            name: dict(zip(names, row.tolist(), strict=True))
            for name, row in zip(names, counts, strict=True)
        }

    @cached_property
    def intervals(self) -> dict[str, uncertainty.Interval | None]:
        _, logits, labels = self.predictions
        return uncertainty.bootstrap_intervals(
            self.data.Y, logits, labels, bootstrap_units(self.data), self.scorer
        )

    @cached_property
    def by_label(self) -> dict[str, metrics.Scores]:
        rows = metrics.by_label(self.data.Y, self.predictions.logits, self.predictions.labels)
        return dict(zip(self.data.label_names, rows, strict=True))

    def describe_undefined(self) -> str | None:
        """Name the labels that the averages leave out, in a sentence, if there are any."""
        names = [name for name, scores in self.by_label.items() if scores["auc"] is None]
        if not names:
            return None
        return (
            f"AUC is undefined for {counted(len(names), 'label')} with one class only in the "
            f"scored data: {quoted(names)}. An average leaves out the labels where it is undefined."
        )


def evaluate(model: Estimator, X: Any, Y: Any = None, *, y: Any = None) -> metrics.Scores:
    """Compute a fitted model's metrics on labelled samples.

    Parameters
    ----------
    model : IMIMLC or CoASL
        A fitted estimator.
    X, Y, y : LabeledData, or samples and labels as for `fit`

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
    data = as_data_for(fitted_model(model), X, Y, y)
    evaluation = Evaluation.of(fitted_model(model), data, FitContext(model.resources))
    if undefined := evaluation.describe_undefined():
        warn_of_data(undefined)
    return evaluation.overall
