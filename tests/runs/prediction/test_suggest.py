"""From `suggest` or an events table, through a person's answers, to the next model."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile

from raymiml import IMIMLC, read_dataset, run
from raymiml.config.job import load_job
from raymiml.data.readers.stored_files import SampleFile
from raymiml.labels.questions import draw_entries, drawing_keys, given_label_weights
from tests import media
from tests.helpers import TINY, cli, refused, separable_bags, write_native, write_pictures
from tests.runs.helpers import load_splits

pytestmark = pytest.mark.filterwarnings("ignore:With 2 labels")


def added(train, *trusted, **data):
    """The samples that trusted files add to a job's training data."""
    job = load_job({"data": {"train": train, "trusted": list(map(str, trusted)), **data}})
    splits = load_splits(job)
    return splits.train[-splits.n_added :]


def test_entries_are_drawn_by_weight_and_in_turns_over_the_labels():
    weights, rng = np.array([[9, 1], [1, 0], [0, 0]]), np.random.default_rng(0)
    draws = [draw_entries(drawing_keys(weights, rng), 9) for _ in range(500)]
    assert all(len(own) == 3 and (0, 1) in own[:2] for own in draws)
    assert np.mean([(0, 0) in own[:2] for own in draws]) == pytest.approx(0.9, abs=0.04)


def test_given_marks_weigh_alike_until_answers_show_the_doubts():
    Y = np.array([[1, 1], [0, 0], [0, 0], [np.nan, 0]])
    assert given_label_weights(Y, None, None)[:, 0].tolist() == [1, 0.5, 0.5, 0]
    trusted, corrected = np.full(Y.shape, np.nan), Y.copy()
    trusted[1, 0], corrected[:3, 0] = 0, (0.5, 0.5, 0.1)
    weights = given_label_weights(Y, trusted, corrected)
    np.testing.assert_allclose(weights.T, [[1, 0, 0.36**8, 0], [1, 1 / 3, 1 / 3, 1 / 3]])


def test_an_audits_to_check_is_answered_where_it_lies(quick_job, tmp_path):
    run(job := quick_job("audit"), tmp_path / "first")
    asked = pd.read_csv(file := tmp_path / "first/to_check.csv")
    assert list(asked) == ["id", "label", "given", "checked"]
    assert asked.label[:40].value_counts().tolist() == [10] * 4
    asked.assign(checked=asked.given[:40]).to_csv(file, index=False)
    before = file.read_bytes()
    run(job, tmp_path / "first", resume=True)
    assert file.read_bytes() == before
    job["data"]["trusted"] = tmp_path / "first"
    run(job, tmp_path / "second")
    again = pd.read_csv(tmp_path / "second/to_check.csv")
    assert len(again) > 100
    assert again.merge(asked[:40], on=["id", "label"]).empty


def test_windows_are_suggested_answered_and_not_asked_again(sound_run, season, tmp_path):
    cli("suggest", sound_run, season, "-o", tmp_path / "ask", "--label", "owl")
    asked = pd.read_csv(file := tmp_path / "ask/to_check.csv")
    assert list(asked) == ["id", "label", "start", "end", "score", "path", "checked"]
    assert set(asked.label) == {"owl"}
    spans = asked.sort_values("start")
    assert ((spans.start < [3.1, 6.1, 16.6]) & (spans.end > [3.4, 6.4, 16.9])).all()
    assert (tmp_path / "ask/report.html").read_text().count("<audio") == 3
    assert "may hold answers" in refused("suggest", sound_run, season, "-o", tmp_path / "ask")

    asked.assign(checked=[1, 1, None]).to_csv(file, index=False)
    new = added(sound_run.parent / "species.csv", tmp_path / "ask")
    assert sorted(new.X) == sorted(
        f"{r.path}#t={r.start:g},{r.end:g}" for r in asked[:2].itertuples()
    )
    np.testing.assert_array_equal(new.trusted, [[1, np.nan]] * 2)
    cli("train", "--job", sound_run / "job.yaml", "--trusted", file, "-o", tmp_path / "next")
    cli("suggest", tmp_path / "next", season, "-o", tmp_path / "again", "--label", "owl")
    again = pd.read_csv(tmp_path / "again/to_check.csv")
    assert again.merge(asked[:2], on=["id", "start"]).empty


def test_a_search_by_example_finds_the_call_first(sound_run, season, tmp_path):
    cli(
        "suggest",
        sound_run,
        season,
        "-o",
        tmp_path / "ask",
        "--like",
        sound_run.parent / "clip2.wav",
    )
    first = pd.read_csv(tmp_path / "ask/to_check.csv").iloc[0]
    assert (first.id, first.label) == ("north/20240501_235950.wav", "wren")
    assert first.start < 14.5 < first.end


