"""What each part of `recipe="auto"` adds: the change in test scores when it is left out."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from benchmarks import output, protocol
from raymiml import IMIMLC, LabeledData
from raymiml.core.errors import DataWarning
from raymiml.core.executor import SerialExecutor
from raymiml.evaluation import metrics
from raymiml.imimlc import auto, recipes, stacking
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.featurizer import BagFeatures
from raymiml.imimlc.ragged import RaggedBags

SHOWN = ("auc_macro", "f1_micro", "hamming_loss")
_EVIDENCE_OF = {
    "Coded ensemble": ("own", "agreement"),
    "One-vs-rest block": ("one_vs_rest",),
    "Best-match kernel": ("best_match",),
    "Instance models": ("instances_1", "instances_2", "chance"),
    "Second instance model": ("instances_2", "chance"),
}


class Variants:
    def __init__(self, train: LabeledData, test: LabeledData, seed: int) -> None:
        self._plan = IMIMLCConfig.of(IMIMLC()._checked_settings(), train.Y.shape[1], False, seed)
        self._train, self._folds = recipes.taught(train, seed)
        self._test = test

    def __iter__(self) -> Iterator[tuple[str, metrics.Scores]]:
        groundwork = recipes.groundwork_for(self._train, self._plan, SerialExecutor())
        evidence = self._evidence(groundwork, self._folds)
        yield "", self._scores(*evidence)
        plain = recipes.groundwork_for(
            self._train, self._plan, SerialExecutor(), views=["standard"]
        )
        yield "Choice of scaling", self._scores(*self._evidence(plain, self._folds))
        for name, columns in _EVIDENCE_OF.items():
            kept = [column not in columns for column in auto.EVIDENCE]
            yield name, self._scores(*(part[..., kept] for part in evidence))
        in_sample = self._evidence(groundwork, np.full(len(self._train), -1))
        yield "Out-of-fold SVM scores", self._scores(*in_sample)
        with patch.object(stacking, "_in_context", lambda features, *_: features):
            yield "Label frequency and other labels", self._scores(*evidence)
        yield "Threshold SVMs", self._scores(*evidence, corrects=False)

    def _evidence(self, groundwork: BagFeatures, folds: np.ndarray) -> tuple[Any, Any]:
        plan = self._plan
        blended = recipes.blend_for(groundwork, plan.kernel_gamma)
        witnesses, evidence = auto.fit_base_learners(
            groundwork,
            blended,
            self._train.Y,
            folds,
            plan.subtasks,
            plan.base_cost,
            SerialExecutor(),
        )
        return evidence, witnesses.evidence(RaggedBags.of(self._test.X))

    def _scores(self, seen: np.ndarray, held: np.ndarray, corrects: bool = True) -> metrics.Scores:
        Y, pooled = self._train.Y, stacking.fit_meta_classifier(seen, self._train.Y)
        logits, scores = pooled(seen)[0], pooled(held)[0]
        if corrects:
            cost = self._plan.threshold_cost
            corrector, logits = stacking.fit_threshold_svms(
                *pooled(seen), Y, self._folds, cost, SerialExecutor()
            )
            scores = corrector(*pooled(held))
        verdict = recipes.fit_decision_rule(logits, Y, "f1_micro")
        predicted = verdict.decide(scores - verdict.thresholds, np.ones(len(scores), dtype=bool))
        return metrics.overall(self._test.Y, scores, predicted)


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with the sets as Parquet.")
@click.option("--splits", default=4, show_default=True)
@click.option("--first-seed", default=1000, show_default=True)
def main(data: Path, splits: int, first_seed: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    results: dict[str, list[list[float]]] = defaultdict(list)
    for name in protocol.SETS:
        whole = protocol.load(data, name)
        for seed in range(first_seed, first_seed + splits):
            for part, scores in Variants(*protocol.fit_and_test(whole, seed, 0.8), seed):
                results[part].append([scores[key] or 0 for key in SHOWN])
    output.print_machine("scikit-learn")
    output.print_header(["Left out", *SHOWN, "Set whose AUC falls most"])
    full = np.array(results.pop(""))
    for part, rows in results.items():
        by_set = (np.array(rows) - full).reshape(len(protocol.SETS), splits, -1).mean(axis=1)
        most = f"{list(protocol.SETS)[by_set[:, 0].argmin()]}, {by_set[:, 0].min():+.4f}"
        output.print_row([part, *(f"{change:+.4f}" for change in by_set.mean(axis=0)), most])


if __name__ == "__main__":
    main()
