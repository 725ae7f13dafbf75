"""Stage 3 of `recipe="auto"`: turn out-of-fold meta-features into calibrated logits.

The meta-classifier, one logistic model for all labels, weighs the meta-features. Then each label's
threshold SVM sees the probabilities of all labels beside that label's own meta-features, and
corrects the label's logit: by more, the more bags it had to learn from.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from raymiml.core.executor import Executor, single_threaded
from raymiml.core.progress import stage
from raymiml.data.targets import Targets
from raymiml.imimlc import svm
from raymiml.imimlc.least_squares import fit_squared_hinge
from raymiml.imimlc.sampling import MIN_BAGS_FOR_THRESHOLD_SVM
from raymiml.imimlc.svm import KernelSVMs, SVMProblem, fit_columns, nystroem_basis, rbf_kernel
from raymiml.labels.calibration import fit_logistic, fit_platt, label_log_odds

_GAMMA_SCALE = 2
_LINEAR_KERNEL_WEIGHT = 0.1
_N_BAGS_AT_HALF_WEIGHT = 5

# One label's dual coefficients, linear weights and intercept, and its out-of-fold margins.
_Solution = tuple[np.ndarray, np.ndarray, float, np.ndarray]


@dataclass(frozen=True)
class MetaClassifier:
    """A logistic regression on the base learners' scores, whose weights all labels share.

    It makes two passes: the first estimates the probabilities from which `_add_context` derives a
    feature for the second. Each pass's weights end in its bias. prior: (L,) the labels' log-odds.
    """

    center: np.ndarray
    scale: np.ndarray
    prior: np.ndarray
    first_pass: np.ndarray
    second_pass: np.ndarray

    def __call__(self, meta_features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute (n, L) logits, and the (n, L, F) standardised features behind them."""
        X = _add_context((meta_features - self.center) / self.scale, self.prior, self.first_pass)
        return _affine(X, self.second_pass), X


