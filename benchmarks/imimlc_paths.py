"""Test scores and one-core fitting time of each recipe and path, on 80% of each set."""

import warnings
from pathlib import Path
from typing import Any

import click
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import output, protocol
from benchmarks.measure import measured
from raymiml import IMIMLC, evaluate
from raymiml.core.errors import DataWarning

SHOWN = ("auc_macro", "f1_micro", "ranking_loss")


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with the sets as Parquet.")
@click.option("--set", "names", multiple=True, default=list(protocol.SETS))
@click.option("--model", "models", multiple=True, default=["paper", "auto"], help="Also: low-rank.")
@click.option("--splits", default=1, show_default=True)
def main(data: Path, names: tuple[str, ...], models: tuple[str, ...], splits: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    output.print_machine("scikit-learn")
    output.print_header(["Set", "Model", *SHOWN, "Fit", "Seconds per stage"])
    for name in names:
        whole = protocol.load(data, name)
        for title in models:
            rows = []
            for seed in range(splits):
                train, test = protocol.fit_and_test(whole, seed, 0.8)
                chosen: Any = (
                    {"rank": len(train) // 3} if title == "low-rank" else {"recipe": title}
                )
                with threadpool_limits(1), measured() as cost:
                    model = IMIMLC(**chosen, random_state=seed).fit(train)
                rows.append(evaluate(model, test) | {"seconds": cost.seconds})
            cells = (output.mean_and_deviation([row[key] for row in rows]) for key in SHOWN)
            seconds = np.mean([row["seconds"] or 0 for row in rows])
            output.print_row([name, title, *cells, f"{seconds:.1f} s", cost.stage_times])


if __name__ == "__main__":
    main()
