"""Stage 2's error-correcting code (section 3.2): encoding, each column's targets, and decoding.

`subtasks` is (d, k) label indices. Column `s * k + j` is +1 for label `subtasks[s, j]`, -1 for
the other labels of that subtask, and 0 for the rest.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse


def feasible_size(n_labels: int, subset_size: int, n_subtasks: int) -> tuple[int, int]:
    """Return the nearest k and d for which d distinct subsets exist and can cover every label."""
    k = min(subset_size, n_labels)
    return k, max(math.ceil(n_labels / k), min(n_subtasks, math.comb(n_labels, k)))


def draw_subtasks(n_labels: int, k: int, d: int, rng: np.random.Generator) -> np.ndarray:
    """Draw d distinct random subsets of k labels.

    The paper draws all of them freely, which can leave a label out and make equation 3 read 0/0.
    Here the first ones are cut from a shuffle of all labels.
    """
    cover = np.resize(rng.permutation(n_labels), (math.ceil(n_labels / k), k))
    drawn = dict.fromkeys(tuple(sorted(subset)) for subset in cover)
    while len(drawn) < d:
        drawn[tuple(sorted(rng.choice(n_labels, k, replace=False)))] = None
    return np.array(list(drawn), dtype=np.int64)


def code_matrix(subtasks: np.ndarray, n_labels: int) -> sparse.csr_array:
    """Build the code matrix, the transpose of the paper's Z: (L, kd), a codeword per row."""
    d, k = subtasks.shape
    values = np.tile(2 * np.eye(k).ravel() - 1, d)
    rows = np.repeat(subtasks, k, axis=0).ravel()
    columns = np.repeat(np.arange(d * k), k)
    return sparse.csr_array((values, (rows, columns)), shape=(n_labels, d * k))


class Decoder(NamedTuple):
    """The code matrix, and its places that are +1. Building them takes longer than one bag does."""

    code: sparse.csr_array
    is_positive: sparse.csr_array

    @classmethod
    def of(cls, subtasks: np.ndarray, n_labels: int) -> "Decoder":
        return cls(code := code_matrix(subtasks, n_labels), code > 0)

    def mean_margins(self, margins: np.ndarray) -> np.ndarray:
        """Average (n, kd) margins over the columns in which each label is +1."""
        return np.asarray((self.is_positive @ margins.T).T / np.diff(self.is_positive.indptr))


def column_targets(Y: np.ndarray, subtasks: np.ndarray) -> np.ndarray:
    """Mark each column's positive bags +1, its negative bags -1 and the rest 0: (kd, n) int8.

    A negative is known to lack the column's +1 label, and has one of its -1 labels. Beyond the
    paper, it may also have no label at all, since such a bag would otherwise train nothing.
    """
    present, absent = (Y == 1).T[subtasks], (Y == 0).T[subtasks]
    is_eligible = present.any(axis=1, keepdims=True) | ~(Y == 1).any(axis=1)
    return (present.astype(np.int8) - (absent & is_eligible)).reshape(subtasks.size, len(Y))


def soft_labels(margins: np.ndarray, code: sparse.csr_array) -> np.ndarray:
    """Decode the base classifiers' (n, kd) margins into (n, L) soft labels: equations 2 and 3.

    With m non-zero positions in a codeword, its product with a bag's signs is m - 2 D_V, where
    D_V is the valid Hamming distance of equation 2. Equation 3 is t = D_V / m, and the soft label
    1 - t is therefore 1/2 + product / 2m.
    """
    signs = np.where(margins >= 0, 1.0, -1.0)
    return np.asarray(0.5 + (code @ signs.T).T / (2 * np.diff(code.indptr)))
