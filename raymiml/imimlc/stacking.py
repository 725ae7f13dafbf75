"""Stage 3 of `recipe="auto"`: from out-of-fold evidence to calibrated logits.

One logistic model, pooled over the labels, weighs the evidence. Then each label's threshold SVM
sees the pooled probabilities of all labels beside that label's own evidence, and corrects the
pooled logit: by more, the more bags it had to learn from.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from raymiml.core.executor import Executor, single_threaded
from raymiml.core.progress import stage
from raymiml.imimlc import linear
from raymiml.imimlc.nystroem import nystrom_basis
from raymiml.imimlc.svm import (
    Duals,
    KernelSVMs,
    SVMProblem,
    closeness,
    fit_columns,
    rbf_kernel,
    signed_targets,
)
from raymiml.labels import calibration
from raymiml.storage.model_file import Arrays

_WIDTH = 2
_OWN_EVIDENCE = 0.1
# A label's SVM gets half its say with this many bags of the rarer class, and none below the least.
_HALF_SAY, _MIN_BAGS = 5, 3


@dataclass(frozen=True)
class MetaClassifier:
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

    def to_arrays(self) -> Arrays:
        return {
            "center": self.center,
            "scale": self.scale,
            "prior": self.prior,
            "first": self.first,
            "second": self.second,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "MetaClassifier":
        return cls(
            arrays["center"], arrays["scale"], arrays["prior"], arrays["first"], arrays["second"]
        )


def _linear(features: np.ndarray, line: np.ndarray) -> np.ndarray:
    return np.asarray(features @ line[:-1] + line[-1])


def _in_context(features: np.ndarray, prior: np.ndarray, first: np.ndarray) -> np.ndarray:
    """With the label's frequency, and the chance that the bag has no other label."""
    surprise = np.logaddexp(0, _linear(features, first))
    alone = np.exp(surprise - surprise.sum(axis=1, keepdims=True))
    return np.dstack([features, np.broadcast_to(prior, alone.shape), 4 * alone])


def fit_meta_classifier(evidence: np.ndarray, Y: np.ndarray) -> MetaClassifier:
    center, scale = evidence.mean(axis=(0, 1)), evidence.std(axis=(0, 1)) + 1e-6
    prior = np.log(((Y == 1).sum(axis=0) + 0.5) / ((Y == 0).sum(axis=0) + 0.5))
    features = (evidence - center) / scale
    first = calibration.fit_logistic(features, Y)
    second = calibration.fit_logistic(_in_context(features, prior, first), Y)
    return MetaClassifier(center, scale, prior, first, second)


class _Lessons(NamedTuple):
    """`pooled` is the kernel of the pooled probabilities, or Nystrom features for it."""

    pooled: np.ndarray
    features: np.ndarray
    targets: np.ndarray
    folds: np.ndarray
    cost: float


class _Fit(NamedTuple):
    """One label's SVM on all bags, and the margins of ones that did not see each bag's fold."""

    coefficients: np.ndarray
    own_weights: np.ndarray
    intercept: float
    margins: np.ndarray


def _fit_label(lessons: _Lessons, label: int) -> _Fit:
    own = lessons.features[:, label]
    kernel = own @ (own.T * (_OWN_EVIDENCE / own.shape[1]))
    kernel += lessons.pooled
    target, margins = lessons.targets[label], np.zeros(len(own))
    for fold in np.unique(lessons.folds[lessons.folds >= 0]):
        held = lessons.folds == fold
        [svm] = fit_columns(SVMProblem(kernel, (target * ~held)[None], lessons.cost), [0])
        margins[held] = (svm.coefficients @ kernel[svm.support])[held] + svm.intercept
    [svm] = fit_columns(SVMProblem(kernel, target[None], lessons.cost), [0])
    coefficients = np.bincount(svm.support, svm.coefficients, len(own))
    return _Fit(
        coefficients, coefficients @ own * _OWN_EVIDENCE / own.shape[1], svm.intercept, margins
    )