def _affine(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Apply a linear model whose weights end in the bias."""
    return np.asarray(features @ weights[:-1] + weights[-1])


def _add_context(features: np.ndarray, prior: np.ndarray, first_pass: np.ndarray) -> np.ndarray:
    """Append the label's prior log-odds, and the probability that the bag has no other label."""
    neg_log_absent = np.logaddexp(0, _affine(features, first_pass))
    p_no_other = np.exp(neg_log_absent - neg_log_absent.sum(axis=1, keepdims=True))
    return np.dstack([features, np.broadcast_to(prior, p_no_other.shape), 4 * p_no_other])


def fit_meta_classifier(meta_features: np.ndarray, Y: np.ndarray) -> MetaClassifier:
    """Fit both passes on (n, L, F) out-of-fold meta-features. `Y` may hold probabilities."""
    center, scale = meta_features.mean(axis=(0, 1)), meta_features.std(axis=(0, 1)) + 1e-6
    prior = label_log_odds(Y)
    features = (meta_features - center) / scale
    first_pass = fit_logistic(features, Y)
    second_pass = fit_logistic(_add_context(features, prior, first_pass), Y)
    return MetaClassifier(center, scale, prior, first_pass, second_pass)


class _ThresholdSVMProblem(NamedTuple):
    """The training inputs of all labels' threshold SVMs.

    rbf: the RBF kernel of the meta-classifier's probabilities, or Nystroem features for it.
    features: (n, L, F) each label's own. folds: (n,), where fold -1 is never held out.
    """

    rbf: np.ndarray
    features: np.ndarray
    targets: np.ndarray
    folds: np.ndarray
    cost: float

    def fit_label(self, label: int) -> _Solution:
        """Fit a threshold SVM (equations 4 to 6) on the RBF kernel plus a linear kernel."""
        X, target, folds = self.features[:, label], self.targets[label], self.folds
        kernel, margins = X @ (X.T * (_LINEAR_KERNEL_WEIGHT / X.shape[1])), np.zeros(len(X))
        kernel += self.rbf
        for held_out in (folds == fold for fold in np.unique(folds[folds >= 0])):
            [fit] = fit_columns(SVMProblem(kernel, (target * ~held_out)[None], self.cost), [0])
            products = fit.coefficients @ kernel[fit.support_indices]
            margins[held_out] = products[held_out] + fit.intercept
        [fit] = fit_columns(SVMProblem(kernel, target[None], self.cost), [0])
        dual_coef = np.bincount(fit.support_indices, fit.coefficients, len(X))
        return dual_coef, dual_coef @ X * _LINEAR_KERNEL_WEIGHT / X.shape[1], fit.intercept, margins

    def fit_label_low_rank(self, basis: np.ndarray, label: int) -> _Solution:
        """Fit a threshold SVM with a squared hinge loss, on Nystroem features."""
        scale, rank = np.sqrt(_LINEAR_KERNEL_WEIGHT / self.features.shape[2]), basis.shape[1]
        X = np.hstack([self.rbf, scale * self.features[:, label]], dtype=np.float32)
        weights, margins = fit_squared_hinge(X, self.targets[label], self.folds, self.cost)
        return basis @ weights[:rank], scale * weights[rank:-1], weights[-1], margins


@dataclass(frozen=True)
class ThresholdSVMs:
    """An SVM per label that corrects the meta-classifier's logit.

    A margin is that of `svms` on all labels' probabilities, plus the (L, F) `linear_weights` on
    the label's own features.

    shrinkage: (L,) the factor from 0 to 1 on each label's correction.
    platt: the slope and the offset that make a margin a logit.
    output_weights: the last logistic model, on the logit and its correction.
    """

    svms: KernelSVMs
    linear_weights: np.ndarray
    shrinkage: np.ndarray
    platt: np.ndarray
    output_weights: np.ndarray

    def __call__(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Compute corrected (n, L) logits from the meta-classifier's two outputs."""
        margins = self.svms.margins(expit(logits))
        margins += np.einsum("nlf,lf->nl", features, self.linear_weights)
        inputs = _stack_corrections(logits, margins, self.shrinkage, self.platt)
        return _affine(inputs, self.output_weights)


def _stack_corrections(
    logits: np.ndarray, margins: np.ndarray, shrinkage: np.ndarray, platt: np.ndarray
) -> np.ndarray:
    """Pair each logit with the shrunken difference of its SVM's logit from it: (n, L, 2)."""
    return np.dstack([logits, shrinkage * (platt[0] * margins + platt[1] - logits)])


def fit_threshold_svms(
    logits: np.ndarray,
    features: np.ndarray,
    entries: Targets,
    folds: np.ndarray,
    cost: float,
    executor: Executor,
    landmarks: np.ndarray | None = None,
) -> tuple[ThresholdSVMs, np.ndarray]:
    """Fit the threshold SVMs, and return them with the training bags' out-of-fold logits.

    These are equations 4 to 7, with the meta-classifier's probabilities in place of the soft
    labels. A label's correction counts half with `_N_BAGS_AT_HALF_WEIGHT` bags of its rarer class,
    and not at all with fewer than `MIN_BAGS_FOR_THRESHOLD_SVM`.

    landmarks: the rows on which the large-data path builds Nystroem features.
    """
    Y, truth = entries.sure_marks, entries.probabilities
    n_rarer = np.minimum((Y == 1).sum(axis=0), (Y == 0).sum(axis=0))
    shrinkage = n_rarer / (n_rarer + _N_BAGS_AT_HALF_WEIGHT)
    shrinkage[n_rarer < MIN_BAGS_FOR_THRESHOLD_SVM] = 0
    labels = np.flatnonzero(shrinkage).tolist()
    proba = expit(logits).astype(np.float32)
    support = proba if landmarks is None else proba[landmarks]
    margins, linear_weights = np.zeros(Y.shape), np.zeros(features.shape[1:])
    dual_coef, intercepts = np.zeros((Y.shape[1], len(support))), np.zeros(Y.shape[1])
    with stage("Threshold SVMs", total=len(labels)) as progress:
        neg_sq, targets = svm.neg_sq_distances(support, support), svm.signed_targets(Y)
        gamma = _GAMMA_SCALE / max(-float(neg_sq.mean()), 1e-6)
        problem = _ThresholdSVMProblem(np.exp(gamma * neg_sq), features, targets, folds, cost)
        if landmarks is None:
            fits = executor.map(_ThresholdSVMProblem.fit_label, problem, labels)
        else:
            basis = nystroem_basis(problem.rbf)
            problem = problem._replace(rbf=rbf_kernel(proba, support, gamma) @ basis)
            fits = executor.map(single_threaded, partial(problem.fit_label_low_rank, basis), labels)
        for label, fit in zip(labels, progress.track(fits), strict=True):
            dual_coef[label], linear_weights[label], intercepts[label], margins[:, label] = fit
    platt = np.array(fit_platt(margins[:, labels], truth[:, labels]) if labels else (1.0, 0.0))
    inputs = _stack_corrections(logits, margins, shrinkage, platt)
    output_weights = fit_logistic(inputs, truth, start=[1, 0, 0])
    svms = KernelSVMs.of(support, gamma, svm.DualCoefficients.of(dual_coef, intercepts))
    fitted = ThresholdSVMs(svms, linear_weights, shrinkage, platt, output_weights)
    return fitted, _affine(inputs, output_weights)
