"""A whole IMIMLC fit on 60% of Reuters, against the same pipeline with a loop of ordinary SVCs."""

import time
from pathlib import Path

import click
from threadpoolctl import threadpool_limits

from benchmarks import output, protocol
from benchmarks.plain_svc import PlainIMIMLC
from raymiml import IMIMLC


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with reuters.parquet.")
def main(data: Path) -> None:
    train, _, test = protocol.random_split(protocol.load(data, "reuters"), seed=0)
    k, d = protocol.SETS["reuters"]
    ours = IMIMLC("paper", subset_size=k, n_subtasks=d, n_components=4, random_state=0)
    plain = PlainIMIMLC(k, d, n_components=4, seed=0)

    seconds = []
    with threadpool_limits(1):
        for model in (ours, plain):
            started = time.perf_counter()
            model.fit(train.X, train.Y)
            seconds.append(time.perf_counter() - started)
    same = (ours.decision_function(test.X) >= 0) == (plain.decision_function(test.X) >= 0)

    output.print_machine("scikit-learn")
    output.print_header(["raymiml", "Loop of SVCs", "Ratio", "Test entries decided alike"])
    ratio = f"{seconds[1] / seconds[0]:.1f}"
    output.print_row([*(f"{s:.2f} s" for s in seconds), ratio, f"{same.mean():.2%}"])


if __name__ == "__main__":
    main()