def _fit_label_linearly(shared: tuple[_Lessons, np.ndarray], label: int) -> _Fit:
    lessons, basis = shared
    own = lessons.features[:, label]
    scale, rank = np.sqrt(_OWN_EVIDENCE / own.shape[1]), basis.shape[1]
    X = np.hstack([lessons.pooled, scale * own], dtype=np.float32)
    problem = linear.LinearProblem(X, lessons.targets[[label]], lessons.folds, lessons.cost)
    weights, margins = linear.squared_hinge(problem)
    return _Fit(basis @ weights[:rank], scale * weights[rank:-1], weights[-1], margins)


@dataclass(frozen=True)
class ThresholdSVMs:
    """The threshold SVMs: RBF `machines` on the probabilities, plus a line in own evidence.

    say: (L,) each SVM's weight. line: its margin as a logit. mix: the last logistic model.
    """

    machines: KernelSVMs
    own_weights: np.ndarray
    say: np.ndarray
    line: np.ndarray
    mix: np.ndarray

    def __call__(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        margins = self.machines.margins(expit(logits))
        margins += np.einsum("nlf,lf->nl", features, self.own_weights)
        return _linear(_opinions(logits, margins, self.say, self.line), self.mix)

    def to_arrays(self) -> Arrays:
        return self.machines.to_arrays() | {
            "own_weights": self.own_weights,
            "say": self.say,
            "line": self.line,
            "mix": self.mix,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "ThresholdSVMs":
        return cls(
            KernelSVMs.from_arrays(arrays),
            arrays["own_weights"],
            arrays["say"],
            arrays["line"],
            arrays["mix"],
        )


def _opinions(
    logits: np.ndarray, margins: np.ndarray, say: np.ndarray, line: np.ndarray
) -> np.ndarray:
    return np.dstack([logits, say * (line[0] * margins + line[1] - logits)])


def fit_threshold_svms(
    logits: np.ndarray,
    features: np.ndarray,
    Y: np.ndarray,
    folds: np.ndarray,
    cost: float,
    executor: Executor,
    landmarks: np.ndarray | None = None,
) -> tuple[ThresholdSVMs, np.ndarray]:
    """The corrector, and its out-of-fold logits for the training bags.

    landmarks: the rows through which the large-data path sees the kernel.
    """
    n_rarer = np.minimum((Y == 1).sum(axis=0), (Y == 0).sum(axis=0))
    say = np.where(n_rarer >= _MIN_BAGS, n_rarer / (n_rarer + _HALF_SAY), 0)
    labels = np.flatnonzero(say).tolist()
    chances = expit(logits).astype(np.float32)
    support = chances if landmarks is None else chances[landmarks]
    margins, own = np.zeros(Y.shape), np.zeros(features.shape[1:])
    coefficients, intercepts = np.zeros((Y.shape[1], len(support))), np.zeros(Y.shape[1])
    with stage("Threshold SVMs", total=len(labels)) as progress:
        near = closeness(support, support)
        gamma = _WIDTH / max(-float(near.mean()), 1e-6)
        lessons = _Lessons(np.exp(gamma * near), features, signed_targets(Y), folds, cost)
        if landmarks is None:
            fits = executor.map(_fit_label, lessons, labels)
        else:
            basis = nystrom_basis(lessons.pooled)
            lessons = lessons._replace(pooled=rbf_kernel(chances, support, gamma) @ basis)
            fits = executor.map(single_threaded, (_fit_label_linearly, (lessons, basis)), labels)
        for label, fit in zip(labels, progress.track(fits), strict=True):
            coefficients[label], own[label], intercepts[label], margins[:, label] = fit
    line = np.array(
        calibration.fit_platt(margins[:, labels], Y[:, labels]) if labels else (1.0, 0.0)
    )
    opinions = _opinions(logits, margins, say, line)
    mix = calibration.fit_logistic(opinions, Y, start=[1, 0, 0])
    duals = Duals(sparse.csr_array(coefficients), intercepts, np.arange(Y.shape[1]))
    corrector = ThresholdSVMs(KernelSVMs.of(support, gamma, duals), own, say, line, mix)
    return corrector, _linear(opinions, mix)
