"""scikit-learn's own estimator checks.

Most of them pass one class per sample, which these estimators do not take, and would fail on that
before they checked anything. So they run on subclasses that make each class a label.
"""

import numpy as np
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from raymiml import IMIMLC, CoASL

EXPECTED_FAILURES = {
    "check_classifier_data_not_an_array": "X has to be iterable, since bags are no array",
    "check_classifier_multioutput": "it wants predict_proba as a list, and it is one (n, L) array",
    "check_classifiers_classes": "predict gives a column per label, and not class names",
    "check_classifiers_one_label": "predict gives (n, 1) for one label, and not (n,)",
    "check_classifiers_regression_target": "refused, but without the word 'continuous'",
    "check_classifiers_train": "predict gives a column per label, and not a class per sample",
    "check_complex_data": "refused, but not as 'Complex data not supported'",
    "check_decision_proba_consistency": "it wants one score for two classes, and each has its own",
    "check_dtype_object": "a value that is no number raises ValueError, and not TypeError",
    "check_estimator_sparse_array": "it wants predict to give (n,). test_contract checks sparse X",
    "check_estimator_sparse_matrix": "it wants predict to give (n,). test_contract checks sparse X",
    "check_estimators_empty_data_messages": "refused, but not as '0 feature(s)'",
    "check_fit2d_predict1d": "refused, but not with 'Reshape your data'",
    "check_n_features_in_after_fitting": "refused, but not as 'X has 1 features'",
    "check_requires_y_none": "refused, but not as 'requires y to be passed'",
    "check_supervised_y_2d": "an (n, 1) y is one label, so its values cannot be classes",
    "check_supervised_y_no_nan": "NaN in y is an entry that was not checked",
}


def as_labels(y):
    """A few classes become a label each. Anything else is left for the estimator to judge."""
    if y is None or (y := np.asarray(y)).ndim != 1 or len(classes := np.unique(y)) > 10:
        return y
    return y[:, None] == classes


class ClassesAsLabels:
    def fit(self, X, y=None):
        return super().fit(X, as_labels(y))

    def score(self, X, y=None):
        return super().score(X, as_labels(y))


class CheckedIMIMLC(ClassesAsLabels, IMIMLC):
    pass


class CheckedCoASL(ClassesAsLabels, CoASL):
    pass


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
@parametrize_with_checks(
    [
        CheckedIMIMLC(n_components=2),
        CheckedIMIMLC("paper"),
        CheckedCoASL(n_epochs=2, hidden_size=8),
    ],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_passes_scikit_learns_check(estimator, check):
    check(estimator)
