"""Stage 3 of `recipe="auto"`: from out-of-fold evidence to calibrated logits.

One logistic model, pooled over the labels, weighs the evidence. Then each label's threshold SVM
sees the pooled probabilities of all labels beside that label's own evidence, and corrects the
pooled logit: by more, the more bags it had to learn from.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from raymiml import calibration
from raymiml.imimlc.svm import Problem, Solution, closeness, fit_column, rbf_kernel, sparse_rows
from raymiml.mapping import TaskMap
from raymiml.progress import stage

_WIDTH = 2
_OWN_EVIDENCE = 0.1
# A label's SVM gets half its say with this many bags of the rarer class, and none below the least.
_HALF_SAY, _LEAST_BAGS = 5, 3


@dataclass(frozen=True)
class Pooled:
    """Each of `first` and `second` is a logistic model's weights, with its bias last."""

    center: np.ndarray
    scale: np.ndarray
    prior: np.ndarray
    first: np.ndarray
    second: np.ndarray

    def __call__(self, evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(n, L) logits, and the (n, L, F) standardised features behind them."""
        features = _in_context((evidence - self.center) / self.scale, self.prior, self.first)
        return _linear(features, self.second), features


def _linear(features: np.ndarray, line: np.ndarray) -> np.ndarray:
    return np.asarray(features @ line[:-1] + line[-1])


def _in_context(features: np.ndarray, prior: np.ndarray, first: np.ndarray) -> np.ndarray:
    """With the label's frequency, and the chance that the bag has no other label."""
    surprise = np.logaddexp(0, _linear(features, first))
    alone = np.exp(surprise - surprise.sum(axis=1, keepdims=True))
    return np.dstack([features, np.broadcast_to(prior, alone.shape), 4 * alone])


def fit_pooled(evidence: np.ndarray, Y: np.ndarray) -> Pooled:
    center, scale = evidence.mean(axis=(0, 1)), evidence.std(axis=(0, 1)) + 1e-6
    prior = np.log(((Y == 1).sum(axis=0) + 0.5) / ((Y == 0).sum(axis=0) + 0.5))
    features = (evidence - center) / scale
    first = calibration.logistic(features, Y)
    second = calibration.logistic(_in_context(features, prior, first), Y)
    return Pooled(center, scale, prior, first, second)


class _Lessons(NamedTuple):
    kernel: np.ndarray
    features: np.ndarray
    targets: np.ndarray
    folds: np.ndarray
    cost: float


def _fit_label(lessons: _Lessons, label: int) -> tuple[Solution, np.ndarray]:
    """The SVM on all bags, and the margins of ones that did not see each bag's fold."""
    own = lessons.features[:, label]
    kernel = own @ own.T
    kernel *= _OWN_EVIDENCE / own.shape[1]
    kernel += lessons.kernel
    target, margins = lessons.targets[label], np.zeros(len(own))
    for fold in np.unique(lessons.folds[lessons.folds >= 0]):
        held = lessons.folds == fold
        svm = fit_column(Problem(kernel, (target * ~held)[None], lessons.cost), 0)
        margins[held] = kernel[np.ix_(held, svm.support)] @ svm.coefficients + svm.intercept
    return fit_column(Problem(kernel, target[None], lessons.cost), 0), margins


@dataclass(frozen=True)
class Corrector:
    """The threshold SVMs, as an RBF part over `support` and a linear part over own evidence.

    say: (L,) each SVM's weight. line: its margin as a logit. mix: the last logistic model.
    """

    support: np.ndarray
    gamma: np.ndarray
    coefficients: np.ndarray
    own_weights: np.ndarray
    intercepts: np.ndarray
    say: np.ndarray
    line: np.ndarray
    mix: np.ndarray

    def __call__(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        margins = rbf_kernel(expit(logits), self.support, float(self.gamma)) @ self.coefficients.T
        margins += np.einsum("nlf,lf->nl", features, self.own_weights) + self.intercepts
        return _linear(_opinions(logits, margins, self.say, self.line), self.mix)


def _opinions(
    logits: np.ndarray, margins: np.ndarray, say: np.ndarray, line: np.ndarray
) -> np.ndarray:
    return np.dstack([logits, say * (line[0] * margins + line[1] - logits)])


def fit_corrector(
    logits: np.ndarray,
    features: np.ndarray,
    Y: np.ndarray,
    folds: np.ndarray,
    cost: float,
    task_map: TaskMap,
) -> tuple[Corrector, np.ndarray]:
    """The corrector, and its out-of-fold logits for the training bags."""
    n_rarer = np.minimum((Y == 1).sum(axis=0), (Y == 0).sum(axis=0))
    say = np.where(n_rarer >= _LEAST_BAGS, n_rarer / (n_rarer + _HALF_SAY), 0)
    labels = np.flatnonzero(say).tolist()
    support = expit(logits).astype(np.float32)
    margins = np.zeros(Y.shape)
    solutions = [Solution(np.empty(0, int), np.empty(0), 0.0)] * Y.shape[1]
    with stage("Threshold SVMs", total=len(labels)) as progress:
        near = closeness(support, support)
        gamma = _WIDTH / max(-float(near.mean()), 1e-6)
        targets = (Y == 1).T.astype(np.int8) - (Y == 0).T
        lessons = _Lessons(np.exp(gamma * near), features, targets, folds, cost)
        fits = progress.counted(task_map(_fit_label, lessons, labels))
        for label, fit in zip(labels, fits, strict=True):
            solutions[label], margins[:, label] = fit
    coefficients = sparse_rows(solutions, len(Y)).toarray()
    own = np.einsum("ln,nlf->lf", coefficients, features) * _OWN_EVIDENCE / features.shape[2]
    line = np.array(calibration.platt(margins[:, labels], Y[:, labels]) if labels else (1.0, 0.0))
    opinions = _opinions(logits, margins, say, line)
    mix = calibration.logistic(opinions, Y, start=[1, 0, 0])
    intercepts = np.array([solution.intercept for solution in solutions])
    corrector = Corrector(support, np.array(gamma), coefficients, own, intercepts, say, line, mix)
    return corrector, _linear(opinions, mix)
