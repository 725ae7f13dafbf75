"""`IMIMLC()` on a local Ray, from 5,000 to 200,000 generated bags, scored on 5,000 others."""

from typing import Any

import click

from benchmarks import output, synthetic
from benchmarks.measure import measured
from raymiml import IMIMLC, Resources, evaluate
from raymiml.cluster.connection import connect
from raymiml.core.memory import gigabytes
from raymiml.estimators.imimlc import IMIMLCSpec
from raymiml.imimlc.cost import estimate_bytes

CASES: dict[int, Any] = {20_000: "auto", 200_000: "auto", 5000: "exact"}


@click.command(help=__doc__)
@click.option("--bags", "sizes", multiple=True, type=int, default=list(CASES))
def main(sizes: tuple[int, ...]) -> None:
    test = synthetic.long_tailed(synthetic.WIDE, 5000, seed=1)
    output.print_machine("scikit-learn", "ray")
    output.print_header(
        ["Bags", "Rank", "Fit", "Peak", "Estimate", "Macro AUC", "Seconds per stage"]
    )
    for n_bags in sizes:
        data = synthetic.long_tailed(synthetic.WIDE, n_bags, seed=0)
        model = IMIMLC(rank=CASES.get(n_bags, "auto"), random_state=0, resources=Resources(None))
        with connect("local", start_local=True), measured(every=1) as cost:
            model.fit(data)
        size, rank = IMIMLCSpec.create(rank=model.rank).size_and_rank(data)
        sizes_shown = map(gigabytes, (cost.peak_bytes, estimate_bytes(size, "auto", rank)))
        auc = f"{evaluate(model, test)['auc_macro']:.3f}"
        cells = f"{n_bags:,}", rank or "exact", f"{cost.seconds:.0f} s", *sizes_shown, auc
        output.print_row([*cells, cost.stage_times])


if __name__ == "__main__":
    main()
