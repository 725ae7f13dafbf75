"""Networks from folders and .onnx files are fed as they declare, and stay in the model file."""

import json
import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy
import soundfile
import timm
import torch
from PIL import Image

from raymiml import CoASL, load_model, read_dataset
from raymiml.core.errors import InputError
from raymiml.encoders.picture_encoder import PictureEncoder
from raymiml.encoders.recording_encoder import RecordingEncoder
from raymiml.encoders.text_encoder import TextEncoder
from raymiml.estimators.base import fitted_model
from raymiml.estimators.coasl import CoASLSpec
from raymiml.storage.location import Location
from raymiml.storage.model_file import read_model, write_model
from tests import media
from tests.encoders import networks
from tests.helpers import cli, refused, write_pictures

QUICK = {"n_epochs": 2, "blend": False, "random_state": 0}


def for_pictures(name, **settings):
    usual = {"encoder": str(name), "image_size": "auto", "pretrained": True}
    return PictureEncoder.open(usual | settings, 0)


def for_sound(name, **settings):
    usual = dict.fromkeys(("window", "hop", "band", "sample_rate"), "auto")
    settings = usual | {"encoder": str(name), "pretrained": True} | settings
    return RecordingEncoder.open(RecordingEncoder.resolve([], settings), 0)


@pytest.fixture
def picture(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "picture.png")
    return str(tmp_path / "picture.png"), pixels


@pytest.mark.parametrize("family", networks.PICTURE_MODELS)
def test_a_picture_model_gives_what_transformers_does(family, picture, tmp_path):
    whole = networks.write_picture_model(tmp_path, family)
    [(features, _)] = for_pictures(tmp_path).encode([picture[0]])
    inputs = (picture[1] / 255 - networks.COLOURS["image_mean"]) / networks.COLOURS["image_std"]
    with torch.no_grad():
        tower = getattr(whole, "vision_model", whole.base_model)
        outputs = tower(torch.tensor(inputs).float().permute(2, 0, 1)[None])
    tokens = outputs.last_hidden_state[0]
    pooled = tokens[0] if family == "vit" else outputs.pooler_output.flatten()
    expected = pooled[None] if family == "resnet" else torch.cat([tokens[-64:], pooled[None]])
    np.testing.assert_allclose(features, expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["vit", "clip", "siglip"])
def test_another_size_is_made_a_whole_number_of_patches(family, picture, tmp_path):
    networks.write_picture_model(tmp_path, family)
    encoder = for_pictures(tmp_path, image_size=18)
    assert encoder.config["image_size"] == 20
    assert encoder.encode([picture[0]])[0].features.shape == (26, 16)


@pytest.mark.parametrize("prefix", ["", "hf-hub:"])
def test_a_timm_repository_brings_its_arguments_and_its_colours(prefix, picture, tmp_path):
    model = timm.create_model("test_resnet", channels=(8, 8, 8, 24)).eval()
    model.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "input_size": (3, 32, 32)}
    timm.models.save_for_hf(
        model, tmp_path, model_args={"channels": (8, 8, 8, 24)}, safe_serialization=True
    )
    [(features, _)] = for_pictures(f"{prefix}{tmp_path}").encode([picture[0]])
    inputs = (picture[1] / 255 - (0.1, 0.2, 0.3)) / model.pretrained_cfg["std"]
    model.reset_classifier(0)
    expected = model(torch.tensor(inputs).float().permute(2, 0, 1)[None]).detach()
    np.testing.assert_allclose(features, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [("batch", 3, 8, 8), (1, 8, 8, 3)])
def test_an_onnx_file_encodes_pictures(shape, tmp_path):
    data = read_dataset(write_pictures(tmp_path / "pictures"))
    file = networks.write_colour_meter(tmp_path / "colours.onnx", shape)
    (tmp_path / "preprocessor_config.json").write_text('{"do_normalize": false}')
    colours = np.asarray(Image.open(data.X[0])).mean(axis=(0, 1)) / 255
    assert for_pictures(file).encode(data.X[:3])[0].features[0] == pytest.approx(colours, abs=0.01)
    assert (
        CoASL(backbone=file, blend=False, n_epochs=40, random_state=0).fit(data).score(data) > 0.9
    )
    with pytest.raises(InputError, match="cannot be fine-tuned"):
        CoASL(backbone=file, freeze_backbone=False).fit(data)


