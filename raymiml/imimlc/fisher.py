"""Stage 1 (section 3.1): embed a bag as the Fisher vector of its instances under a mixture."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from raymiml.core.executor import batch_slices
from raymiml.imimlc.codebook import GROUP_SIZE, round_to_standard_error
from raymiml.imimlc.ragged import Bags, bag_batches

VARIANCE_FLOOR = 1e-3
# A feature whose range is below this is constant: dividing by its deviation could overflow.
MIN_RANGE = 1e-100
# The instances that are taken at once, also of one large bag.
_MAX_ROWS = 4096


@dataclass(frozen=True)
class DiagonalGMM:
    """A diagonal Gaussian mixture over standardised instances.

    center, scale: (D,). weights: (G,). means, variances: (G, D).
    """

    center: np.ndarray
    scale: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def standardize(self, instances: np.ndarray) -> np.ndarray:
        return np.asarray((instances - self.center) / self.scale)


def fit_mixture(bags: Bags, n_components: int, seed: int) -> DiagonalGMM:
    """Standardise the bags' instances, and fit a diagonal Gaussian mixture to them by EM.

    A component of fewer than `GROUP_SIZE` distinct instances would give them away, so it is
    dropped, and EM goes on from the others. The mixture serves just as well when EM stops short of
    its tolerance, so that gives no warning.

    `VARIANCE_FLOOR`, in standardised units, is added to each variance. A component that sits on a
    repeated value would otherwise have almost none, and one new instance beside it would fill the
    whole Fisher vector.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    instances = np.concatenate(bags, dtype=np.float64)
    center, scale = instances.mean(axis=0), instances.std(axis=0)
    scale[np.ptp(instances, axis=0) < MIN_RANGE] = 1
    instances -= center
    instances /= scale
    n_components = _count_distinct(instances, limit=GROUP_SIZE * n_components) // GROUP_SIZE
    options = {"covariance_type": "diag", "reg_covar": VARIANCE_FLOOR, "random_state": seed}
    while n_components > 1:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = GaussianMixture(n_components, **options)
            component_of = fitted.fit_predict(instances)
        weights, means, variances = fitted.weights_, fitted.means_, fitted.covariances_
        members = (instances[component_of == component] for component in range(n_components))
        is_kept = np.array([_count_distinct(own, GROUP_SIZE) == GROUP_SIZE for own in members])
        if is_kept.all():
            errors = np.sqrt(variances / (len(instances) * weights[:, None]))
            means = round_to_standard_error(means, errors)
            return DiagonalGMM(center, scale, weights, means, variances)
        n_components = int(is_kept.sum())
        options |= {
            "weights_init": weights[is_kept] / weights[is_kept].sum(),
            "means_init": means[is_kept],
            "precisions_init": 1 / variances[is_kept],
        }
    variances = instances.var(axis=0, keepdims=True) + VARIANCE_FLOOR
    return DiagonalGMM(center, scale, np.ones(1), np.zeros_like(variances), variances)


def _count_distinct(instances: np.ndarray, limit: int) -> int:
    """Count the distinct instances, up to `limit`."""
    seen = set()
    for instance in instances:
        seen.add(instance.tobytes())
        if len(seen) == limit:
            break
    return len(seen)


def responsibilities(mixture: DiagonalGMM, instances: np.ndarray) -> np.ndarray:
    """Compute the (N, G) posterior of each component, for (N, D) standardised instances."""
    precisions = 1 / mixture.variances
    constant = (np.log(mixture.variances) + mixture.means**2 * precisions).sum(axis=1)
    distance = instances**2 @ precisions.T - 2 * instances @ (mixture.means * precisions).T
    return np.asarray(softmax(np.log(mixture.weights) - (distance + constant) / 2, axis=1))


def whitened_gradients(mixture: DiagonalGMM, bags: Bags) -> np.ndarray:
    """Compute each bag's whitened gradient of the log-likelihood, (n, G + 2GD): equation 1.

    The parameters are the weights' logits, then the means, then the standard deviations. The
    whitening is the diagonal closed form of the Fisher information (Sanchez et al. 2013).
    """
    sizes, n_features = np.array([len(bag) for bag in bags]), len(mixture.center)
    pieces = [(n, bag[s]) for n, bag in enumerate(bags) for s in batch_slices(len(bag), _MAX_ROWS)]
    sums = np.zeros((len(bags), len(mixture.weights), 1 + 2 * n_features))
    for batch in bag_batches([piece for _, piece in pieces], _MAX_ROWS):
        owners, parts = zip(*pieces[batch], strict=True)
        instances = mixture.standardize(np.concatenate(parts, dtype=np.float64))
        posterior, start = responsibilities(mixture, instances), 0
        moments = np.hstack([np.ones((len(instances), 1)), instances, instances**2])
        for owner, size in zip(owners, map(len, parts), strict=True):
            sums[owner] += posterior[start : start + size].T @ moments[start : start + size]
            start += size
    zeroth, first, second = np.split(sums, [1, 1 + n_features], axis=2)

    weights, means, variances = mixture.weights[:, None], mixture.means, mixture.variances
    d_weights = (zeroth - sizes[:, None, None] * weights) / np.sqrt(weights)
    d_means = (first - zeroth * means) / np.sqrt(weights * variances)
    centered = second - 2 * means * first + zeroth * (means**2 - variances)
    d_stds = centered / (np.sqrt(2 * weights) * variances)
    return np.hstack([part.reshape(len(bags), -1) for part in (d_weights, d_means, d_stds)])


def fisher_vectors(mixture: DiagonalGMM, bags: Bags) -> np.ndarray:
    """Compute the bags' Fisher vectors: equation 1, then a signed square root and unit length.

    A bag without instances is 0. The result is float32, which is how the model file stores it.
    """
    n_features = mixture.weights.size + 2 * mixture.means.size
    vectors = np.empty((len(bags), n_features), dtype=np.float32)
    for batch in batch_slices(len(bags), 128):
        raw = whitened_gradients(mixture, bags[batch])
        roots = np.copysign(np.sqrt(np.abs(raw)), raw)
        norms = np.linalg.norm(roots, axis=1, keepdims=True)
        vectors[batch] = roots / np.where(norms > 0, norms, 1)
    return vectors
