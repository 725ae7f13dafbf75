"""Credentials in a URI open the store, and are in nothing that is printed or stored."""

import base64
import io
import logging
import re
import traceback
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from botocore.credentials import Credentials

from raymiml import CoASL, LabeledData, load_model, read_dataset, run
from raymiml.core import progress
from raymiml.core.credentials import without_credentials
from raymiml.core.errors import InputError
from raymiml.encoders import timm_networks
from raymiml.storage.location import Location
from tests import media, s3_mock
from tests.helpers import TINY, cli, write_pictures

# Real secrets hold slashes and pluses, and people paste them as they are.
KEY, SECRET = "AKIAEXAMPLE", "wJalrXUtn/K7MDENG+bPxRfiCY"
ANY_PART = re.compile(rb"AKIAEXAMPLE|wJalrXUtn|K7MDENG|bPxRfiCY")
SOUND = ["--set", "model.encoder=test_resnet", "--set", "model.pretrained=false"]
QUICK = ["--ray", "off", "--set", "model.recipe=paper"]


class Store:
    """The mock, which only URIs with the secret reach, and a search of all that has come out."""

    def __init__(self, s3, caplog):
        self.s3, self._caplog, self.printed, self._given = s3, caplog, [], set()

    def uri(self, name):
        return self.s3.uri(name).replace("://", f"://{KEY}:{SECRET}@")

    def put(self, name, content):
        """Store a user's own file, which may hold the secret."""
        self._given.add(name)
        self.s3.put(name, content)

    def cli(self, *arguments, status=0):
        self.printed.append(cli(*arguments, status=status).output)
        return self.printed[-1]

    def leaks(self):
        found = {name: own for name, own in self.s3.objects().items() if name not in self._given}
        for name in [name for name in found if name.endswith(".parquet")]:
            table = pq.read_table(io.BytesIO(found[name]))
            found[name] = f"{table.schema.metadata} {table.to_pydict()}".encode()
        for name in [name for name in found if name.endswith(".html")]:
            plots = re.findall(rb"svg\+xml;base64,([\w+/=]+)", found[name])
            found[name] += b"".join(map(base64.b64decode, plots))
        found |= {"printed": "".join(self.printed).encode(), "log": self._caplog.text.encode()}
        return {
            name: content[max(0, at.start() - 80) : at.end()]
            for name, content in found.items()
            if (at := ANY_PART.search(content))
        }


@pytest.fixture
def store(strict_s3, monkeypatch, caplog):
    # The environment keeps the mock's usual keys, which it then refuses.
    monkeypatch.setattr(s3_mock, "_CREDENTIALS", Credentials(KEY, SECRET))
    caplog.set_level(logging.INFO, "raymiml")
    return Store(strict_s3, caplog)


def interrupt_at(name, number):
    seen = []

    def listen(stage):
        seen.extend([stage] * (stage.name == name and stage.seconds is not None))
        if len(seen) == number:
            seen.append(stage)
            raise KeyboardInterrupt

    return progress.listening(listen)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://K:a/b+c@bucket/x@2x.png?region=r", "s3://bucket/x@2x.png?region=r"),
        ("s3://K:12/ab@bucket/x", "s3://bucket/x"),
        ("'s3://K:p@ss@bucket' and gs://K:S@other.", "'s3://bucket' and gs://other."),
        ('it holds "s3://K:wJalrXUtn/K7", which', 'it holds "s3://", which'),
        ("https://TOKEN@host/x", "https://host/x"),
        ("abfs://box@account/x?sv=1&sig=a%2F: no file", "abfs://box@account/x?sv=1: no file"),
        ("s3://b/a b.wav?token=S&region=r#t=1,2", "s3://b/a b.wav?region=r#t=1,2"),
        ("s3://b/x?session_token=A/B+c==&access_key=K", "s3://b/x"),
        ('<a href="https://h/x?v=1&amp;X-Amz-Signature=S">', '<a href="https://h/x?v=1">'),
        ("s3://b/x?endpoint_override=http://u:S@h:90", "s3://b/x?endpoint_override=http://h:90"),
    ],
)
def test_what_is_left_is_the_same_uri(text, expected):
    assert without_credentials(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/12:30@site.wav",
        "s3://bucket: no such folder, nor is s3://localhost:9000/bucket",
        "http://localhost:8000/a@2x.png",
        "http://[::1]:8000/a@2x.png",
        "hdfs://ana@host:8020/a@b",
        "hf://datasets/a/b@main",
        "https://host/picture?key=7",
        "https://shop.org/item?token_id=7&signature_dish=3",
        "s3://b/rec&secretary=1/x.wav",
        "s3://bucket?endpoint_override=127.0.0.1:9000&region=r",
        "file://C:/a@b",
        "ana:x@example.org?token=7",
    ],
)
def test_other_text_stays(text):
    assert without_credentials(text) == text


def test_ids_that_only_credentials_tell_apart_are_refused():
    with pytest.raises(InputError, match="differ only in what looks like"):
        LabeledData([[0.5], [1.5]], ids=["https://shop.org/?token=1", "https://shop.org/?token=2"])


