"""`recipe="paper"` under the paper's protocol, and the paper's ablations."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from sklearn.preprocessing import StandardScaler

from benchmarks import output, protocol
from raymiml import IMIMLC, LabeledData, evaluate
from raymiml.core.errors import DataWarning
from raymiml.core.executor import SerialExecutor
from raymiml.evaluation import metrics
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.ensemble import fit_ensemble
from raymiml.imimlc.fisher import fisher_vectors
from raymiml.imimlc.paper import PaperModel
from raymiml.imimlc.ragged import RaggedBags
from raymiml.imimlc.svm import rbf_kernel
from raymiml.imimlc.threshold_svms import fit_thresholds

SHOWN = (
    "auc_macro",
    "f1_micro",
    "f1_macro",
    "f1_samples",
    "hamming_loss",
    "one_error",
    "ranking_loss",
)
_FIXED = (0.5, 0.6, 0.7, 0.8, 0.9)


def ablated(
    model: IMIMLC, train: LabeledData, test: LabeledData, ablations: tuple[str, ...]
) -> Iterator[tuple[str, np.ndarray]]:
    """Test scores with one stage of the fitted model replaced."""
    fitted = model._model
    assert isinstance(fitted, PaperModel)
    if "mean-embedding" in ablations:
        plan = IMIMLCConfig.of(model._checked_settings(), train.Y.shape[1], False, model._seed())
        scaler = StandardScaler()
        means = scaler.fit_transform(RaggedBags.of(train.X).means())
        gamma = 1 / means.shape[1]
        rest = train.Y, plan.subtasks, plan.base_cost, SerialExecutor(), {}  # type: ignore[var-annotated]
        ensemble, soft = fit_ensemble(means, rbf_kernel(means, means, gamma), gamma, *rest)
        held = ensemble.soft_labels(scaler.transform(RaggedBags.of(test.X).means()))
        deciders = fit_thresholds(soft, train.Y, plan.threshold_cost, SerialExecutor())
        yield "mean embedding", deciders.margins(held)
    if "fixed-thresholds" in ablations:
        held = fitted.ensemble.soft_labels(fisher_vectors(fitted.mixture, test.X))
        yield from ((f"threshold {cut}", held - cut) for cut in _FIXED)


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with the sets as Parquet.")
@click.option("--set", "names", multiple=True, type=click.Choice(list(protocol.SETS)))
@click.option("--ablate", multiple=True, type=click.Choice(["mean-embedding", "fixed-thresholds"]))
@click.option("--splits", default=20, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
def main(
    data: Path, names: tuple[str, ...], ablate: tuple[str, ...], splits: int, first_seed: int
) -> None:
    warnings.simplefilter("ignore", DataWarning)
    output.print_machine("scikit-learn")
    output.print_header(["Set (k, d)", "Model", *SHOWN])
    for name in names or protocol.SETS:
        k, d = protocol.SETS[name]
        whole, rows = protocol.load(data, name), defaultdict(list)
        for seed in range(first_seed, first_seed + splits):
            train, validation, test = protocol.random_split(whole, seed)
            model = IMIMLC("paper", subset_size=k, n_subtasks=d, random_state=seed)
            rows["paper"].append(evaluate(model.fit(train, validation=validation), test))
            for title, scores in ablated(model, train, test, ablate):
                predicted = model._verdict.decide(scores, np.ones(len(test), dtype=bool))
                rows[title].append(metrics.overall(test.Y, scores, predicted))
        for title, results in rows.items():
            cells = (output.mean_and_deviation([r[key] for r in results]) for key in SHOWN)
            output.print_row([f"{name} ({k}, {d})", title, *cells])


if __name__ == "__main__":
    main()
