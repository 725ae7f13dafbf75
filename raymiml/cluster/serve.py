"""Run a service as a Ray Serve deployment, which joins the requests that wait into batches."""

import asyncio
import logging
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import ray
from ray import serve

from raymiml.cluster import gpus
from raymiml.core.errors import RunError

_MAX_BATCH_SIZE = 32


class Service(Protocol):
    def predict(self, requests: list[Any]) -> list[Any]:
        """Answer each of these requests."""

    def build_app(self, predict_in_batch: Callable[[Any], Awaitable[Any]]) -> Any:
        """Build the ASGI application, whose routes pass each checked request to that function."""


@serve.deployment(name="model", max_ongoing_requests=2 * _MAX_BATCH_SIZE)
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
    @serve.batch(max_batch_size=_MAX_BATCH_SIZE, batch_wait_timeout_s=0)
    async def _predict(self, requests: list[Any]) -> list[Any]:
        return await asyncio.to_thread(self._service.predict, requests)


def _keep_internal_port_on_loopback() -> None:
    """A replica opens a port for other deployments on every interface, and Ray has no switch."""
    module: Any = sys.modules.get("ray.serve._private.replica")
    if add_port := getattr(module, "add_port_to_grpc_server", None):
        module.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def application(open_service: Callable[[], Service]) -> Any:
    """Make the application, whose replicas each call `open_service`."""
    return _Replica.bind(open_service, False)  # type: ignore[attr-defined]


def serve_locally(
    open_service: Callable[[], Service], host: str, port: int, on_ready: Callable[[], None]
) -> None:
    """Run one replica with all of the local Ray's CPUs, and a GPU if it has one, for ever."""
    available = ray.cluster_resources()
    actor = {"num_cpus": available["CPU"], "num_gpus": min(1, available.get("GPU", 0))}
    replica = _Replica.options(ray_actor_options=actor)  # type: ignore[attr-defined]
    logs = {"log_level": logging.ERROR, "enable_access_log": False}
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config=logs)
        serve.run(replica.bind(open_service, True), logging_config=logs)
    except (RuntimeError, ray.exceptions.RayError) as error:
        raise RunError(f"The server did not start: {error}") from error
    on_ready()
    threading.Event().wait()
