"""Where to cut held-out scores, for the aim that a user has.

`truth` is (n, L): the chance that each entry is really present, or NaN if it was not checked.
"""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

Target = dict[Literal["precision", "recall"], Annotated[float, Field(gt=0, le=1)]]
Objective = (
    Literal["f1_micro", "f1_macro", "hamming"]
    | Annotated[Target, Field(min_length=1, max_length=1)]
)

_HALF_WEIGHT = 10
_MACRO_CANDIDATES = 200


class _Curve(NamedTuple):
    """At each possible cut, from above all scores to below them: what it would claim and hit."""

    cuts: np.ndarray
    n_claimed: np.ndarray
    n_hits: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, truth: np.ndarray) -> "_Curve":
        checked = ~np.isnan(truth)
        order = np.argsort(-scores[checked], kind="stable")
        ranked = scores[checked][order].astype(np.float64)
        edges = np.concatenate([ranked[:1] + 1, ranked, ranked[-1:] - 1]) if len(order) else [1, -1]
        gaps = np.flatnonzero(np.diff(edges) < 0)
        hits = np.concatenate([[0], np.cumsum(truth[checked][order], dtype=np.float64)])
        return cls((np.take(edges, gaps) + np.take(edges, gaps + 1)) / 2, gaps, hits[gaps])

    @property
    def n_present(self) -> float:
        return float(self.n_hits[-1])

    @property
    def f1(self) -> np.ndarray:
        return np.asarray(2 * self.n_hits / np.maximum(self.n_claimed + self.n_present, 1e-9))

    def cut_for(self, aim: Objective) -> float:
        if aim == "hamming":
            place = np.argmin(self.n_claimed - 2 * self.n_hits)
        elif isinstance(aim, str):
            place = np.argmax(self.f1)
        elif "recall" in aim:
            place = np.argmax(self.n_hits >= aim["recall"] * self.n_present - 1e-9)
        else:
            is_precise = self.n_hits >= aim["precision"] * self.n_claimed - 1e-9
            place = np.argmax(np.where(is_precise, self.n_hits, -1))
        return float(self.cuts[place])


def tune_thresholds(scores: np.ndarray, truth: np.ndarray, aim: Objective) -> np.ndarray:
    """(L,). Micro F1 and Hamming loss have one best cut for calibrated scores. For the other aims
    each label has its own, shrunk toward the pooled one."""
    curve = _Curve.of(scores, truth)
    if curve.n_present == 0:
        return np.zeros(scores.shape[1])
    pooled = curve.cut_for(aim)
    if aim in ("f1_micro", "hamming"):
        return np.full(scores.shape[1], pooled)
    curves = [_Curve.of(*column) for column in zip(scores.T, truth.T, strict=True)]
    if aim == "f1_macro":
        pooled = _best_for_all(curves, curve)
    own = np.array([label.cut_for(aim) for label in curves])
    n_present = np.array([label.n_present for label in curves])
    return np.asarray(pooled + (own - pooled) * n_present / (n_present + _HALF_WEIGHT))


def _best_for_all(curves: list[_Curve], pooled: _Curve) -> float:
    """The one cut with the best macro F1."""
    places = np.geomspace(1, len(pooled.cuts), _MACRO_CANDIDATES).astype(int) - 1
    candidates = pooled.cuts[np.unique(places)]
    total = sum(np.interp(-candidates, -curve.cuts, curve.f1) for curve in curves)
    return float(candidates[np.argmax(total)])