@pytest.mark.parametrize("freeze_backbone", [True, False])
def test_the_model_file_has_the_weights_under_their_published_names(freeze_backbone, tmp_path):
    networks.write_picture_model(folder := tmp_path / "dinov2")
    published = safetensors.numpy.load_file(folder / "model.safetensors")
    data = read_dataset(write_pictures(tmp_path / "pictures", 16))
    model = CoASL(backbone=folder, freeze_backbone=freeze_backbone, **QUICK).fit(data)
    model.save(tmp_path / "model")
    shutil.rmtree(folder)
    stored = safetensors.numpy.load_file(tmp_path / "model")
    for key in published:
        assert sum(name.endswith(f".{key}") for name in stored) == (1 if freeze_backbone else 2)
    probabilities = load_model(tmp_path / "model").predict_proba(data)
    np.testing.assert_array_equal(probabilities, model.predict_proba(data))


@pytest.mark.parametrize(
    ("settings", "backbone", "is_frozen"),
    [
        ({}, "facebook/dinov2-small", True),
        ({"freeze_backbone": False}, "resnet50", False),
        ({"pretrained": False}, "resnet50", False),
        ({"pretrained": "w.pth", "freeze_backbone": True}, "resnet50", True),
        ({"backbone": "resnet18"}, "resnet18", False),
        ({"encoder": "resnet18"}, "resnet18", True),
    ],
)
def test_the_default_is_frozen_and_a_named_backbone_is_fine_tuned(
    settings, backbone, is_frozen, squares
):
    used = CoASLSpec.create(**settings).effective_settings(read_dataset(squares[0]))
    assert (used["backbone"], used["freeze_backbone"]) == (backbone, is_frozen)


