"""What an encoder cannot read, or cannot tell apart, is refused."""

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from raymiml import IMIMLC, CoASL, LabeledData, Texts, load_model
from raymiml.core.errors import InputError
from raymiml.encoders.text_encoder import MULTILINGUAL_MODEL, TextEncoder
from tests import media
from tests.helpers import ROOT, TINY, refused

THAI = "นกฮูกร้องตอนกลางคืน"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(media.write_text_encoder(tmp_path_factory.mktemp("encoder")))


@pytest.fixture(scope="module")
def stored():
    return load_model(ROOT / "tests/release/format-2/imimlc-texts.safetensors")


def test_a_few_unreadable_texts_stop_training_and_are_named(folder, tmp_path):
    rows = [f"t{n},{text},{'owl' if n % 2 else 'wren'}" for n, text in enumerate(media.texts().X)]
    rows += [f"thai,{THAI},owl", "amharic,ጉጉት በሌሊት ጮኸ,wren"]
    (file := tmp_path / "notes.csv").write_text("\n".join(["id,text,labels", *rows]))
    options = ["--text", "text", "--set", f"model.encoder={folder}"]
    message = refused("train", file, "-o", tmp_path / "run", *options)
    assert '2 texts, with the ids "thai", "amharic"' in message
    assert f"--set model.encoder={MULTILINGUAL_MODEL}" in message


@pytest.mark.parametrize("text", [THAI, "很好", f"The owl {THAI * 2}"])
def test_an_unreadable_text_gets_no_prediction(stored, text):
    for method in (stored.predict_proba, stored.predict_instances):
        with pytest.raises(InputError, match='cannot read most letters of 1 text, with the id "2"'):
            method(Texts(["An owl hoots.", text]))


def test_emoji_and_foreign_names_refuse_no_text(stored):
    texts = ["An owl hoots 🦉🦉🦉", "owl🦉", "🦉", "ಠ_ಠ", "An owl: สมชาย รักธรรมชาติ", "12:30", ""]
    assert stored.predict_proba(Texts([*texts, "An owl " + "fe" * 64])).shape == (8, 2)


def test_a_language_that_is_only_partly_known_stops_training(tmp_path, monkeypatch):
    monkeypatch.setattr(media, "FILLERS", ["夜 雨 大 山"])
    settings = {"encoder": str(media.write_text_encoder(tmp_path))}
    encoder, data = TextEncoder.open(settings, 0), LabeledData(Texts(["夜山大雨梟。"] * 40))
    encoder.require_readable(data, is_training=False)
    with pytest.raises(InputError, match="20% of the letters"):
        encoder.require_readable(data, is_training=True)
    encoder.require_readable(LabeledData(Texts(["An owl: 梟梟"] * 40)), is_training=True)


def test_a_model_keeps_the_rules_that_it_was_trained_with(stored, folder, tmp_path):
    IMIMLC("paper", n_components=1, encoder=folder).fit(media.texts(16)).save(tmp_path / "new")
    new, texts = load_model(tmp_path / "new"), Texts(["An owl hoots। The rain falls।"])
    stored.save(tmp_path / "old")
    models = stored, load_model(tmp_path / "old"), new
    assert [len(model.predict_instances(texts)[0]) for model in models] == [1, 1, 2]


def test_an_emoji_does_not_hide_the_word_that_it_touches(folder):
    encoded = TextEncoder.open({"encoder": folder}, 0).encode(["owl🦉", "owl 🦉", "wren🦉"])
    touching, apart, other = (own.features for own in encoded)
    np.testing.assert_allclose(touching, apart, atol=1e-6)
    assert not np.allclose(touching, other, atol=1e-3)


def test_texts_that_all_encode_alike_stop_a_fit(folder):
    texts = Texts(["", *(chr(0x1F400 + n) for n in range(11))])
    with pytest.raises(InputError, match=r"11 texts .* same features"):
        IMIMLC(encoder=folder).fit(texts, [["owl"], ["wren"]] * 6)


@pytest.mark.parametrize("freeze_backbone", [True, False])
def test_pictures_that_all_encode_alike_stop_a_fit(freeze_backbone, tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(12)]
    for path in paths:
        (notes := PngInfo()).add_text("name", path.name)
        Image.new("RGB", (16, 16), "grey").save(path, pnginfo=notes)
    with pytest.raises(InputError, match=r"12 pictures .* same features"):
        CoASL(**TINY, freeze_backbone=freeze_backbone).fit(paths, [["owl"], ["wren"]] * 6)
