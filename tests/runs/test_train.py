import os
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from raymiml import IMIMLC, LabeledData, __version__, evaluate, load_model, read_dataset, run
from raymiml.core.errors import DataWarning
from raymiml.estimators.base import fitted_model
from raymiml.estimators.imimlc import IMIMLCSpec
from raymiml.imimlc import sampling, stacking
from raymiml.storage.location import Location
from tests.helpers import cli, history, read_json, separable_bags, write_native


@pytest.fixture
def job(bag_file):
    return {"data": {"train": bag_file}, "model": {"n_components": 2}, "ray": "off"}


def split(run_directory):
    table = pq.read_table(run_directory / "split.parquet").to_pydict()
    return dict(zip(table["id"], table["split"], strict=True))


def rows_of(data, run_directory, part):
    return np.array([split(run_directory)[name] == part for name in data.ids])


def test_the_run_directory_tells_the_truth(job, bag_file, tmp_path):
    """Its metrics are scikit-learn's, for the saved model on the test samples of split.parquet."""
    write_native(bag_file, separable_bags(width=1))
    returned = run(job, tmp_path / "run")
    data, model = read_dataset(bag_file), load_model(tmp_path / "run")
    test = data[rows_of(data, tmp_path / "run", "test")]
    assert len(test) == 24
    Y, predicted, p = test.Y, model.predict(test), model.predict_proba(test)
    expected = {
        "auc_macro": metrics.roc_auc_score(Y, p),
        "auc_micro": metrics.roc_auc_score(Y, p, average="micro"),
        "f1_macro": metrics.f1_score(Y, predicted, average="macro"),
        "f1_micro": metrics.f1_score(Y, predicted, average="micro"),
        "f1_samples": metrics.f1_score(Y, predicted, average="samples"),
        "accuracy": (predicted == Y).mean(),
        "hamming_loss": metrics.hamming_loss(Y, predicted),
        "one_error": 1 - Y[np.arange(24), p.argmax(axis=1)].mean(),
        "ranking_loss": metrics.label_ranking_loss(Y[Y.min(axis=1) == 0], p[Y.min(axis=1) == 0]),
        "map": metrics.average_precision_score(Y, p),
    }
    assert 0.5 < expected["f1_micro"] < 0.95
    assert returned["test"] == pytest.approx(expected)
    assert read_json(tmp_path / "run/metrics.json") == returned
    assert (
        read_json(tmp_path / "run/labels.json")["test"]["species0"]["support"] == test.Y[:, 0].sum()
    )
    assert read_json(tmp_path / "run/run.json")["status"] == "done"
    assert {"Base SVMs", "Threshold SVMs"} < {line["stage"] for line in history(tmp_path / "run")}


def test_a_run_records_the_version_that_the_command_prints(job, tmp_path):
    run(job, tmp_path / "run")
    assert read_json(tmp_path / "run/run.json")["versions"]["raymiml"] == __version__ != "0.1.0"
    assert cli("--version").stdout == f"raymiml, version {__version__}\n"


def test_the_stored_job_gives_the_same_model_from_another_folder(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(job | {"data": {"train": "bags.parquet"}}, "first")
    monkeypatch.chdir(tmp_path / "first")
    run("job.yaml", tmp_path / "second")
    models = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("first", "second")]
    assert models[0] == models[1]


def test_a_test_file_chooses_nothing(job, tmp_path):
    models = []
    for seed in (1, 2):
        job["data"]["test"] = write_native(tmp_path / "test.parquet", separable_bags(seed=seed))
        run(job | {"model": {}}, tmp_path / str(seed))
        models.append((tmp_path / str(seed) / "model.safetensors").read_bytes())
    assert models[0] == models[1]


def test_groups_are_not_split(job, tmp_path):
    sites = [number % 7 for number in range(120)]
    job["data"] = {
        "train": write_native(tmp_path / "sites.parquet", separable_bags(), site=sites),
        "group": "site",
    }
    run(job, tmp_path / "run")
    assert (
        len({(sites[int(name) - 1], part) for name, part in split(tmp_path / "run").items()}) == 7
    )


def test_a_test_file_that_repeats_training_samples_is_left_out_of_training(job, tmp_path):
    job["data"]["test"] = write_native(tmp_path / "test.parquet", separable_bags()[:30])
    run(job, tmp_path / "run")
    assert "30 of the 120 train bags share" in (tmp_path / "run" / "report.html").read_text()


def test_with_no_held_out_share_all_data_trains(job, tmp_path):
    assert run(job | {"split": {"validation": 0, "test": 0}}, tmp_path / "run") == {}
    assert set(split(tmp_path / "run").values()) == {"train"}


