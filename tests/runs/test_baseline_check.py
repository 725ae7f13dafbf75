"""A run says so if its model is no better than the baseline, or its test part too small."""

import html
import json
import re
import shlex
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


def intervals_in(text):
    return [tuple(map(float, ends)) for ends in re.findall(r"([01]\.\d+) to ([01]\.\d+)", text)]


@pytest.mark.parametrize("has_test_file", [False, True])
def test_a_tiny_test_part_says_nothing_and_its_command_cross_validates(
    has_test_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    data = separable_bags(18)
    files = [write_native(tmp_path / "it's data.parquet", data[:15])]
    files += ["--test", write_native(tmp_path / "test.parquet", data[15:])] * has_test_file
    printed = cli("train", *files, "-o", "run", *FLAGS).stderr
    page = html.unescape((tmp_path / "run/report.html").read_text())
    for text in (printed, page):
        assert "With only 3 test bags, the scores cannot say how good the model is." in text
        assert all(low < high for low, high in intervals_in(text))
    command = printed.partition("To cross-validate:")[2].splitlines()[1]
    result = cli(*shlex.split(command)[1:])
    assert "imimlc, on 15 bags: Micro F1" in result.stderr
    assert "± 0.000" not in result.stdout
    found = intervals_in((tmp_path / "run-cv/report.html").read_text())
    assert len(found) > 9
    assert all(high - low > 0.1 for low, high in found)
    cli(*shlex.split(re.search("<pre>(.*)</pre>", page)[1])[1:-1], "from-the-page")


def test_only_scored_samples_are_counted(bag_file, tmp_path):
    labels = [["species0"], *[None] * 9]
    test = write_native(tmp_path / "test.parquet", separable_bags(10, seed=1), labels=labels)
    trained = cli("train", bag_file, "--test", test, "-o", tmp_path / "run", *FLAGS)
    assert "With only 1 test bag, the scores" in trained.stderr
    assert "Scored on 1 test bag, without 9" in (tmp_path / "run/report.html").read_text()
    assert "With only 1 bag, the scores" in cli("evaluate", tmp_path / "run", test).stderr


def test_three_groups_are_too_few_however_large(bag_file, tmp_path):
    groups = [f"night{n % 3}" for n in range(120)]
    test = write_native(tmp_path / "test.parquet", separable_bags(seed=1), group=groups)
    printed = cli("train", bag_file, "--test", test, "-o", tmp_path / "run", *FLAGS).stderr
    assert "With only 120 test bags in 3 groups" in printed


def test_an_empty_bag_is_counted_as_getting_no_class(tmp_path):
    data = separable_bags(60, n_labels=2)
    data = data[data.Y.sum(axis=1) == 1]
    path = write_native(tmp_path / "data.parquet", replace(data, X=[data.X[0][:0], *data.X[1:]]))
    for verb, *more in ["audit"], ["compare", "--set=split.n_folds=2", "--set=compare.n_repeats=1"]:
        cli(verb, path, "-o", tmp_path / verb, *FLAGS, "--set=model.exclusive=true", *more)
        [counts] = json.loads((tmp_path / verb / "confusion.json").read_text()).values()
        assert sum(row["(no class)"] for row in counts.values()) == 1


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
def test_the_report_names_a_label_that_cannot_meet_the_aim(tmp_path):
    data = separable_bags()
    data.Y[:, 0] = np.arange(120) < 4
    path = write_native(tmp_path / "data.parquet", data)
    cli("train", path, "-o", tmp_path / "run", *FLAGS, "--set", "model.threshold={recall: 0.9}")
    page = html.unescape((tmp_path / "run/report.html").read_text())
    assert re.search(r'cannot support a recall of 0.9[^<]*"species0"', page)
