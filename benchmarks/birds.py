"""raymiml beside mimllearning on the birds 80/20 files, both scored by the same code.

It needs `pip install mimllearning==1.0.11 tabulate "setuptools<81"`, which has the files.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from typing import Any

import click
import numpy as np
from miml import classifier, transformation
from miml.data import load_dataset
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

from benchmarks import output
from benchmarks.measure import measured
from raymiml import IMIMLC, evaluate, read_dataset
from raymiml.evaluation import metrics

SHOWN = ("auc_macro", "f1_micro", "f1_macro", "hamming_loss")


def set_ups(seed: int) -> Iterator[tuple[str, Any]]:
    summaries = {
        "mean": transformation.ArithmeticTransformation,
        "min-max": transformation.MinMaxTransformation,
    }
    for name, summary in summaries.items():
        forest = RandomForestClassifier(random_state=seed)
        yield f"{name} + random forest", classifier.MIMLtoMLClassifier(forest, summary())
        yield f"{name} + 5-NN", classifier.MIMLtoMLClassifier(KNeighborsClassifier(), summary())
    tree = classifier.MIWrapperClassifier(DecisionTreeClassifier(random_state=seed))
    yield "MIWrapper per label", classifier.MIMLtoMIBRClassifier(tree)


@click.command(help=__doc__)
@click.option("--seeds", default=5, show_default=True)
def main(seeds: int) -> None:
    warnings.simplefilter("ignore")
    folder = files("miml") / "datasets"
    paths = [str(folder / f"miml_birds_random_{part}.arff") for part in ("80train", "20test")]
    (train, test), (their_train, their_test) = map(read_dataset, paths), map(load_dataset, paths)
    assert np.array_equal(their_test.get_labels_by_bag(), test.Y)

    def theirs(model: Any) -> metrics.Scores:
        model.fit(their_train)
        return metrics.overall(test.Y, model.predict_proba(their_test), model.evaluate(their_test))

    def ours(model: IMIMLC) -> metrics.Scores:
        return evaluate(model.fit(train), test)

    rows: dict[str, list[metrics.Scores]] = {}
    failures = {}
    for seed in range(seeds):
        trials: dict[str, Callable[[], metrics.Scores]] = {
            "`IMIMLC()`": partial(ours, IMIMLC(random_state=seed)),
            '`threshold="hamming"`': partial(ours, IMIMLC(threshold="hamming", random_state=seed)),
            **{f"mimllearning, {name}": partial(theirs, model) for name, model in set_ups(seed)},
        }
        for name, trial in trials.items():
            try:
                with measured() as cost:
                    scores = trial()
                rows.setdefault(name, []).append(scores | {"seconds": cost.seconds})
            except (ValueError, IndexError) as error:
                failures[name] = error
    output.print_machine("scikit-learn", "mimllearning")
    output.print_header(["Model", *SHOWN, "Seconds"])
    for name, results in rows.items():
        cells = (
            output.mean_and_deviation([r[key] for r in results]) for key in (*SHOWN, "seconds")
        )
        output.print_row([name, *cells])
    for name, failure in failures.items():
        print(f"\n{name} failed: {failure}")


if __name__ == "__main__":
    main()