def test_neither_a_repositorys_code_nor_its_pickle_runs(tmp_path):
    model = networks.write_picture_model(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    values = json.loads((tmp_path / "config.json").read_text())
    values |= {"return_dict": False, "output_attentions": True}
    values["auto_map"] = {"AutoModel": "own.Model", "AutoConfig": "own.Config"}
    (tmp_path / "config.json").write_text(json.dumps(values))
    assert "auto_map" not in for_pictures(tmp_path).config["network"]
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    torch.save(model.state_dict(), tmp_path / "adapter_model.bin")
    values["transformers_weights"] = "adapter_model.bin"
    (tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(InputError, match=r"no file named model\.safetensors"):
        for_pictures(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(values | {"model_type": "own"}))
    with pytest.raises(InputError, match="never runs a repository's own code"):
        for_pictures(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_network_that_does_not_suit_is_named(dinov2, tmp_path):
    text = media.write_text_encoder(tmp_path / "bert")
    with pytest.raises(InputError, match='"bert", which takes no pictures'):
        for_pictures(text)
    with pytest.raises(InputError, match='"dinov2", which takes no sound'):
        for_sound(dinov2)
    with pytest.raises(InputError, match="cannot encode sentences"):
        TextEncoder.open({"encoder": str(dinov2)}, 0)
    with pytest.raises(InputError, match="no such folder"):
        for_pictures(tmp_path / "missing")
    with pytest.raises(InputError, match="its own weights"):
        for_pictures(dinov2, pretrained=False)
    shutil.copy(dinov2 / "config.json", text)
    with pytest.raises(InputError, match="its weights lack"):
        for_pictures(text)


@pytest.mark.parametrize(
    ("family", "rate", "window"),
    [("wav2vec2", 16_000, 1), ("whisper", 16_000, 2), ("ast", 16_000, 1.5), ("clap", 48_000, 3)],
)
def test_a_sound_model_hears_its_own_rate_and_window(family, rate, window, tmp_path):
    networks.write_sound_model(folder := tmp_path / "network", family)
    encoder, files = for_sound(folder), []
    assert (encoder.config["sample_rate"], encoder.config["window"]) == (rate, window)
    rng = np.random.default_rng(0)
    pitches, phases = rng.uniform(50, 3000, (2, 400)), rng.uniform(0, 7, 400)
    for own_pitches, own_rate in (
        (pitches[0], 48_000),
        (pitches[0], 96_000),
        (pitches[1] / 4, 48_000),
    ):
        seconds = np.arange(3 * own_rate)[:, None] / own_rate
        samples = np.sin(2 * np.pi * own_pitches[:40] * seconds + phases[:40]).mean(axis=1)
        files.append(str(tmp_path / f"{len(files)}.wav"))
        soundfile.write(files[-1], samples, own_rate, "FLOAT")
    usual, faster, other = (own.features for own in encoder.encode(files))
    assert abs(faster - usual).mean() < 0.2 * abs(other - usual).mean()
    data = read_dataset(media.write_recordings(tmp_path / "clips", 8))
    model = CoASL(encoder=folder, **QUICK).fit(data)
    model.save(tmp_path / "model")
    shutil.rmtree(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYMIML_CACHE_GB", "0")
        probabilities = load_model(tmp_path / "model").predict_proba(data)
    np.testing.assert_allclose(probabilities, model.predict_proba(data), atol=1e-5)


def test_perch_trains_and_predicts_after_its_file_is_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAYMIML_CACHE_GB", "0")
    listed = media.write_recordings(tmp_path / "clips")
    networks.write_perch(tmp_path / "perch.onnx", save_as_external_data=True, location="weights")
    options = ["-o", "run", "--ray", "off", "--set", "model.encoder=perch.onnx"]
    assert "model.sample_rate=32000" in refused("train", listed, *options)
    cli("train", listed, *options, "--set", "model.sample_rate=32000")
    for name in ("perch.onnx", "weights"):
        (tmp_path / name).unlink()
    model = load_model("run")
    config = fitted_model(model).encoder.config
    assert (config["window"], config["n_features"]) == (5, 1536)
    soundfile.write("new.wav", media.sound([("wren", 1)], rate=44_100, seed=99), 44_100)
    soundfile.write("faint.wav", soundfile.read("new.wav")[0] / 10 + 0.3, 44_100, "FLOAT")
    assert model.predict(["new.wav"]).tolist() == [[0, 1]]
    assert model.predict_proba(["faint.wav"]) == pytest.approx(
        model.predict_proba(["new.wav"]), abs=1e-3
    )


def test_what_is_unclear_about_an_onnx_file_is_named(tmp_path):
    file = networks.write_perch(tmp_path / "a.onnx", ("frames_out", "pooled", "logits"))
    with pytest.raises(InputError, match=r'"frames_out".*"pooled".*"logits"'):
        for_sound(file, sample_rate=32_000)
    networks.write_perch(file, ("embedding", "pooled", "logits"))
    with pytest.raises(InputError, match="one vector for each"):
        for_sound(file, sample_rate=32_000)
    networks.write_perch(file, batch=2)
    assert for_sound(file, sample_rate=32_000, window=1).config["n_features"] == 1536
    with pytest.raises(InputError, match="at most 5 s"):
        for_sound(file, sample_rate=32_000, window=6)
    with pytest.raises(InputError, match="Leave band out"):
        for_sound(file, sample_rate=32_000, band=[15_000, 90_000])
    with pytest.raises(InputError, match="no square colour pictures"):
        for_pictures(file)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match="no whole ONNX model"):
        for_sound(file, sample_rate=32_000)


def test_a_model_files_graph_reads_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = read_dataset(media.write_recordings(tmp_path / "clips", 8))
    file = networks.write_perch(tmp_path / "a.onnx", save_as_external_data=True, location="weights")
    CoASL(encoder=file, sample_rate=32_000, **QUICK).fit(data).save("model")
    header, arrays = read_model(Location.of("model"))
    graph = onnx.load(file, load_external_data=False).SerializeToString()
    write_model(
        Location.of("model"),
        header,
        arrays | {"encoder._extra_state": np.frombuffer(graph, np.uint8)},
    )
    with pytest.raises(InputError, match="cannot run this model"):
        load_model("model").predict(data)


def declare(folder, pooling, usage=None, **sentence_bert):
    module = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": [module],
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": sentence_bert,
        "config_sentence_transformers.json": usage or {},
    }.items():
        (folder / name).write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "pooling", "usage", "prompt", "pool"),
    [
        (
            "bge",
            {"pooling_mode_cls_token": True},
            {"prompts": {"query": "owl "}},
            "",
            lambda t: t[0],
        ),
        ("newer", {"pooling_mode": "max"}, None, "", lambda t: t.amax(0)),
        ("e5-small", {"pooling_mode_mean_tokens": True}, None, "query: ", lambda t: t.mean(0)),
        (
            "prompted",
            {"pooling_mode": "mean", "include_prompt": False},
            {"prompts": {"Classification": "the night "}},
            "the night ",
            lambda t: t[3:].mean(0),
        ),
    ],
)
def test_a_text_model_pools_and_prompts_as_it_declares(
    name, pooling, usage, prompt, pool, tmp_path
):
    from transformers import AutoModel, AutoTokenizer

    declare(folder := media.write_text_encoder(tmp_path / name), pooling, usage, max_seq_length=8)
    sentences = ["An owl", "The rain falls the wind is up some wren sings"]
    encoded = TextEncoder.open({"encoder": str(folder)}, 0).encode(sentences)
    for sentence, (features, _) in zip(sentences, encoded, strict=True):
        inputs = AutoTokenizer.from_pretrained(folder)(
            prompt + sentence, return_tensors="pt", max_length=8, truncation=True
        )
        expected = pool(AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[0]).detach()
        np.testing.assert_allclose(features[0], expected / expected.norm(), atol=1e-5)


