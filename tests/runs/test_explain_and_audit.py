import csv
from dataclasses import replace

import numpy as np
import pytest

from raymiml import IMIMLC, CoASL, load_model, run
from raymiml.runs import cross_validation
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

QUICK = {"n_epochs": 12, "hidden_size": 32, "learning_rate": 0.02, "dropout": 0.1}


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "model", [IMIMLC(random_state=0), IMIMLC("paper", random_state=0), CoASL(random_state=0)]
)
def test_the_instance_behind_each_label_is_named(model, tmp_path):
    """A bag's instances come in the order of its labels, and background last."""
    model.fit(separable_bags(200)).save(tmp_path / "model")
    test = separable_bags(seed=1)
    explained = load_model(tmp_path / "model").explain([np.empty((0, 6)), *test.X])
    assert [scores.shape for scores in explained] == [(0, 4)] + [(len(b), 4) for b in test.X]
    data = write_native(tmp_path / "test.parquet", test)
    cli("predict", tmp_path / "model", data, "-o", tmp_path / "out.csv", "--explain")
    predicted = rows(tmp_path / "out.csv")
    expected = [";".join(map(str, range(1, len(bag)))) for bag in test.X]
    assert np.equal([row["key_instances"] for row in predicted], expected).mean() > 0.8
    tops = [row for row in rows(tmp_path / "out.explained.csv") if row["rank"] == "1"]
    assert [(row["id"], row["label"], row["instance"]) for row in tops] == [
        (row["id"], *pair)
        for row in predicted
        for pair in zip(row["labels"].split(";"), row["key_instances"].split(";"), strict=True)
        if pair[0]
    ]


def test_a_model_without_instances_says_that_it_cannot_explain(tmp_path):
    data = write_native(tmp_path / "data.parquet", separable_vectors())
    CoASL(n_epochs=1).fit(separable_vectors()).save(tmp_path / "model")
    message = refused("predict", tmp_path / "model", data, "-o", tmp_path / "o.csv", "--explain")
    assert "takes vectors" in message
    assert not (tmp_path / "o.csv").exists()


@pytest.mark.parametrize("make", [separable_bags, separable_vectors])
def test_an_audit_lists_the_flipped_entries_first(make, tmp_path):
    data = make(n_bags=200, width=12)
    flipped = {(row, row % 4) for row in range(0, 200, 25)}
    Y = data.Y.copy()
    for place in flipped:
        Y[place] = 1 - Y[place]
    path = write_native(tmp_path / "data.parquet", replace(data, Y=Y))
    settings = QUICK if data.kind == "vectors" else {"n_components": 2}
    changes = [f"--set=model.{key}={value}" for key, value in settings.items()]
    assert "n_false" in cli("audit", path, "-o", tmp_path / "run", "--ray=off", *changes).stdout
    suspects = rows(tmp_path / "run/suspects.csv")
    assert list(suspects[0]) == ["id", "label", "given", "suggested", "score", "checked"]
    found = [(int(row["id"]) - 1, int(row["label"][-1])) for row in suspects[:10]]
    assert len(flipped & set(found)) >= 7
    assert [int(row["given"]) for row in suspects[:10]] == [Y[place] for place in found]
    noise = read_json(tmp_path / "run/noise.json")
    assert 4 < sum(label["n_false"] + label["n_missing"] for label in noise.values()) < 16


def test_an_audit_of_pictures_freezes_the_backbone_and_checks_the_test_file_too(tmp_path):
    train, test = write_pictures(tmp_path / "a", 80), write_pictures(tmp_path / "b", seed=1)
    lines = test.read_text().splitlines()
    lines[1] = lines[1][:-1] + str(1 - int(lines[1][-1]))
    test.write_text("\n".join(lines))
    job = {"task": "audit", "ray": "off", "model": TINY, "data": {"train": train, "test": test}}
    assert list(run(job, tmp_path / "run")) == ["out_of_fold", "test"]
    top = [(row["id"], row["label"]) for row in rows(tmp_path / "run/suspects.csv")[:3]]
    assert ("test:0.png", "blue") in top
    assert read_json(tmp_path / "run/run.json")["settings"]["model.freeze_backbone"]


def test_no_fold_learns_from_a_group_that_it_scores_and_a_resume_repeats_none(
    tmp_path, monkeypatch
):
    groups = [f"site{n % 10}" for n in range(120)]
    path = write_native(tmp_path / "data.parquet", separable_bags(), group=groups)
    job = {"task": "audit", "ray": "off", "data": {"train": path}, "model": {"recipe": "paper"}}
    seen, fit_round = [], cross_validation._fit_and_predict

    def watched(shared, item):
        each = item[1]
        seen.append(tuple(each.test))
        if len(seen) == 3:
            raise KeyboardInterrupt
        assert set(each.train % 10).isdisjoint(each.test % 10)
        return fit_round(shared, item)

    monkeypatch.setattr(cross_validation, "_fit_and_predict", watched)
    with pytest.raises(KeyboardInterrupt):
        run(job, tmp_path / "run")
    run(job, tmp_path / "run", resume=True)
    assert list(map(seen.index, seen)) == [0, 1, 2, 2, 4, 5]
