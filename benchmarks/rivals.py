"""`raymiml compare` on the five sets, then Friedman's test and a critical-difference diagram."""

import tempfile
import warnings
from pathlib import Path

import click
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from benchmarks import output, protocol
from raymiml import run
from raymiml.core.errors import DataWarning
from raymiml.evaluation.intervals import LEVEL
from raymiml.evaluation.metrics import LOWER_IS_BETTER, METRICS
from raymiml.runs.comparison.results import ComparisonResults, ComparisonRow
from raymiml.storage.location import Location


def critical_difference(n_models: int, n_sets: int) -> float:
    """Nemenyi's: two mean ranks that are farther apart differ significantly."""
    q = stats.studentized_range.isf(LEVEL, n_models, np.inf) / np.sqrt(2)
    return float(q * np.sqrt(n_models * (n_models + 1) / (6 * n_sets)))


def cliques(ranks: np.ndarray, difference: float) -> list[tuple[float, float]]:
    """The ends of the longest runs of mean ranks that cannot be told apart."""
    lowest_for = {ranks[ranks <= low + difference].max(): low for low in sorted(ranks)[::-1]}
    return sorted((low, high) for high, low in lowest_for.items() if low < high)


def draw(axes: Axes, names: list[str], ranks: np.ndarray, difference: float) -> None:
    runs, n_models = cliques(ranks, difference), len(names)
    for row, (low, high) in enumerate(runs, start=1):
        axes.plot([low - 0.04, high + 0.04], [0.5 * row] * 2, color="black", lw=3)
    for place, model in enumerate(np.argsort(ranks)):
        is_left = place < n_models / 2
        depth = 0.5 * len(runs) + 1 + min(place, n_models - 1 - place)
        end = 0.8 if is_left else n_models + 0.2
        axes.plot([ranks[model], ranks[model], end], [0, depth, depth], color="#1f63a8", lw=1)
        text = f" {names[model]} ({ranks[model]:.1f}) "
        axes.text(end, depth, text, ha="right" if is_left else "left", va="center")
    axes.set(xticks=range(1, n_models + 1), yticks=[], xlim=(0.8, n_models + 0.2))
    axes.set_ylim(0.5 * len(runs) + n_models / 2 + 0.7, 0)
    axes.xaxis.tick_top()
    axes.spines[["left", "right", "bottom"]].set_visible(False)


def cell(row: ComparisonRow) -> str:
    return f"{row.mean_and_deviation}{ {'worse': ' <', 'better': ' >'}.get(str(row.verdict), '') }"


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with the sets as Parquet.")
@click.option(
    "--metric", "keys", multiple=True, type=click.Choice(METRICS), default=["f1_micro", "auc_macro"]
)
@click.option("--splits", default=10, show_default=True)
@click.option("--diagram", type=Path, default="critical-difference.svg", show_default=True)
def main(data: Path, keys: tuple[str, ...], splits: int, diagram: Path) -> None:
    warnings.simplefilter("ignore", DataWarning)
    results = {}
    for name in protocol.SETS:
        with tempfile.TemporaryDirectory() as folder:
            job = {"data": {"train": data / f"{name}.parquet"}, "compare": {"n_repeats": splits}}
            run(job, folder)
            results[name] = ComparisonResults.read(Location.of(folder))
    names = list(results[name].scores)
    difference = critical_difference(len(names), len(results))
    output.print_machine("scikit-learn", "ray")
    figure = Figure((7.5, 2.1 * len(keys)), layout="constrained")
    for key, axes in zip(keys, figure.subplots(len(keys), squeeze=False)[:, 0], strict=True):
        rows = [each.rows_for(key) for each in results.values()]
        output.print_header([key, *names])
        for name, row in zip(results, rows, strict=True):
            output.print_row([name, *map(cell, row)])
        means = np.array([[each.mean for each in row] for row in rows], dtype=float)
        ranks = stats.rankdata(means if key in LOWER_IS_BETTER else -means, axis=1).mean(axis=0)
        test = stats.friedmanchisquare(*means.T)
        print(f"\nFriedman: chi-square {test.statistic:.1f}, p {test.pvalue:.2g}\n")
        draw(axes, names, ranks, difference)
        axes.set_title(f"Mean rank by {key}; critical difference {difference:.1f}", fontsize=10)
    figure.savefig(diagram, metadata={"Date": None})


if __name__ == "__main__":
    main()
