"""Choose the entries that are most worth a person's answer.

They are drawn at random by weight, and evenly over the labels. The top of any ranking would teach a
model about one kind of entry only.
"""

import numpy as np

# Most entries are nearly sure, and with a low power those would make up most of a draw.
_DOUBT_POWER = 8


def drawing_keys(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give keys whose falling order is a draw by weight, without replacement (the Gumbel trick)."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.nan_to_num(weights)) + rng.gumbel(size=weights.shape))


def in_turns(keys: np.ndarray, labels: np.ndarray, n_entries: int) -> np.ndarray:
    """List the places of each label's highest key, then of each one's second, and so on."""
    order = np.flatnonzero(np.isfinite(keys))
    order = order[np.lexsort((-keys[order], labels[order]))]
    turns = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return np.asarray(order[np.lexsort((-keys[order], turns))[:n_entries]])


def draw_entries(keys: np.ndarray, n_entries: int) -> list[tuple[int, int]]:
    """Take the sample and label of (n_samples, n_labels) keys `in_turns`."""
    rows, labels = np.nonzero(np.isfinite(keys))
    chosen = in_turns(keys[rows, labels], labels, n_entries)
    return list(zip(rows[chosen].tolist(), labels[chosen].tolist(), strict=True))


def given_label_weights(
    Y: np.ndarray, trusted: np.ndarray | None, corrected: np.ndarray | None
) -> np.ndarray:
    """Weigh the entries that have a given mark and no trusted one.

    Before any answer, nothing shows how the marks err, so a label's ones together weigh as much as
    its zeros. After that an entry weighs a power of p(1 - p), by its `corrected` probability.
    """
    weights = np.zeros(Y.shape)
    for is_mark in (Y == 0, Y == 1):
        weights += is_mark / np.maximum(is_mark.sum(axis=0), 1)
    if corrected is not None:
        doubts = np.nan_to_num(4.0 * corrected * (1 - corrected)).astype(float) ** _DOUBT_POWER
        doubts *= ~np.isnan(Y)
        weights = np.where(doubts.any(axis=0), doubts, weights)
    return weights if trusted is None else weights * np.isnan(trusted)


def new_sample_weights(probabilities: np.ndarray) -> np.ndarray:
    """Weigh the entries of samples without labels. Likely ones count most, unless they are sure.

    Most labels are rare, so a yes teaches far more than a no.
    """
    return np.asarray(probabilities**4 * (1 - probabilities))