def test_a_round_of_review_on_recordings_leaks_nothing(store, tmp_path):
    listed = media.write_recordings(tmp_path / "clips", 24)
    store.s3.put_folder("clips", listed.parent)
    rows = [line.split(",") for line in listed.read_text().splitlines()[1:]]
    lines = [f"{store.uri(f'clips/{name}')},{labels}" for name, labels in rows]
    store.put("list.csv", "\n".join(["file,species", *lines]))
    store.put("trusted.csv", f"id,label,checked\n{store.uri('clips/clip1.wav')},owl,1\n")
    data, trusted = store.uri("list.csv"), ["--trusted", store.uri("trusted.csv")]

    store.cli("inspect", data, "--json")
    store.cli("audit", data, "-o", store.uri("audit"), *QUICK, *SOUND, "--set", "split.n_folds=2")
    suspects = store.s3.objects()["audit/suspects.csv"].decode().splitlines()
    assert suspects[1].startswith(store.s3.uri("clips/").partition("?")[0])
    store.put("checked.csv", f"{suspects[0]}\n{suspects[1]}1\n")
    trusted += ["--trusted", store.uri("checked.csv")]

    train = ["train", data, "-o", store.uri("run"), *trusted, *QUICK, *SOUND]
    with interrupt_at("Encoding", 1), pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
        store.cli(*train, status=130)
    store.cli(*train, "--resume")
    assert "already finished" in store.cli(*train, "--resume")

    outputs = ["-o", store.uri("out.parquet"), "--explain", "--instances", store.uri("all.csv")]
    store.cli("predict", store.uri("run"), data, *outputs, "--events", store.uri("raven.txt"))
    store.cli("embed", data, "-o", store.uri("shards"), "--ray", "off", *SOUND)
    store.cli("train", store.uri("shards"), "-o", store.uri("second"), *QUICK)
    outputs = ["-o", store.uri("out.csv"), "--events", store.uri("raven.txt")]
    store.cli("predict", store.uri("second"), store.uri("shards"), *outputs)
    assert "/clips/clip1.wav" in store.s3.objects()["raven.txt"].decode()
    assert not store.leaks()


def test_a_resumed_sweep_over_weights_at_uris_leaks_nothing(store, tmp_path):
    import safetensors.torch

    store.s3.put_folder("pictures", write_pictures(tmp_path / "pictures", 24).parent)
    for name in "ab":
        weights = timm_networks.build(TINY["backbone"], TINY["image_size"], {}).state_dict()
        store.put(f"{name}.safetensors", safetensors.torch.save(weights))
    uris = [store.uri(f"{name}.safetensors") for name in "ab"]
    settings = f"backbone: {TINY['backbone']}, image_size: {TINY['image_size']}, n_epochs: 1"
    job = f"""
        data: {{train: pictures/list.csv}}
        model: {{{settings}, freeze_backbone: true, blend: false, pretrained: false}}
        search: {{space: {{pretrained: {uris}}}}}
    """
    store.put("job.yaml", job)
    tune = ["tune", "--job", store.uri("job.yaml"), "-o", store.uri("run"), "--ray", "off"]
    with interrupt_at("Trial", 2):
        store.cli(*tune, status=130)
    assert "2 finished trials" in store.cli(*tune, "--resume")

    stored = load_model(store.uri("run")).pretrained
    assert stored in [store.s3.uri(f"{name}.safetensors") for name in "ab"]
    model = CoASL(**TINY | {"pretrained": uris[0], "n_epochs": 1, "freeze_backbone": True})
    model.fit(read_dataset(store.uri("pictures/list.csv"))).save(store.uri("model"))
    assert any("tensorboard/trial" in name for name in store.s3.objects())
    assert not store.leaks()


def test_annotated_recordings_and_a_file_of_labels_are_reached(store, tmp_path):
    store.s3.put_folder("clips", media.write_recordings(tmp_path / "clips", 4).parent)
    store.put("clips/clip1.txt", "0.2\t0.5\towl\n")
    assert read_dataset(store.uri("clips"), blank="absent").label_names == ["owl"]
    store.put("x.csv", "id,a,b\nu,0.5,1.5\nv,0.1,1.2\n")
    store.put("y.csv", "id,owl\nu,1\nv,0\n")
    store.cli("inspect", store.uri("x.csv"), "--labels", store.uri("y.csv"))
    assert not store.leaks()


def test_failures_and_their_commands_leak_nothing(store, bag_file):
    store.put("gaps.csv", "a,b,labels\n0.5,,owl\n0.1,1.5,wren\n")
    assert "--gaps median" in store.cli("inspect", store.uri("gaps.csv"), status=2)
    for path in ("missing.csv", "../outside.csv"):
        store.cli("inspect", store.uri(path), status=2)
    store.cli("inspect", "a.csv", store.uri("one-too-many.csv"), status=2)
    store.cli("inspect", f"{store.s3.uri('a.csv')}&secret_key={SECRET}", status=2)
    store.s3.fails = lambda action, key: action == "PUT" and key.endswith("model.safetensors")
    store.cli("train", bag_file, "-o", store.uri("run"), *QUICK, status=2)
    assert b"cannot be written" in store.s3.objects()["run/run.json"]
    for uri in (store.uri("missing.csv"), f"nothing://{KEY}:{SECRET}@bucket/a.csv"):
        with pytest.raises((ValueError, OSError)) as caught:
            read_dataset(uri)
        store.printed += [*traceback.format_exception(caught.value), repr(caught.value)]
    store.printed.append(repr(Location.of(store.uri("a"))))
    assert not store.leaks()


@pytest.mark.ray
def test_workers_open_uris_with_credentials(store, tmp_path, on_two_nodes):
    from tests.helpers import separable_bags, write_shards

    store.s3.put_folder("shards", Path(write_shards(tmp_path / "shards", separable_bags())))
    job = {"data": {"train": store.uri("shards")}, "model": {"recipe": "paper"}}
    assert run(job | {"resources": {"n_workers": 2}}, store.uri("run"))["test"]["f1_micro"] > 0.8
    assert b"tasks_by_node" in store.s3.objects()["run/history.jsonl"]
    store.cli("predict", store.uri("run"), store.uri("shards"), "-o", store.uri("out.csv"))
    assert not store.leaks()
