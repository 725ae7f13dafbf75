"""Try to get the training data back out of a model file, by undoing what it stores."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from raymiml import IMIMLC, CoASL, load_model
from raymiml.core.executor import SerialExecutor
from raymiml.estimators.base import fitted_model
from raymiml.imimlc import codebook, fisher
from raymiml.imimlc.features import instance_selection, scalers
from raymiml.imimlc.paper import PaperModel
from raymiml.imimlc.ragged import RaggedBags
from raymiml.storage.location import Location
from raymiml.storage.model_file import read_model

N_FEATURES = 24
# In deviations per feature. Two unrelated instances are 1.4 apart, and a mean of three is about
# 0.7 from its members.
NEAR = 0.2


def generate(bag_size, n_copies=1):
    rng = np.random.default_rng(bag_size)
    bags = rng.normal(size=(90 // n_copies, bag_size, N_FEATURES))
    bags = np.repeat(bags, n_copies, axis=0)
    return bags, bags[:, 0, :3] > 0


def saved_arrays(model, X, Y, tmp_path):
    model.fit(X, Y).save(tmp_path / "model")
    return read_model(Location.of(tmp_path / "model"))[1]


def saved_stages(model, X, Y, tmp_path):
    model.fit(X, Y).save(tmp_path / "model")
    return fitted_model(load_model(tmp_path / "model")).predictor.stages


def n_recovered(instances, guesses):
    instances = instances.reshape(-1, N_FEATURES)
    return int((cdist(instances, guesses).min(axis=1) < NEAR * N_FEATURES**0.5).sum())


def undo_scaler(scaler, scaled):
    if scaler.rotation.size:
        scaled = scaled @ np.linalg.inv(scaler.rotation)
    values = scaled * scaler.scale + scaler.center
    if not scaler.quantiles.size:
        return values
    levels = np.linspace(0, 1, len(scaler.quantiles))
    pairs = zip(values.T, scaler.quantiles.T, strict=True)
    return np.column_stack([np.interp(ranks, levels, steps) for ranks, steps in pairs])


def undo_fisher_vectors(mixture, vectors):
    """Give a guess per vector and component, which is right if one instance fell to it."""
    weights, means, deviations = mixture.weights, mixture.means, mixture.variances**0.5
    gradients = np.sign(vectors) * vectors.astype(float) ** 2
    first, second = (
        gradients[:, len(weights) :].reshape(len(vectors), 2, *means.shape).swapaxes(0, 1)
    )
    # With a lost factor c, first is c z and second is c (z^2 - 1) / sqrt(2), so first^2 is linear.
    guesses = []
    for row, component in np.ndindex(first.shape[:2]):
        own = first[row, component]
        inputs = np.column_stack([second[row, component], np.ones(len(own))])
        factor = abs(np.linalg.lstsq(inputs, own**2)[0][1]) ** 0.5
        guesses.append(means[component] + deviations[component] * own / (factor or 1))
    return np.array(guesses) * mixture.scale + mixture.center


def locate(nystroem, similarities):
    """Find the scaled points that have these similarities to the landmarks."""
    landmarks, points = nystroem.landmarks.astype(float), []
    inputs = np.column_stack([2 * landmarks, -np.ones(len(landmarks))])
    for own in similarities.astype(float).clip(1e-7):
        targets = np.log(own) / nystroem.gamma + (landmarks**2).sum(axis=1)
        points.append(np.linalg.lstsq(inputs * own[:, None], targets * own)[0][:-1])
    return np.array(points)


def guesses_by_array(stages):
    if isinstance(stages, PaperModel):
        return {"base": undo_fisher_vectors(stages.mixture, stages.ensemble.svms.support_vectors)}
    support = stages.base_learners.support
    maps = [model.nystroem for model in stages.base_learners.featurizer.instance_models]
    scaled = undo_fisher_vectors(stages.mixture, support[0])
    guesses = {"Fisher vectors": undo_scaler(maps[0].scaler, scaled)}
    for n, nystroem in enumerate(maps):
        means, best = support[2 * n + 1 : 2 * n + 3]
        similarities = means @ np.linalg.pinv(nystroem.basis)
        guesses[f"landmarks {n}"] = undo_scaler(nystroem.scaler, nystroem.landmarks)
        guesses[f"means {n}"] = undo_scaler(nystroem.scaler, locate(nystroem, similarities))
        guesses[f"best matches {n}"] = undo_scaler(nystroem.scaler, locate(nystroem, best))
    return guesses


@pytest.mark.parametrize(("bag_size", "n_copies"), [(1, 1), (1, 3), (2, 1)])
@pytest.mark.parametrize("rank", ["exact", 90])
@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_landmarks_and_support_vectors_give_back_no_instance(
    recipe, rank, bag_size, n_copies, tmp_path
):
    bags, Y = generate(bag_size, n_copies)
    X = bags[:, 0] if bag_size == 1 else list(bags)
    stages = saved_stages(IMIMLC(recipe, rank=rank, random_state=0), X, Y, tmp_path)
    counts = {name: n_recovered(bags, own) for name, own in guesses_by_array(stages).items()}
    assert not any(counts.values()), counts


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_that_recovery_succeeds_where_instances_stand_for_themselves(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(codebook, "GROUP_SIZE", 1)
    monkeypatch.setattr(codebook, "_SHARES", [1])
    bags, Y = generate(1)
    stages = saved_stages(IMIMLC(recipe, random_state=0), bags[:, 0], Y, tmp_path)
    counts = {name: n_recovered(bags, own) for name, own in guesses_by_array(stages).items()}
    assert min(counts.values()) > 60, counts


@pytest.mark.parametrize("n_instances", [30, 31, 32])
def test_groups_share_no_instance_or_near_copy_and_leave_out_a_whole_group(n_instances):
    rng = np.random.default_rng(0)
    copies = np.repeat(np.eye(n_instances), 3, axis=0)
    copies += rng.normal(size=copies.shape) * 1e-4
    means = codebook.fit_codebook(copies, np.asarray, rng).means[: n_instances // 3 - 1]
    members = (3 * means).round()
    assert (members.sum(axis=1) == 3).all()
    assert members.sum(axis=0).max() == 1
    assert (members.sum(axis=0) == 0).sum() >= 3


@pytest.mark.parametrize("n_copies", [1, 5])
def test_a_lone_instance_gets_no_mixture_component(n_copies):
    instances = np.random.default_rng(0).normal(size=(120, N_FEATURES))
    instances[:50] += 6
    instances[-n_copies:] -= 20 + instances[-n_copies:]
    mixture = fisher.fit_mixture([instances], 3, seed=0)
    assert len(mixture.weights) == 2
    assert not n_recovered(instances, mixture.means * mixture.scale + mixture.center)


def test_a_component_less_the_groups_within_it_is_not_the_instance_that_remains():
    instances = np.random.default_rng(0).normal(size=(62, N_FEATURES))
    instances[31:] += 20
    mixture = fisher.fit_mixture([instances], 2, seed=0)
    sums = 31 * (mixture.means * mixture.scale + mixture.center)
    assert not n_recovered(instances, sums - instances[:30].sum(axis=0))


@pytest.mark.parametrize("n_positives", [1, 2, 15])
def test_the_prototypes_of_large_bags_give_back_no_instance(n_positives):
    """The labels differ in one bag, and so do the bags whose matches their prototypes average."""
    bags = np.random.default_rng(0).normal(size=(40, 300, N_FEATURES))
    bags[: n_positives + 1, 0] += 3
    Y = (np.arange(40)[:, None] < [n_positives, n_positives + 1]).astype(float)
    Y[n_positives, 0] = np.nan
    [selector] = instance_selection.fit_selectors(
        list(bags), Y, np.full(40, -1), 0, SerialExecutor()
    )
    means = selector.prototypes[:-1, :-1]
    differences = [(n + 1) * a - n * b for n in range(17) for a in means for b in means]
    guesses = undo_scaler(selector.scaler, np.array(differences))
    assert not n_recovered(bags, guesses)


def test_the_quantiles_do_not_spell_out_an_extreme_instance():
    instances = np.random.default_rng(0).normal(size=(60, N_FEATURES))
    instances[0] += 7
    assert not n_recovered(instances, scalers.fit_scaler("rank", instances).quantiles)


@pytest.mark.parametrize("shift", [9, 100])
@pytest.mark.parametrize(
    "model", [IMIMLC(), CoASL(n_epochs=2, hidden_size=32)], ids=["imimlc", "coasl"]
)
def test_no_array_holds_a_row_even_an_extreme_one(model, shift, tmp_path):
    bags, Y = generate(1)
    X = bags[:, 0]
    X[0] += shift
    model.set_params(
        random_state=0, **({"validation_fraction": 0} if isinstance(model, CoASL) else {})
    )
    arrays = saved_arrays(model, X, Y, tmp_path)
    rows = np.vstack(
        [a.reshape(-1, N_FEATURES) for a in arrays.values() if a.shape[-1:] == (N_FEATURES,)]
    )
    standardized = rows * X.std(axis=0) + X.mean(axis=0)
    assert not n_recovered(X, np.vstack([rows, rows + arrays["outliers.median"], standardized]))


def test_only_an_instance_of_many_different_bags_stands_for_itself():
    stock, repeated, *own = np.random.default_rng(0).normal(size=(32, N_FEATURES))
    bags = RaggedBags.of([np.array([stock, row]) for row in own] + [repeated[None]] * 30)
    empty = codebook.Codebook(np.empty((0, N_FEATURES)), np.asarray)
    assert codebook.with_common_instances(empty, bags.values, bags).means.tolist() == [list(stock)]
