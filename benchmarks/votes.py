"""Micro F1 of the majority, of any vote and of the consensus, on generated crowds and EBM-PICO."""

import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sklearn.metrics import f1_score

from benchmarks import output, real_noise
from raymiml import read_dataset
from raymiml.labels.correction import correct_labels

_N_ANNOTATORS = 40
_PREVALENCE = np.array([0.3, 0.2, 0.1, 0.05, 0.02])
# The ranges of the annotators' sensitivity and specificity, and the share who tick at random.
_CROWDS = {
    "Careful": ((0.8, 0.98), (0.97, 1.0), 0.0),
    "Missing much": ((0.2, 0.9), (0.97, 1.0), 0.0),
    "A third are spammers": ((0.7, 0.95), (0.95, 1.0), 1 / 3),
}


def draw_votes(
    crowd: str, n_samples: int, n_ballots: int, seed: int
) -> tuple[pa.Table, np.ndarray]:
    """Make a table with a row per single vote, and the true labels."""
    rng = np.random.default_rng(seed)
    sensitivity, specificity, spam = _CROWDS[crowd]
    rates = np.array(
        [1 - rng.uniform(*specificity, _N_ANNOTATORS), rng.uniform(*sensitivity, _N_ANNOTATORS)]
    )
    rates[:, : round(spam * _N_ANNOTATORS)] = 0.5
    truth = (rng.random((n_samples, len(_PREVALENCE))) < _PREVALENCE).astype(int)
    chosen = rng.random((n_samples, _N_ANNOTATORS)).argsort(axis=1)[:, :n_ballots]
    samples, ballots, labels = np.indices((n_samples, n_ballots, len(_PREVALENCE))).reshape(3, -1)
    annotators = chosen[samples, ballots]
    votes = rng.random(len(samples)) < rates[truth[samples, labels], annotators]
    names = np.char.add("label", labels.astype(str))
    return pa.table({"id": samples, "annotator": annotators, "label": names, "vote": votes}), truth


def decisions(votes: pa.Table, folder: Path) -> tuple[list[np.ndarray], float]:
    """Decide each entry by majority, by any vote and by consensus, and time the reading.

    The ids have to count from 0.
    """
    ids, marks = votes["id"].to_numpy(), votes["vote"].to_numpy().astype(float)
    pq.write_table(votes, folder / "votes.parquet")
    samples = {"id": np.arange(ids.max() + 1), "x": np.arange(ids.max() + 1) + 0.5}
    start = time.process_time()
    data = read_dataset(samples, labels=folder / "votes.parquet", annotator="annotator")
    seconds = time.process_time() - start
    labels = pc.index_in(votes["label"], pa.array(data.label_names)).to_numpy()
    margin, n_present = np.zeros((2, *data.Y.shape))
    np.add.at(margin, (ids, labels), 2 * marks - 1)
    np.add.at(n_present, (ids, labels), marks)
    return [margin > 0, n_present > 0, data.Y == 1], seconds


def scores(found: list[np.ndarray], truth: np.ndarray) -> list[float]:
    return [f1_score(truth.ravel(), marks.ravel()) for marks in found]


def generated_rows(folder: Path) -> Iterator[list[str]]:
    sizes = [(crowd, n, 3, 5) for crowd in _CROWDS for n in (50, 2000)]
    for crowd, n_samples, n_ballots, n_seeds in [*sizes, ("Missing much", 40_000, 5, 1)]:
        results = []
        for seed in range(n_seeds):
            votes, truth = draw_votes(crowd, n_samples, n_ballots, seed)
            found, seconds = decisions(votes, folder)
            results.append([*scores(found, truth), seconds])
        yield _cells(f"{crowd}, {n_samples:,} samples", len(votes), *np.mean(results, axis=0))


def many_labels_cost(folder: Path) -> tuple[float, float]:
    """Give the seconds and megabytes to read 6,000 ballots by 5,000 annotators on 1,000 labels."""
    rng, ids = np.random.default_rng(0), np.arange(6000) % 2000
    labels = np.where(rng.random(len(ids)) < 0.7, ids % 1000, rng.integers(1000, size=len(ids)))
    names = np.char.add("tag", labels.astype(str))
    ballots = {"id": ids, "x": ids + 0.5, "annotator": np.arange(len(ids)) % 5000, "labels": names}
    pq.write_table(pa.table(ballots), folder / "ballots.parquet")
    start = time.process_time()
    read_dataset(folder / "ballots.parquet", annotator="annotator")
    seconds = time.process_time() - start
    tracemalloc.start()
    read_dataset(folder / "ballots.parquet", annotator="annotator")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def ebm_pico_row(data: Path, folder: Path) -> list[str]:
    votes, expert = pq.read_table(data / "votes.parquet"), pq.read_table(data / "expert.parquet")
    truth = np.array(["participants" in names for names in expert["labels"].to_pylist()])
    found, seconds = decisions(votes, folder)
    checked = [marks[expert["id"].to_numpy()] for marks in found]
    return _cells("EBM-PICO, `participants`", len(votes), *scores(checked, truth), seconds)


def with_scores(data: Path, folder: Path) -> float:
    """Score the consensus that a fit learns from, after the features have voted.

    `ebm_pico_row` has written the votes to `folder`.
    """
    ids, _, X = real_noise.pico_sentences(data.parents[1]).values()
    samples = {"id": ids, **{f"x{n}": column for n, column in enumerate(X.T)}}
    votes = read_dataset(samples, labels=folder / "votes.parquet", annotator="annotator")
    marks = correct_labels(votes, None, lambda part: part, 0, True)[0].Y[:, 0]
    expert = pq.read_table(data / "expert.parquet").to_pydict()
    truth = ["participants" in names for names in expert["labels"]]
    mark_of = dict(zip(ids, marks, strict=True))
    return float(f1_score(truth, [mark_of[number] == 1 for number in expert["id"]]))


def _cells(name: str, n_votes: int, *figures: float) -> list[str]:
    return [name, f"{n_votes:,}", *(f"{f1:.4f}" for f1 in figures[:-1]), f"{figures[-1]:.1f}"]


@click.command(help=__doc__)
@click.option("--data", type=Path, help="The folder with votes.parquet and expert.parquet.")
def main(data: Path | None) -> None:
    output.print_machine("numpy", "scipy")
    output.print_header(["Crowd", "Votes", "Majority", "Any vote", "Consensus", "Seconds"])
    with tempfile.TemporaryDirectory() as folder:
        for row in generated_rows(Path(folder)):
            output.print_row(row)
        if data:
            output.print_row(ebm_pico_row(data, Path(folder)))
        seconds, megabytes = many_labels_cost(Path(folder))
        print(
            f"\n5,000 annotators on 1,000 labels: {seconds:.1f} s and {megabytes:.0f} MB",
            flush=True,
        )
        if data:
            print(f"With the out-of-fold score: {with_scores(data, Path(folder)):.4f}")


if __name__ == "__main__":
    main()
