"""A kind of sample is one module and one entry in the registry, as docs/architecture.md says."""

import sys

import numpy as np
import pandas as pd
import pytest

from raymiml import load_model, read_dataset
from raymiml.core.errors import InputError
from raymiml.data.kinds import KINDS
from raymiml.data.kinds.base import FileKind, load_samples
from raymiml.encoders.base import Encoded, Encoder
from tests.helpers import cli, read_json, refused


class Genes(FileKind):
    name, noun, endings = "genes", "gene", (".dna",)
    encoder = "genes:BaseCounter"

    def check_content(self, content, reference):
        if content.strip(b"ACGT"):
            raise InputError(f"{reference}: this is no DNA.")


class BaseCounter(Encoder):
    """Counts the bases in a gene, or in each half as a bag, and mixes the counts at random."""

    n_opened = 0

    @classmethod
    def open(cls, settings, seed):
        cls.n_opened += 1
        return cls({"n_features": 8}, {"mix": np.random.default_rng(seed).normal(size=(4, 8))})

    def encode(self, samples):
        n_parts = 2 if Genes.has_instances else 1

        def count(content, reference):
            parts = np.array_split(np.frombuffer(content, np.uint8), n_parts)
            return [[(part == base).sum() for base in b"ACGT"] for part in parts]

        counts = load_samples(samples, count)
        return [Encoded((own @ self.weights["mix"]).astype(np.float32)) for own in counts]


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """Register the kind, and list 80 genes. Each is labelled by the bases that it is rich in."""
    monkeypatch.setitem(KINDS, "genes", Genes())
    monkeypatch.setitem(sys.modules, "genes", sys.modules[__name__])
    monkeypatch.setattr(BaseCounter, "n_opened", 0)
    rng, lines = np.random.default_rng(0), ["file,labels"]
    for number in range(80):
        rich = ["A", "C", "AC", "T"][number % 4]
        bases = "".join(rng.choice(list("ACGT"), 20)) + 30 * rich
        (tmp_path / f"{number}.dna").write_text(bases)
        lines.append(f"{number}.dna,{';'.join(f'{base}-rich' for base in rich)}")
    (tmp_path / "genes.csv").write_text("\n".join(lines))
    return tmp_path / "genes.csv"


@pytest.mark.parametrize(("method", "as_bags"), [("coasl", False), ("imimlc", True)])
def test_a_registered_kind_is_trained_on_reported_and_predicted(
    method, as_bags, listed, tmp_path, monkeypatch
):
    monkeypatch.setattr(Genes, "has_instances", as_bags)
    quick = ["--set=model.n_epochs=10", "--set=model.blend=false"] * (method == "coasl")
    cli("train", listed, "-o", run := tmp_path / "run", f"--set=model.method={method}", *quick)
    assert BaseCounter.n_opened == 1
    assert read_json(run / "metrics.json")["test"]["f1_micro"] > 0.9
    assert "80 genes with 3 labels" in (run / "report.html").read_text()

    cli("predict", run, listed, "-o", tmp_path / "predicted.csv")
    model, data = load_model(run), read_dataset(listed)
    predicted = pd.read_csv(tmp_path / "predicted.csv").filter(like="p_")
    np.testing.assert_allclose(predicted, model.predict_proba(data.X), atol=1e-5)
    assert (predicted.round() == data.Y).to_numpy().mean() > 0.95
    assert not as_bags or model.explain(data)[0].shape == (2, 3)
    assert BaseCounter.n_opened == 1, "the model file holds the encoder"


def test_its_files_are_checked_before_training(listed, tmp_path):
    (tmp_path / "7.dna").write_text("ACGU")
    assert "7.dna: this is no DNA" in refused("train", listed, "-o", tmp_path / "run")
