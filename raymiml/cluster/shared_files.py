"""Check that a cluster's nodes can read the files that workers have to open themselves."""

from collections.abc import Sequence

import ray

from raymiml.cluster.capacity import CapacityWaiter
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError
from raymiml.core.messages import counted, listing
from raymiml.storage.location import Location

_N_FILES_TO_TRY = 16


def _find_missing(paths: list[str]) -> list[str]:
    """Return the paths that are no file on this node."""

    def is_file(path: str) -> bool:
        try:
            return Location.of(path).is_file()
        except (OSError, ValueError):
            return False

    return [path for path in paths if not is_file(path)]


def require_shared(paths: Sequence[str], resources: Resources) -> None:
    """Raise an `InputError` if a node that could host a worker cannot read a sample of `paths`.

    If there is no such node yet, one that suits `resources` is waited for.
    """
    if not ray.cluster_resources().get("CPU"):
        CapacityWaiter(resources, 1).wait()
    here = ray.get_runtime_context().get_node_id()
    nodes = [n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
    tried = list(paths[:: max(1, len(paths) // _N_FILES_TO_TRY)])
    # A file that is missing here too is named where it is read.
    tried = sorted({*tried} - {*_find_missing(tried)}) or tried
    probe = ray.remote(num_cpus=0)(_find_missing)
    answers = {
        probe.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(tried): node
        for node in nodes
        if node["NodeID"] != here
    }
    failures = []
    for answer, node in answers.items():
        try:
            if missing := ray.get(answer):
                failures.append((node["NodeManagerAddress"], missing[0]))
        except ray.exceptions.RayError:
            continue  # The node has left.
    if failures:
        addresses = listing(address for address, _ in failures)
        raise InputError(
            f"{counted(len(failures), 'node')} of the cluster ({addresses}) cannot read "
            f"{failures[0][1]}. Workers open such files themselves, so put them at a URI such as "
            "s3://..., or in a folder that every node mounts at the same path."
        )
