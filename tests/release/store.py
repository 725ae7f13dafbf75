"""Write the models and runs that a release stores: `python -m tests.release.store FOLDER`.

The folder lies beside this file, whose older folders give some of the generated data.
"""

import contextlib
import hashlib
import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile

from raymiml import IMIMLC, CoASL, read_dataset, run
from tests import media
from tests.encoders import networks
from tests.helpers import TINY, cli, read_json, separable_bags, write_shards

BAGS, VECTORS = "../format-1/bags.csv", "../format-1/vectors.csv"
PICTURES, RECORDINGS = "../format-1/pictures/list.csv", "../format-2/recordings/list.csv"
TEXTS, CLASSES = "../format-2/texts.csv", "../format-2/classes.csv"
LABELS = {"labels": ["owl", "wren", "jay"]}
SMALL = {"n_epochs": 2, "hidden_size": 8}
FEW = {"n_components": 1, "recipe": "paper"}

# Each model's estimator, its data, and the reader's options.
MODELS = {
    "imimlc-bags": (IMIMLC(), BAGS, {}),
    "imimlc-paper": (IMIMLC("paper"), BAGS, {}),
    "imimlc-low-rank": (IMIMLC(rank=16), BAGS, {}),
    "imimlc-large-bags": (IMIMLC(), "slides/list.csv", {}),
    "imimlc-classes": (IMIMLC(exclusive=True), CLASSES, {}),
    "imimlc-pictures-cells": (IMIMLC(encoder="encoders/dinov2", **FEW), PICTURES, {}),
    "imimlc-recordings-hub": (IMIMLC(encoder="encoders/wav2vec2", **FEW), RECORDINGS, {}),
    "imimlc-texts": (IMIMLC(encoder="encoders/bert"), TEXTS, {}),
    "imimlc-embedded": (IMIMLC(**FEW), "embedded", {}),
    "coasl-vectors": (CoASL(**SMALL), VECTORS, LABELS),
    "coasl-bags": (CoASL(**SMALL), BAGS, {}),
    "coasl-pictures-cells": (CoASL(encoder="encoders/dinov2", **SMALL), PICTURES, {}),
    "coasl-pictures-timm": (CoASL(**TINY | SMALL, freeze_backbone=True), PICTURES, {}),
    "coasl-pictures-onnx": (CoASL(encoder="encoders/colours.onnx", **SMALL), PICTURES, {}),
    "coasl-fine-tuned-timm": (CoASL("none", **TINY | SMALL), PICTURES, {}),
    "coasl-fine-tuned-hub": (CoASL(backbone="encoders/dinov2", **SMALL), PICTURES, {}),
    "coasl-deep-pictures": (CoASL(encoder="encoders/resnet", **SMALL), "deep/list.csv", {}),
    "coasl-recordings-timm": (CoASL(**media.SOUND, **SMALL), RECORDINGS, {}),
    "coasl-recordings-onnx": (
        CoASL(encoder="encoders/tones.onnx", sample_rate=32_000, **SMALL),
        RECORDINGS,
        {},
    ),
    "coasl-texts": (CoASL(encoder="encoders/bert", **SMALL), TEXTS, {}),
}
# A run's name starts with its task.
RUNS = {
    "train": {"data": {"train": BAGS}},
    "train-classes": {"data": {"train": CLASSES}, "model": SMALL | {"exclusive": True}},
    "train-votes": {"data": {"train": "votes.csv", "annotator": "worker"}, "model": SMALL},
    "train-trusted": {"data": {"train": BAGS, "trusted": "checked.csv"}, "model": FEW},
    "train-shards": {"data": {"train": "shards"}, "model": FEW},
    "train-slides": {"data": {"train": "slides/list.csv"}, "model": FEW},
    "train-pictures": {
        "data": {"train": PICTURES},
        "model": SMALL | {"encoder": "encoders/dinov2"},
    },
    "train-recordings": {
        "data": {"train": RECORDINGS},
        "model": FEW | {"encoder": "encoders/wav2vec2"},
    },
    "train-texts": {"data": {"train": TEXTS}, "model": FEW | {"encoder": "encoders/bert"}},
    "tune": {"data": {"train": BAGS}, "model": FEW, "search": {"space": {"k": [2, 3]}}},
    "compare": {"data": {"train": BAGS}, "model": FEW, "compare": {"n_repeats": 2}},
    "audit": {"data": {"train": BAGS}, "model": FEW, "split": {"n_folds": 2}},
}


