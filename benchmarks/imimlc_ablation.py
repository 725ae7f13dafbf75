"""Measure what each part of `recipe="auto"` adds: the change in test scores without it."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from benchmarks import output, protocol
from raymiml import LabeledData
from raymiml.core.errors import DataWarning
from raymiml.core.executor import SerialExecutor
from raymiml.data.targets import Targets
from raymiml.estimators.imimlc import IMIMLCSpec
from raymiml.evaluation import metrics
from raymiml.imimlc import auto, recipes, sampling, stacking
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.features import featurizer
from raymiml.imimlc.features.featurizer import BagFeatures, featurize
from raymiml.imimlc.ragged import RaggedBags

METRICS = ("auc_macro", "f1_micro", "hamming_loss")
# In the order of `auto.stack_scores`.
_META_FEATURES = ("coded", "soft_label", "one_vs_rest", "best_match", "logit_1", "logit_2", "proba")
_META_FEATURES_OF = {
    "Coded ensemble": ("coded", "soft_label"),
    "One-vs-rest block": ("one_vs_rest",),
    "Best-match kernel": ("best_match",),
    "Instance models": ("logit_1", "logit_2", "proba"),
    "Second instance model": ("logit_2", "proba"),
}


class Ablations:
    """Yields the test metrics of the full recipe, named "", and then without each part."""

    def __init__(self, train: LabeledData, test: LabeledData, seed: int) -> None:
        self._config = IMIMLCConfig.of(IMIMLCSpec.create().settings, train.Y.shape[1], False, seed)
        self._train, self._folds = sampling.assign_folds(train, seed)
        self._test = test

    def __iter__(self) -> Iterator[tuple[str, metrics.Scores]]:
        inputs = self._train.X, self._train.Y, self._folds, self._config, SerialExecutor()
        features = featurize(*inputs)
        meta_features = self._meta_features(features, self._folds)
        yield "", self._scores(*meta_features)
        with patch.object(featurizer, "SCALERS", ["standard"]):
            standardised = featurize(*inputs)
        yield "Choice of scaling", self._scores(*self._meta_features(standardised, self._folds))
        for name, columns in _META_FEATURES_OF.items():
            kept = [column not in columns for column in _META_FEATURES]
            yield name, self._scores(*(part[..., kept] for part in meta_features))
        in_sample = self._meta_features(features, np.full(len(self._train), -1))
        yield "Out-of-fold SVM scores", self._scores(*in_sample)
        with patch.object(stacking, "_add_context", lambda features, *_: features):
            yield "Label frequency and other labels", self._scores(*meta_features)
        yield "Threshold SVMs", self._scores(*meta_features, use_threshold_svms=False)

    def _meta_features(self, features: BagFeatures, folds: np.ndarray) -> tuple[Any, Any]:
        """Fit the base learners, and return the training and the test bags' meta-features."""
        bag_kernels = auto.fit_kernels(features, self._config.kernel_gamma)
        learners, meta_features = auto.fit_base_learners(
            features, bag_kernels, self._train.Y, folds, self._config, SerialExecutor()
        )
        return meta_features, learners.meta_features(RaggedBags.of(self._test.X))

    def _scores(
        self, train: np.ndarray, test: np.ndarray, use_threshold_svms: bool = True
    ) -> metrics.Scores:
        """Fit the last stage on the training meta-features, and compute the test metrics."""
        Y, meta_classifier = self._train.Y, stacking.fit_meta_classifier(train, self._train.Y)
        logits, scores = meta_classifier(train)[0], meta_classifier(test)[0]
        if use_threshold_svms:
            cost = self._config.threshold_cost
            threshold_svms, logits = stacking.fit_threshold_svms(
                *meta_classifier(train),
                Targets.of(self._train),
                self._folds,
                cost,
                SerialExecutor(),
            )
            scores = threshold_svms(*meta_classifier(test))
        rule = recipes.fit_decision_rule(logits, Y, "f1_micro", bool(Y.any(axis=1).all()))
        predicted = rule.predict(scores, np.ones(len(scores), dtype=bool)).labels
        return metrics.overall(self._test.Y, scores, predicted)


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with the sets as Parquet.")
@click.option("--splits", default=4, show_default=True)
@click.option("--first-seed", default=1000, show_default=True)
def main(data: Path, splits: int, first_seed: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    results: dict[str, list[list[float]]] = defaultdict(list)
    for name in protocol.SETS:
        dataset = protocol.load(data, name)
        for seed in range(first_seed, first_seed + splits):
            for part, scores in Ablations(*protocol.fit_and_test(dataset, seed, 0.8), seed):
                results[part].append([scores[key] or 0 for key in METRICS])
    output.print_machine("scikit-learn")
    output.print_header(["Left out", *METRICS, "Set whose AUC falls most"])
    full = np.array(results.pop(""))
    for part, rows in results.items():
        by_set = (np.array(rows) - full).reshape(len(protocol.SETS), splits, -1).mean(axis=1)
        worst = f"{list(protocol.SETS)[by_set[:, 0].argmin()]}, {by_set[:, 0].min():+.4f}"
        output.print_row([part, *(f"{change:+.4f}" for change in by_set.mean(axis=0)), worst])


if __name__ == "__main__":
    main()
