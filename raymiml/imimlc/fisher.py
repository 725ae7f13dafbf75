"""Stage 1: a bag becomes the Fisher vector of its instances under a Gaussian mixture."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from raymiml.core.executor import batch_slices
from raymiml.storage.model_file import Arrays

# In standardised units. A component that sits on a repeated value would otherwise have almost no
# variance, and one new instance beside it would fill the whole Fisher vector.
VARIANCE_FLOOR = 1e-3
# A feature that varies less than this is constant: dividing by its spread could overflow.
NO_SPREAD = 1e-100


@dataclass(frozen=True)
class Mixture:
    """A diagonal Gaussian mixture over standardised instances.

    center, scale: (D,). weights: (G,). means, variances: (G, D).
    """

    center: np.ndarray
    scale: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def to_arrays(self) -> Arrays:
        return {
            "center": self.center,
            "scale": self.scale,
            "weights": self.weights,
            "means": self.means,
            "variances": self.variances,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Mixture":
        return cls(
            arrays["center"],
            arrays["scale"],
            arrays["weights"],
            arrays["means"],
            arrays["variances"],
        )


def fit_mixture(bags: Sequence[np.ndarray], n_components: int, seed: int) -> Mixture:
    """It gets fewer components than asked for if there are fewer distinct instances."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    instances = np.concatenate(bags, dtype=np.float64)
    center, scale = instances.mean(axis=0), instances.std(axis=0)
    scale[np.ptp(instances, axis=0) < NO_SPREAD] = 1
    instances -= center
    instances /= scale
    n_components = _n_distinct(instances, most=n_components)
    if n_components == 1:
        variances = instances.var(axis=0, keepdims=True) + VARIANCE_FLOOR
        return Mixture(center, scale, np.ones(1), np.zeros_like(variances), variances)
    with warnings.catch_warnings():
        # The mixture is a vocabulary, and serves as well when EM stops short of its tolerance.
        warnings.simplefilter("ignore", ConvergenceWarning)
        fitted = GaussianMixture(
            n_components, covariance_type="diag", reg_covar=VARIANCE_FLOOR, random_state=seed
        ).fit(instances)
    return Mixture(center, scale, fitted.weights_, fitted.means_, fitted.covariances_)


def _n_distinct(instances: np.ndarray, most: int) -> int:
    seen = set()
    for instance in instances:
        seen.add(instance.tobytes())
        if len(seen) == most:
            break
    return len(seen)


def responsibilities(mixture: Mixture, instances: np.ndarray) -> np.ndarray:
    """(N, G) posterior of each component, for (N, D) standardised instances."""
    precisions = 1 / mixture.variances
    constant = (np.log(mixture.variances) + mixture.means**2 * precisions).sum(axis=1)
    distance = instances**2 @ precisions.T - 2 * instances @ (mixture.means * precisions).T
    return np.asarray(softmax(np.log(mixture.weights) - (distance + constant) / 2, axis=1))


def gradients(mixture: Mixture, bags: Sequence[np.ndarray]) -> np.ndarray:
    """Equation 1: each bag's whitened gradient of the log-likelihood, (n, G + 2GD).

    The parameters are the weights' logits, then the means, then the standard deviations. The
    whitening is the diagonal closed form of the Fisher information (Sanchez et al. 2013).
    """
    instances = (np.concatenate(bags, dtype=np.float64) - mixture.center) / mixture.scale
    posterior = responsibilities(mixture, instances)
    moments = np.hstack([np.ones((len(instances), 1)), instances, instances**2])
    sizes = np.array([len(bag) for bag in bags])
    ends = np.cumsum(sizes)
    sums = np.stack(
        [posterior[a:b].T @ moments[a:b] for a, b in zip(ends - sizes, ends, strict=True)]
    )
    zeroth, first, second = np.split(sums, [1, 1 + instances.shape[1]], axis=2)

    weights, means, variances = mixture.weights[:, None], mixture.means, mixture.variances
    by_weight = (zeroth - sizes[:, None, None] * weights) / np.sqrt(weights)
    by_mean = (first - zeroth * means) / np.sqrt(weights * variances)
    spread = second - 2 * means * first + zeroth * (means**2 - variances)
    by_deviation = spread / (np.sqrt(2 * weights) * variances)
    return np.hstack([part.reshape(len(bags), -1) for part in (by_weight, by_mean, by_deviation)])


def fisher_vectors(mixture: Mixture, bags: Sequence[np.ndarray]) -> np.ndarray:
    """Equation 1, then a signed square root and unit length. A bag without instances is 0.

    The result is float32, which is how the model file stores it.
    """
    width = mixture.weights.size + 2 * mixture.means.size
    vectors = np.empty((len(bags), width), dtype=np.float32)
    for block in batch_slices(len(bags), 128):
        raw = gradients(mixture, bags[block])
        rooted = np.copysign(np.sqrt(np.abs(raw)), raw)
        lengths = np.linalg.norm(rooted, axis=1, keepdims=True)
        vectors[block] = rooted / np.where(lengths > 0, lengths, 1)
    return vectors
