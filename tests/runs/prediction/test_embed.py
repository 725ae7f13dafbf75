"""`embed`: its folder, the encoding that its shards record, and predictions from them."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import soundfile

from raymiml import IMIMLC, load_model, read_dataset
from raymiml.core import progress
from raymiml.core.errors import DataWarning
from tests import media
from tests.helpers import TINY, cli, refused, write_pictures

SOUND = ["--ray", "off", "--set", "model.encoder=test_resnet", "--set", "model.pretrained=false"]
QUICK = ["--ray", "off", "--set", "model.recipe=paper"]
BAND = ["--set", "model.band=[100, 3600]"]
SHARDS = [f"part-0000{number}-of-00003.parquet" for number in range(3)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with clips, their shards, a run on those, and two long recordings in `new`."""
    folder = tmp_path_factory.mktemp("embedded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        listed = media.write_recordings(folder / "clips")
        cli("embed", listed, "-o", folder / "shards", *SOUND, *BAND)
    cli("train", folder / "shards", "-o", folder / "run", "--ray", "off")
    (folder / "new").mkdir()
    soundfile.write(folder / "new/a.wav", media.sound([], seconds=5, seed=100), 8000)
    soundfile.write(folder / "new/long.wav", media.sound([("owl", 14.8)], 20, seed=101), 8000)
    return folder


@pytest.fixture
def few(tmp_path, monkeypatch):
    """Six clips, which make three shards."""
    monkeypatch.setattr("raymiml.data.kinds.recordings.Recordings.shard_size", 2)
    return media.write_recordings(tmp_path / "few", 6)


def as_released(folder):
    """Take from shards what the first release did not write."""
    for shard in folder.glob("*.parquet"):
        table = pq.read_table(shard).drop_columns(["path", "duration"])
        kept = {key: value for key, value in table.schema.metadata.items() if key == b"label_names"}
        pq.write_table(table.replace_schema_metadata(kept), shard)


def test_a_second_embed_is_kept_out_of_the_folder(few, tmp_path):
    messages = []

    def start_another(stage):
        if stage.name == "Writing shards" and not messages:
            messages.append(refused("embed", few, "-o", tmp_path / "s", *SOUND, *BAND))

    with progress.listening(start_another):
        cli("embed", few, "-o", tmp_path / "s", *SOUND)
    assert "another run is using this folder" in messages[0]
    assert sorted(os.listdir(tmp_path / "s")) == ["_backgrounds.safetensors", *SHARDS]


def test_a_killed_embed_is_finished_by_the_same_command(few, tmp_path):
    program = """if True:
        import os, signal
        from raymiml.data.kinds import KINDS
        from raymiml.cli.commands import main
        from raymiml.runs.prediction import embed

        def write_or_die(table, sink, write=embed.pq.write_table, **options):
            write(table, sink, **options)
            if "id" in table.column_names and "clip2.wav" in table["id"].to_pylist():
                os.kill(os.getpid(), signal.SIGKILL)

        KINDS["recordings"].shard_size, embed.pq.write_table = 2, write_or_die
        main()
    """
    command = ["embed", str(few), "-o", str(shards := tmp_path / "s"), *SOUND]
    assert subprocess.run([sys.executable, "-c", program, *command]).returncode == -signal.SIGKILL
    assert len(list(shards.glob(".*.part"))) == 1
    first = (shards / SHARDS[0]).stat().st_ino

    for _ in range(2):
        assert "6 samples to 3 shards" in cli(*command).stdout
    assert sorted(os.listdir(shards)) == ["_backgrounds.safetensors", *SHARDS]
    assert (shards / SHARDS[0]).stat().st_ino == first
    assert read_dataset(shards).ids == read_dataset(few).ids


@pytest.mark.parametrize("change", ["settings", "labels", "sound", "foreign shard"])
def test_embed_leaves_the_shards_of_another_job(change, few, tmp_path):
    cli("embed", few, "-o", shards := tmp_path / "s", *SOUND)
    if change == "labels":
        few.write_text(few.read_text().replace("clip1.wav,owl", "clip1.wav,wren"))
    if change == "sound":
        shutil.copy(few.parent / "clip0.wav", few.parent / "clip1.wav")
    if change == "foreign shard":
        pd.DataFrame({"id": ["mine"]}).to_parquet(shards / SHARDS[1])
    before = [(shards / name).read_bytes() for name in SHARDS]
    settings = BAND if change == "settings" else []
    assert "Name a new one" in refused("embed", few, "-o", shards, *SOUND, *settings)
    assert [(shards / name).read_bytes() for name in SHARDS] == before


def test_people_sites_and_parts_are_kept_in_the_shards(few, tmp_path):
    columns = {
        "speaker": list("aabbcc"),
        "site": list("xxxxyy"),
        "split": ["train"] * 4 + ["test"] * 2,
    }
    pd.read_csv(few).assign(**columns).to_csv(few, index=False)
    cli("embed", few, "-o", tmp_path / "s", *SOUND)
    data = read_dataset(tmp_path / "s")
    assert data.groups == columns["speaker"]
    assert {own.name: list(own.values) for own in data.origin.split_columns.values()} == columns


@pytest.mark.parametrize("shard", ["", "part-00000-of-00001.parquet"])
def test_a_long_recording_without_labels_is_predicted_from_its_shards(shard, trained, tmp_path):
    cli("embed", trained / "new", "-o", tmp_path / "s", *SOUND, *BAND)
    outputs = ["-o", tmp_path / "out.csv", "--events", tmp_path / "raven.txt"]
    result = cli("predict", trained / "run", tmp_path / "s" / shard, *outputs)
    assert "Warning" not in result.stderr
    found = pd.read_csv(tmp_path / "out.csv").set_index("id")
    assert found.p_owl["long.wav"] > 0.5 > found.p_owl["a.wav"]
    events = pd.read_csv(tmp_path / "raven.txt", sep="\t").query("Label == 'owl'")
    best = events.loc[events.Score.idxmax()]
    assert 14 <= best["File Offset (s)"] <= 15.1
    assert best["Begin Time (s)"] == 5 + best["File Offset (s)"]
    assert (best["Begin File"], best["Begin Path"]) == ("long.wav", str(trained / "new/long.wav"))
    assert (best["Low Freq (Hz)"], best["High Freq (Hz)"]) == (100, 3600)


def test_shards_give_the_model_and_the_events_of_their_recordings(trained, tmp_path):
    """Among the parts are silence, and files whose ends no part reaches."""
    new = shutil.copytree(trained / "new", tmp_path / "new")
    soundfile.write(new / "silent.wav", np.zeros(24_000), 8000)
    parts = ["a.wav#t=0,2", "silent.wav", "long.wav#t=2,4", "long.wav#t=14,16"]
    pd.DataFrame({"file": parts}).to_csv(listed := new / "list.csv", index=False)
    cli("embed", listed, "-o", tmp_path / "s", *SOUND, *BAND)
    model = IMIMLC("paper", random_state=0, band=(100, 3600), **media.SOUND)
    events = []
    for training, data in (trained / "clips/species.csv", listed), (trained / "shards", "s"):
        model.fit(read_dataset(training)).save(tmp_path / "model")
        outputs = ["-o", tmp_path / "out.csv", "--events", tmp_path / "raven.txt"]
        cli("predict", tmp_path / "model", tmp_path / data, *outputs)
        events.append(pd.read_csv(tmp_path / "raven.txt", sep="\t"))
    pd.testing.assert_frame_equal(*events, atol=1e-3)
    last = events[1].iloc[-1]
    assert last["Begin File"] == "long.wav"
    assert 5 + 3 + 14 <= last["Begin Time (s)"] < last["End Time (s)"] <= 5 + 3 + 16


def test_shards_of_the_first_release_are_predicted_with_their_times(trained, tmp_path):
    parts = [f"{trained}/new/long.wav#t={start},{start + 2}" for start in (12, 14)]
    pd.DataFrame({"file": parts}).to_csv(tmp_path / "list.csv", index=False)
    cli("embed", tmp_path / "list.csv", "-o", tmp_path / "s", *SOUND, *BAND)
    as_released(tmp_path / "s")
    outputs = ["-o", tmp_path / "out.csv", "--events", tmp_path / "raven.txt"]
    assert "cannot be checked" in cli("predict", trained / "run", tmp_path / "s", *outputs).stderr
    last = pd.read_csv(tmp_path / "raven.txt", sep="\t").iloc[-1]
    assert last["Begin File"] == "long.wav"
    assert 14 <= last["Begin Time (s)"] < last["End Time (s)"] <= 16

    as_released(old := shutil.copytree(trained / "shards", tmp_path / "old"))
    with pytest.warns(DataWarning, match="cannot be checked"):
        load_model(trained / "run").predict(read_dataset(old))
    model = IMIMLC("paper").fit(read_dataset(old))
    scores = (model.predict_proba(read_dataset(own)) for own in (old, trained / "shards"))
    np.testing.assert_array_equal(*scores)


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ([], "band [20.0, 16000.0] and not [100.0, 3600.0]"),
        ([*BAND, "--set", "model.hop=1"], "hop 1.0 and not 0.75"),
    ],
)
def test_shards_with_other_settings_are_refused(settings, difference, trained, few, tmp_path):
    cli("embed", few, "-o", other := tmp_path / "other", *SOUND, *settings)
    run, out = trained / "run", tmp_path / "out.csv"
    assert difference in refused("predict", run, other, "-o", out)
    assert difference in refused("predict", run, other / SHARDS[1], "-o", out)
    assert difference in refused("evaluate", run, other)
    for flag in ("--test", "--validation"):
        command = ["train", trained / "shards", flag, other, "-o", tmp_path / "run", *QUICK]
        assert difference in refused(*command)
    with pytest.raises(ValueError, match="embedded otherwise"):
        load_model(run).predict(read_dataset(other))
    shutil.copy(trained / "shards/part-00000-of-00001.parquet", other / "more.parquet")
    assert "more.parquet: it was embedded otherwise" in refused("inspect", other)


