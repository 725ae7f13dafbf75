"""cluster.yaml and the files in jobs/."""

import re
import tomllib

import pytest
import yaml
from ray.autoscaler._private.aws.config import _check_ami, _configure_from_network_interfaces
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
    config = _configure_from_network_interfaces(yaml.safe_load(CLUSTER))
    assert config["provider"]["use_internal_ips"]
    for node_type in config["available_node_types"].values():
        assert node_type["node_config"]["SecurityGroupIds"]
        (interface,) = node_type["node_config"]["NetworkInterfaces"]
        assert interface["AssociatePublicIpAddress"] is False
    assert "0.0.0.0" not in CLUSTER


def test_no_node_gets_rays_default_image():
    config = yaml.safe_load(CLUSTER)
    _check_ami(config)
    images = {t["node_config"]["ImageId"] for t in config["available_node_types"].values()}
    assert images == {"ami-REPLACE-ME"}


def test_both_forms_of_cluster_get_a_token():
    assert yaml.safe_load(CLUSTER)["auth_mode"] == "token"
    form = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.S)[1]
    assert yaml.safe_load(form)["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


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