@pytest.mark.parametrize("kind", ["pictures", "recordings", "texts"])
def test_a_model_keeps_the_precision_that_it_was_trained_with(kind, dinov2, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYMIML_CACHE_GB", "0")
    data, settings = {
        "pictures": lambda: (read_dataset(write_pictures(tmp_path, 16)), {"encoder": dinov2}),
        "recordings": lambda: (read_dataset(media.write_recordings(tmp_path, 8)), media.SOUND),
        "texts": lambda: (media.texts(16), {"encoder": media.write_text_encoder(tmp_path)}),
    }[kind]()

    def on_machine(has_bfloat16):
        for module in ("devices", "torch_network"):
            monkeypatch.setattr(f"raymiml.encoders.{module}.has_bfloat16", lambda _: has_bfloat16)

    def on_both(model):
        model.save(tmp_path / "model")
        for has_bfloat16 in (False, True):
            on_machine(has_bfloat16)
            yield load_model(tmp_path / "model").predict_proba(data[:4])

    np.testing.assert_array_equal(*on_both(CoASL(**settings, **QUICK).fit(data)))
    np.testing.assert_array_equal(
        *on_both(CoASL(**settings, **QUICK, mixed_precision=False).fit(data))
    )
    without, with_it = on_both(CoASL(**settings, **QUICK).fit(data))
    assert 0 < abs(without - with_it).max() < 0.05


def test_robertas_reserved_positions_take_no_tokens(tmp_path):
    from transformers import RobertaConfig, RobertaModel

    declare(media.write_text_encoder(tmp_path), {}, max_seq_length=12)
    config = RobertaConfig(vocab_size=40, max_position_embeddings=12, **networks.TOWER)
    RobertaModel(config).save_pretrained(tmp_path)
    encoder = TextEncoder.open({"encoder": str(tmp_path)}, 0)
    assert encoder.config["max_tokens"] == 10
    assert np.isfinite(encoder.encode(["an owl " * 20])[0].features).all()


def test_sizes_that_no_weights_account_for_are_refused(tmp_path):
    networks.write_sound_model(tmp_path, "whisper")
    whisper = for_sound(tmp_path)
    meter = for_pictures(networks.write_colour_meter(tmp_path / "a.onnx"))
    timm_network = for_pictures("test_resnet", pretrained=False)
    deep = {"architecture": "densenet121", "arguments": {"block_config": [10**6]}}
    for encoder, changes in (
        (whisper, {"extractor": whisper.config["extractor"] | {"n_fft": 200_000}}),
        (meter, {"onnx": meter.config["onnx"] | {"batch_size": 400_000}}),
        (timm_network, {"timm": deep}),
    ):
        with pytest.raises(ValueError, match="past the limit"):
            type(encoder)(encoder.config | changes, encoder.weights).check_size()
    assert (whisper.gains_from_gpu, meter.gains_from_gpu) == (True, False)
