"""From recordings and texts to detections, with both methods and every verb."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from scipy.signal import resample_poly
from sklearn.model_selection import cross_val_score

from raymiml import IMIMLC, CoASL, LabeledData, Texts, load_model, read_dataset, run
from raymiml.core.errors import DataWarning, InputError
from raymiml.encoders.recording_encoder import RecordingEncoder
from raymiml.imimlc import paper
from raymiml.runs.prediction.events import join_instances
from raymiml.storage.location import Location
from raymiml.storage.model_file import read_model, write_model
from tests import media
from tests.helpers import TINY, cli, instance_table, refused, separable_bags, write_pictures
from tests.media import SET_SOUND, SOUND

pytestmark = pytest.mark.filterwarnings("ignore:With 2 labels")


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    return media.write_recordings(tmp_path_factory.mktemp("clips"))


@pytest.fixture(scope="module")
def sound_run(listed, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        cli("train", listed, "-o", folder := tmp_path_factory.mktemp("runs") / "run", *SET_SOUND)
    return folder


@pytest.fixture(scope="module")
def text_encoder(tmp_path_factory):
    return media.write_text_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def papers(tmp_path):
    data = media.texts()
    tags = [";".join(np.array(data.label_names)[row == 1]) for row in data.Y]
    pd.DataFrame({"id": data.ids, "body": data.X, "tags": tags}).to_csv(
        tmp_path / "p.csv", index=False
    )
    return tmp_path / "p.csv"


def test_calls_in_long_recordings_are_found_at_their_times(sound_run, tmp_path):
    calls = {"a.flac": [("owl", 7.1), ("wren", 31.6), ("owl", 50.1)], "b.ogg": [("wren", 2.1)]}
    (new := tmp_path / "new").mkdir()
    for name, own in calls.items():
        soundfile.write(new / name, media.sound(own, 60, seed=99), 8000)
    out = [tmp_path / name for name in ("found.csv", "windows.csv", "events.csv", "raven.txt")]
    cli("predict", sound_run, new, "-o", out[0], "--instances", out[1], "--events", out[2])
    found, windows, events = map(pd.read_csv, out[:3])
    assert found.labels.tolist() == ["owl;wren", "wren"]
    assert list(windows) == ["id", "instance", "start", "end", "p_owl", "p_wren"]
    assert len(windows) == 2 * 80
    assert list(events) == ["id", "label", "start", "end", "score", "path"]
    expected = [(name, *call) for name, own in calls.items() for call in own]
    for event, (name, label, start) in zip(events.itertuples(), expected, strict=True):
        assert (event.id, event.label) == (name, label)
        assert start - 1 < event.start < start + 0.3
        assert start < event.end < start + 1.3

    cli("predict", sound_run, new, "-o", out[0], "--events", out[3])
    raven = pd.read_csv(out[3], sep="\t")
    required = ["Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"]
    assert list(raven)[:7] == [*required, "Low Freq (Hz)", "High Freq (Hz)"]
    assert raven["Selection"].tolist() == [1, 2, 3, 4]
    np.testing.assert_allclose(raven["Begin Time (s)"], events.start + np.array([0, 0, 0, 60]))
    np.testing.assert_allclose(raven["File Offset (s)"], events.start)
    assert read_dataset(new, labels=out[3]).Y[0:2, 0].tolist() == [0, 1]


def test_a_model_hears_the_same_at_another_loudness(sound_run, tmp_path):
    paths, model = [tmp_path / "loud.wav", tmp_path / "quiet.wav"], load_model(sound_run)
    for path, gain in zip(paths, (1, 0.01), strict=True):
        soundfile.write(path, media.sound([("owl", 1)], seed=99) * gain, 8000, "FLOAT")
    assert model.predict(paths).tolist() == [[1, 0], [1, 0]]
    np.testing.assert_allclose(*model.decision_function(paths), atol=1e-3)


def test_each_window_of_a_sweep_is_fitted_on_its_own_features(listed, tmp_path, monkeypatch):
    n_instances, embed_bags = [], paper.embed_bags
    monkeypatch.setattr(
        paper, "embed_bags", lambda X, *rest: n_instances.append(len(X[0])) or embed_bags(X, *rest)
    )
    job = {"data": {"train": listed}, "model": SOUND | {"recipe": "paper", "n_components": 1}}
    run(job | {"search": {"space": {"window": [1, 2]}}, "ray": "off"}, tmp_path / "run")
    assert len(n_instances) == len(set(n_instances)) == 2


def test_the_report_draws_and_plays_detections(sound_run):
    page = (sound_run / "report.html").read_text()
    assert page.count("data:image/jpeg") == page.count("data:audio/mpeg") > 2


def test_runs_share_the_cache_and_a_changed_recording_is_encoded_again(
    listed, tmp_path, monkeypatch
):
    data, encoded, encode = (
        read_dataset(shutil.copytree(listed.parent, tmp_path / "c") / listed.name)[:12],
        [],
        RecordingEncoder.encode,
    )
    monkeypatch.setattr(RecordingEncoder, "backgrounds", lambda _: [])
    monkeypatch.setattr(RecordingEncoder, "encode", lambda e, s: encoded.extend(s) or encode(e, s))
    IMIMLC("paper", **SOUND).fit(data)
    soundfile.write(data.X[0], media.sound([], seed=99), 8000)
    CoASL(n_epochs=1, **SOUND).fit(data)
    assert encoded == [*data.X, data.X[0]]
    IMIMLC("paper", hop=1, **SOUND).fit(data)
    assert len(encoded) == 25


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"hop": 2}, "hop is 2"),
        ({"band": (900, 100)}, "lower"),
        ({"encoder": "test_vit"}, "cannot encode"),
    ],
)
def test_settings_that_cannot_work_are_refused(setting, message, listed):
    with pytest.raises(InputError, match=message):
        IMIMLC(**SOUND | setting).fit(read_dataset(listed))


@pytest.mark.parametrize("method", [IMIMLC, CoASL])
def test_a_model_of_texts_is_one_file_and_finds_the_sentence(method, text_encoder, tmp_path):
    encoder = shutil.copytree(text_encoder, tmp_path / "bert")
    method(encoder=encoder, random_state=0).fit(media.texts()).save(tmp_path / "model")
    shutil.rmtree(encoder)
    model, long = load_model(tmp_path / "model"), "The rain falls. " * 80
    new = Texts(
        ["A car passes. An owl hoots. The rain falls.", "", f"{long}Some wren sings! {long}"]
    )
    assert model.predict(new).tolist() == [[1, 0], [0, 0], [0, 1]]
    short, empty, longest = model.predict_instances(new)
    assert (short[:, 0].argmax(), len(empty), longest[:, 1].argmax()) == (1, 0, 80)
    assert min(short[1, 0], longest[80, 1]) > 2 * max(short[:, 1].max(), longest[:, 0].max())


def test_texts_pass_through_scikit_learns_cross_validation(text_encoder):
    data, model = media.texts(), IMIMLC(encoder=text_encoder, random_state=0)
    assert cross_val_score(model, data.X, data.Y, cv=2).min() > 0.8


def test_a_model_file_cannot_have_transformers_fetch_code(text_encoder, tmp_path, monkeypatch):
    IMIMLC("paper", encoder=text_encoder).fit(media.texts(12)).save(file := tmp_path / "model")
    header, arrays = read_model(Location.of(file))
    network = header["encoder"]["network"]
    network |= {"_attn_implementation": "some/kernel", "auto_map": {"AutoModel": "some/repo--m.M"}}
    write_model(Location.of(file), header, arrays)
    assert load_model(file).predict(Texts(["An owl hoots."])).shape == (1, 2)
    for change in ({"hidden_size": 2**20}, {"model_type": "timm_wrapper"}):
        network |= change
        write_model(Location.of(file), header, arrays)
        with pytest.raises(InputError, match="cannot rebuild"):
            load_model(file)


def test_texts_from_a_column_to_marked_sentences_and_events(papers, text_encoder, tmp_path):
    papers.write_text(papers.read_text().replace("A car passes.", "A <b>car</b> passes."))
    cli(
        "train",
        papers,
        "--text",
        "body",
        "-o",
        tmp_path / "run",
        "--set",
        f"model.encoder={text_encoder}",
    )
    page = (tmp_path / "run/report.html").read_text()
    assert "<mark>An owl hoots.</mark><small>owl</small>" in page
    assert "<b>car" not in page
    cli(
        "predict",
        tmp_path / "run",
        papers,
        "-o",
        tmp_path / "a.csv",
        "--events",
        tmp_path / "e.csv",
    )
    events, bodies = pd.read_csv(tmp_path / "e.csv"), pd.read_csv(papers, index_col="id").body
    found = {(e.label, bodies[e.id][int(e.start) : int(e.end)]) for e in events.itertuples()}
    assert found >= set(media.WORDS.items())
    assert all(media.WORDS[label] in text for label, text in found)
    assert "for sound" in refused(
        "predict",
        tmp_path / "run",
        papers,
        "-o",
        tmp_path / "a.csv",
        "--events",
        tmp_path / "e.txt",
    )


@pytest.mark.parametrize("kind", ["recordings", "texts"])
def test_tune_compare_and_audit_with_trusted_labels(kind, listed, papers, text_encoder, tmp_path):
    data, model = {"train": listed}, {"recipe": "paper", "n_components": 1, **SOUND}
    if kind == "texts":
        data, model = {"train": papers, "text": "body"}, {"encoder": str(text_encoder)}
    job = {"data": data, "model": model, "ray": "off"}
    run(job | {"task": "audit", "split": {"n_folds": 2}}, tmp_path / "audit")
    page = (tmp_path / "audit/report.html").read_text()
    assert ("<audio controls" if kind == "recordings" else "An owl hoots.") in page
    header, *rows = csv.reader((tmp_path / "audit/suspects.csv").read_text().splitlines())
    with (checked := tmp_path / "checked.csv").open("w") as file:
        csv.writer(file).writerows([header, *([*row[:-1], row[2]] for row in rows[:20])])
    data["trusted"] = checked
    tuned = run(job | {"search": {"space": {"base_cost": [3, 10]}}}, tmp_path / "tune")
    compared = run(
        job | {"compare": {"rivals": ["mean_svm"], "n_repeats": 1}}, tmp_path / "compare"
    )
    assert min(tuned["test"]["auc_macro"], compared["test"]["auc_macro"]) > 0.7


def test_votes_on_recordings(listed, tmp_path):
    rows = [f"{line},{name}" for line in listed.read_text().splitlines()[1:] for name in "abc"]
    (votes := tmp_path / "votes.csv").write_text("\n".join(["file,species,listener", *rows]))
    options = ["--root", listed.parent, "--annotator", "listener", "--set", "model.recipe=paper"]
    cli("train", votes, "-o", tmp_path / "run", *options, *SET_SOUND)
    assert len(pd.read_csv(tmp_path / "run/annotators.csv")) == 3


def test_embed_writes_shards_that_keep_the_times(listed, tmp_path, monkeypatch):
    monkeypatch.setattr("raymiml.data.kinds.recordings.Recordings.shard_size", 16)
    shards = tmp_path / "s"
    assert "40 samples to 3 shards" in cli("embed", listed, "-o", shards, *SET_SOUND).stdout
    data, given = read_dataset(shards), read_dataset(listed)
    assert (data.kind, data.ids, data.label_names) == ("bags", given.ids, given.label_names)
    np.testing.assert_array_equal(data.Y, given.Y)
    IMIMLC("paper").fit(data).save(tmp_path / "model")
    cli(
        "predict",
        tmp_path / "model",
        shards,
        "-o",
        tmp_path / "a.csv",
        "--instances",
        tmp_path / "i.csv",
    )
    assert pd.read_csv(tmp_path / "i.csv").start.tolist() == [0, 0.75, 1] * 40
    assert "no empty folder" in refused("embed", listed, "-o", shards)


def test_embed_writes_pictures_as_vectors(tmp_path):
    settings = json.dumps({key: TINY[key] for key in ("backbone", "pretrained", "image_size")})
    (job := tmp_path / "job.yaml").write_text(f"model: {settings}")
    cli("embed", write_pictures(tmp_path / "pictures"), "-o", tmp_path / "s", "--job", job)
    assert repr(read_dataset(tmp_path / "s")) == "<LabeledData: 48 vectors, 3 labels>"


@pytest.mark.parametrize(
    "model", [IMIMLC(), IMIMLC("paper"), CoASL(n_epochs=30, blend=False)], ids=repr
)
def test_instance_probabilities_compare_between_bags(model):
    """A bag's first instances are those of its labels, in their order."""
    test = separable_bags(seed=1)
    scores = np.concatenate(
        model.set_params(random_state=0).fit(separable_bags(200)).predict_instances(test)
    )
    truth = np.concatenate([np.eye(5)[[*np.flatnonzero(row), 4], :4] for row in test.Y]) == 1
    assert np.quantile(scores[truth], 0.1) > np.quantile(scores[~truth], 0.98)
    assert 0 <= scores.min() <= scores.max() <= 1


