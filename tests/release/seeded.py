"""A seeded fit for every recipe and selection rule, on generated data.

`python -m tests.release.seeded NAME...` records those fits' outputs again. Do that only for a
change that is meant to alter what is learned, and say so in its commit.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from raymiml import IMIMLC, CoASL, read_dataset
from tests.helpers import TINY, separable_bags, separable_vectors

RECORD = Path(__file__).with_name("seeded.json")
RULES = ("entry", "sample", "coteaching_plus", "decoupling", "none")
MLP = {"n_epochs": 6, "ramp_epochs": 2, "hidden_size": 16, "learning_rate": 0.01}
PEERS = MLP | {"blend": False}


def noisy(data):
    flipped = np.random.default_rng(0).random(data.Y.shape) < 0.15
    return replace(data, Y=np.where(flipped, 1 - data.Y, data.Y))


def bags():
    return noisy(separable_bags(66))


def vectors():
    return noisy(separable_vectors(n_bags=126))


def pictures():
    return read_dataset(Path(__file__).with_name("format-1") / "pictures/list.csv")


# Each is an estimator, its data, and the number of samples that are given as validation data.
FITS = {
    "auto": (IMIMLC(), bags, 0),
    "auto, low rank": (IMIMLC(rank=16), bags, 0),
    "auto, macro F1": (IMIMLC(threshold="f1_macro"), bags, 0),
    "paper": (IMIMLC("paper"), bags, 0),
    "paper, low rank": (IMIMLC("paper", rank=16), bags, 0),
    "paper, validation": (IMIMLC("paper", threshold={"recall": 0.9}), bags, 20),
    **{rule: (CoASL(rule, forget_rate=0.25, **PEERS), vectors, 0) for rule in RULES},
    "entry, estimated rate": (CoASL(**PEERS), vectors, 30),
    "entry, bags": (CoASL(**PEERS), bags, 0),
    "blend": (CoASL(**MLP), vectors, 0),
    "entry, pictures": (CoASL(**TINY | {"n_epochs": 2, "learning_rate": 1e-3}), pictures, 0),
    "entry, frozen": (CoASL(**TINY | MLP, freeze_backbone=True), pictures, 0),
}


def fitted(name):
    """The model, and samples that it has not seen."""
    model, make_data, n_validation = FITS[name]
    data = make_data()
    validation = data[3 : 3 + n_validation] if n_validation else None
    model.set_params(random_state=0).fit(data[3 + n_validation :], validation=validation)
    return model, data[:3]


def outputs(model, data):
    methods = ("decision_function", "predict_proba")
    return {method: getattr(model, method)(data).round(6).ravel().tolist() for method in methods}


if __name__ == "__main__":
    record = json.loads(RECORD.read_text())
    record |= {name: outputs(*fitted(name)) for name in sys.argv[1:]}
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in record.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