def test_an_interrupted_run_resumes_but_only_as_the_same_job(job, bag_file, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    output = tmp_path / "run"
    with monkeypatch.context() as patched:
        patched.setattr(IMIMLCSpec, "fit_predictor", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(job, output)
    assert read_json(output / "run.json")["status"] == "interrupted"
    with pytest.raises(ValueError, match="add --resume"):
        run(job, output)
    with pytest.raises(ValueError, match="seed was 0 and is 1"):
        run(job | {"seed": 1}, output, resume=True)

    scores = run(job, output, resume=True)
    monkeypatch.setattr(IMIMLCSpec, "fit_predictor", None)
    assert run(job, output, resume=True) == scores
    write_native(bag_file, separable_bags(seed=5))
    with pytest.raises(ValueError, match="data has changed"):
        run(job, output, resume=True)


def test_a_folder_of_other_things_is_never_written_to(job, tmp_path):
    with pytest.raises(ValueError, match="not empty"):
        run(job, tmp_path, resume=True)
    assert os.listdir(tmp_path) == ["bags.parquet"]


def test_samples_that_share_an_id_stay_together(job, tmp_path):
    twice = separable_bags()[np.arange(240) % 120]
    job["data"]["train"] = write_native(tmp_path / "twice.parquet", twice)
    with pytest.warns(DataWarning, match="repeats the ids"):
        run(job, tmp_path / "run")
    assert len(split(tmp_path / "run")) == 120


def test_resuming_replaces_a_model_that_was_deleted(job, tmp_path):
    run(job, tmp_path / "run")
    (tmp_path / "run/model.safetensors").unlink()
    run(job, tmp_path / "run", resume=True)
    assert load_model(tmp_path / "run").n_components_ == 2


@pytest.mark.parametrize(("rank", "n_sampled"), [("auto", 10**5), (60, 10**5), (60, 300)])
def test_the_default_learns_from_validation_bags_and_scores_them_out_of_fold(
    job, bag_file, rank, n_sampled, tmp_path, monkeypatch
):
    """The labels are random, so scores that had trained on them would beat chance."""
    monkeypatch.setattr(sampling, "MAX_SAMPLED_INSTANCES", n_sampled)
    monkeypatch.setattr(sampling, "n_held_out", lambda _: 30 * (n_sampled < 600))
    rng = np.random.default_rng(0)
    data = LabeledData(list(rng.normal(size=(200, 3, 8))), rng.random((200, 4)) < 0.5)
    write_native(bag_file, replace(data, X=[np.empty((0, 8))] * 10 + data.X[10:]))
    n_fitted, fit_meta_classifier = [], stacking.fit_meta_classifier
    monkeypatch.setattr(
        stacking,
        "fit_meta_classifier",
        lambda features, Y: n_fitted.append(len(Y)) or fit_meta_classifier(features, Y),
    )
    scores = run(job | {"model": {"rank": rank}}, tmp_path / "run")
    assert scores["validation"]["auc_macro"] < 0.65
    data = read_dataset(bag_file)
    is_validation = rows_of(data, tmp_path / "run", "validation")
    in_sample = evaluate(load_model(tmp_path / "run"), data[is_validation], include_training=True)
    assert in_sample != scores["validation"]
    # The large-data path fits its last stage on one fold, if that is large enough.
    is_fitted = is_validation if n_sampled < 600 else ~rows_of(data, tmp_path / "run", "test")
    assert n_fitted == [is_fitted[10:].sum()]


def test_validation_scores_are_those_of_bags_that_were_learned_well(job, tmp_path):
    assert run(job, tmp_path / "run")["validation"]["f1_micro"] > 0.95


def test_a_label_that_only_a_named_validation_file_has_is_not_learned(job, bag_file, tmp_path):
    data = separable_bags(200)
    has_label = data.Y[:, 3] == 1
    write_native(bag_file, data[~has_label])
    job["data"]["validation"] = write_native(tmp_path / "validation.parquet", data[has_label])
    with pytest.warns(DataWarning, match='never present: "species3"'):
        run(job, tmp_path / "run")
    assert not load_model(tmp_path / "run").predict(data[has_label])[:, 3].any()


@pytest.mark.parametrize("share", [0.01, 0.2, 0.7])
def test_the_validation_bags_are_in_one_inner_fold_that_is_never_tiny(share):
    data = separable_bags(200)
    is_validation = np.arange(200) >= 200 * (1 - share)
    folds = sampling.assign_folds(data, 0, is_validation)[1]
    assert set(folds[is_validation]) == {0}
    assert np.bincount(folds).min() >= 15
    assert (folds == 0).sum() >= 40


def test_a_loaded_model_keeps_its_reader_options_when_it_is_fitted_again(tmp_path):
    model = IMIMLC("paper").fit(separable_bags())
    stored = replace(fitted_model(model), reader_options={"id": "clip"})
    stored.save(Location.of(tmp_path / "first"))
    load_model(tmp_path / "first").fit(separable_bags(seed=1)).save(tmp_path / "second")
    assert fitted_model(load_model(tmp_path / "second")).reader_options == {"id": "clip"}
