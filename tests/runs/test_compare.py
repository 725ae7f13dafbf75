import csv
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from raymiml import run
from raymiml.evaluation.metrics import METRICS
from raymiml.imimlc import sampling
from raymiml.runs import cross_validation
from raymiml.runs.comparison.results import ComparisonResults
from tests.helpers import (
    TINY,
    cli,
    read_json,
    refused,
    separable_bags,
    separable_vectors,
    write_native,
    write_pictures,
)


def comparison(folder):
    with (folder / "comparison.csv").open(newline="") as file:
        return {(row["model"], row["metric"]): row for row in csv.DictReader(file)}


def models(folder):
    return list(dict.fromkeys(model for model, _ in comparison(folder)))


def quick(data, **sections):
    compare = {"rivals": ["frequency", "mean_svm"], "n_repeats": 3} | sections.pop("compare", {})
    job = {"ray": "off", "data": {"train": data}, "model": {"recipe": "paper", "n_components": 2}}
    return job | {"compare": compare} | sections


def test_bags_meet_their_baselines_and_the_summary_follows_from_the_splits(bag_file, tmp_path):
    out = tmp_path / "run"
    printed = cli("compare", bag_file, "-o", out, "--set", "compare.n_repeats=3").stdout
    assert models(out) == ["imimlc", "frequency", "mean_svm", "mimlsvm", "mimlnn", "imimlc_paper"]
    f1 = np.reshape(pq.read_table(out / "scores.parquet")["f1_micro"], (6, 3))
    row = comparison(out)["frequency", "f1_micro"]
    expected = f1[1].mean(), f1[1].std(ddof=1), (f1[1] - f1[0]).mean()
    assert [float(row[key]) for key in ("mean", "deviation", "difference")] == pytest.approx(
        expected
    )
    assert row["verdict"] == comparison(out)["frequency", "hamming_loss"]["verdict"] == "worse"
    assert f"{expected[0]:.3f} ± {expected[1]:.3f} <" in printed
    assert read_json(out / "metrics.json")["test"]["f1_micro"] == pytest.approx(f1[0].mean())
    again = cli("compare", "--job", out / "job.yaml", "-o", out, "--resume")
    assert "already finished" in again.stderr
    assert again.stdout == printed


def test_an_interval_leaves_out_zero_just_if_the_verdict_is_clear():
    rng, verdicts = np.random.default_rng(0), set()
    for _ in range(200):
        scores = 0.5 + rng.normal(size=(5, 1)) * 0.02 + rng.normal(size=(5, 6)) * 0.01
        records = {str(n): [dict.fromkeys(METRICS, v) for v in own] for n, own in enumerate(scores)}
        for row in ComparisonResults(records, 100, 0.25).rows_for("map")[1:]:
            assert (row.difference_low <= 0 <= row.difference_high) == (row.verdict == "unclear")
            verdicts.add(row.verdict)
    assert verdicts == {"better", "worse", "unclear"}


@pytest.mark.parametrize("recipe", ["paper", "auto"])
def test_the_first_split_is_that_of_train(recipe, tmp_path):
    data = separable_bags()
    data.Y[::5] = 1 - data.Y[::5]
    file = write_native(tmp_path / "bags.parquet", data)
    job = quick(file, model={"recipe": recipe, "n_components": 2}, compare={"n_repeats": 1})
    run(job, tmp_path / "compare")
    alone = run(job | {"task": "train"}, tmp_path / "train")["test"]
    first = pq.read_table(tmp_path / "compare/scores.parquet").to_pylist()[0]
    assert {name: first[name] for name in alone} == alone


def test_folds_test_each_group_once_and_nothing_leaks(tmp_path):
    """Each bag has random labels and comes three times, so only a leak can beat chance."""
    data, rng = separable_bags(n_bags=50), np.random.default_rng(0)
    copies = replace(data, Y=rng.random(data.Y.shape) < 0.5)[np.repeat(range(50), 3)]
    file = write_native(
        tmp_path / "d.parquet", copies, group=copies.ids, id=list(map(str, range(150)))
    )
    compare = {"n_repeats": 1, "rivals": ["mean_svm", "imimlc_paper"]}
    run(quick(file, model={}, split={"n_folds": 4}, compare=compare), tmp_path / "run")
    parts = np.array(pq.read_table(tmp_path / "run/split.parquet").drop_columns("id").columns).T
    assert parts.shape == (150, 4)
    assert ((parts == "test").sum(axis=1) == 1).all()
    assert (parts.reshape(50, 3, 4) == parts[::3, None]).all()
    for model in ("imimlc", "mean_svm", "imimlc_paper"):
        assert float(comparison(tmp_path / "run")[model, "auc_macro"]["mean"]) < 0.7
    # Inner folds that cut the groups would show a perfect model, and make it sure of its guesses.
    files = (tmp_path / "run/ray").glob("model0-*")
    logits = np.concatenate([cross_validation.read_predictions(f).logits for f in files])
    assert np.median(abs(logits)) < 1


@pytest.mark.parametrize("sizes", [(45, 35, 22, 12, 6), (70, 50)])
def test_few_groups_are_each_tested_once_however_many_repeats_are_asked(sizes, tmp_path):
    sites = np.repeat([f"site{n}" for n in range(len(sizes))], sizes).tolist()
    file = write_native(tmp_path / "d.parquet", separable_bags(), group=sites)
    run(quick(file), tmp_path / "run")
    parts = np.array(pq.read_table(tmp_path / "run/split.parquet").drop_columns("id").columns)
    assert sorted((parts == "test").sum(axis=1)) == sorted(sizes)


