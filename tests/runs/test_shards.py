"""Every verb and both methods on samples that stay on storage."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from raymiml import IMIMLC, CoASL, evaluate, read_dataset, run
from raymiml.coasl import inputs as coasl_inputs
from raymiml.coasl import stored_loader
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.data import passes
from raymiml.data.dataset import is_on_storage
from raymiml.data.readers import bag_list
from raymiml.data.readers.stored_files import SampleFile
from raymiml.evaluation import splits
from raymiml.imimlc import sampling
from tests.helpers import (
    cli,
    cut_into_shards,
    instance_table,
    read_json,
    refused,
    separable_bags,
    separable_vectors,
    write_native,
    write_shards,
)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(passes, "_MIN_INSTANCES", 100)


@pytest.mark.parametrize(
    "model",
    [IMIMLC(), IMIMLC("paper"), IMIMLC(rank=40), IMIMLC("paper", rank=40), CoASL(n_epochs=3)],
    ids=repr,
)
@pytest.mark.parametrize("make", [separable_bags, separable_vectors])
def test_shards_give_the_model_of_the_same_data_in_memory(model, make, tmp_path):
    data, test = make(), make(seed=1)
    expected = model.set_params(random_state=0).fit(data).predict_proba(test)
    model.fit(read_dataset(write_shards(tmp_path / "train", data)))
    stored = read_dataset(write_shards(tmp_path / "test", test))
    np.testing.assert_allclose(model.predict_proba(stored), expected, atol=0.05)


@pytest.mark.parametrize("task", ["train", "tune", "compare", "audit"])
def test_each_task_scores_as_on_one_file(task, quick_job, tmp_path):
    job = quick_job(task)
    if task == "compare":
        job["compare"]["rivals"].append("mean_svm")
    expected = run(job, tmp_path / "file")
    job["data"]["train"] = write_shards(tmp_path / "shards", separable_bags())
    assert run(job, tmp_path / "shards/run") == expected
    assert run(job, tmp_path / "shards/run", resume=True) == expected


def test_inspect_evaluate_and_predict_with_explanations(tmp_path):
    data = separable_bags()
    data = replace(data, X=[np.column_stack([bag[:, 1:], bag[:, 0] * 0 + 0.5]) for bag in data.X])
    table = instance_table(data, start=np.arange(sum(map(len, data.X))) / 2)
    whole, shards = (
        cut_into_shards(tmp_path / "one", table, 1),
        cut_into_shards(tmp_path / "s", table, 7),
    )
    whole /= "part-000.parquet"
    assert cli("inspect", shards, "--json").stdout == cli("inspect", whole, "--json").stdout
    cli("train", shards, "-o", model := tmp_path / "run", "--ray", "off")
    turned = cut_into_shards(tmp_path / "turned", table.select(table.column_names[::-1]), 5)
    assert (
        cli("evaluate", model, turned, "--json").stdout
        == cli("evaluate", model, whole, "--json").stdout
    )
    for name, source in (("a", whole), ("b", turned)):
        cli("predict", model, source, "-o", tmp_path / f"{name}.csv", "--explain")
    # Without a column of their own, instances go by their rows, which each shard counts anew.
    for ending, numbered in ((".csv", "key_instances"), (".explained.csv", "instance")):
        a, b = (pd.read_csv(tmp_path / f"{n}{ending}").drop(columns=numbered) for n in "ab")
        pd.testing.assert_frame_equal(a, b)
    assert "start" in a
    assert "did not write this file" in refused(
        "predict", model, shards, "-o", shards / "part-001.parquet"
    )


def test_a_resume_notices_a_changed_shard(quick_job, tmp_path):
    job, data = quick_job("train"), separable_bags()
    job["data"]["train"] = write_shards(tmp_path / "shards", data)
    run(job, tmp_path / "run")
    write_native(
        tmp_path / "shards/part-000.parquet", replace(data[:40], X=[x + 1 for x in data.X[:40]])
    )
    with pytest.raises(ValueError, match="the data has changed"):
        run(job, tmp_path / "run", resume=True)


@pytest.mark.parametrize("make", [separable_bags, separable_vectors])
def test_trusted_labels_correct_the_marks_of_shards(make, tmp_path):
    """Label 0 is also given wherever label 1 is. The trusted samples are found by their content."""
    data, test = make(n_bags=300), make(seed=1)
    noisy = data.Y.copy()
    noisy[:, 0] = noisy[:, :2].max(axis=1)
    stored = read_dataset(write_shards(tmp_path / "shards", replace(data, Y=noisy)))
    model = IMIMLC(rank=60, random_state=0)
    scores = [evaluate(model.fit(stored, trusted=t), test)["f1_micro"] for t in (None, data[:80])]
    assert scores[0] < 0.93 < 0.95 < scores[1]


def test_the_driver_never_holds_the_samples(tmp_path, monkeypatch):
    for name, value in (("MAX_SAMPLED_INSTANCES", 300), ("MAX_HELD_OUT", 200)):
        monkeypatch.setattr(sampling, name, value)
    monkeypatch.setattr("raymiml.data.outliers.N_SAMPLED_INSTANCES", 300)
    monkeypatch.setattr(splits, "MAX_GREEDY_UNITS", 1000)
    data = separable_bags(6000, width=100)
    data = replace(data, X=[np.repeat(bag, 5, axis=0) for bag in data.X])
    folder, n_bytes = write_shards(tmp_path / "shards", data, 60), sum(x.nbytes for x in data.X)
    model = IMIMLC(rank=16, random_state=0).fit(data[:30])
    tracemalloc.start()
    model.fit(read_dataset(folder))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < n_bytes / 2
    assert model.score(data[:200]) > 0.95


def test_a_validation_part_too_large_to_hold_out_is_only_scored(bag_file, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_HELD_OUT", 20)
    run({"data": {"train": bag_file}, "model": {"rank": 40}, "ray": "off"}, tmp_path / "run")
    assert read_json(tmp_path / "run/metrics.json")["validation"]["f1_micro"] > 0.9


def test_each_worker_of_coasl_streams_only_its_own_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_loader, "MAX_KEPT_NUMBERS", 0)
    data = separable_vectors(n_bags=1280)
    X = read_dataset(write_shards(tmp_path / "shards", data, 64)).X
    opened, fetch = [], SampleFile.fetch
    monkeypatch.setattr(SampleFile, "fetch", lambda file: opened.append(file) or fetch(file))
    order = stored_loader.sample_order(X, 32, np.random.default_rng(0))
    assert sorted(order) == list(range(1280))
    assert len(set(order[:32] // 20)) == 16
    for rank in range(4):
        own = [
            DataParallelGroup(rank, 4).shard_indices(rows, order) for rows in order.reshape(-1, 32)
        ]
        batches = stored_loader.StoredLoader(X, torch.device("cpu"))(own, 0)
        np.testing.assert_allclose(torch.cat(list(batches)), data.X[np.concatenate(own)], 1e-6)
    assert len(opened) == len(set(opened)) == 64


@pytest.mark.parametrize("make", [separable_bags, separable_vectors])
def test_coasl_learns_from_streams_of_shards_that_are_sorted_by_label(make, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_loader, "MAX_KEPT_NUMBERS", 0)
    data = make(n_bags=400)
    stored = read_dataset(write_shards(tmp_path / "shards", data[np.lexsort(data.Y.T)], 4))
    model = CoASL(n_epochs=10, learning_rate=0.01, random_state=0).fit(stored)
    assert model.history_[-1]["map"] > 0.95
    assert evaluate(model, make(seed=1))["f1_micro"] > 0.9


def test_files_per_bag_stay_on_storage_when_they_are_many(tmp_path, monkeypatch):
    data, lines = separable_bags(60), ["file,a,b,c,d"]
    for number, (bag, marks) in enumerate(zip(data.X, data.Y.astype(int), strict=True)):
        np.save(tmp_path / f"{number}.npy", bag if number else bag[:0])
        lines.append(",".join([f"{number}.npy", *map(str, marks)]))
    (listed := tmp_path / "list.csv").write_text("\n".join(lines))
    with pytest.warns(UserWarning, match="empty bags"):  # noqa: PT031
        held = read_dataset(listed)
        monkeypatch.setattr(bag_list, "MAX_BYTES_IN_MEMORY", 1000)
        stored = read_dataset(listed)
    assert (is_on_storage(held), is_on_storage(stored)) == (False, True)
    models = [IMIMLC(random_state=0).fit(each) for each in (held, stored)]
    np.testing.assert_allclose(
        models[0].predict_proba(held), models[1].predict_proba(stored), atol=0.01
    )


def test_a_quick_split_gives_each_part_its_share_of_a_rare_label(monkeypatch):
    monkeypatch.setattr(splits, "MAX_GREEDY_UNITS", 100)
    rng = np.random.default_rng(0)
    Y = rng.random((5000, 3)) < [0.5, 0.1, 0.004]
    parts = splits.stratified_split(Y, [3, 1, 0, 1], rng)
    for rows, slack in ((slice(None), 3), (Y[:, 2], 1.5)):
        counts = np.bincount(parts[rows])
        assert abs(counts - counts.sum() * np.array([0.6, 0.2, 0, 0.2])).max() <= slack
    groups = [str(number // 5) for number in range(5000)]
    assert not np.ptp(splits.stratified_split(Y, [1, 1], rng, groups).reshape(-1, 5), axis=1).any()


def test_coasl_holds_out_a_limited_number_of_stored_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(coasl_inputs, "_MAX_HELD_OUT_OF_STORED", 12)
    data = separable_vectors()
    stored = read_dataset(write_shards(tmp_path / "shards", data))
    held_out = [coasl_inputs.held_out_rows(own, 0.5, 0).sum() for own in (data, stored)]
    assert held_out == pytest.approx([len(data) / 2, 12], abs=2)
