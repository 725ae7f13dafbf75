import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from raymiml.encoders.picture_encoder import PictureEncoder
from tests.helpers import write_pictures


def open_backbone(name, size, pretrained, seed):
    return PictureEncoder.open(
        {"encoder": name, "image_size": size, "pretrained": pretrained}, seed
    )


@pytest.mark.parametrize(
    "name", ["tresnet_m", "test_vit", "test_convnext", "mobilenetv3_small_050"]
)
def test_other_families_encode_pictures(name, tmp_path):
    write_pictures(tmp_path, 1)
    encoder = open_backbone(name, 64, False, seed=0)
    [(features, _)] = encoder.encode([str(tmp_path / "0.png")])
    assert features.shape == (17 if name == "test_vit" else 1, encoder.config["n_features"])
    assert np.isfinite(features).all()


@pytest.mark.parametrize("file", ["w.safetensors", "w.pth"])
def test_weights_come_from_a_file_whatever_its_classifier(file, tmp_path):
    state = timm.create_model("test_resnet", num_classes=7).state_dict()
    if file == "w.pth":
        torch.save({"model": {f"module.{k}": v for k, v in state.items()}}, tmp_path / file)
    else:
        safetensors.torch.save_file(state, tmp_path / file)
    weights = open_backbone("test_resnet", 32, str(tmp_path / file), seed=0).weights
    np.testing.assert_array_equal(weights["conv1.0.weight"], state["conv1.0.weight"])
    with pytest.raises(ValueError, match='not weights of "test_efficientnet"'):
        open_backbone("test_efficientnet", 32, str(tmp_path / file), seed=0)


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("test_resnet", {"layers": [1, 1, 2, 1]}, "layer3.1."),
        ("vit_tiny_patch16_224", {"init_values": 1e-5, "img_size": 32}, "ls1.gamma"),
    ],
)
def test_weights_with_more_than_the_network_are_refused(name, changes, key, tmp_path):
    state = timm.create_model(name, **changes).state_dict()
    safetensors.torch.save_file(state, tmp_path / "w.safetensors")
    with pytest.raises(ValueError, match=f"surplus of .* such as .*{key}"):
        open_backbone(name, 32, str(tmp_path / "w.safetensors"), seed=0)


def test_a_weights_file_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": Trap()}, tmp_path / "w.pth")
    with pytest.raises(ValueError, match="only tensors"):
        open_backbone("test_resnet", 32, str(tmp_path / "w.pth"), seed=0)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("resnett18", 32, 'Did you mean "resnet18"'),
        ("dinov2-small", 32, r'called "dinov2-small"\. A name on the Hugging Face hub'),
        ("resnet18.mine", 32, "resnet18.a1_in1k"),
        ("tresnet_m", 30, "cannot take an image_size of 30"),
    ],
)
def test_mistakes_are_named(name, size, message):
    with pytest.raises(ValueError, match=message):
        open_backbone(name, size, False, seed=0)