def test_a_model_of_shards_says_how_to_give_it_recordings(trained, tmp_path):
    message = refused("predict", trained / "run", trained / "new", "-o", tmp_path / "out.csv")
    assert "`raymiml embed`" in message


def test_shards_of_pictures_need_the_same_size_and_weights(tmp_path):
    listed = write_pictures(tmp_path / "pictures", 16)

    def embed(name, data=listed, *changes):
        settings = [f"model.{key}={TINY[key]}" for key in ("backbone", "pretrained", "image_size")]
        flags = [word for setting in (*settings, *changes) for word in ("--set", setting)]
        cli("embed", data, "-o", tmp_path / name, "--ray", "off", *flags)
        return read_dataset(tmp_path / name)

    model = IMIMLC("paper").fit(embed("train"))
    (bare := listed.parent / "bare.csv").write_text("path\n0.png\n1.png\n")
    assert model.predict(embed("same", bare)).shape == (2, 3)
    with pytest.raises(ValueError, match="image_size 48 and not"):
        model.predict(embed("larger", bare, "model.image_size=48"))
    with pytest.raises(ValueError, match="other weights of"):
        model.predict(embed("drawn anew", bare, "seed=1"))


def test_shards_of_texts_need_the_same_network_under_any_name(tmp_path):
    import safetensors.numpy

    data, table = media.texts(24), tmp_path / "texts.csv"
    columns = dict(zip(data.label_names, data.Y.T.astype(int), strict=True))
    pd.DataFrame({"text": list(data.X), **columns}).to_csv(table, index=False)

    def embed(network):
        flags = ["--text", "text", "--ray", "off", "--set", f"model.encoder={network}"]
        cli("embed", table, "-o", shards := tmp_path / f"of-{network.name}", *flags)
        return shards

    first = media.write_text_encoder(tmp_path / "first")
    IMIMLC("paper").fit(read_dataset(embed(first))).save(tmp_path / "model")
    command = ["predict", tmp_path / "model", "-o", tmp_path / "out.csv"]
    cli(*command, same := embed(shutil.copytree(first, tmp_path / "renamed")))
    assert "for sound" in refused(*command, same, "--events", tmp_path / "raven.txt")

    file = shutil.copytree(first, tmp_path / "tuned") / "model.safetensors"
    weights = {name: 2 * array for name, array in safetensors.numpy.load_file(file).items()}
    safetensors.numpy.save_file(weights, file, {"format": "pt"})
    assert 'the network "tuned" and not "first"' in refused(*command, embed(file.parent))