def write_encoders(folder):
    for family in ("dinov2", "resnet"):
        networks.write_picture_model(folder / family, family)
    networks.write_sound_model(folder / "wav2vec2", "wav2vec2")
    media.write_text_encoder(folder / "bert")
    networks.write_colour_meter(folder / "colours.onnx")
    networks.write_perch(folder / "tones.onnx", n_tones=16)


def write_data():
    rng, bags = np.random.default_rng(0), separable_bags(24, n_labels=2, width=3)
    labels = pd.DataFrame(bags.Y.astype(int), columns=bags.label_names)
    for folder, ending in (("slides", "npy"), ("deep", "tif")):
        Path(folder).mkdir()
        files = [f"{number}.{ending}" for number in range(len(bags))]
        labels.assign(file=files).to_csv(f"{folder}/list.csv", index=False)
    for number, bag in enumerate(bags.X):
        np.save(f"slides/{number}.npy", np.float16([*bag, *rng.normal(size=(260, 3))]))
        counts = rng.integers(7000, 7100, (2, 8, 8)) + 200 * bags.Y[number, :, None, None]
        tifffile.imwrite(f"deep/{number}.tif", np.uint16(counts), photometric="minisblack")
    rows = pd.DataFrame([bag.sum(axis=0).round(2) for bag in bags.X]).add_prefix("f").join(labels)
    votes = pd.concat(rows.assign(worker=name) for name in ("a", "b", "c"))
    votes.rename_axis("id").to_csv("votes.csv")
    data = read_dataset(BAGS)
    answers = {"id": data.ids[:8], "label": data.label_names[0], "checked": 1 - data.Y[:8, 0]}
    pd.DataFrame(answers).astype({"checked": int}).to_csv("checked.csv", index=False)
    write_shards(Path("shards"), separable_bags(40), n_shards=2)
    cli("embed", TEXTS, "-o", "embedded", "--set", "model.encoder=encoders/bert")


def outputs(model, data):
    found = {"predict": model.predict(data), "predict_proba": model.predict_proba(data)}
    with contextlib.suppress(ValueError):  # It has no held-out scores.
        found["f1_macro"] = model.with_threshold("f1_macro").predict(data)
    with contextlib.suppress(ValueError):  # Its samples have no instances.
        found["predict_instances"] = model.predict_instances(data)[1][:8]
    return {name: array.astype(float).round(5).tolist() for name, array in found.items()}


def make_paths_relative(folder):
    record = read_json(folder / "run.json")
    for job in folder.glob("*.yaml"):
        text = job.read_text().replace(str(Path.cwd()), "..")
        job.write_text(text.replace(str(Path.cwd().parent), "../.."))
        if job.name in record["checksums"]:
            record["checksums"][job.name] = hashlib.sha256(job.read_bytes()).hexdigest()
    (folder / "run.json").write_text(json.dumps(record, indent=2))


def store():
    write_encoders(Path("encoders"))
    write_data()
    expected = {}
    for name, (model, file, reading) in MODELS.items():
        data = read_dataset(file, **reading)
        model.set_params(random_state=0, mixed_precision=False).fit(data)
        model.save(f"{name}.safetensors")
        expected[name] = {"file": file, "reading": reading, "outputs": outputs(model, data[:8])}
    Path("expected.json").write_text(json.dumps(expected))
    for name, job in RUNS.items():
        run(job | {"task": name.partition("-")[0], "ray": "off"}, name)
        shutil.rmtree(f"{name}/ray", ignore_errors=True)
        make_paths_relative(Path(name))
    shutil.rmtree("encoders")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    (folder := Path(sys.argv[1])).mkdir()
    with contextlib.chdir(folder):
        store()