def test_a_variant_may_aim_its_threshold_elsewhere(bag_file, tmp_path):
    job = quick(bag_file, compare={"models": {"keen": {"threshold": {"recall": 0.9}}}})
    job["model"]["threshold"] = {"precision": 0.99}
    run(job, tmp_path / "run")
    assert float(comparison(tmp_path / "run")["keen", "f1_micro"]["difference"]) > 0.05


def test_a_test_file_serves_every_split_and_is_bootstrapped(bag_file, tmp_path):
    test = write_native(tmp_path / "test.parquet", separable_bags(n_bags=30, seed=1))
    job = quick(bag_file, compare={"models": {"twin": {}}})
    run(job | {"data": {"train": bag_file, "test": test}}, tmp_path / "run")
    rows = comparison(tmp_path / "run")
    assert [rows[m, "f1_micro"]["verdict"] for m in ("frequency", "twin")] == ["worse", "unclear"]
    printed = cli("compare", "--job", tmp_path / "run/job.yaml", "-o", tmp_path / "run", "--resume")
    assert " <" in next(line for line in printed.stdout.splitlines() if "frequency" in line)
    assert read_json(tmp_path / "run/labels.json")["test"]["species0"]["support"] == 3 * sum(
        separable_bags(n_bags=30, seed=1).Y[:, 0]
    )


def test_noise_reaches_the_models_and_not_the_test_labels(bag_file, tmp_path):
    for name, rate in (("clean", 0), ("noisy", 0.9)):
        run(quick(bag_file, noise={"kind": "wrong", "rate": rate}), tmp_path / name)
    clean, noisy = (read_json(tmp_path / n / "labels.json")["test"] for n in ("clean", "noisy"))
    assert [row["support"] for row in clean.values()] == [row["support"] for row in noisy.values()]
    assert noisy["species0"]["f1"] < 0.6 < clean["species0"]["f1"]


def test_vectors_and_pictures_meet_the_networks_and_variants_inherit(tmp_path):
    vectors = write_native(tmp_path / "v.parquet", separable_vectors())
    variants = {"twin": {}, "no margin": {"m": 0}}
    job = {"ray": "off", "compare": {"n_repeats": 2, "models": variants}}
    model = {"n_epochs": 2, "selection": "none"}
    run(job | {"data": {"train": vectors}, "model": model}, tmp_path / "v")
    assert models(tmp_path / "v") == ["coasl", *variants, "frequency", "bce", "coasl_paper"]
    assert comparison(tmp_path / "v")["twin", "map"]["difference"] == "0.0"
    assert comparison(tmp_path / "v")["no margin", "auc_micro"]["difference"] != "0.0"
    job = {"ray": "off", "compare": {"n_repeats": 1}, "model": TINY}
    run(job | {"data": {"train": write_pictures(tmp_path / "pictures")}}, tmp_path / "p")
    assert models(tmp_path / "p") == ["coasl", "frequency", "bce", "asl", "coasl_paper"]
    assert read_json(tmp_path / "p/run.json")["settings"]["model.freeze_backbone"]


def test_a_resumed_comparison_fits_only_what_is_missing(bag_file, tmp_path, monkeypatch):
    calls, fit = [], cross_validation._fit_and_predict

    def failing_once(*arguments):
        calls.append(arguments)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return fit(*arguments)

    run(quick(bag_file), tmp_path / "whole")
    monkeypatch.setattr(cross_validation, "_fit_and_predict", failing_once)
    with pytest.raises(KeyboardInterrupt):
        run(quick(bag_file), tmp_path / "run")
    run(quick(bag_file), tmp_path / "run", resume=True)
    assert len(calls) == 3 * 3 + 1
    assert comparison(tmp_path / "run") == comparison(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("compare.rivals=[mimlsmv]", 'Did you mean "mimlsvm"'),
        ("compare.rivals=[]", "nothing to compare"),
        ("compare.models.wide.k=0", "compare.models.wide: model.subset_size is"),
        ("compare.models.asl.k=2", "a name that is taken"),
        ("split.test=0", "needs test samples"),
    ],
)
def test_a_bad_comparison_is_refused_before_anything_is_written(
    bag_file, tmp_path, change, message
):
    assert message in refused("compare", bag_file, "-o", tmp_path / "run", "--set", change)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("task", ["compare", "audit"])
def test_a_held_out_file_without_groups_leaves_the_inner_folds_theirs(task, tmp_path, monkeypatch):
    sites = [f"site{number % 12}" for number in range(60)]
    files = {
        "train": write_native(tmp_path / "train.parquet", separable_bags(60), site=sites),
        "test": write_native(tmp_path / "test.parquet", separable_bags(20, seed=1)),
    }
    n_cut, assign_folds = [], sampling.assign_folds

    def counting_cut_sites(data, *arguments):
        data, folds, *rest = assign_folds(data, *arguments)
        own = [sites[int(name) - 1] for name in data.ids]
        n_cut.append(len(set(zip(own, folds, strict=True))) - len(set(own)))
        return data, folds, *rest

    monkeypatch.setattr(sampling, "assign_folds", counting_cut_sites)
    job = quick(None, task=task, model={}, compare={"n_repeats": 1})
    run(job | {"data": files | {"group": "site"}}, tmp_path / "run")
    assert set(n_cut) == {0}
