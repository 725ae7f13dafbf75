import os
import platform
from pathlib import Path

import pytest

from raymiml.encoders import backgrounds
from tests.helpers import ROOT, separable_bags, write_native

# Set before Ray is imported, so that the tests' own clusters stay on loopback and report nothing.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.pop("RAY_ADDRESS", None)
# So that a machine with bfloat16 instructions gives the same features as any other.
if platform.machine() in ("x86_64", "AMD64"):
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
# A slow machine needs longer than Serve allows a proxy to start.
os.environ["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "60"
# Most fits of recordings would take twice as long with all of them.
ALL_BACKGROUNDS, backgrounds.N_BACKGROUNDS = backgrounds.N_BACKGROUNDS, 12


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that start Ray in one process, since they share a cluster and ports."""
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture
def all_backgrounds(monkeypatch):
    monkeypatch.setattr(backgrounds, "N_BACKGROUNDS", ALL_BACKGROUNDS)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("RAYMIML_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("RAYMIML_TEST_DATA does not name a folder of real data")
    return folder


@pytest.fixture
def bag_file(tmp_path):
    return write_native(tmp_path / "bags.parquet", separable_bags())


@pytest.fixture
def strict_s3(monkeypatch):
    """An empty bucket on the strict mock, with its credentials in the environment."""
    from tests.s3_mock import StrictS3

    with StrictS3().serving() as s3:
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
        yield s3


@pytest.fixture(scope="session")
def two_nodes():
    """A cluster of two nodes with a CPU each, shared by all tests because it is slow to start."""
    from ray.cluster_utils import Cluster

    # A dead node is noticed sooner than by default.
    health = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
    head = {"num_cpus": 1, "include_dashboard": False, "_system_config": health}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    cluster.add_node(num_cpus=1)
    yield cluster
    cluster.shutdown()


@pytest.fixture(scope="module")
def on_two_nodes(two_nodes):
    import ray

    ray.init(address=two_nodes.address)
    yield two_nodes
    ray.shutdown()
