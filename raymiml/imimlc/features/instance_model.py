"""The instance model, which learns each instance's label from the bags' labels alone.

An instance is one of the labels or background, by a softmax. A bag has a label unless none of
its instances does: the noisy-OR.

The fits without each fold and the fit on all bags are one optimisation, of S sets of weights. They
share each product with the features, and the loss is a sum over batches of bags, a task each.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from raymiml.core.executor import Executor, single_threaded
from raymiml.core.progress import Stage
from raymiml.imimlc.features.scalers import Scaler
from raymiml.imimlc.ragged import RaggedBags
from raymiml.imimlc.svm import nystroem_basis, rbf_kernel, rbf_kernel_float32, sq_norms

MAX_ITER = 20
_CURVATURE = 0.02
_MAX_PROBABILITY = 1 - 1e-6
_MAX_LOGIT = 40
_INSTANCES_PER_TASK = 6144
_N_PRECONDITIONING_INSTANCES = 4000


@dataclass(frozen=True)
class NystroemMap:
    """Maps instances to features whose dot products approximate an RBF kernel.

    landmarks: (M, D), scaled. basis: (M, R), which turns similarities to the landmarks into those
    features.
    """

    scaler: Scaler
    landmarks: np.ndarray
    gamma: float
    basis: np.ndarray

    @cached_property
    def _in_float64(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The landmarks, their squared norms and the basis, which every prediction needs so."""
        landmarks = self.landmarks.astype(np.float64)
        return landmarks, sq_norms(landmarks), self.basis.astype(np.float64)

    def features(self, similarities: np.ndarray) -> np.ndarray:
        """Turn (n, M) similarities into (n, R) Nystroem features, in the same precision."""
        is_wide = similarities.dtype == np.float64
        return np.asarray(similarities @ (self._in_float64[2] if is_wide else self.basis))

    def similarities(self, bags: RaggedBags, dtype: Any = np.float64) -> RaggedBags:
        """Replace each instance by its M kernel values against the landmarks."""
        return self.scaled_similarities(bags.with_values(self.scaler(bags.values)), dtype)

    def scaled_similarities(self, bags: RaggedBags, dtype: Any) -> RaggedBags:
        """Compute `similarities` for instances that have been scaled already."""
        if dtype != np.float64:
            return bags.with_values(rbf_kernel_float32(bags.values, self.landmarks, self.gamma))
        landmarks, norms, _ = self._in_float64
        return bags.with_values(rbf_kernel(bags.values, landmarks, self.gamma, norms))


def fit_nystroem(
    scaler: Scaler, scaled: np.ndarray, landmarks: np.ndarray, gamma_scale: float
) -> NystroemMap:
    """Build a map for some `scaled` instances, on landmarks that are scaled too.

    Gamma is `gamma_scale` over twice the scaled instances' total variance.
    """
    landmarks = landmarks.astype(np.float32)
    gamma = gamma_scale / (2 * (float(scaled.var(axis=0).sum()) or 1))
    basis = nystroem_basis(rbf_kernel(landmarks, landmarks, gamma))
    return NystroemMap(scaler, landmarks, gamma, basis)


@dataclass(frozen=True)
class InstanceModel:
    """A softmax classifier of instances, on their similarities to a Nystroem map's landmarks.

    weights: (M + 1, K) for its K labels, with the bias last.
    """

    nystroem: NystroemMap
    weights: np.ndarray

    def probabilities(self, similarities: RaggedBags) -> RaggedBags:
        """Compute each instance's K probabilities from `nystroem.similarities`, in their type."""
        weights = self.weights.astype(similarities.values.dtype, copy=False)
        logits = weights[:-1].T @ similarities.values.T + weights[-1][:, None]
        logits -= np.maximum(logits.max(axis=0) - _MAX_LOGIT, 0)
        return similarities.with_values(_softmax_with_background(logits).T)


def _softmax_with_background(logits: np.ndarray) -> np.ndarray:
    """Turn (..., K, N) logits into probabilities in place, beside a background whose logit is 0."""
    odds = np.exp(logits.clip(-_MAX_LOGIT, _MAX_LOGIT, out=logits), out=logits)
    odds *= 1 / (1 + odds.sum(axis=-2, keepdims=True))
    return np.asarray(np.minimum(odds, _MAX_PROBABILITY, out=odds))


def log_absent(probabilities: RaggedBags) -> np.ndarray:
    """Compute the (n, K) log-probability that no instance of a bag has the label."""
    return probabilities.with_values(np.log1p(-probabilities.values)).reduce(np.add)


def bag_logits(logs: np.ndarray) -> np.ndarray:
    """Turn `log_absent` into the noisy-OR's bag logits."""
    logs = logs.astype(np.float64) - 1e-9
    return np.asarray(np.log(-np.expm1(logs)) - logs)


