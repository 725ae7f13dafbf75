"""Score `recipe="paper"` under the paper's protocol, and run the paper's ablations."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from sklearn.preprocessing import StandardScaler

from benchmarks import output, protocol
from raymiml import IMIMLC, LabeledData, evaluate
from raymiml.core.errors import DataWarning
from raymiml.core.executor import SerialExecutor
from raymiml.estimators.base import fitted_model
from raymiml.estimators.imimlc import IMIMLCPredictor, IMIMLCSpec
from raymiml.evaluation import metrics
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.fisher import fisher_vectors
from raymiml.imimlc.paper import FisherEmbedding, PaperModel, fit_paper
from raymiml.imimlc.ragged import RaggedBags

METRICS = (
    "auc_macro",
    "f1_micro",
    "f1_macro",
    "f1_samples",
    "hamming_loss",
    "one_error",
    "ranking_loss",
)
_FIXED_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)


def ablation_scores(
    model: IMIMLC, train: LabeledData, test: LabeledData, ablations: tuple[str, ...]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each ablation's name and test scores, with one stage of the fitted model replaced."""
    predictor = fitted_model(model).predictor
    assert isinstance(predictor, IMIMLCPredictor)
    fitted, spec = predictor.stages, IMIMLCSpec.create(**fitted_model(model).parameters)
    assert isinstance(fitted, PaperModel)
    train, test = map(predictor.compressor.apply, (train, test))
    if "mean-embedding" in ablations:
        config = IMIMLCConfig.of(spec.settings, train.Y.shape[1], False, spec.seed)
        scaler = StandardScaler()
        means = scaler.fit_transform(RaggedBags.of(train.X).means())
        gamma = 1 / means.shape[1]
        test_means = scaler.transform(RaggedBags.of(test.X).means())
        embedding = FisherEmbedding(fitted.mixture, means, test_means, support=means)
        config = replace(config, kernel_gamma=gamma)
        refit = fit_paper(embedding, embedding.kernel(gamma), train.Y, config, SerialExecutor())
        yield "mean embedding", refit.threshold_svms.margins(refit.ensemble.soft_labels(test_means))
    if "fixed-thresholds" in ablations:
        soft = fitted.ensemble.soft_labels(fisher_vectors(fitted.mixture, test.X))
        yield from ((f"threshold {threshold}", soft - threshold) for threshold in _FIXED_THRESHOLDS)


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
    output.print_header(["Set (k, d)", "Model", *METRICS])
    for name in names or protocol.SETS:
        k, d = protocol.SETS[name]
        dataset, rows = protocol.load(data, name), defaultdict(list)
        for seed in range(first_seed, first_seed + splits):
            train, validation, test = protocol.random_split(dataset, seed)
            model = IMIMLC("paper", subset_size=k, n_subtasks=d, random_state=seed)
            rows["paper"].append(evaluate(model.fit(train, validation=validation), test))
            for title, scores in ablation_scores(model, train, test, ablate):
                predicted = (
                    fitted_model(model).rule.predict(scores, np.ones(len(test), dtype=bool)).labels
                )
                rows[title].append(metrics.overall(test.Y, scores, predicted))
        for title, results in rows.items():
            cells = (output.mean_and_deviation([r[key] for r in results]) for key in METRICS)
            output.print_row([f"{name} ({k}, {d})", title, *cells])


if __name__ == "__main__":
    main()
