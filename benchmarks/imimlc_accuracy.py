"""IMIMLC's test scores under the paper's protocol."""

import warnings
from pathlib import Path

import click

from benchmarks import output, protocol
from raymiml import IMIMLC, evaluate
from raymiml.errors import DataWarning

SHOWN = (
    "auc_macro",
    "f1_micro",
    "f1_macro",
    "f1_samples",
    "hamming_loss",
    "one_error",
    "ranking_loss",
)


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with the sets as Parquet.")
@click.option("--set", "names", multiple=True, type=click.Choice(list(protocol.SETS)))
@click.option("--splits", default=20, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
def main(data: Path, names: tuple[str, ...], splits: int, first_seed: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    output.print_machine("scikit-learn")
    output.print_header(["Set (k, d)", *SHOWN])
    for name in names or protocol.SETS:
        k, d = protocol.SETS[name]
        whole = protocol.load(data, name)
        results = []
        for seed in range(first_seed, first_seed + splits):
            train, validation, test = protocol.random_split(whole, seed)
            model = IMIMLC("paper", subset_size=k, n_subtasks=d, random_state=seed)
            results.append(evaluate(model.fit(train, validation=validation), test))
        cells = (output.mean_and_deviation([r[metric] for r in results]) for metric in SHOWN)
        output.print_row([f"{name} ({k}, {d})", *cells])


if __name__ == "__main__":
    main()
