import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from raymiml import read_dataset
from raymiml.coasl import loop
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.selection import SELECTION_RULES
from raymiml.coasl.train_state import TrainState
from raymiml.core.errors import InputError, RunError
from raymiml.data.dataset import Origin
from raymiml.labels.noise_rates import with_noise
from tests.coasl.helpers import assert_close, in_group, inputs_for, train, with_config
from tests.helpers import TINY, separable_bags, separable_vectors, write_pictures

CPU = torch.device("cpu")
ESTIMATED_RATE = {
    "selection": "entry",
    "forget_rate": "auto",
    "ramp_epochs": 2,
    "learning_rate": 0.01,
}


def noisy_vectors():
    clean = separable_vectors(n_bags=200, n_labels=12, width=20)
    return with_noise(clean, "weak", 0.4, np.random.default_rng(1))


def weighted_vectors():
    data, rng = separable_vectors(n_bags=49), np.random.default_rng(0)
    trusted = np.where(rng.random(data.Y.shape) < 0.3, data.Y, np.nan)
    return replace(data, trusted=trusted, weights=rng.random(data.Y.shape))


def unequal_shards():
    """One batch whose second half, which is the second worker's, has by far the larger losses."""
    inputs = inputs_for(separable_vectors(n_bags=16, n_labels=12), n_epochs=1)
    order = np.random.default_rng(inputs.config.seed_for("order", 0)).permutation(16)
    inputs.train.Y[order[:8]], inputs.train.Y[order[8:]] = np.eye(12)[:8], 1
    state = TrainState(inputs, DataParallelGroup(0, 1), CPU)
    state.selection_rule.begin_epoch(0)
    _, train_mask = state.step(torch.tensor(inputs.train.X[order]).float(), torch.tensor(order))
    assert train_mask[:, :8].all()
    assert not train_mask[:, 8:].any()
    return inputs


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    held_out = separable_vectors(n_bags=35, seed=1)
    cases = {name: inputs_for(None, held_out, selection=name) for name in SELECTION_RULES}
    cases |= {
        "diverges": inputs_for(learning_rate=1e30),
        "odd batches": inputs_for(batch_size=15),
        "unequal shards": unequal_shards(),
        "52 steps": inputs_for(batch_size=4, n_epochs=4),
        "bags": inputs_for(separable_bags(49), selection="entry", learning_rate=1e-3),
        "estimated rate": inputs_for(noisy_vectors(), **ESTIMATED_RATE),
        "weights": inputs_for(weighted_vectors(), selection="entry"),
    }
    folder = tmp_path_factory.mktemp("group")
    return cases, in_group(2, cases, folder), folder


@pytest.mark.parametrize(
    "name", [*SELECTION_RULES, "odd batches", "unequal shards", "bags", "estimated rate", "weights"]
)
def test_two_workers_give_the_weights_of_one(two_workers, name):
    """The 49 samples leave a last batch of one, or with batches of 15 one of four."""
    cases, ranks, _ = two_workers
    alone = train(cases[name])
    assert_close(ranks[0][name].last, ranks[1][name].last)
    assert_close(ranks[0][name].last, alone.last, 1e-5)
    for ours, expected in zip(ranks[0][name].history, alone.history, strict=True):
        assert ours | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, rel=1e-4)


def test_every_rank_reports_equally_often_and_only_rank_0_with_checkpoints(two_workers):
    folder = two_workers[2]
    first, second = (pickle.loads((folder / f"reports-{rank}").read_bytes()) for rank in (0, 1))
    assert [report.step for report in second["52 steps"]] == [0, 13, 26, 39, 50, 52]
    assert first["52 steps"][-1].checkpoint
    for name, reports in second.items():
        assert [report.step for report in reports] == [report.step for report in first[name]]
        assert not any(report.checkpoint for report in reports)


def test_a_loss_that_is_not_finite_stops_every_worker(two_workers):
    for results in two_workers[1]:
        assert isinstance(results["diverges"], RunError)
        assert "Lower learning_rate" in str(results["diverges"])


