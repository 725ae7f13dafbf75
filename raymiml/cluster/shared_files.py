"""Check that a cluster's nodes can read the files that workers have to open themselves."""

import uuid
from collections.abc import Sequence
from contextlib import suppress

import ray

from raymiml.cluster.capacity import wait_for_nodes
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, counted, listing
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
    """Raise an `InputError` if a node that could host a worker cannot read a sample of `paths`."""
    tried = list(paths[:: max(1, len(paths) // _N_FILES_TO_TRY)])
    # A file that is missing here too is named where it is read.
    tried = sorted({*tried} - {*_find_missing(tried)}) or tried
    if failures := _missing_by_node(tried, resources):
        raise InputError(
            f"{_name_nodes(failures)} cannot read {failures[0][1]}. Workers open such files "
            "themselves, so put them at a URI such as s3://..., or in a folder that every node "
            "mounts at the same path."
        )


def unshared_folder(folder: Location, resources: Resources) -> str | None:
    """Say which nodes do not see what this one writes to a folder, if there are any."""
    (marker := folder / f".shared-{uuid.uuid4().hex[:8]}").write(b"")
    try:
        failures = _missing_by_node([marker.absolute], resources)
    finally:
        marker.delete()
    return f"{_name_nodes(failures)} cannot reach {folder}." if failures else None


def _missing_by_node(paths: list[str], resources: Resources) -> list[tuple[str, str]]:
    """List the other nodes that lack a file. If no node has a CPU yet, a worker's is waited for."""
    if not ray.cluster_resources().get("CPU"):
        wait_for_nodes(resources)
    here, probe = ray.get_runtime_context().get_node_id(), ray.remote(num_cpus=0)(_find_missing)
    answers = {
        probe.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(paths): node
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU") and node["NodeID"] != here
    }
    failures = []
    for answer, node in answers.items():
        with suppress(ray.exceptions.RayError):  # The node has left.
            failures += [(node["NodeManagerAddress"], path) for path in ray.get(answer)[:1]]
    return failures


def _name_nodes(failures: list[tuple[str, str]]) -> str:
    return f"{counted(len(failures), 'node')} of the cluster ({listing(a for a, _ in failures)})"
