"""`IMIMLC()` with no settings, beside an SVM on each bag's mean."""

import warnings
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

from benchmarks import output, protocol
from raymiml import IMIMLC, LabeledData
from raymiml.core.errors import DataWarning
from raymiml.estimators.base import fitted_model
from raymiml.estimators.baselines import MeanSVM
from raymiml.estimators.fitted import FittedModel
from raymiml.evaluation import metrics

SHOWN = ("auc_macro", "f1_micro", "f1_macro", "hamming_loss", "one_error", "ranking_loss")


def scored(model: FittedModel | MeanSVM, train: LabeledData, test: LabeledData) -> metrics.Scores:
    """The metrics, and the ranking loss among the labels that some training bag has."""
    predictions = model.predict(test)
    scores, predicted = predictions.logits, predictions.labels
    seen = (train.Y == 1).any(axis=0)
    among_seen = metrics.overall(test.Y[:, seen], scores[:, seen], predicted[:, seen])
    return metrics.overall(test.Y, scores, predicted) | {"seen": among_seen["ranking_loss"]}


def key_instance_share(model: IMIMLC, test: LabeledData) -> float | None:
    """Over the true labels of test bags, how often the top instance carries the label."""
    if not test.instance_labels or not all(map(all, test.instance_labels)):
        return None
    hits = [
        carried[scores[:, label].argmax()] == test.label_names[label]
        for scores, carried, row in zip(
            model.explain(test), test.instance_labels, test.Y, strict=True
        )
        for label in np.flatnonzero(row)
    ]
    return float(np.mean(hits))


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with the sets as Parquet.")
@click.option("--set", "names", multiple=True, default=list(protocol.SETS))
@click.option("--share", type=click.Choice(["60", "80"]), default="80", help="To fit on, in %.")
@click.option("--splits", default=20, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
def main(data: Path, names: tuple[str, ...], share: str, splits: int, first_seed: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    output.print_machine("scikit-learn")
    output.print_header(["Set", "Model", *SHOWN, "Among seen labels", "Key instance"])
    for name in names:
        whole, rows = protocol.load(data, name), defaultdict(list)
        for seed in range(first_seed, first_seed + splits):
            train, test = protocol.fit_and_test(whole, seed, int(share) / 100)
            model = IMIMLC(random_state=seed).fit(train)
            share_found = key_instance_share(model, test)
            rows["auto"].append(scored(fitted_model(model), train, test) | {"key": share_found})
            rows["mean + SVM"].append(scored(MeanSVM().fit(train), train, test) | {"key": None})
        for title, results in rows.items():
            cells = (
                output.mean_and_deviation([r[key] for r in results])
                for key in (*SHOWN, "seen", "key")
            )
            output.print_row([name, title, *cells])


if __name__ == "__main__":
    main()