def test_a_table_gets_events_from_its_own_times_and_a_warning_of_a_huge_bag(tmp_path):
    data = separable_bags()
    IMIMLC(random_state=0).fit(data).save(model := tmp_path / "model")
    starts = np.concatenate([np.arange(len(bag)) * 2.0 for bag in data.X])
    table = instance_table(data, start_s=starts, end_s=starts + 1).to_pandas()
    table.to_csv(file := tmp_path / "calls.csv", index=False)
    cli("predict", model, file, "-o", tmp_path / "a.csv", "--events", tmp_path / "e.parquet")
    events = pd.read_parquet(tmp_path / "e.parquet")
    assert events[events.id == "b0"].start.tolist() == [2 * n for n in range(int(data.Y[0].sum()))]
    table.assign(bag="all").drop(columns="end_s").to_csv(file, index=False)
    assert "1 bag far larger" in cli("predict", model, file, "-o", tmp_path / "a.csv").stderr
    assert '"end"' in refused(
        "predict", model, file, "-o", tmp_path / "a.csv", "--events", tmp_path / "e.csv"
    )
    with pytest.warns(DataWarning, match="far larger"):
        load_model(model).predict(
            LabeledData([np.concatenate(data.X)], feature_names=data.feature_names)
        )


def test_neighbouring_windows_join_and_each_accounts_for_its_half_of_an_overlap():
    spans = np.array([[0, 1], [0.5, 1.5], [1, 2], [1.5, 2.5], [4, 5]])
    scores = np.array([0.6, 0.9, 0.1, 0.7, 0.8])
    events = list(join_instances(spans, scores > 0.5, scores, joins_gaps=False))
    assert events == [(0, 1.25, 0.9), (1.75, 2.5, 0.7), (4, 5, 0.8)]


