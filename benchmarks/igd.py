"""Time the two SVM stages of `recipe="paper"` on 60% of a set shaped like the paper's IGD."""

import warnings
from typing import Any

import click
import numpy as np
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from benchmarks import output, synthetic
from benchmarks.measure import measured
from raymiml import IMIMLC, LabeledData, Resources
from raymiml.cluster.connection import connect
from raymiml.core.errors import DataWarning
from raymiml.estimators.base import fitted_model
from raymiml.estimators.imimlc import IMIMLCPredictor
from raymiml.imimlc import coding
from raymiml.imimlc.fisher import fisher_vectors
from raymiml.imimlc.paper import PaperModel

SETTINGS: dict[str, Any] = {
    "subset_size": 4,
    "n_subtasks": 376,
    "n_components": 4,
    "random_state": 0,
}


def loop_seconds(model: PaperModel, data: LabeledData, n_sampled: int) -> float:
    """Estimate the time of a loop of ordinary SVCs from `n_sampled` fits of each stage.

    That is a fit per column and a prediction of the training bags, then a fit per label.
    """
    rng, vectors = np.random.default_rng(0), fisher_vectors(model.mixture, data.X)
    targets = coding.column_targets(data.Y, model.ensemble.subtasks)
    soft = model.ensemble.soft_labels(vectors)
    with measured() as base:
        for target in rng.choice(targets, n_sampled, replace=False):
            SVC(C=10, gamma=0.5).fit(vectors[target != 0], target[target != 0]).predict(vectors)
    with measured() as thresholds:
        for y in rng.choice(data.Y.T, n_sampled, replace=False):
            SVC().fit(soft, y)
    return float(base.seconds * len(targets) + thresholds.seconds * data.Y.shape[1]) / n_sampled


@click.command(help=__doc__)
@click.option("--sampled", default=6, show_default=True, help="Columns to time the loop on.")
def main(sampled: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    data = synthetic.long_tailed(synthetic.IGD, 11_946, seed=0)[:7168]
    costs = {}
    with connect("local", start_local=True), threadpool_limits(1):
        IMIMLC("paper", **SETTINGS, resources=Resources(2)).fit(data[:300])
        for n_workers in (1, 2):
            with measured() as costs[n_workers]:
                model = IMIMLC("paper", **SETTINGS, resources=Resources(n_workers)).fit(data)
    predictor = fitted_model(model).predictor
    assert isinstance(predictor, IMIMLCPredictor)
    assert isinstance(predictor.stages, PaperModel)
    with threadpool_limits(1):
        loop = loop_seconds(predictor.stages, predictor.compressor.apply(data), sampled)
    output.print_machine("scikit-learn", "ray")
    output.print_header(["", "SVM stages", "Times as fast as the loop", "Seconds per stage"])
    output.print_row(["Loop of SVCs", f"{loop:.0f} s", 1, ""])
    for n_workers, cost in costs.items():
        seconds = cost.stages["Base SVMs"] + cost.stages["Threshold SVMs"]
        row = f"{seconds:.1f} s", f"{loop / seconds:.0f}", cost.stage_times
        output.print_row([f"Ray workers: {n_workers}", *row])


if __name__ == "__main__":
    main()
