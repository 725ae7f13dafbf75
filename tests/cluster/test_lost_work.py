"""Work that kills its worker is tried a few times, and then named."""

import os
import re

import numpy as np
import pytest
import ray

from raymiml import IMIMLC, LabeledData, Resources
from raymiml.cluster import executor
from raymiml.cluster.executor import RayExecutor
from raymiml.core.errors import RunError
from raymiml.runs.prediction import chunks
from tests.helpers import cli, separable_bags

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_two_nodes")]
FILES = [f"night{number}.wav" for number in range(70)]


@pytest.fixture(autouse=True)
def few_tries(monkeypatch):
    monkeypatch.setattr(executor, "MAX_TRIES", 2)


def dying(n_times):
    def work(tries, file):
        if file == "night4.wav" and len(tries.read_text()) < n_times:
            tries.write_text(tries.read_text() + "x")
            os._exit(1)
        return file

    return work


def test_the_one_file_that_kills_its_worker_is_named(tmp_path):
    (tries := tmp_path / "tries").touch()
    with pytest.raises(RunError, match=r'died 2 times while on the chunk of "night4\.wav" \('):
        list(RayExecutor(Resources(2)).map(dying(99), tries, FILES))
    assert tries.read_text() == "xx"


def test_a_worker_lost_in_a_stream_costs_no_result(tmp_path):
    (tries := tmp_path / "tries").touch()
    assert list(RayExecutor(Resources(2)).map(dying(1), tries, iter(FILES[:9]))) == FILES[:9]
    assert tries.read_text() == "x"


def test_predict_stops_at_a_chunk_that_kills_its_worker(bag_file, tmp_path, monkeypatch):
    IMIMLC("paper").fit(separable_bags()).save(tmp_path / "model")
    monkeypatch.setattr(chunks, "_run_chunk", lambda shared, chunk: os._exit(1))
    result = cli("predict", tmp_path / "model", bag_file, "-o", tmp_path / "p.csv", status=1)
    assert f"the chunk of {bag_file} with 120 samples" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "p.csv").exists()


def test_a_long_chunk_is_named_by_its_first_and_last_samples():
    chunk = LabeledData(np.zeros((500, 2)), ids=[f"s{number}" for number in range(500)])
    error = executor.death_error(3, chunk, ray.exceptions.WorkerCrashedError())
    assert re.search(r'"s0", .* \.\.\. .*"s499"', str(error))
