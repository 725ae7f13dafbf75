"""Co-ASL goes on from an earlier model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from raymiml import IMIMLC, CoASL, evaluate, read_dataset, run
from raymiml.core.errors import DataWarning, InputError
from raymiml.estimators.coasl import CoASLSpec
from tests.helpers import TINY, separable_bags, separable_vectors, write_native, write_pictures

# Too little to learn anything.
BARELY = {"n_epochs": 1, "learning_rate": 1e-9, "blend": False, "random_state": 0}


@pytest.mark.parametrize("kind", ["vectors", "bags", "fine-tuned", "frozen"])
def test_known_labels_keep_their_weights_in_any_order_beside_a_new_one(kind, tmp_path):
    settings = {"n_epochs": 10, "hidden_size": 16, "learning_rate": 0.02}
    data = separable_bags() if kind == "bags" else separable_vectors()
    if kind in ("fine-tuned", "frozen"):
        data = read_dataset(write_pictures(tmp_path / "pictures"))
        settings = TINY | {"freeze_backbone": kind == "frozen"}
    first = CoASL(**settings | {"blend": False}, random_state=0).fit(data)
    first.save(file := tmp_path / "first")
    names = [data.label_names[2], "new", data.label_names[0]]
    other = replace(data, Y=data.Y[:, [2, 1, 0]], label_names=names)
    before = first.decision_function(data)[:, [2, 1, 0]]
    after = CoASL(pretrained=file, **BARELY).fit(other).decision_function(data)
    differences = (after - before).std(axis=0) / before.std(axis=0)
    assert max(differences[0], differences[2]) < 0.2 < differences[1]


def test_what_cannot_go_on_is_refused(tmp_path):
    CoASL(n_epochs=1).fit(data := separable_vectors()).save(file := tmp_path / "first")
    with pytest.raises(InputError, match="takes vectors"):
        CoASL(pretrained=file).fit(separable_bags())
    with pytest.raises(InputError, match="needs its features"):
        CoASL(pretrained=file).fit(separable_vectors(width=5))
    with pytest.raises(InputError, match="decides hidden_size"):
        CoASL(pretrained=file, hidden_size=8).fit(data)
    with pytest.raises(InputError, match="only Co-ASL can"):
        IMIMLC(pretrained=file).fit(data)
    IMIMLC("paper").fit(separable_bags()).save(file)
    with pytest.raises(InputError, match="only a model of Co-ASL"):
        CoASL(pretrained=file).fit(data)


def test_no_score_counts_what_the_earlier_model_has_learned(tmp_path):
    data = separable_vectors(n_bags=200)
    CoASL(n_epochs=1).fit(data[:100]).save(file := tmp_path / "first")
    with pytest.raises(InputError, match="none is left"):
        evaluate(CoASL(pretrained=file, **BARELY).fit(data[100:]), data[:100])
    job = {"data": {"train": write_native(tmp_path / "all.parquet", data)}, "ray": "off"}
    job["model"] = {"pretrained": str(file), "n_epochs": 1}
    with pytest.warns(DataWarning, match="Those are left out"):
        run(job, tmp_path / "run")
    split = pd.read_parquet(tmp_path / "run/split.parquet")
    assert set(split.id[split.split != "train"]) <= set(data.ids[100:])
    job["model"]["pretrained"], job["split"] = str(tmp_path / "run"), {"validation": 0, "test": 0}
    run(job, tmp_path / "again")
    del job["split"]
    with pytest.raises(InputError, match="too high"):
        run(job | {"task": "audit"}, tmp_path / "audit")


@pytest.fixture
def held_out(monkeypatch):
    """The ids of each fit's validation samples."""
    seen, fit_predictor = [], CoASLSpec.fit_predictor

    def watched(spec, data, validation, *rest):
        seen.append(set(validation.ids))
        return fit_predictor(spec, data, validation, *rest)

    monkeypatch.setattr(CoASLSpec, "fit_predictor", watched)
    return seen


@pytest.mark.parametrize("kind", ["vectors", "frozen"])
def test_a_fit_holds_out_only_what_the_earlier_model_has_not_learned(kind, held_out, tmp_path):
    data, settings = separable_vectors(n_bags=60), BARELY
    if kind == "frozen":
        data = read_dataset(write_pictures(tmp_path / "pictures", 60))
        settings = TINY | BARELY | {"freeze_backbone": True}
    CoASL(**settings).fit(data[:40]).save(file := tmp_path / "first")
    data.Y[0] = np.nan
    CoASL(pretrained=file, **BARELY).fit(data)
    assert len(held_out[-1]) == 6
    assert held_out[-1] <= set(data.ids[40:])
    with pytest.warns(DataWarning, match="10 of the validation samples. Those are left out"):
        CoASL(pretrained=file, **BARELY).fit(data[:30], validation=data[30:])
    assert held_out[-1] == set(data.ids[40:])


@pytest.mark.parametrize(("n_new", "groups"), [(2, None), (20, [*"abcd" * 10, *"e" * 20])])
def test_too_few_new_samples_to_hold_out_are_warned_of(n_new, groups, held_out, tmp_path):
    data = separable_vectors(n_bags=40 + n_new)
    CoASL(**BARELY).fit(data[:40]).save(file := tmp_path / "first")
    with pytest.warns(DataWarning, match="trained on 40 of these .* too few samples or groups"):
        CoASL(pretrained=file, **BARELY).fit(data, groups=groups)
    assert held_out[-1]
