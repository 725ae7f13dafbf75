import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import norm

from raymiml.imimlc import fisher


@pytest.fixture
def bags():
    rng = np.random.default_rng(0)
    return [rng.normal(size=(rng.integers(1, 6), 3)) * [1, 10, 100] + 5 for _ in range(30)]


def test_gradients_are_the_whitened_numerical_gradient_of_the_log_likelihood(bags):
    mixture = fisher.fit_mixture(bags, 2, seed=0)
    weights, deviations = mixture.weights, np.sqrt(mixture.variances)
    theta = np.concatenate([np.log(weights), mixture.means.ravel(), deviations.ravel()])
    whitening = np.concatenate(
        [
            1 / np.sqrt(weights),
            (deviations / np.sqrt(weights)[:, None]).ravel(),
            (deviations / np.sqrt(2 * weights)[:, None]).ravel(),
        ]
    )

    def log_likelihood(theta, bag):
        x = (bag - mixture.center) / mixture.scale
        densities = norm.logpdf(x[:, None], theta[2:8].reshape(2, 3), theta[8:].reshape(2, 3))
        return logsumexp(densities.sum(axis=2) + np.log(softmax(theta[:2])), axis=1).sum()

    for bag, actual in zip(bags[:5], fisher.whitened_gradients(mixture, bags), strict=False):
        numerical = [
            (log_likelihood(theta + step, bag) - log_likelihood(theta - step, bag)) / 2e-6
            for step in np.eye(len(theta)) * 1e-6
        ]
        np.testing.assert_allclose(actual, whitening * numerical, atol=1e-6)


def test_vectors_equal_a_loop_over_instances_and_components(bags):
    mixture = fisher.fit_mixture(bags, 3, seed=0)
    w, mu, sigma = mixture.weights, mixture.means, np.sqrt(mixture.variances)
    for bag, actual in zip(bags, fisher.fisher_vectors(mixture, bags), strict=True):
        d_weights, d_means, d_stds = np.zeros(3), np.zeros((3, 3)), np.zeros((3, 3))
        for x in (bag - mixture.center) / mixture.scale:
            joint = [w[g] * norm.pdf(x, mu[g], sigma[g]).prod() for g in range(3)]
            for g in range(3):
                posterior, z = joint[g] / sum(joint), (x - mu[g]) / sigma[g]
                d_weights[g] += (posterior - w[g]) / np.sqrt(w[g])
                d_means[g] += posterior * z / np.sqrt(w[g])
                d_stds[g] += posterior * (z**2 - 1) / np.sqrt(2 * w[g])
        raw = np.concatenate([d_weights, d_means.ravel(), d_stds.ravel()])
        roots = np.sign(raw) * np.sqrt(np.abs(raw))
        np.testing.assert_allclose(actual, roots / np.linalg.norm(roots), atol=1e-6)


def test_a_bag_without_instances_is_zero_and_disturbs_no_other(bags):
    mixture = fisher.fit_mixture(bags, 2, seed=0)
    vectors = fisher.fisher_vectors(mixture, [bags[0], np.empty((0, 3)), bags[1]])
    assert not vectors[1].any()
    np.testing.assert_allclose(vectors[::2], fisher.fisher_vectors(mixture, bags[:2]))


def test_the_mixture_shrinks_to_a_third_of_the_distinct_instances():
    bags = [np.array([[0.0], [0], [1], [2]]), np.array([[20.0], [21], [22], [22]])]
    assert len(fisher.fit_mixture(bags, 16, seed=0).weights) == 2
