"""The routes, without Ray. tests/cluster/test_serve.py runs the server."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from fastapi.testclient import TestClient

from benchmarks.costly_inputs import bag_request, blank_png, noise, picture
from raymiml import IMIMLC, CoASL, load_model, read_dataset
from raymiml.serving.service import PredictionService
from tests import media
from tests.helpers import TINY, cli, separable_bags, separable_vectors, write_pictures

JSON = {"content-type": "application/json"}


def client_of(model_path):
    service = PredictionService(str(model_path), None)

    async def predict_beside_others(request):
        others = [request._replace(samples=request.samples[end:][:1]) for end in (0, -1)]
        return service.predict([others[0], request, others[1]])[1]

    return TestClient(service.build_app(predict_beside_others))


def served(model, folder):
    model.save(folder / "model")
    return client_of(folder / "model")


def assert_answers(response, model, X):
    assert response.status_code == 200, response.text
    answers, names = response.json()["predictions"], np.array(model.label_names_)
    assert [a["labels"] for a in answers] == [names[row == 1].tolist() for row in model.predict(X)]
    probabilities = [[answer["probabilities"][name] for name in names] for answer in answers]
    np.testing.assert_allclose(probabilities, model.predict_proba(X), atol=1e-5)


def as_json(contents):
    return {"samples": [base64.b64encode(content).decode() for content in contents]}


def encoded(paths):
    return as_json(Path(path).read_bytes() for path in paths)


def too_large(client, contents):
    response = client.post("/predict", json=as_json(contents))
    assert response.status_code == 413
    return response.json()["detail"]


@pytest.fixture(scope="module")
def of_bags(tmp_path_factory):
    model = IMIMLC("paper").fit(separable_bags())
    return model, served(model, tmp_path_factory.mktemp("bags"))


def test_bags_as_lists_by_name_and_empty(of_bags):
    (model, client), bags = of_bags, [*separable_bags(3).X, np.empty((0, 6))]
    samples = [bag.tolist() for bag in bags]
    samples[0] = [dict(reversed([*zip(model.feature_names_, r, strict=True)])) for r in samples[0]]
    assert_answers(client.post("/predict", json={"samples": samples}), model, bags)
    assert_answers(client.post("/predict", json={"samples": [[]]}), model, bags[-1:])
    assert client.get("/health").json()["label_names"] == model.label_names_
    body = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]
    assert client.post("/predict", json=body["content"][JSON["content-type"]]["example"]).is_success
    assert client.get("/docs").is_success


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 422, "not valid JSON"),
        (b"\xff\xfe\xfa", 422, "not valid JSON"),
        ("[" * 10**5, 422, "nesting"),
        ('{"samples": []}', 422, "one or more"),
        ('{"samples": ["/etc/passwd"]}', 422, "sample 1 must be a list of instances"),
        ('{"samples": [[1, 2, 3, 4, 5, 6]]}', 422, "list of instances"),
        ('{"samples": [[], [[1, 2]]]}', 422, "sample 2 has 2 features"),
        ('{"samples": [[[1, 2, 3, 4, 5, NaN]]]}', 422, '"f5" is NaN'),
        ('{"samples": [[[1, 2, 3, 4, 5, "\\ud800"]]]}', 422, "no number"),
        (f'{{"samples": [[[1, 2, 3, 4, 5, {10**400}]]]}}', 422, "beyond"),
        ('{"samples": [[{"f0": 1}]]}', 422, 'lacks the features "f1"'),
        (json.dumps({"samples": [[]] * 1001}), 413, "1,000 samples"),
        (bag_request(250_001, b"[]"), 413, "250,000 instances"),
        # These two are no JSON, so they show that nothing was parsed.
        (bag_request(300_000, b"[}"), 413, "250,000 instances"),
        (b"," * 5_000_001, 413, "5,000,000 numbers"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_gets_its_cause(body, status, cause, of_bags):
    response = of_bags[1].post("/predict", content=body, headers=JSON)
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_a_body_past_the_limit_or_of_another_type_is_refused(of_bags, monkeypatch):
    monkeypatch.setattr("raymiml.serving.samples.MAX_BYTES", 10)
    for body in (b" " * 11, iter([b" " * 6] * 2)):
        assert of_bags[1].post("/predict", content=body, headers=JSON).status_code == 413
    assert of_bags[1].post("/predict", data={"a": "b"}).status_code == 415


def test_vectors_with_a_nominal_feature_and_a_gap_are_read_as_their_table_is(tmp_path):
    data = separable_vectors(width=2)
    lines = [
        f"{a},{b},{'wood' if y[0] else 'fen'},{y[0]},{y[1]}"
        for (a, b), y in zip(data.X, data.Y, strict=True)
    ]
    (file := tmp_path / "t.csv").write_text("\n".join(["a,b,habitat,owl,wren", *lines]))
    options = ["--features", "a,b,habitat", "--gaps", "median", "--set", "model.n_epochs=3"]
    cli("train", file, "-o", tmp_path / "run", *options)
    file.write_text("a,b,habitat\n1.5,,wood\n2.5,3.5,fen")
    cli("predict", tmp_path / "run", file, "-o", tmp_path / "p.csv")
    samples = [{"a": 1.5, "b": None, "habitat": "wood"}, {"a": 2.5, "b": 3.5, "habitat": "fen"}]
    answers = client_of(tmp_path / "run").post("/predict", json={"samples": samples}).json()
    expected = np.loadtxt(tmp_path / "p.csv", delimiter=",", skiprows=1, usecols=(2, 3))
    found = [list(answer["probabilities"].values()) for answer in answers["predictions"]]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    for habitat, status in {"Wood": 200, None: 200, "marsh": 422, 3: 422}.items():
        body = {"samples": [{"a": 1, "b": 2, "habitat": habitat}]}
        answer = client_of(tmp_path / "run").post("/predict", json=body)
        assert answer.status_code == status
    assert '"habitat" is 3, and training had only "fen"' in answer.json()["detail"]
    assert "habitat=wood" in load_model(tmp_path / "run").feature_names_


def test_pictures_come_as_content_and_never_as_a_path(tmp_path):
    data = read_dataset(write_pictures(tmp_path))
    client = served(model := CoASL(**TINY).fit(data), tmp_path)
    assert_answers(client.post("/predict", json=encoded(data.X[:4])), model, data[:4])
    raw = {"content": Path(data.X[0]).read_bytes(), "headers": {"content-type": "image/png"}}
    assert_answers(client.post("/predict", **raw), model, data[:1])
    for path in (data.X[0], f"file://{data.X[0]}", "abcd", 7):
        assert client.post("/predict", json={"samples": [path]}).status_code == 422
    for contents, cause in (
        ([blank_png(13_000)], "sample 1: this is past the limit"),
        ([blank_png(13_000) + bytes(10**5)], "bytes of memory for one picture"),
        ([blank_png(5000)] * 21, "500,000,000 pixels"),
    ):
        assert cause in too_large(client, contents)
    cut_short = as_json([picture(8, "PNG"), picture(99, "PNG")[:-40]])
    assert client.post("/predict", json=cut_short).json()["detail"].startswith("sample 2: ")


def test_recordings_in_any_format_up_to_a_length(tmp_path, monkeypatch):
    data = read_dataset(media.write_recordings(tmp_path, 12))
    client = served(model := IMIMLC("paper", **media.SOUND).fit(data), tmp_path)
    paths = [tmp_path / f"a.{ending}" for ending in ("flac", "ogg", "mp3")]
    for path in paths:
        soundfile.write(path, media.sound([("owl", 1)]), 8000)
    assert_answers(client.post("/predict", json=encoded(paths)), model, paths)
    response = client.post("/predict", content=b"text", headers={"content-type": "audio/wav"})
    assert response.json()["detail"].startswith("sample 1: this is no WAV")
    assert str(tmp_path.parents[2]) not in response.text
    assert "4,000,000 Hz" in too_large(client, [noise(2e-6, 50_000_000)])
    assert "numbers of sound" in too_large(client, [noise(1e-5, 4_000_000)] * 70)
    monkeypatch.setattr("raymiml.serving.samples.MAX_WINDOWS", 10)
    assert "10 windows" in too_large(client, [noise(9, 8000)])
    monkeypatch.setattr("raymiml.serving.samples.MAX_SECONDS", 5)
    assert "5 seconds" in too_large(client, [path.read_bytes() for path in paths])


def test_a_text_that_names_a_file_is_a_text(tmp_path):
    encoder, texts = media.write_text_encoder(tmp_path / "bert"), media.texts()
    client = served(model := IMIMLC("paper", encoder=encoder).fit(texts), tmp_path)
    (file := tmp_path / "owl.txt").write_text("An owl hoots.")
    new = [str(file), "", *texts.X[:3]]
    assert_answers(client.post("/predict", json={"samples": new}), model, media.Texts(new))
    response = client.post("/predict", json={"samples": ["A! " * 20_001]})
    assert "20,000 sentences" in response.json()["detail"]
