from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from raymiml.coasl import train_state
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.loop import EpochMetrics
from raymiml.coasl.loss import asymmetric_loss
from raymiml.coasl.selection import SELECTION_RULES
from tests.coasl.helpers import inputs_for
from tests.helpers import separable_vectors

CPU = torch.device("cpu")


def gradients_beside_algorithm_1(monkeypatch):
    """The step's gradient for each peer, and the one that the paper's pseudocode gives."""
    inputs = inputs_for(separable_vectors(n_labels=2), hidden_size=4)
    state = train_state.TrainState(inputs, DataParallelGroup(0, 1), CPU)
    state.selection_rule.begin_epoch(0)
    reference = deepcopy(state.model)
    X, Y = torch.tensor(inputs.train.X[:16]).float(), torch.tensor(inputs.train.Y[:16])
    f, g = asymmetric_loss(reference(X), Y, 0, 4, 0.05).sum(dim=2)
    small_f, small_g = f.argsort()[:8], g.argsort()[:8]
    assert set(small_f.tolist()) != set(small_g.tolist())
    (f[small_g].mean() + g[small_f].mean()).backward()

    monkeypatch.setattr(state, "_update_weights", lambda: None)
    state.step(X, torch.arange(16))
    return [
        [torch.cat([p.grad.ravel() for p in peer.parameters()]) for peer in both]
        for both in zip(state.model.peers, reference.peers, strict=True)
    ]


def test_each_peer_trains_on_the_others_selection(monkeypatch):
    for ours, papers in gradients_beside_algorithm_1(monkeypatch):
        torch.testing.assert_close(ours, papers)


def test_that_check_fails_if_each_trains_on_its_own(monkeypatch):
    monkeypatch.setattr(train_state, "exchange_selections", lambda selections: selections)
    for ours, papers in gradients_beside_algorithm_1(monkeypatch):
        assert not torch.allclose(ours, papers, atol=1e-3)


@pytest.mark.parametrize("selection", SELECTION_RULES)
def test_a_step_reads_nothing_back_and_runs_each_peer_once(selection):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.__name__.partition(".")[0])
            return function(*args, **kwargs or {})

    called, passes = set(), []
    inputs = inputs_for(selection=selection)
    state = train_state.TrainState(inputs, DataParallelGroup(0, 1), CPU)
    state.selection_rule.begin_epoch(1)
    for peer in state.model.peers:
        peer.register_forward_hook(lambda module, *_: passes.append(module))
    with Recorder():
        outcome = state.step(torch.tensor(inputs.train.X[:16]).float(), torch.arange(16))
        EpochMetrics(inputs.train.Y, CPU).update(*outcome)
    assert "_fused_adamw_" in called
    assert not called & {"_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal"}
    assert passes == list(state.model.peers)


@pytest.mark.parametrize("n_steps", [1, 2, 3, 5, 12, 1000])
def test_the_learning_rate_is_a_half_cosine_up_for_a_fifth_and_one_down(n_steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3)
    scheduler, rates = train_state.make_scheduler(optimizer, n_steps), []
    for _ in range(n_steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    progress = np.arange(n_steps) / n_steps
    rising = 1 - 0.96 * (1 + np.cos(np.pi * progress / 0.2)) / 2
    falling = (1 + np.cos(np.pi * (progress - 0.2) / 0.8)) / 2
    np.testing.assert_allclose(rates, 3 * np.where(progress < 0.2, rising, falling), 0, 1e-14)
