"""What answers to `to_check.csv` gain over as many random ones. True labels give the answers.

mirflickr: three audits of 200 answers each. coco: 200 labelled pictures, and 900 from `suggest`.
"""

import csv
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import output, real_noise
from raymiml import LabeledData, evaluate, load_model, read_dataset, run
from raymiml.config.data_section import DataSection
from raymiml.core.errors import DataWarning
from raymiml.runs.prediction.suggest import suggest

Rows = list[dict[str, Any]]


def write_rows(file: Path, rows: Rows) -> Path:
    with file.open("w", newline="") as stream:
        (writer := csv.DictWriter(stream, list(rows[0]))).writeheader()
        writer.writerows(rows)
    return file


def answered(rows: Rows, truth: LabeledData) -> Rows:
    place = {name: row for row, name in enumerate(truth.ids)}
    marks = (truth.Y[place[r["id"]], truth.label_names.index(r["label"])] for r in rows)
    return [row | {"checked": int(mark)} for row, mark in zip(rows, marks, strict=True)]


def first_rows(folder: Path, n_rows: int) -> Rows:
    with (folder / "to_check.csv").open(newline="") as stream:
        return list(csv.DictReader(stream))[:n_rows]


def random_entries(data: LabeledData, n_rows: int, seed: int) -> Rows:
    drawn = np.random.default_rng(seed).permutation(data.Y.size)[:n_rows]
    pairs = zip(*np.unravel_index(drawn, data.Y.shape), strict=True)
    return [{"id": data.ids[row], "label": data.label_names[label]} for row, label in pairs]


def job_for(train: Path, trusted: Sequence[Path], seed: int) -> dict[str, Any]:
    data = {"train": train, "trusted": list(trusted) or None}
    return {"data": data, "seed": seed, "ray": "off", "split": {"test": 0}}


def trained_map(job: dict[str, Any], folder: Path, test: LabeledData) -> float | None:
    run(job, folder)
    return evaluate(load_model(folder), test)["map"]


def write_data(file: Path, data: LabeledData) -> Path:
    """Write vectors or the paths of pictures, with a column for each label."""
    samples = {"file": data.X} if data.kind == "pictures" else {"features": list(data.X)}
    marks = dict(zip(data.label_names, data.Y.T.astype(np.int8), strict=True))
    pq.write_table(pa.table({"id": data.ids, **samples, **marks}), file)
    return file


def mirflickr(data: Path, folder: Path, seed: int) -> list[float | None]:
    split = real_noise.mirflickr(data, seed)
    truth, files = LabeledData(split.train.X, split.true_Y), list[Path]()
    train = write_data(folder / "train.parquet", split.train)
    for number in range(3):
        run(job_for(train, files, seed) | {"task": "audit"}, audit := folder / f"audit{number}")
        files.append(write_rows(folder / f"{number}.csv", answered(first_rows(audit, 200), truth)))
    at_random = write_rows(folder / "random.csv", answered(random_entries(truth, 600, seed), truth))
    rivals = enumerate([[], [at_random], files])
    return [
        trained_map(job_for(train, own, seed), folder / f"run{n}", split.test) for n, own in rivals
    ]


def coco(data: Path, folder: Path, seed: int, uses_pictures: bool) -> list[float | None]:
    name = "pictures/coco/{}.csv" if uses_pictures else "vectors/coco_{}.parquet"
    whole, test = (read_dataset(data / name.format(part)) for part in ("train", "test"))
    order = np.random.default_rng(seed).permutation(len(whole))
    train, pool = write_data(folder / "train.parquet", whole[order[:200]]), whole[order[200:]]
    source = write_data(folder / "pool.parquet", pool)
    scores = [trained_map(job_for(train, [], seed), folder / "first", test)]
    suggest(str(folder / "first"), str(source), DataSection(), str(folder / "asked"), "off")
    paths = dict(zip(pool.ids, pool.X if uses_pictures else [source] * len(pool), strict=True))
    at_random = [r | {"score": 0, "path": paths[r["id"]]} for r in random_entries(pool, 900, seed)]
    for number, rows in enumerate([at_random, first_rows(folder / "asked", 900)]):
        answers = write_rows(folder / f"{number}.csv", answered(rows, pool))
        scores.append(trained_map(job_for(train, [answers], seed), folder / f"run{number}", test))
    return scores


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with vectors/ and pictures/.")
@click.option("--part", type=click.Choice(["mirflickr", "coco", "coco-vectors"]), required=True)
@click.option("--seeds", default=3, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
def main(data: Path, part: str, seeds: int, first_seed: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    output.print_machine("torch")
    output.print_header(["Seed", "No answers", "Random entries", "to_check.csv"])
    rows = []
    for seed in range(first_seed, first_seed + seeds):
        with tempfile.TemporaryDirectory() as folder:
            place = data.absolute(), Path(folder), seed
            rows.append(mirflickr(*place) if part == "mirflickr" else coco(*place, part == "coco"))
        output.print_row([seed, *(f"{score:.3f}" for score in rows[-1])])
    output.print_row(["Mean", *map(output.mean_and_deviation, zip(*rows, strict=True))])


if __name__ == "__main__":
    main()
