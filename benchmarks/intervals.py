"""How often the 95% intervals cover the true score in simulation, and how wide they are."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import click
import numpy as np
from scipy.special import expit, ndtri

from benchmarks import output
from raymiml import LabeledData
from raymiml.estimators.evaluation import Evaluation
from raymiml.evaluation.metrics import Scorer
from raymiml.labels.decision_rule import Predictions


class Design(NamedTuple):
    """A test part.

    label_link, score_link: the correlation within a group of what decides labels, and of noise.
    failing: the share of groups in which the model is a quarter as good.
    """

    n_groups: int
    group_size: int
    label_link: float = 0.25
    score_link: float = 0.15
    failing: float = 0.0


DESIGNS = {
    "15 samples": Design(15, 1),
    "4 groups of 25": Design(4, 25),
    "4 groups of 100, one in ten failing": Design(4, 100, failing=0.1),
    "10 groups of 10": Design(10, 10),
    "10 groups of 40, one in ten failing": Design(10, 40, failing=0.1),
    "10 groups of 5 with the same labels": Design(10, 5, 1, 0.5),
    "200 samples": Design(200, 1),
}
# Each label's frequency. Those of classes add up to 1.
TASKS = {
    "1 label": np.array([0.35]),
    "3 classes": np.array([0.5, 0.3, 0.2]),
    "5 labels": np.array([0.5, 0.3, 0.2, 0.1, 0.05]),
    "15 labels": np.geomspace(0.3, 0.02, 15),
}
# The distance between the scores of present and absent labels, in standard deviations.
SEPARATIONS = {"AUC .76": 1.0, "AUC .98": 3.0, "AUC .999": 5.5}
_N_TRUE_GROUPS = 50_000


def draw(design: Design, task: str, separation: float, rng: np.random.Generator) -> Evaluation:
    """Draw labels, and a model's scores. Groups differ in their labels, noise and difficulty."""
    frequencies = TASKS[task]
    group = np.repeat(np.arange(design.n_groups), design.group_size)

    def normal(link: float) -> np.ndarray:
        shared = rng.normal(size=(design.n_groups, len(frequencies)))[group]
        return np.asarray(
            np.sqrt(link) * shared + np.sqrt(1 - link) * rng.normal(size=shared.shape)
        )

    latent, is_exclusive = normal(design.label_link), task.endswith("classes")
    Y = latent < ndtri(frequencies)
    if is_exclusive:
        classes = np.searchsorted(ndtri(np.cumsum(frequencies)[:-1]), latent[:, 0])
        Y = np.eye(len(frequencies), dtype=bool)[classes]
    skill = separation * np.exp(0.25 * rng.normal(size=design.n_groups))
    skill[rng.random(design.n_groups) < design.failing] /= 4
    logits = skill[group, None] * (Y - 0.5) + normal(design.score_link)
    logits -= np.minimum(1, np.log(1 / frequencies - 1) / separation)
    labels = logits == logits.max(axis=1, keepdims=True) if is_exclusive else logits > 0
    data = LabeledData(latent, Y, groups=group.astype(str).tolist())
    # An aim adds precision and recall to the metrics. Three classes cannot have one.
    settings = {"exclusive": True} if is_exclusive else {"threshold": {"recall": 0.9}}
    scorer = Scorer.of(settings, data.label_names)
    return Evaluation(data, Predictions(expit(logits), logits, labels), scorer)


class Coverage(NamedTuple):
    """The share of intervals that hold the truth, their median width, and that of an ideal one.

    The ideal is the range of the middle 95% of the scores. `given` is the share of test parts that
    got an interval at all.
    """

    share: float
    width: float
    ideal_width: float
    given: float


def measure(
    design: Design, task: str, separation: float, n_trials: int, rng: np.random.Generator
) -> Iterator[tuple[str, Coverage]]:
    """Yield the coverage of each metric that a report shows for this task."""
    population = design._replace(n_groups=_N_TRUE_GROUPS, group_size=1)
    truth = draw(population, task, separation, rng).overall
    trials = [draw(design, task, separation, rng) for _ in range(n_trials)]
    for key in dict.fromkeys([*trials[0].scorer.shown, "map", "f1_micro"]):
        found = [(*ends, own.overall[key]) for own in trials if (ends := own.intervals[key])]
        low, high, scores = np.array(found).T
        share = np.mean((low <= truth[key]) & (truth[key] <= high))
        ideal = np.ptp(np.quantile(scores, [0.025, 0.975]))
        yield key, Coverage(share, np.median(high - low), ideal, len(found) / n_trials)


@click.command(help=__doc__)
@click.option("--trials", default=200, show_default=True, help="Test parts drawn for each case.")
@click.option("--seed", default=0, show_default=True)
@click.option("--cases", is_flag=True, help="Also print every case.")
def main(trials: int, seed: int, cases: bool) -> None:
    rng, found = np.random.default_rng(seed), {}
    output.print_machine("numpy", "scipy")
    for name, task, level in product(DESIGNS, TASKS, SEPARATIONS):
        for key, row in measure(DESIGNS[name], task, SEPARATIONS[level], trials, rng):
            found[name, task, level, key] = row
            if cases:
                output.print_row([name, task, level, key, *(f"{figure:.3f}" for figure in row)])
    for title, place in ("Test part", 0), ("Model", 2), ("Metric", 3):
        output.print_header([title, "Lowest coverage", "Mean coverage", "Width", "Ideal", "Given"])
        for name in dict.fromkeys(case[place] for case in found):
            own = np.array([row for case, row in found.items() if case[place] == name])
            figures = own[:, 0].min(), *own.mean(axis=0)
            output.print_row([name, *(f"{figure:.2f}" for figure in figures)])
        print()


if __name__ == "__main__":
    main()
