"""Run a service as a Ray Serve deployment, which joins light requests into batches."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any, Protocol

import ray
from ray import serve

from raymiml.cluster import capacity, gpus
from raymiml.core.errors import RunError
from raymiml.core.limits import MAX_OPEN_REQUESTS

# The service bounds its own requests. The further places are for /health, and for refusals.
_MAX_ONGOING_REQUESTS = MAX_OPEN_REQUESTS + 100
_MAX_BATCH_MILLISECONDS = 500


class Service(Protocol):
    def predict(self, requests: list[Any]) -> list[Any]:
        """Answer each of these requests, and raise nothing: Serve would fail them all with it."""

    def build_app(self, predict_in_batch: Callable[[Any], Awaitable[Any]]) -> Any:
        """Build the ASGI application, which has the route /health.

        It passes light requests to that function. Each has its `work`, in seconds.
        """


def _batch_milliseconds(requests: list[Any]) -> int:
    return math.ceil(1000 * sum(request.work for request in requests))


@serve.deployment(
    name="model",
    max_ongoing_requests=_MAX_ONGOING_REQUESTS,
    max_queued_requests=_MAX_ONGOING_REQUESTS,
)
@serve.ingress()
class _Replica:
    def __init__(self, open_service: Callable[[], Service], is_local: bool) -> None:
        gpus.hide_unreserved_gpus()
        if is_local:
            _keep_internal_port_on_loopback()
        self._service = open_service()

    def __serve_build_asgi_app__(self) -> Any:
        return self._service.build_app(self._predict)

    # No request waits for company: a batch is what came while the last one was predicted.
    @serve.batch(
        max_batch_size=_MAX_BATCH_MILLISECONDS,
        batch_size_fn=_batch_milliseconds,
        batch_wait_timeout_s=0,
    )
    async def _predict(self, requests: list[Any]) -> list[Any]:
        return await asyncio.to_thread(self._service.predict, requests)


def _replica_module() -> Any:
    """Find the module whose function opens a replica's port for other deployments."""
    try:
        module = import_module("ray.serve._private.replica")
        module.add_port_to_grpc_server  # noqa: B018
    except (ImportError, AttributeError) as error:
        raise RunError(
            f"With Ray {ray.__version__}, the server would open a further port on every interface "
            f"({error}). Install raymiml again, which brings a Ray that it is tested with."
        ) from error
    return module


def _keep_internal_port_on_loopback() -> None:
    """A replica opens that port on every interface, and Ray has no switch."""
    module = _replica_module()
    add_port = module.add_port_to_grpc_server
    module.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def application(open_service: Callable[[], Service]) -> Any:
    """Make the application, whose replicas each call `open_service`."""
    return _Replica.bind(open_service, False)  # type: ignore[attr-defined]


def serve_locally(open_service: Callable[[], Service], host: str, port: int) -> str:
    """Start one replica with all of the local Ray's CPUs, and any GPU. Give the folder of logs."""
    _replica_module()
    available, log_folder = ray.cluster_resources(), capacity.session_dir("logs")
    actor = {"num_cpus": available["CPU"], "num_gpus": min(1, available.get("GPU", 0))}
    replica = _Replica.options(ray_actor_options=actor)  # type: ignore[attr-defined]
    logs = {"log_level": logging.ERROR, "enable_access_log": False}
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config=logs)
        serve.run(replica.bind(open_service, True), logging_config=logs)
    except Exception as error:  # Serve's errors have no common class.
        raise RunError(f"The server did not start: {error}\nRay's logs: {log_folder}") from error
    return log_folder
