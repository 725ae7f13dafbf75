"""Nystrom features: an instance described by its likeness to some training instances."""

from dataclasses import dataclass

import numpy as np

from raymiml.core.executor import batch_slices
from raymiml.imimlc.ragged import RaggedBags
from raymiml.imimlc.scalers import View, fit_view
from raymiml.imimlc.svm import rbf_kernel
from raymiml.storage.model_file import Arrays, add_prefix, strip_prefix

_MIN_EIGENVALUE = 1e-4
_TRIAL_LANDMARKS = 300
_TRIAL_WIDTHS = (1, 3)
_TRIAL_RIDGE = 0.3


@dataclass(frozen=True)
class Lens:
    """landmarks: (M, D) in the view. basis: (M, R), after which dot products are the kernel."""

    view: View
    landmarks: np.ndarray
    gamma: np.ndarray
    basis: np.ndarray

    def likeness(self, instances: np.ndarray) -> np.ndarray:
        """(N, M) float32."""
        found = np.empty((len(instances), len(self.landmarks)), dtype=np.float32)
        landmarks = self.landmarks.astype(np.float64)
        for block in batch_slices(len(instances), 512):
            kernel = rbf_kernel(self.view(instances[block]), landmarks, float(self.gamma))
            # Tiny values would be denormal in float32, which slows every product with them.
            np.multiply(kernel, kernel > 1e-12, out=found[block])
        return found

    def to_arrays(self) -> Arrays:
        own = {"landmarks": self.landmarks, "gamma": self.gamma, "basis": self.basis}
        return own | add_prefix("view", self.view.to_arrays())

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Lens":
        view = View.from_arrays(strip_prefix("view", arrays))
        return cls(view, arrays["landmarks"], arrays["gamma"], arrays["basis"])


def fit_lens(view: View, sample: np.ndarray, n_landmarks: int, width: float) -> Lens:
    """`sample` is instances in random order. Gamma is `width` over twice their total variance."""
    seen = view(sample)
    landmarks = seen[:n_landmarks].astype(np.float32)
    gamma = width / (2 * (float(seen.var(axis=0).sum()) or 1))
    basis = nystrom_basis(rbf_kernel(landmarks, landmarks, gamma))
    return Lens(view, landmarks, np.array(gamma), basis)


def nystrom_basis(kernel: np.ndarray) -> np.ndarray:
    """(M, R) from the landmarks' own kernel."""
    values, vectors = np.linalg.eigh(kernel)
    kept = values > _MIN_EIGENVALUE
    return np.asarray(vectors[:, kept] / np.sqrt(values[kept]), dtype=np.float32)


@dataclass(frozen=True)
class Audition:
    """Some training bags, on which views are compared."""

    sample: np.ndarray
    bags: RaggedBags
    Y: np.ndarray
    folds: np.ndarray


def audition(trial: Audition, name: str) -> tuple[float, View | None]:
    """The view, and the out-of-fold squared error of ridge regression on bag means through it."""
    view = fit_view(name, trial.sample)
    if view is None:
        return np.inf, None
    checked = ~np.isnan(trial.Y)
    share = (trial.Y == 1).sum(axis=0) / np.maximum(checked.sum(axis=0), 1)
    targets = np.where(checked, trial.Y - share, 0)
    errors = []
    for width in _TRIAL_WIDTHS:
        lens = fit_lens(view, trial.sample, _TRIAL_LANDMARKS, width)
        means = trial.bags.holding(lens.likeness(trial.bags.values)).means() @ lens.basis
        means -= means.mean(axis=0)
        means /= np.sqrt(means.var(axis=0).sum()) or 1
        errors.append(_ridge_error(means, targets, checked, trial.folds))
    return min(errors), view


def _ridge_error(
    X: np.ndarray, targets: np.ndarray, checked: np.ndarray, folds: np.ndarray
) -> float:
    gram, moments = X.T @ X + _TRIAL_RIDGE * np.eye(X.shape[1]), X.T @ targets
    error = 0.0
    for fold in np.unique(folds):
        held = folds == fold
        own = X[held]
        weights = np.linalg.solve(gram - own.T @ own, moments - own.T @ targets[held])
        error += float(((own @ weights - targets[held]) ** 2)[checked[held]].sum())
    return error
