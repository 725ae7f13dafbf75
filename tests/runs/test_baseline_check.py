"""A model that is no better than the baseline says so in the terminal."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import cli, separable_bags, write_native

CAUTION = "By Macro AUC, the model is not clearly better than the baseline."
FLAGS = "--ray", "off", "--set", "model.recipe=paper"


@pytest.fixture
def shuffled(tmp_path):
    data = separable_bags(seed=1)
    Y = np.random.default_rng(0).permutation(data.Y)
    return write_native(tmp_path / "shuffled.parquet", replace(data, Y=Y))


@pytest.mark.parametrize("verb", [["train"], ["tune", "--set", "search.n_trials=2"]])
def test_a_run_prints_the_caution_of_its_report(verb, shuffled, tmp_path):
    result = cli(*verb, shuffled, "-o", tmp_path / "run", *FLAGS)
    assert f"{CAUTION} On 24 test bags it scores" in " ".join(result.stderr.split())
    assert CAUTION in (tmp_path / "run/report.html").read_text()


def test_evaluate_cautions_only_where_the_model_fails(bag_file, shuffled, tmp_path):
    run = tmp_path / "run"
    assert "not clearly" not in cli("train", bag_file, "-o", run, *FLAGS).stderr
    assert "not clearly" not in cli("evaluate", run, bag_file).stderr
    result = cli("evaluate", run, shuffled, "--json")
    assert CAUTION in result.stderr
    assert f"{json.loads(result.stdout)['auc_macro']:.3f}" in result.stderr
