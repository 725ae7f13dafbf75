"""cluster.yaml and the files in jobs/."""

import re
import tomllib

import pytest
import yaml
from ray.autoscaler._private.util import validate_config

from raymiml.config.job import load_job
from tests.helpers import ROOT, separable_vectors

CLUSTER = (ROOT / "cluster.yaml").read_text()
PINNED = dict(re.findall(r"^([\w-]+).*==(.+)", (ROOT / "jobs/requirements.txt").read_text(), re.M))


def test_the_cluster_file_passes_rays_schema():
    config = yaml.safe_load(CLUSTER)
    validate_config(config)
    with pytest.raises(Exception, match="max_wrokers"):
        validate_config(config | {"max_wrokers": 1})


def test_the_cluster_opens_nothing_to_the_world():
    config = yaml.safe_load(CLUSTER)
    assert config["provider"]["use_internal_ips"]
    assert all(
        t["node_config"]["SecurityGroupIds"] for t in config["available_node_types"].values()
    )
    assert "0.0.0.0" not in CLUSTER


def test_every_dependency_is_pinned_and_the_images_have_that_ray():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w-]+", line)[0].lower() for line in needed} == set(map(str.lower, PINNED))
    assert set(re.findall(r"rayproject/ray:([\d.]+)", CLUSTER)) == {PINNED["ray"]}


@pytest.mark.parametrize("file", sorted(ROOT.glob("jobs/[ci]*.yaml")), ids=lambda file: file.name)
def test_the_ready_jobs_are_valid(file):
    job = load_job(file).resolve("vectors")
    assert job.model["method"] == file.name.partition("-")[0]
    if "tune" in file.name:
        spec = job.spec
        assert job.search.resolve(spec, spec.search_space(separable_vectors())).space
