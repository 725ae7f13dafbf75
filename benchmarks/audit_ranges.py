"""How often an audit's ranges hold the true numbers of false and missing labels, in simulation."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import click
import numpy as np

from benchmarks import output
from raymiml.labels.noise_rates import max_false_and_missing

# The samples, and the share of them that truly have the label.
SIZES = {"48 samples": (48, 0.5), "500 samples": (500, 0.2), "5,000 samples": (5000, 0.1)}
# The shares of absent labels that are given, and of present ones that are not.
NOISES = {"none": (0, 0), "false": (0.08, 0), "missing": (0, 0.3), "mostly missing": (0, 0.79)}
NOISES |= {"both": (0.05, 0.2)}
# The distance between the scores of present and absent labels, in standard deviations.
SEPARATIONS = {"AUC .5": 0.0, "AUC .86": 1.5, "AUC .998": 4.0}


class Outcome(NamedTuple):
    """The true number of errors of one kind, and the upper end of its range or NaN."""

    truth: int
    most: float


def trials(
    size: str, noise: str, separation: float, n_trials: int, rng: np.random.Generator
) -> Iterator[list[Outcome]]:
    """Yield the outcomes for the false and for the missing entries of generated labels."""
    (n_samples, frequency), (false_rate, missing_rate) = SIZES[size], NOISES[noise]
    for _ in range(n_trials):
        truth = rng.random(n_samples) < frequency
        is_wrong = rng.random(n_samples) < np.where(truth, missing_rate, false_rate)
        scores = separation * truth + rng.normal(size=n_samples)
        bounds = max_false_and_missing(scores, (truth ^ is_wrong) * 1.0)
        errors = (is_wrong & ~truth).sum(), (is_wrong & truth).sum()
        yield [Outcome(n, most or np.nan) for n, most in zip(errors, bounds, strict=True)]


@click.command(help=__doc__)
@click.option("--trials", "n_trials", default=300, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(n_trials: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    output.print_machine("numpy", "scipy")
    columns = ["Truth", "Range ends at", "Cannot tell", "Range is too low"]
    titles = [f"{kind}: {column}" for kind in ("False", "Missing") for column in columns]
    output.print_header(["Data", "Noise", "Model", *titles])
    for size, noise, model in product(SIZES, NOISES, SEPARATIONS):
        found, cells = np.array([*trials(size, noise, SEPARATIONS[model], n_trials, rng)]), []
        for truth, most in found.transpose(1, 2, 0):
            told = most[~np.isnan(most)]
            cells += [f"{np.median(truth):.0f}", f"{np.median(told):.0f}" if len(told) else ""]
            cells += [f"{np.isnan(most).mean():.0%}", f"{(most < truth).mean():.1%}"]
        output.print_row([size, noise, model, *cells])


if __name__ == "__main__":
    main()
