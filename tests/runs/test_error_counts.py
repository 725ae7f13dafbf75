"""An audit gives a range for the false and the missing labels, or says that it cannot tell."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.audit_ranges import NOISES, SIZES, trials
from raymiml import LabeledData
from raymiml.runs.auditing.findings import count_errors, describe_errors, format_range
from tests.helpers import cli, read_json, separable_bags, write_native


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("separation", [0, 1.5, 4])
def test_a_range_seldom_ends_below_the_truth(size, separation):
    for noise in NOISES:
        found = np.array([*trials(size, noise, separation, 100, np.random.default_rng(0))])
        assert ((found[..., 1] < found[..., 0]).mean(axis=0) <= 0.1).all(), noise


def test_a_good_model_on_much_data_gives_a_useful_range():
    found = np.array([*trials("5,000 samples", "both", 4, 20, np.random.default_rng(0))])
    assert (np.median(found[..., 1] / found[..., 0], axis=0) < 2.5).all()


def audited(data, tmp_path):
    path = write_native(tmp_path / "data.parquet", data)
    result = cli("audit", path, "-o", tmp_path / "run", "--ray=off", "--set=model.n_components=2")
    page = (tmp_path / "run/report.html").read_text()
    return result, read_json(tmp_path / "run/noise.json"), page


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
def test_five_roosters_marked_of_twenty_four_cannot_tell(tmp_path):
    rng, numbers = np.random.default_rng(0), np.arange(48)
    X = [rng.normal(size=(3, 4)) + 4 * (n < 24) for n in numbers]
    result, noise, page = audited(LabeledData(X, numbers[:, None] < 5, ["rooster"]), tmp_path)
    assert noise["rooster"]["max_missing"] is None
    assert result.stdout.count("cannot tell") == 2
    for text in (result.stderr, page):
        assert "The audit cannot tell how many more are missing." in text


def test_one_neglected_label_shows_among_clean_ones(tmp_path):
    data = separable_bags(300)
    n_missing = len(dropped := np.flatnonzero(data.Y[:, 0])[::2])
    data.Y[dropped, 0] = 0
    result, noise, page = audited(data, tmp_path)
    neglected, *clean = (row["max_missing"] for row in noise.values())
    assert neglected is None or neglected >= n_missing
    assert max(clean) < n_missing / 3
    assert f"0 to {clean[0]}" in result.stdout
    assert describe_errors(noise).partition(", not counting")[0] in page


def test_errors_that_an_expert_has_found_are_no_longer_counted():
    scores = np.arange(1000.0)[:, None]
    data = LabeledData(scores, (scores >= 600) & (scores % 4 > 0), ["owl"])
    trusted = np.where(scores >= 800, 1, np.nan)
    before, after = (
        count_errors(own, scores, 0 * scores)["owl"]["max_missing"]
        for own in (data, replace(data, trusted=trusted))
    )
    assert before >= 100
    assert after == before - 50


def test_the_counts_of_an_older_run_are_called_a_guess():
    assert format_range({"n_given": 9, "n_false": 2.2, "n_missing": 0.1}, "false") == "a guess of 2"
