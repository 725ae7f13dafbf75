"""Training inputs for the loop, and a process group that needs no Ray."""

import os
import pickle
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing

from raymiml.coasl import loop
from raymiml.coasl.inputs import build_inputs
from raymiml.coasl.loaders import WorkerDevice
from raymiml.core.executor import SerialExecutor
from raymiml.estimators.coasl import CoASLSpec
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import open_encoder
from tests.helpers import separable_vectors


def inputs_for(data=None, validation=None, **settings):
    """Build training inputs. Dropout is off by default, so the number of workers cannot matter."""
    usual = {"selection": "sample", "forget_rate": 0.5, "ramp_epochs": 0, "dropout": 0}
    usual |= {"n_epochs": 3, "batch_size": 16, "hidden_size": 32}
    spec = CoASLSpec.create(0, **usual | settings)
    data = separable_vectors(n_bags=49) if data is None else data
    backbone = open_encoder(spec, data, FitContext())
    return build_inputs(data, validation, spec.settings, 0, SerialExecutor(), backbone)[0]


def with_config(inputs, **changes):
    return inputs._replace(config=replace(inputs.config, **changes))


def train(inputs, saved=None, report=lambda _: None, device="cpu", n_loaders=0):
    return loop.train(
        inputs, WorkerDevice(torch.device(device), n_loaders), report, saved, save=True
    )


def assert_close(first, second, tolerance=0.0):
    assert first.weights.keys() == second.weights.keys()
    for name, array in first.weights.items():
        np.testing.assert_allclose(array, second.weights[name], 0, tolerance, err_msg=name)


def _train_on_rank(rank, size, cases, folder, backend, device):
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/rendezvous", rank=rank, world_size=size)
    results, reports = {}, {name: [] for name in cases}
    for name, inputs in cases.items():
        try:
            results[name] = train(inputs, report=reports[name].append, device=device)
        except RuntimeError as error:
            results[name] = error
    (folder / str(rank)).write_bytes(pickle.dumps(results))
    (folder / f"reports-{rank}").write_bytes(pickle.dumps(reports))
    dist.barrier()
    dist.destroy_process_group()
    # gloo's threads can abort an interpreter that is shutting down.
    os._exit(0)


def in_group(size, cases, folder, backend="gloo", device="cpu"):
    """Train each case in a process group, and return each rank's results or errors by name."""
    torch.multiprocessing.spawn(_train_on_rank, (size, cases, folder, backend, device), size)
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]