def test_no_checkpoint_follows_a_loss_that_is_not_finite(monkeypatch):
    def infinite_in_the_last_step(scheduler):
        return [1e-3 if scheduler.last_epoch < 11 else np.inf] * len(scheduler.base_lrs)

    monkeypatch.setattr(torch.optim.lr_scheduler.OneCycleLR, "get_lr", infinite_in_the_last_step)
    monkeypatch.setattr(loop, "_MAX_CHECKPOINT_TIME_FRACTION", np.inf)
    reports = []
    with pytest.raises(RunError, match="in epoch 3"):
        train(inputs_for(), report=reports.append)
    assert [len(report.history) for report in reports if report.checkpoint] == [1, 2]


@pytest.mark.parametrize("kind", ["vectors", "pictures"])
def test_resuming_from_any_checkpoint_changes_nothing(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_MAX_CHECKPOINT_TIME_FRACTION", np.inf)
    data = read_dataset(write_pictures(tmp_path, 33)) if kind == "pictures" else noisy_vectors()
    settings = TINY | ESTIMATED_RATE | {"augment": True, "dropout": 0.3, "n_epochs": 4}
    inputs, reports = inputs_for(data, data[:10], **settings), []
    whole = train(inputs, report=reports.append)
    checkpoints = [report.checkpoint for report in reports if report.checkpoint]
    assert len(checkpoints) == 4
    for saved in checkpoints:
        resumed = train(inputs, saved)
        assert_close(resumed.last, whole.last)
        assert_close(resumed.best, whole.best)
        assert [line["loss"] for line in resumed.history] == [
            line["loss"] for line in whole.history
        ]
    with pytest.raises(ValueError, match="checkpoint is damaged"):
        train(inputs, checkpoints[0][:-100])


def test_loader_processes_do_not_change_the_pictures(tmp_path):
    inputs = inputs_for(read_dataset(write_pictures(tmp_path, 20)), **TINY | {"n_epochs": 2})
    augmented = with_config(inputs, augment=True)
    assert_close(train(augmented, n_loaders=1).last, train(augmented).last)
    assert train(augmented).history[0]["loss"] != train(inputs).history[0]["loss"]


def test_at_forget_rate_0_a_peer_is_plain_asl():
    plain = train(inputs_for(selection="none")).last
    pair = train(inputs_for(forget_rate=0)).last
    assert_close(plain, pair._replace(weights={k: pair.weights[k] for k in plain.weights}), 1e-6)


def test_the_forget_rate_ramps_up_and_selection_raises_purity():
    clean = separable_vectors(n_bags=800, n_labels=12, width=20)
    data = with_noise(clean, "weak", 0.1, np.random.default_rng(1))
    inputs = inputs_for(data, forget_rate=0.3, ramp_epochs=3, n_epochs=6, learning_rate=0.01)
    history = train(inputs).history
    assert [line["forget_rate"] for line in history] == pytest.approx([0, 0.1, 0.2, 0.3, 0.3, 0.3])
    assert history[0]["purity"] == pytest.approx(data.origin.clean_Y.sum() / data.Y.sum())
    assert history[-1]["purity"] > history[0]["purity"] + 0.02 > history[-1]["purity_dropped"]


def test_true_labels_do_not_affect_training():
    data = separable_vectors(n_bags=49)
    assert_close(
        train(inputs_for(replace(data, origin=Origin(clean_Y=1 - data.Y)))).last,
        train(inputs_for()).last,
    )


def test_the_average_is_warmed_up_in_a_short_run():
    data = separable_vectors(n_bags=160)
    inputs = inputs_for(data, data, n_epochs=30, learning_rate=0.01, forget_rate=0)
    averaged, raw = train(inputs).last, train(with_config(inputs, ema_decay=0)).last
    assert 0 < np.abs(averaged.logits - raw.logits).max() < 0.1 * np.abs(raw.logits).max()


def test_the_callers_random_stream_and_gradient_mode_are_untouched():
    inputs, before = inputs_for(dropout=0.5), torch.get_rng_state()
    with torch.no_grad():
        train(inputs)
        assert not torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("n_loaders", [0, 1])
def test_a_picture_that_cannot_be_read_is_named_without_a_traceback(n_loaders, tmp_path):
    inputs = inputs_for(read_dataset(write_pictures(tmp_path, 4)), **TINY)
    (tmp_path / "0.png").write_bytes(b"not a picture")
    with pytest.raises(InputError, match=r"0\.png") as raised:
        train(inputs, n_loaders=n_loaders)
    assert "Traceback" not in str(raised.value)