@pytest.mark.parametrize("name", ["events.csv", "calls.txt"])
def test_checked_events_add_their_parts_and_give_precisions(sound_run, season, tmp_path, name):
    cli("predict", sound_run, season, "-o", tmp_path / "found.csv", "--events", tmp_path / name)
    events = pd.read_csv(tmp_path / name, sep=(separator := "," if "csv" in name else "\t"))
    events[{"score", "Score"}.intersection(events).pop()] = [0.95, 0.6, 0.45, 0.72]
    events["checked"] = [1, None, 0, 1]
    events.to_csv(checked := tmp_path / f"checked-{name}", sep=separator, index=False)
    # The recordings have moved, but are still beside the table.
    shutil.move(season, tmp_path / "moved")
    new = added(sound_run.parent / "species.csv", checked)
    starts = [float(reference.partition("#t=")[2].partition(",")[0]) for reference in new.X]
    np.testing.assert_allclose(sorted(starts), [2.6, 5.6, 16.1], atol=0.8)
    assert new.trusted[np.argsort(starts), 0].tolist() == [1, 0, 1]

    [(label, rows)] = json.loads(cli("evaluate", sound_run, checked, "--json").stdout)[
        "labels"
    ].items()
    found = [(row["threshold"], row["n_checked"], row["n_present"]) for row in rows]
    assert (label, found) == ("owl", [(0.45, 3, 2), (0.7, 2, 2), (0.95, 1, 1)])
    assert "0.667" in cli("evaluate", sound_run, checked).stdout
    events = pd.concat([events, events[:1].assign(checked=0)])
    events.to_csv(checked, sep=separator, index=False)
    command = "train", sound_run.parent / "species.csv", "--trusted", checked, "-o", tmp_path / "r"
    assert "says the opposite" in refused(*command)


def test_a_checked_part_of_a_held_out_recording_is_not_trained_on(sound_run, tmp_path):
    split = pd.read_parquet(sound_run / "split.parquet").groupby("split").id.first()
    rows = {"id": split, "label": "owl", "start": 0.5, "end": 1.5, "checked": 0}
    pd.DataFrame(rows).assign(path=[sound_run.parent / n for n in split]).to_csv(
        tmp_path / "c.csv", index=False
    )
    with pytest.warns(match="leaves out 2 trusted samples"):
        new = added(sound_run.parent / "species.csv", tmp_path / "c.csv")
    assert new.ids == [f"{split['train']}#t=0.5,1.5"]


def test_answers_take_their_site_from_their_folder(sound_run, season, tmp_path):
    listed = pd.read_csv(sound_run.parent / "species.csv").assign(
        site=np.repeat(["north", "a", "b", "c", "d"], 8)
    )
    listed.to_csv(train := tmp_path / "train.csv", index=False)
    cli("predict", sound_run, season, "-o", tmp_path / "found.csv", "--events", tmp_path / "e.csv")
    pd.read_csv(tmp_path / "e.csv").assign(checked=1).to_csv(
        checked := tmp_path / "c.csv", index=False
    )
    job = {"data": {"train": train, "trusted": checked, "root": sound_run.parent, "group": "site"}}
    splits = load_splits(load_job(job | {"split": {"validation": 0, "test": 0}}))
    assert splits.train.groups[-4:] == ["north"] * 2 + [str(season / "south")] * 2


@pytest.mark.parametrize("kind", ["bags", "pictures", "texts"])
def test_answers_add_samples_of_every_kind(kind, tmp_path):
    model, data = {"recipe": "paper", "n_components": 1}, {}
    if kind == "bags":
        # The two files use the same ids for different bags.
        train, pool = (
            write_native(tmp_path / f"{n}.parquet", separable_bags(seed=n)) for n in (0, 1)
        )
    elif kind == "pictures":
        train, model = write_pictures(tmp_path / "a"), TINY | {"freeze_backbone": True}
        pool = write_pictures(tmp_path / "b", n_pictures=90)
    else:
        texts, data = media.texts(), {"text": "body"}
        tags = [";".join(np.array(texts.label_names)[row == 1]) for row in texts.Y]
        pd.DataFrame({"body": texts.X, "tags": tags}).to_csv(
            train := tmp_path / "a.csv", index=False
        )
        bodies = [f"{text} The night falls. The rain falls." for text in sorted(set(texts.X))]
        pd.DataFrame({"body": bodies}).to_csv(pool := tmp_path / "b.csv", index=False)
        model["encoder"] = media.write_text_encoder(tmp_path / "bert")
    run(
        {"data": {"train": train, **data}, "model": model, "ray": "off", "split": {"test": 0}},
        tmp_path / "run",
    )
    cli("suggest", tmp_path / "run", pool, "-o", tmp_path / "ask")
    asked = pd.read_csv(file := tmp_path / "ask/to_check.csv")[:6]
    asked.assign(checked=1).to_csv(file, index=False)
    new = added(train, file, **data)
    assert (len(new), np.nansum(new.trusted)) == (asked.id.nunique(), 6)
    assert np.isnan(new.Y).all()


