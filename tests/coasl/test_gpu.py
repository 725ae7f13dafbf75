"""The CUDA path. These need no Ray: `pytest tests/coasl/test_gpu.py`."""

import numpy as np
import pytest
import torch

from raymiml import CoASL, evaluate, load_model, read_dataset
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.selection import SELECTION_RULES
from raymiml.coasl.train_state import TrainState
from tests.coasl.helpers import assert_close, in_group, inputs_for, train
from tests.helpers import TINY, separable_bags, write_pictures

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
@pytest.mark.parametrize("compiled", [False, True])
def test_mixed_precision_learns_pictures(half, compiled, tmp_path, monkeypatch):
    if half == "float16":
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    data = read_dataset(write_pictures(tmp_path, 96))
    model = CoASL(**TINY, compile=compiled, random_state=0).fit(data)
    model.save(tmp_path / "model")
    assert evaluate(load_model(tmp_path / "model"), data)["map"] > 0.9


@pytest.mark.parametrize("selection", SELECTION_RULES)
def test_a_step_never_waits_for_the_device(selection):
    inputs, device = inputs_for(selection=selection), torch.device("cuda", 0)
    state = TrainState(inputs, DataParallelGroup(0, 1), device)
    state.selection_rule.begin_epoch(1)
    batch = torch.tensor(inputs.train.X[:16]).float().to(device), torch.arange(16).to(device)
    state.step(*batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs, _ = state.step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert outputs.losses.dtype == torch.float32


@pytest.mark.parametrize(("backend", "size"), [("nccl", 1), ("gloo", 2)])
def test_a_process_group_on_one_card_equals_one_process(backend, size, tmp_path):
    pictures = read_dataset(write_pictures(tmp_path / "pictures"))
    cases = {
        "vectors": inputs_for(mixed_precision=False),
        "bags": inputs_for(separable_bags(), separable_bags(), selection="entry", n_epochs=12),
        "pictures": inputs_for(pictures, pictures, **TINY, forget_rate=0, sync_batch_norm=True),
    }
    first = in_group(size, cases, tmp_path, backend, "cuda:0")[0]
    assert_close(first["vectors"].last, train(cases["vectors"], device="cuda:0").last, 1e-4)
    assert first["bags"].history[-1]["map"] > 0.9
    state = TrainState(cases["pictures"], DataParallelGroup(0, 1), torch.device("cuda", 0))
    assert any(isinstance(part, torch.nn.SyncBatchNorm) for part in state.model.modules())
    assert first["pictures"].history[-1]["map"] > 0.9


def test_a_checkpoint_moves_between_the_cpu_and_a_gpu(tmp_path):
    inputs, reports = inputs_for(read_dataset(write_pictures(tmp_path)), **TINY), []
    train(inputs, report=reports.append)
    first = next(report for report in reports if report.checkpoint)
    history = train(inputs, first.checkpoint, device="cuda:0", n_loaders=2).history
    assert history[0] == first.history[0]
    assert np.less(history[-1]["loss"], history[0]["loss"])
