"""Scores on public data, each with a floor a little below its figure in docs/benchmarks.md."""

import pytest

from benchmarks import coco_vectors, protocol
from raymiml import IMIMLC, CoASL, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")


@pytest.mark.parametrize(
    ("name", "recipe", "min_auc", "min_f1"),
    [
        ("msrc", "auto", 0.94, 0.81),
        ("letter_carroll", "auto", 0.92, 0.76),
        ("msrc", "paper", 0.8, 0.6),
    ],
)
def test_imimlc_keeps_its_scores_on_real_bags(real_data, name, recipe, min_auc, min_f1):
    train, test = protocol.fit_and_test(protocol.load(real_data / "bags", name), 0, 0.8)
    scores = evaluate(IMIMLC(recipe, random_state=0).fit(train), test)
    assert scores["auc_macro"] > min_auc
    assert scores["f1_micro"] > min_f1


def test_coasl_keeps_its_score_when_a_third_of_cocos_tags_are_false(real_data):
    """Without selection, the same peers reach 50.2."""
    train, test = coco_vectors.load(real_data / "vectors", "weak", 0.5, seed=0)
    model = CoASL(blend=False, random_state=0).fit(train)
    assert 100 * evaluate(model, test)["map"] > 51.7
    assert model.forget_rate_ == pytest.approx(1 / 3, abs=0.05)
