from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.svm import SVC

from benchmarks.plain_svc import PlainIMIMLC
from raymiml import IMIMLC
from raymiml.core.executor import SerialExecutor
from raymiml.core.progress import Stage
from raymiml.imimlc import codebook, svm
from tests.helpers import separable_bags

SERIAL = SerialExecutor()


def fit(X, targets, executor=SERIAL, cost=2.0):
    problem = svm.SVMProblem(svm.rbf_kernel(X, X, 0.5), np.array(targets, dtype=np.int8), cost)
    return svm.KernelSVMs.of(X, 0.5, svm.fit_svms(problem, executor, Stage("test")))


@pytest.fixture
def X():
    return np.random.default_rng(0).normal(size=(30, 3))


@pytest.mark.parametrize("min_density", [0, 2])
def test_each_column_equals_an_ordinary_svc_on_its_rows(X, min_density, monkeypatch):
    monkeypatch.setattr(svm, "_MIN_DENSITY", min_density)
    targets = np.random.default_rng(1).choice([-1, 0, 1], (6, 30))
    for target, actual in zip(targets, fit(X, targets).margins(X + 0.1).T, strict=True):
        reference = SVC(C=2, gamma=0.5).fit(X[target != 0], target[target != 0])
        np.testing.assert_allclose(
            actual, reference.decision_function(X + 0.1), atol=2 * reference.tol
        )


def test_margins_solve_equations_4_to_7(X):
    """The dual problem, written as loops and handed to a general solver."""
    y = np.where(X[:, 0] + np.random.default_rng(2).normal(size=30) > 0, 1, -1)
    kernel = np.array([[np.exp(-0.5 * sum((a - b) ** 2)) for b in X] for a in X])
    alpha = minimize(
        lambda alpha: (alpha * y) @ kernel @ (alpha * y) / 2 - alpha.sum(),
        np.zeros(30),
        bounds=[(0, 2)] * 30,
        constraints={"type": "eq", "fun": lambda alpha: alpha @ y},
        tol=1e-10,
    ).x
    outputs = np.array([sum(alpha[i] * y[i] * kernel[i, j] for i in range(30)) for j in range(30)])
    free = (alpha > 1e-4) & (alpha < 2 - 1e-4)
    expected = outputs + (y - outputs)[free].mean()
    np.testing.assert_allclose(fit(X, [y]).margins(X)[:, 0], expected, atol=5e-3)


def test_identical_columns_are_fitted_once(X):
    first, second = np.random.default_rng(1).choice([-1, 1], (2, 30))
    sent = []

    def recording(function, shared, items):
        sent.extend(items)
        return SerialExecutor().map(function, shared, items)

    margins = fit(X, [first, second, first], SimpleNamespace(map=recording)).margins(X)
    assert sent == [[0, 1]]
    np.testing.assert_array_equal(margins[:, 0], margins[:, 2])
    assert not np.allclose(margins[:, 0], margins[:, 1])


def test_a_column_with_one_class_is_constant(X):
    margins = fit(X, [[1, 0] * 15, [-1] * 30, [0] * 30]).margins(X)
    np.testing.assert_array_equal(margins, np.tile([1, -1, -1], (30, 1)))


def test_with_the_bags_as_their_own_stand_ins_the_recipe_equals_a_loop_of_svcs(monkeypatch):
    monkeypatch.setattr(codebook.Codebook, "stand_ins", lambda self, bags, rng: [bags])
    monkeypatch.setattr(svm, "_JITTER", 1e-10)
    train, test = separable_bags(n_labels=5, width=2), separable_bags(n_labels=5, width=2, seed=1)
    ours = IMIMLC("paper", subset_size=3, n_subtasks=6, n_components=2, random_state=4).fit(train)
    reference = PlainIMIMLC(3, 6, 2, seed=4).fit(train.X, train.Y)
    np.testing.assert_allclose(
        ours.decision_function(test), reference.decision_function(test.X), atol=5e-3
    )
