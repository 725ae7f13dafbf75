import numpy as np
import pytest
import torch

from raymiml import CoASL, evaluate
from raymiml.coasl.networks import BagBatch, attention_pool
from raymiml.coasl.selection import (
    N_PROTECTED_POSITIVES,
    SELECTION_RULES,
    PeerOutputs,
    exchange_selections,
)
from raymiml.labels.noise_rates import with_noise
from tests.coasl.helpers import inputs_for, with_config
from tests.helpers import separable_vectors


def selections(selection, Y, logits, epoch=1, **changes):
    """Return each peer's selection in `epoch`, with one batch an epoch and constant logits."""
    Y, logits = torch.tensor(Y).float(), torch.tensor(logits).float()
    rule = SELECTION_RULES[selection](
        with_config(inputs_for(), selection=selection, **changes).config, Y
    )
    for number in range(epoch + 1):
        rule.begin_epoch(number)
        selected = rule.select(
            PeerOutputs(torch.arange(len(Y)), Y, logits, abs(Y - logits.sigmoid()).nan_to_num())
        )
    return selected.numpy()


def test_each_peer_drops_its_lowest_scoring_positives_and_no_negative():
    Y, rising = np.tile([[1], [0]], (10, 1)), np.arange(20.0)[:, None]
    first, second = selections("entry", Y, np.stack([rising, -rising]), forget_rate=0.3)
    assert np.flatnonzero(~first).tolist() == [0, 2, 4]
    assert np.flatnonzero(~second).tolist() == [14, 16, 18]


def test_a_rare_label_keeps_its_last_positives_however_low_they_score():
    Y = np.zeros((100, 2))
    Y[:60, 0], Y[:N_PROTECTED_POSITIVES, 1] = 1, 1
    logits = np.random.default_rng(0).normal(size=(2, 100, 2)) - [0, 50]
    selected = selections("entry", Y, logits, forget_rate=0.9)
    assert selected[:, :, 1].all()
    assert selected[:, :60, 0].sum(axis=1).max() < 10


def test_while_the_rate_is_estimated_each_peer_has_its_own_held_out_samples():
    Y, logits = np.ones((100, 1)), np.zeros((2, 100, 1))
    held = ~exchange_selections(
        torch.tensor(selections("entry", Y, logits, forget_rate="auto", ramp_epochs=2))
    )
    assert held.sum(dim=(1, 2)).tolist() == [15, 15]
    assert not held.all(dim=0).any()
    assert selections("entry", Y, logits, epoch=2, forget_rate="auto", ramp_epochs=2).all()


def test_decoupling_and_coteaching_plus_learn_where_the_peers_disagree():
    Y = np.ones((6, 1))
    logits = np.array([[9, 8, 1, 2, -1, -2], [9, 8, -1, -2, 1, 2]])[..., None]
    assert selections("decoupling", Y, logits)[..., 0].tolist() == [[0, 0, 1, 1, 1, 1]] * 2
    assert selections("decoupling", Y, logits, ramp_epochs=2).all()
    kept = selections("coteaching_plus", Y, logits, forget_rate=0.5)[..., 0]
    assert kept.tolist() == [[0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1]]


@pytest.mark.parametrize("selection", ["sample", "coteaching_plus"])
def test_samples_rank_by_their_loss_per_checked_entry(selection):
    """The second sample has the smaller summed loss, but only because most of it is unchecked."""
    Y = np.array([[1, 1, 1, 1], [1, np.nan, np.nan, np.nan]])
    logits = np.array([[[0.1, 2, 2, 2], [0.1, 0, 0, 0]], [[-0.1, 2, 2, 2], [-0.1, 0, 0, 0]]])
    assert selections(selection, Y, logits, forget_rate=0.5)[..., 0].tolist() == [[1, 0]] * 2


def test_samples_with_no_checked_entry_are_neither_kept_nor_counted():
    Y = np.array([[np.nan], [np.nan], [1], [1], [1], [1]])
    logits = np.tile(np.arange(6.0)[:, None], (2, 1, 1))
    kept = selections("sample", Y, logits, forget_rate=0.5)[..., 0]
    assert kept.tolist() == [[0, 0, 0, 0, 1, 1]] * 2


@pytest.mark.parametrize(("kind", "rate"), [("weak", 0), ("weak", 0.5), ("missing", 0.4)])
def test_the_noise_is_found_and_the_threshold_allows_for_it(kind, rate):
    shape = {"n_labels": 12, "width": 20}
    clean = separable_vectors(n_bags=1500, **shape)
    data = with_noise(clean, kind, rate, np.random.default_rng(1))
    settings = {"n_epochs": 12, "hidden_size": 64, "learning_rate": 0.01, "dropout": 0.1}
    model = CoASL(**settings, random_state=0).fit(data)
    false = 1 - clean.Y[data.Y == 1].mean()
    assert 0.6 * false <= model.forget_rate_ <= false + 0.02
    assert model.missing_rate_ == pytest.approx(clean.Y[data.Y == 0].mean(), abs=0.05)
    assert evaluate(model, separable_vectors(seed=1, **shape))["f1_micro"] > 0.9


def test_pooling_is_a_softmax_over_each_bags_own_instances():
    bags = BagBatch.from_bags([np.zeros((size, 1)) for size in (3, 0, 2)])
    logits, attention = 50 * torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    first, empty, last = attention_pool(logits, attention, bags)
    for found, rows in ((first, slice(0, 3)), (last, slice(3, 5))):
        torch.testing.assert_close(found, (logits[rows] * attention[rows].softmax(0)).sum(0))
    assert (empty < -5).all()
