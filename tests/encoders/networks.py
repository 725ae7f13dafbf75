"""Tiny networks with random weights, saved as their real counterparts are published."""

import json

import numpy as np
import onnx
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER = SIZES | {"intermediate_size": 16}
PATCHES = {"image_size": 32, "patch_size": 4}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
WORDS = TOWER | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}

PICTURE_MODELS = {
    "dinov2": ("Dinov2Model", SIZES | PATCHES),
    "dinov2_with_registers": ("Dinov2WithRegistersModel", SIZES | PATCHES),
    "vit": ("ViTForImageClassification", TOWER | PATCHES),
    "clip": ("CLIPModel", {"vision_config": TOWER | PATCHES, "text_config": WORDS}),
    "siglip": ("SiglipModel", {"vision_config": TOWER | PATCHES, "text_config": WORDS}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
}
CONVOLUTIONS = {"conv_dim": [8, 8], "conv_kernel": [40, 8], "conv_stride": [20, 8]}
WHISPER = {
    f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")
}
CLAP = {"hidden_size": 16, "patch_embeds_hidden_size": 8, "depths": [1, 1], "spec_size": 256}
SOUND_MODELS = {
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        TOWER | CONVOLUTIONS | {"num_conv_pos_embedding_groups": 2},
        ("Wav2Vec2FeatureExtractor", {}),
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        WHISPER | {"d_model": 16, "encoder_ffn_dim": 16, "max_source_positions": 100},
        ("WhisperFeatureExtractor", {"chunk_length": 2}),
    ),
    "ast": (
        "ASTForAudioClassification",
        TOWER | {"max_length": 150, "num_mel_bins": 32},
        ("ASTFeatureExtractor", {"max_length": 150, "num_mel_bins": 32}),
    ),
    "clap": (
        "ClapModel",
        {"audio_config": CLAP | {"num_attention_heads": [2, 2]}, "text_config": WORDS},
        ("ClapFeatureExtractor", {"max_length_s": 3, "truncation": "rand_trunc"}),
    ),
}


def _save(folder, class_name, values):
    own_class = getattr(transformers, class_name)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = own_class(own_class.config_class(**values)).eval()
    model.save_pretrained(folder)
    return model


def write_picture_model(folder, family="dinov2"):
    model = _save(folder, *PICTURE_MODELS[family])
    processing = COLOURS | {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processing))
    return model


def write_sound_model(folder, family):
    class_name, values, (extractor, options) = SOUND_MODELS[family]
    getattr(transformers, extractor)(**options).save_pretrained(folder)
    return _save(folder, class_name, values)


def _write_onnx(file, nodes, given, outputs, weights, **options):
    graph = helper.make_graph(
        nodes,
        "encoder",
        [helper.make_tensor_value_info("inputs", TensorProto.FLOAT, given)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, file, **options)
    return file


def write_perch(
    file, outputs=("spectrogram", "embedding", "label"), batch="batch", n_tones=1536, **options
):
    """Perch 2's inputs and outputs. The embedding is each tone's highest response."""
    phases = np.outer(np.arange(400) / 32_000, np.linspace(100, 4000, n_tones)) * 2 * np.pi
    weights = {
        "shape": np.array([-1, 400, 400]),
        "tones": np.cos(phases).astype(np.float32),
        "classes": np.ones((n_tones, 7), np.float32),
    }
    nodes = [
        helper.make_node("Reshape", ["inputs", "shape"], ["frames"]),
        helper.make_node("MatMul", ["frames", "tones"], [outputs[0]]),
        helper.make_node("ReduceMax", [outputs[0]], [outputs[1]], axes=[1], keepdims=0),
        helper.make_node("MatMul", [outputs[1], "classes"], [outputs[2]]),
    ]
    return _write_onnx(file, nodes, [batch, 160_000], outputs, weights, **options)


def write_colour_meter(file, shape=("batch", 3, 8, 8)):
    """A picture's mean colours, as the model is given them."""
    axes = [2, 3] if shape[1] == 3 else [1, 2]
    nodes = [helper.make_node("ReduceMean", ["inputs"], ["colours"], axes=axes, keepdims=0)]
    return _write_onnx(file, nodes, shape, ["colours"], {})


def write_squares(folder, n_pictures=64):
    """Grey pictures of 96 by 64, some with a red or a blue block. Gives the list and boxes."""
    rng, lines, boxes = np.random.default_rng(0), ["path,red,blue"], {}
    folder.mkdir(exist_ok=True)
    for number in range(n_pictures):
        pixels, marks = rng.integers(100, 140, (64, 96, 3)), [number & 1, number >> 1 & 1]
        for label, place in zip(np.flatnonzero(marks), rng.permutation(16), strict=False):
            left, top = 24 * (place % 4), 16 * (place // 4)
            pixels[top : top + 16, left : left + 24] = [(255, 0, 0), (0, 0, 255)][label]
            boxes[f"{number}.png", ["red", "blue"][label]] = left, top, left + 24, top + 16
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        lines.append(f"{number}.png,{marks[0]},{marks[1]}")
    (folder / "list.csv").write_text("\n".join(lines))
    return folder / "list.csv", boxes
