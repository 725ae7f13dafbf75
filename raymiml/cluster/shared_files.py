"""Whether a cluster's nodes can read the files that workers have to open themselves."""

from collections.abc import Sequence

import ray

from raymiml.cluster.executor import RayExecutor
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError
from raymiml.core.messages import counted, listing
from raymiml.storage.location import Location

_FILES_TO_TRY = 16


def _unseen(paths: list[str], _: object = None) -> list[str]:
    def is_there(path: str) -> bool:
        try:
            return Location.of(path).is_file()
        except (OSError, ValueError):
            return False

    return [path for path in paths if not is_there(path)]


def require_shared(paths: Sequence[str], resources: Resources) -> None:
    """Try some of the files on each node that could host a worker, or on the first to come."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
    tried = list(paths[:: max(1, len(paths) // _FILES_TO_TRY)])
    probe = ray.remote(num_cpus=0)(_unseen)
    answers = {
        probe.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(tried): node
        for node in nodes
        if node["NodeID"] != here
    }
    blind = []
    if not nodes and (unseen := next(RayExecutor(resources).map(_unseen, tried, [None]))):
        blind.append(("the first to start", unseen[0]))
    for answer, node in answers.items():
        try:
            if unseen := ray.get(answer):
                blind.append((node["NodeManagerAddress"], unseen[0]))
        except ray.exceptions.RayError:
            continue  # The node has left.
    if blind:
        raise InputError(
            f"{counted(len(blind), 'node')} of the cluster ({listing(a for a, _ in blind)}) cannot "
            f"read {blind[0][1]}. Workers open pictures themselves, so put them at a URI such as "
            "s3://..., or in a folder that every node mounts at the same path."
        )