def test_digital_silence_and_another_sample_rate_are_no_calls(sound_run, tmp_path):
    noise, model = media.sound([], 8, seed=99), load_model(sound_run)
    sounds = {
        "dropout": (noise * (abs(np.arange(len(noise)) - 30_000) > 11_000), 8000),
        "zeros": (noise * 0, 8000),
        "empty": (noise[:0], 8000),
        "faster": (resample_poly(noise[:16_000], 6, 1), 48_000),
    }
    for name, sound in sounds.items():
        soundfile.write(tmp_path / f"{name}.wav", *sound)
    paths = [tmp_path / f"{name}.wav" for name in sounds]
    assert not model.predict(paths).any()
    dropout, zeros, *_ = model.predict_instances(paths)
    assert (dropout.shape, zeros.shape, zeros.max()) == ((11, 2), (11, 2), 0)
    soundfile.write(paths[0], noise, 4000)
    with pytest.warns(DataWarning, match="sampled at 4,000 Hz"):
        model.predict(paths)


def test_ravens_times_count_whole_files_and_no_annotation_is_replaced(sound_run, tmp_path):
    soundfile.write(tmp_path / "a.wav", media.sound([("owl", 2.6)], 4.08, seed=98), 8000)
    soundfile.write(tmp_path / "b.wav", media.sound([("wren", 1)], seed=99), 8000)
    (listed := tmp_path / "l.csv").write_text('file\n"a.wav#t=0,2"\n"a.wav#t=2,4"\nb.wav')
    command = ["predict", sound_run, listed, "-o", tmp_path / "f.csv", "--events"]
    for _ in range(2):
        cli(*command, tmp_path / "calls.txt")
    raven = pd.read_csv(tmp_path / "calls.txt", sep="\t")
    assert raven["Begin File"].tolist() == ["a.wav", "b.wav"]
    np.testing.assert_allclose(raven["Begin Time (s)"] - raven["File Offset (s)"], [0, 4.08])
    (tmp_path / "a.txt").write_text("1\t2\towl")
    assert "is not replaced" in refused(*command, tmp_path / "a.txt")
    for part in ("30,40", "2,1"):
        listed.write_text(f'file\n"a.wav#t={part}"')
        assert "no part of a recording" in refused(*command[:-1])