def test_training_samples_are_not_suggested(tmp_path):
    IMIMLC("paper").fit((data := separable_bags())[:100]).save(tmp_path / "model")
    cli(
        "suggest",
        tmp_path / "model",
        write_native(tmp_path / "all.parquet", data),
        "-o",
        tmp_path / "a",
    )
    assert set(pd.read_csv(tmp_path / "a/to_check.csv", dtype=str).id) <= set(data.ids[100:])


def test_checked_parts_of_held_out_shards_are_not_trained_on(sound_run, tmp_path):
    cli("embed", sound_run.parent / "species.csv", "-o", shards := tmp_path / "s", *media.SET_SOUND)
    cli("train", shards, "-o", tmp_path / "run", "--ray", "off")
    cli(
        "predict",
        tmp_path / "run",
        shards,
        "-o",
        tmp_path / "p.csv",
        "--events",
        tmp_path / "e.csv",
    )
    split = pd.read_parquet(tmp_path / "run/split.parquet").set_index("id").split
    events = pd.read_csv(tmp_path / "e.csv").assign(checked=1)
    assert (split[events.id] == "test").any()
    events.to_csv(checked := tmp_path / "c.csv", sep=";", decimal=",", index=False)
    with pytest.warns(match="leaves out"):
        new = added(shards, checked)
    assert {split[name.partition("#")[0]] for name in new.ids} == {"train"}


def test_a_shard_is_not_loaded_for_each_question(sound_run, tmp_path, monkeypatch):
    cli("embed", sound_run.parent / "species.csv", "-o", shards := tmp_path / "s", *media.SET_SOUND)
    IMIMLC("paper").fit(read_dataset(shards)[:12]).save(tmp_path / "model")
    opened, fetch = [], SampleFile.fetch
    monkeypatch.setattr(SampleFile, "fetch", lambda file: opened.append(file) or fetch(file))
    cli("suggest", tmp_path / "model", shards, "-o", tmp_path / "ask")
    asked = pd.read_csv(file := tmp_path / "ask/to_check.csv")
    assert len(opened) < 10 < len(asked)
    asked[:1].assign(checked=1).to_csv(file, index=False)
    job = {"data": {"train": shards, "trusted": file}, "split": {"validation": 0, "test": 0}}
    assert load_splits(load_job(job)).n_added == 1


def test_answers_keep_the_readers_flags_and_refuse_rows_that_have_moved(tmp_path):
    X = np.random.default_rng(0).normal(size=(160, 2)).round(3)
    table = pd.DataFrame(X, columns=["a", "b"])
    table[:80].assign(tags=np.where(X[:80, 0] > 0, "east", "west;far")).to_csv(
        train := tmp_path / "a.csv", index=False
    )
    with pd.ExcelWriter(pool := tmp_path / "b.xlsx") as book:
        table[:5].to_excel(book, sheet_name="old", index=False)
        table[80:].to_excel(book, sheet_name="new", index=False)
    cli("train", train, "-o", tmp_path / "run", "--ray", "off", "--set", "model.n_epochs=2")
    cli("suggest", tmp_path / "run", pool, "--sheet", "new", "-o", tmp_path / "ask")
    asked = pd.read_csv(file := tmp_path / "ask/to_check.csv")[:1]
    asked.assign(checked=1).to_csv(file, index=False)
    assert np.isclose(added(train, file).X, X[80:]).all(axis=1).sum() == 1
    table[:79:-1].to_excel(pool, sheet_name="new", index=False)
    assert "not the sample that was asked" in refused(
        "train", train, "--trusted", file, "-o", tmp_path / "next"
    )


def test_a_long_recording_has_each_exclusive_class_that_it_has_an_event_of(season):
    calls = [[("owl", 0.8)], [("wren", 0.8)], []] * 10
    files = [season / f"clip{seed}.wav" for seed in range(len(calls))]
    for seed, (file, own) in enumerate(zip(files, calls, strict=True)):
        soundfile.write(file, media.sound(own, 2, seed=seed), 8000)
    model = IMIMLC(**media.SOUND, random_state=0).fit(files, ["owl", "wren", "noise"] * 10)
    long = [season / "north/20240501_235950.wav", season / "north/20240502_050000.wav"]
    assert (model.predict_proba(long) > 0.5).tolist() == [[1, 1, 1], [1, 0, 0]]