class TrainingBatch(NamedTuple):
    """Some bags as the loss takes them.

    features: (N, R + 1), of which the last is constant. sizes: (n,).
    targets: (S, K, n) of +1, -1, and 0 for an entry that is unchecked or held out.
    """

    features: np.ndarray
    sizes: np.ndarray
    targets: np.ndarray


def loss_and_gradient(weights: np.ndarray, batch: TrainingBatch) -> tuple[float, np.ndarray]:
    """Compute a batch's negative log-likelihood, and its gradient by the (S, K, R + 1) weights."""
    features, sizes, targets = batch
    flat = weights.reshape(-1, weights.shape[2])
    p = _softmax_with_background((flat @ features.T).reshape(*weights.shape[:2], -1))
    work = np.negative(p)
    logs = np.add.reduceat(np.log1p(work), np.cumsum(sizes) - sizes, axis=2) - 1e-9
    is_present, is_absent = targets == 1, targets == -1
    of_present = logs[is_present].astype(np.float64)
    loss = -np.log(-np.expm1(of_present)).sum() - (logs * is_absent).sum(dtype=np.float64)
    d_bags = is_absent.astype(p.dtype)
    d_bags[is_present] = -1 / np.expm1(np.minimum(-of_present, _MAX_LOGIT))
    work += 1
    d_logits = np.divide(p, work, out=work)
    d_logits *= np.repeat(d_bags, sizes, axis=2)
    d_logits -= np.multiply(p, d_logits.sum(axis=1, keepdims=True), out=p)
    return float(loss), (d_logits.reshape(len(flat), -1) @ features).reshape(weights.shape)


def _precondition(
    nystroem: NystroemMap, instances: np.ndarray, l2: float
) -> tuple[np.ndarray, np.ndarray]:
    """Find coordinates in which the loss is about equally curved, so that L-BFGS is quick.

    Returns the (M + 1, R + 1) matrix that maps similarities and a 1 to them, and each one's weight
    in the L2 term. `_CURVATURE` is about p(1 - p) for a typical entry. Like the sample that is
    taken here, it changes only how fast the optimum is reached.
    """
    sample = instances[:: -(-len(instances) // _N_PRECONDITIONING_INSTANCES)]
    similarities = nystroem.similarities(RaggedBags.of([sample]), np.float32).values
    center = similarities.mean(axis=0)
    features = (similarities - center) @ nystroem.basis
    eigenvalues, axes = np.linalg.eigh((features.T @ features).astype(np.float64))
    curvature = _CURVATURE * np.maximum(eigenvalues, 0) * len(instances) / len(sample) + l2
    W, constant = nystroem.basis @ axes / np.sqrt(curvature), (_CURVATURE * len(instances)) ** -0.5
    matrix = np.block([[W, np.zeros((len(W), 1))], [-center @ W, constant]])
    return matrix, np.append(l2 / curvature, 0)


def fit_instance_models(
    nystroem: NystroemMap,
    l2: float,
    bags: RaggedBags,
    targets: np.ndarray,
    executor: Executor,
    progress: Stage,
) -> list[InstanceModel]:
    """Fit a model to each of the S sets of `targets`, which are as in `TrainingBatch`."""
    matrix, penalties = _precondition(nystroem, bags.values, l2)
    parts = [(part, targets[..., rows].copy()) for rows, part in bags.batches(_INSTANCES_PER_TASK)]
    matrix32 = matrix.astype(np.float32)

    def prepare(part: tuple[RaggedBags, np.ndarray]) -> TrainingBatch:
        features = nystroem.similarities(part[0], np.float32).values @ matrix32[:-1] + matrix32[-1]
        return TrainingBatch(features, part[0].sizes, part[1])

    batches = executor.map_to_handles(single_threaded, prepare, parts)
    start = np.zeros((*targets.shape[:2], len(penalties)))
    n_instances = np.maximum(targets.any(axis=1) @ bags.sizes, 1)[:, None]
    start[..., -1] = np.log(((targets == 1).sum(axis=2) + 0.5) / n_instances) / matrix[-1, -1]

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(start.shape)
        gradient, rounded = penalties * weights, weights.astype(np.float32)
        loss = float(gradient.ravel() @ flat) / 2
        results = executor.map(
            single_threaded, lambda batch: loss_and_gradient(rounded, batch.get()), batches
        )
        for batch_loss, batch_gradient in results:
            loss += batch_loss
            gradient += batch_gradient
        return loss, gradient.ravel()

    n_done, options = progress.done + MAX_ITER, {"maxiter": MAX_ITER, "ftol": 1e-5}
    solver = {"method": "L-BFGS-B", "jac": True, "options": options}
    fitted = minimize(objective, start.ravel(), callback=lambda _: progress.advance(), **solver)
    progress.advance(n_done - progress.done)
    return [InstanceModel(nystroem, matrix @ own.T) for own in fitted.x.reshape(start.shape)]
