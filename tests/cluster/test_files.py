"""cluster.yaml and the files in jobs/."""

import re
import shlex
import tomllib
from importlib.metadata import requires

import botocore.session
import pytest
import yaml
from botocore.validate import validate_parameters
from ray._private.ray_constants import DEFAULT_OBJECT_STORE_MEMORY_PROPORTION
from ray.autoscaler._private.aws.config import _check_ami, _configure_from_network_interfaces
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config

from raymiml.cli import main
from raymiml.config.job import load_job
from tests.helpers import ROOT, separable_vectors

CLUSTER = (ROOT / "cluster.yaml").read_text()
DOCKERFILE = (ROOT / "jobs/Dockerfile").read_text()
RAY_JOB = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]
RAY_CLUSTER = RAY_JOB["rayClusterSpec"]
GROUPS = {"head": RAY_CLUSTER["headGroupSpec"]} | {
    group["groupName"]: group for group in RAY_CLUSTER["workerGroupSpecs"]
}
REQUIREMENTS = (ROOT / "jobs/requirements.txt").read_text()
PINNED = dict(re.findall(r"^([\w-]+)\S*==([\w.]+)", REQUIREMENTS, re.M))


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
    assert RAY_CLUSTER["authOptions"] == {"mode": "token"}


def test_every_dependency_is_pinned_and_the_images_have_that_ray():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for_serving = names_that_ray_needs("serve") - names_that_ray_needs("default", "data")
    assert set(map(name_of, needed)) | for_serving == set(map(name_of, PINNED))
    assert "serve" in re.search(r"^ray\[(.*)\]", REQUIREMENTS, re.M)[1].split(",")
    assert re.findall(r"rayproject/ray:([\d.]+)", DOCKERFILE) == [PINNED["ray"]]
    assert RAY_CLUSTER["rayVersion"] == PINNED["ray"]


def name_of(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def names_that_ray_needs(*extras):
    return {name_of(line) for line in requires("ray") for e in extras if f'extra == "{e}"' in line}


def test_a_new_node_pulls_its_image_and_installs_nothing():
    config = prepare_config(yaml.safe_load(CLUSTER))
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    assert config["file_mounts"] == {}
    assert config["docker"]["image"].endswith("/raymiml:cpu")
    assert config["available_node_types"]["gpu"]["docker"]["worker_image"].endswith("/raymiml:gpu")


def test_the_spot_option_makes_valid_requests_for_the_workers_alone():
    config = yaml.safe_load(CLUSTER.replace("# InstanceMarketOptions", "InstanceMarketOptions"))
    validate_config(config)
    request = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances")
    markets = {}
    for name, node_type in config["available_node_types"].items():
        node = node_type["node_config"]
        validate_parameters(node | {"MinCount": 1, "MaxCount": 1}, request.input_shape)
        markets[name] = node.get("InstanceMarketOptions", {}).get("MarketType")
    assert markets == {"head": None, "cpu": "spot", "gpu": "spot"}


def test_rays_autoscaler_grows_the_rayjobs_groups_from_nothing():
    cluster = {"metadata": {"name": "raymiml", "namespace": "default"}, "spec": RAY_CLUSTER}
    types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    sizes = [
        (t["min_workers"], t["max_workers"], t["resources"]["CPU"], t["resources"].get("GPU", 0))
        for t in types
    ]
    assert sizes == [(0, 0, 0, 0), (0, 8, 14, 0), (0, 4, 14, 1)]
    assert RAY_CLUSTER["enableInTreeAutoscaling"]
    assert [group["replicas"] for group in RAY_CLUSTER["workerGroupSpecs"]] == [0, 0]


@pytest.mark.parametrize("group", GROUPS)
def test_each_pod_has_shared_memory_for_the_object_store_and_the_loaders(group):
    pod = GROUPS[group]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    assert {"name": volume["name"], "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert volume["emptyDir"]["medium"] == "Memory"
    shared = int(volume["emptyDir"]["sizeLimit"].removesuffix("Gi"))
    memory = int(container["resources"]["limits"]["memory"].removesuffix("Gi"))
    assert memory * DEFAULT_OBJECT_STORE_MEMORY_PROPORTION + 9 < shared < memory


def test_the_rayjobs_command_is_valid_and_its_job_file_is_in_the_image():
    verb, *arguments = shlex.split(RAY_JOB["entrypoint"].removeprefix("python -m raymiml "))
    assert main.commands[verb].make_context(verb, list(arguments)).params["output"][:5] == "s3://"
    assert (ROOT / arguments[arguments.index("--job") + 1].removeprefix("/")).is_file()
    assert re.search(r"^COPY .* jobs /jobs$", DOCKERFILE, re.M)


@pytest.mark.parametrize("file", sorted(ROOT.glob("jobs/[ci]*.yaml")), ids=lambda file: file.name)
def test_the_ready_jobs_are_valid(file):
    job = load_job(file).resolve("vectors")
    assert job.model["method"] == file.name.partition("-")[0]
    if "tune" in file.name:
        spec = job.spec
        assert job.search.resolve(spec, spec.search_space(separable_vectors())).space
