"""`CoASL()` beside plain cross-entropy on real and systematic noise: test mAP on true labels."""

import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import output
from benchmarks.real_noise import SETS, NoisySplit
from raymiml import CoASL, LabeledData, evaluate, run
from raymiml.core.errors import DataWarning
from raymiml.estimators.base import as_estimator, fitted_model
from raymiml.estimators.coasl_predictor import CoASLPredictor

_N_REVIEWED, _N_ROUNDS = 200, 3


def score(model: CoASL, test: LabeledData, metric: str = "map") -> float:
    return 100 * (evaluate(model, test)[metric] or 0)


def cross_entropy(train: LabeledData, seed: int) -> CoASL:
    """One network that learns from all rows for all epochs."""
    model = CoASL("none", gamma_neg=0, margin=0, validation_fraction=0, random_state=seed)
    return model.fit(train)


def default_row(split: NoisySplit, seed: int) -> list[float]:
    """The peers of the default model are the model of `blend=False`."""
    model = CoASL(random_state=seed).fit(split.train)
    fitted = fitted_model(model)
    assert isinstance(fitted.predictor, CoASLPredictor)
    alone = replace(fitted.predictor, blend=fitted.predictor.blend._replace(others=()))
    peers = as_estimator(replace(fitted, predictor=alone), CoASL)
    assert isinstance(peers, CoASL)
    maps = [score(m, split.test) for m in (cross_entropy(split.train, seed), peers, model)]
    return [*maps, maps[2] - maps[0], 100 * fitted.predictor.blend.cross_entropy_share]


@cache
def bounds(name: str, folder: Path, seed: int, metric: str) -> tuple[float, float]:
    """Score cross-entropy on the given labels, and on the true ones if all are known."""
    split = SETS[name](folder, seed)
    given = score(cross_entropy(split.train, seed), split.test, metric)
    if np.isnan(split.true_Y).any():
        return given, np.nan
    true = cross_entropy(replace(split.train, Y=split.true_Y), seed)
    return given, score(true, split.test, metric)


def trusted_row(name: str, n_rows: int, metric: str, folder: Path, seed: int) -> list[float]:
    split = SETS[name](folder, seed)
    alone = cross_entropy(replace(split.train, Y=split.true_Y)[:n_rows], seed)
    model = CoASL(random_state=seed).fit(split.train, trusted=split.trusted(n_rows))
    scores = [score(fitted, split.test, metric) for fitted in (alone, model)]
    return [*bounds(name, folder, seed, metric), *scores]


def suspects(train: LabeledData, trusted: np.ndarray, seed: int) -> tuple[list[int], list[int]]:
    """Run an audit with the entries checked so far, and give its top rows and labels."""
    with tempfile.TemporaryDirectory() as folder:
        names = [f"is_{n}" for n in range(train.Y.shape[1])]
        ids = [f"s{n}" for n in range(len(train))]
        features = {f"x{n}": column for n, column in enumerate(train.X.T)}
        marks = dict(zip(names, train.Y.T.astype(int), strict=True))
        pq.write_table(pa.table({"id": ids, **features, **marks}), f"{folder}/data.parquet")
        data = {"train": f"{folder}/data.parquet", "labels": names, "id": "id"}
        rows, labels = np.nonzero(~np.isnan(trusted))
        if len(rows):
            entries = {"id": np.take(ids, rows), "label": np.take(names, labels)}
            table = pa.table(entries | {"checked": trusted[rows, labels].astype(int)})
            pyarrow.csv.write_csv(table, data.setdefault("trusted", f"{folder}/checked.csv"))
        job = {"task": "audit", "seed": seed, "ray": "off", "data": data, "split": {"n_folds": 3}}
        run(job, f"{folder}/audit")
        top = pyarrow.csv.read_csv(f"{folder}/audit/suspects.csv")[:_N_REVIEWED].to_pydict()
    return [ids.index(name) for name in top["id"]], [names.index(name) for name in top["label"]]


def review_row(name: str, n_rounds: int, is_random: bool, folder: Path, seed: int) -> list[float]:
    split, maps = SETS[name](folder, seed), []
    trusted, rng = np.full(split.true_Y.shape, np.nan), np.random.default_rng([seed, 3])
    for _ in range(n_rounds):
        if is_random:
            drawn = rng.choice(np.flatnonzero(np.isnan(trusted)), _N_REVIEWED, replace=False)
            trusted.flat[drawn] = split.true_Y.flat[drawn]
        else:
            entries = suspects(split.train, trusted, seed)
            trusted[entries] = split.true_Y[entries]
        maps.append(score(CoASL(random_state=seed).fit(split.train, trusted=trusted), split.test))
    return maps


def cases(part: str, folder: Path) -> tuple[list[str], dict[str, Callable[[int], list[float]]]]:
    """Give a table's titles, and for each of its rows the function that measures one seed."""
    if part == "default":
        titles = ["Cross-entropy", "`blend=False`", "`CoASL()`", "Its lead", "Cross-entropy, %"]
        return titles, {
            name: partial(lambda load, seed: default_row(load(folder, seed), seed), load)
            for name, load in SETS.items()
        }
    if part == "trusted":
        titles = ["Given labels", "True labels", "Trusted rows alone", "`CoASL()` with them"]
        rows = [("MIRFLICKR", 200, "map"), ("MIRFLICKR", 400, "map"), ("CrowdTruth", 300, "map")]
        rows.append(("EBM-PICO", 300, "f1_micro"))
        return titles, {
            "{}, {} rows, {}".format(*r): partial(trusted_row, *r, folder) for r in rows
        }
    return [f"Round {n + 1}" for n in range(_N_ROUNDS)], {
        "MIRFLICKR, suspects": partial(review_row, "MIRFLICKR", _N_ROUNDS, False, folder),
        "MIRFLICKR, at random": partial(review_row, "MIRFLICKR", _N_ROUNDS, True, folder),
        "COCO, clean, suspects": partial(review_row, "COCO, clean", 1, False, folder),
        "COCO, weak 0.5, suspects": partial(review_row, "COCO, weak 0.5", 1, False, folder),
    }


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with vectors/ and text/.")
@click.option("--part", type=click.Choice(["default", "trusted", "review"]), default="default")
@click.option("--seeds", default=5, show_default=True)
@click.option("--first-seed", default=0, show_default=True, help="Develop from 1000 on.")
@click.option("--only", multiple=True, help="Measure the rows whose names contain this.")
def main(data: Path, part: str, seeds: int, first_seed: int, only: Iterable[str]) -> None:
    warnings.simplefilter("ignore", DataWarning)
    output.print_machine("torch")
    titles, rows = cases(part, data)
    output.print_header(["Labels", *titles])
    for name, measure in rows.items():
        if not only or any(text in name for text in only):
            columns = zip(*map(measure, range(first_seed, first_seed + seeds)), strict=True)
            output.print_row([name, *(output.mean_and_deviation(column, 1) for column in columns)])


if __name__ == "__main__":
    main()
