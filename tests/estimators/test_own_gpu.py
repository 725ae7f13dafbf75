"""A fit without Ray's workers, on stand-ins for a machine with a GPU."""

import pytest
import torch

from raymiml import CoASL, read_dataset
from raymiml.core.errors import RunError
from raymiml.estimators.context import FitContext
from tests.helpers import TINY, cli, separable_vectors, write_pictures

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch without a GPU")


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    # Set first, so that it is put back even if the fit sets it.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


def fit():
    return CoASL(n_epochs=1, hidden_size=8).fit(separable_vectors())


@pytest.mark.parametrize(
    ("cuda", "mend"), [("13.0", "driver 580"), ("12.8", "driver 525"), (None, "without CUDA")]
)
def test_falling_back_to_the_cpu_names_what_torch_needs(cuda, mend, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    fit()
    (record,) = (record for record in caplog.records if record.levelname == "WARNING")
    assert "runs on the CPU" in record.message
    assert mend in record.message


def test_commands_that_run_a_saved_backbone_say_so_too(tmp_path):
    path, model = write_pictures(tmp_path), tmp_path / "model"
    CoASL(**TINY | {"n_epochs": 1}).fit(read_dataset(path)).save(model)
    assert "runs on the CPU" in cli("evaluate", model, path, "--include-training").stderr
    assert "runs on the CPU" in cli("predict", model, path, "-o", tmp_path / "out.csv").stderr


def test_a_gpu_that_the_user_has_hidden_goes_without_saying(monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    fit()
    assert "GPU" not in caplog.text


def test_a_gpu_that_is_found_but_runs_no_kernel_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(RunError, match=r"cannot use this machine's GPU.*CUDA_VISIBLE_DEVICES"):
        fit()


def test_a_jobs_driver_uses_a_gpu_only_if_the_job_has_reserved_it(monkeypatch, caplog):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert FitContext().may_use_gpu
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    assert not FitContext().may_use_gpu
    fit()
    assert "--entrypoint-num-gpus" in caplog.text
