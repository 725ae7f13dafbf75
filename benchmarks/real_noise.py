"""Data sets whose training labels have real or systematic errors, with their true labels."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
import scipy.io

from benchmarks import coco_vectors, sentences
from raymiml import LabeledData

_N_PICO_DOCUMENTS = 730


class NoisySplit(NamedTuple):
    """Training data with its given labels, its true ones where known, and true test data.

    The samples are in random order, and those with true labels come first.
    """

    train: LabeledData
    true_Y: np.ndarray
    test: LabeledData

    def trusted(self, n_rows: int) -> np.ndarray:
        """Give the true labels of the first rows, and NaN for the rest."""
        return np.where(np.arange(len(self.train))[:, None] < n_rows, self.true_Y, np.nan)


def _split(X: np.ndarray, given: np.ndarray, true: np.ndarray, seed: int) -> NoisySplit:
    train, test = np.split(np.random.default_rng(seed).permutation(len(X)), [round(0.8 * len(X))])
    return NoisySplit(
        LabeledData(X[train], given[train]), true[train], LabeledData(X[test], true[test])
    )


def _as_matrix(lists: list[list[str]], names: list[str]) -> np.ndarray:
    return np.array([[name in row for name in names] for row in lists], dtype=float)


def mirflickr(folder: Path, seed: int) -> NoisySplit:
    """Flickr users' tags, and the checked labels."""
    content = scipy.io.loadmat(folder / "vectors/mirflickr.mat")
    return _split(content["data"], content["partial_labels"].T, content["target"].T, seed)


def crowdtruth(folder: Path, seed: int) -> NoisySplit:
    """Relations from a knowledge base, and the crowd's majority as the truth."""
    table = pq.read_table(folder / "text/crowdtruth/sentences.parquet").to_pydict()
    names = sorted({name for row in table["distant"] + table["crowd"] for name in row})
    given, true = (_as_matrix(table[column], names) for column in ("distant", "crowd"))
    return _split(sentences.embed(table["text"]), given, true, seed)


@cache
def pico_sentences(folder: Path) -> dict[str, Any]:
    """Embed the sentences that experts have labelled, and those of some other documents."""
    table = pq.read_table(folder / "text/ebm_pico/sentences.parquet").to_pandas()
    others = table["doc"][table["split"] == "train"].unique()
    drawn = np.random.default_rng(0).permutation(others)[:_N_PICO_DOCUMENTS]
    table = table[(table["split"] == "test") | table["doc"].isin(drawn)]
    X = sentences.embed(table["text"].tolist())
    return {"ids": table["id"].to_numpy(), "documents": table["doc"].to_numpy(str), "X": X}


def ebm_pico(folder: Path, seed: int, n_expert_sentences: int = 300) -> NoisySplit:
    """The crowd's majority, and the experts' labels.

    Whole documents with `n_expert_sentences` join the training data. The experts' others are test.
    """
    ids, documents, X = pico_sentences(folder).values()
    votes = pq.read_table(folder / "text/ebm_pico/aggregate_votes.parquet").to_pandas()
    majority = votes[votes["annotator"] == "mv"].pivot(index="id", columns="label", values="vote")
    given, names = majority.reindex(ids).to_numpy(float), list(majority.columns)
    expert = pq.read_table(folder / "text/ebm_pico/expert.parquet").to_pandas().set_index("id")
    is_expert, true = np.isin(ids, expert.index), np.full(given.shape, np.nan)
    true[is_expert] = _as_matrix(expert["labels"][ids[is_expert]].tolist(), names)
    order = np.random.default_rng(seed).permutation(np.unique(documents[is_expert]))
    rows = np.concatenate([np.flatnonzero(documents == document) for document in order])
    checked = rows[:n_expert_sentences]
    test = rows[~np.isin(documents[rows], documents[checked])]
    train = np.append(checked, np.flatnonzero(~is_expert))
    data = LabeledData(X[train], given[train], names, groups=documents[train])
    return NoisySplit(data, true[train], LabeledData(X[test], true[test], names))


def keep_one_label(Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Keep one of each sample's labels, at random."""
    return Y * (np.arange(Y.shape[1]) == (Y * rng.random(Y.shape)).argmax(axis=1)[:, None])


def move_to_look_alike(Y: np.ndarray, X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Move 40% of the labels, each to the label whose samples have the most similar mean."""
    means = Y.T @ (X - X.mean(axis=0))
    means /= np.linalg.norm(means, axis=1, keepdims=True) + 1e-9
    nearest = (means @ means.T - 2 * np.eye(len(means))).argmax(axis=1)
    rows, labels = np.nonzero((Y == 1) & (rng.random(Y.shape) < 0.4))
    noisy = Y.copy()
    noisy[rows, labels] = 0
    noisy[rows, nearest[labels]] = 1
    return noisy


def coco(errors: str, folder: Path, seed: int) -> NoisySplit:
    """Frozen features of MS-COCO pictures, with the named errors in the training file."""
    rate = {"weak 0.5": 0.5, "weak 1": 1}.get(errors, 0)
    train, test = coco_vectors.load(folder / "vectors", "weak", rate, seed)
    true_Y, rng = train.origin.clean_Y, np.random.default_rng([seed, 2])
    if errors == "one label kept":
        train = replace(train, Y=keep_one_label(true_Y, rng))
    elif errors == "look-alike errors":
        train = replace(train, Y=move_to_look_alike(true_Y, train.X, rng))
    order = rng.permutation(len(train))
    return NoisySplit(train[order], true_Y[order], test)


SETS: dict[str, Callable[[Path, int], NoisySplit]] = {
    "MIRFLICKR": mirflickr,
    "CrowdTruth": crowdtruth,
    "EBM-PICO": ebm_pico,
    **{
        f"COCO, {errors}": partial(coco, errors)
        for errors in ("one label kept", "look-alike errors", "weak 0.5", "weak 1", "clean")
    },
}
