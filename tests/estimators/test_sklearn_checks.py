"""scikit-learn's own estimator checks."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from raymiml import IMIMLC, CoASL

EXPECTED_FAILURES = {
    "check_complex_data": "refused, but not as 'Complex data not supported'",
    "check_dtype_object": "a value that is no number raises ValueError, and not TypeError",
    "check_estimators_empty_data_messages": "refused, but not as '0 feature(s)'",
    "check_n_features_in_after_fitting": "refused, but not as 'X has 1 features'",
    "check_requires_y_none": "refused, but not as 'requires y to be passed'",
}
# With `exclusive`, these pass.
FAILURES_OF_LABELS = dict.fromkeys(
    [
        "check_classifiers_classes",
        "check_classifiers_one_label",
        "check_classifiers_train",
        "check_decision_proba_consistency",
    ],
    "a flat y of 0 and 1, or of -1 and 1, is one label, whose results have the shape (n, 1)",
)


def expected_failures(estimator):
    if estimator.exclusive:
        return EXPECTED_FAILURES | {"check_classifier_multioutput": "several labels are refused"}
    multioutput = "classes_ has a pair per label, and a threshold need not be a probability of 0.5"
    return EXPECTED_FAILURES | FAILURES_OF_LABELS | {"check_classifier_multioutput": multioutput}


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
@parametrize_with_checks(
    [
        IMIMLC(n_components=2),
        IMIMLC("paper", exclusive=True),
        CoASL(n_epochs=2, hidden_size=8),
    ],
    expected_failed_checks=expected_failures,
)
def test_passes_scikit_learns_check(estimator, check):
    check(estimator)
