"""Run a service as a Ray Serve deployment, which joins light requests into batches."""

import asyncio
import http.client
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from importlib import import_module
from typing import Any, NoReturn, Protocol

import ray
from ray import serve

from raymiml.cluster import capacity, gpus
from raymiml.core.errors import RunError
from raymiml.core.limits import MAX_OPEN_REQUESTS

log = logging.getLogger(__name__)

# The service bounds its own requests. The further places are for /health, and for refusals.
_MAX_ONGOING_REQUESTS = MAX_OPEN_REQUESTS + 100
_MAX_BATCH_MILLISECONDS = 500
# How long Ray gets to bring back a server whose port is closed, and one that gives no answer.
_MAX_CLOSED_SECONDS, _MAX_SILENT_SECONDS = 30, 120
_PROBE_EVERY_SECONDS, _PROBE_TIMEOUT_SECONDS = 2, 20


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


def serve_locally(
    open_service: Callable[[], Service], host: str, port: int, on_ready: Callable[[], None]
) -> NoReturn:
    """Run one replica with all of the local Ray's CPUs, and a GPU if it has one, until it fails."""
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
    on_ready()
    cause = _wait_until_down(host, port)
    raise RunError(
        f"The server has stopped answering at port {port} ({cause}), and Ray did not bring it "
        f"back. The machine may have run out of memory. Ray's logs: {log_folder}"
    )


def _wait_until_down(host: str, port: int) -> Exception:
    """Ask for /health until it has failed for longer than a restart takes, and give the cause."""
    failing_since = None
    while True:
        time.sleep(_PROBE_EVERY_SECONDS)
        error = _probe(host, port)
        if error is None:
            if failing_since is not None:
                log.info("The server answers again.")
            failing_since = None
        elif failing_since is None:
            log.info("The server does not answer (%s). Waiting for Ray to restart it.", error)
            failing_since = time.monotonic()
        else:
            is_closed = isinstance(error, ConnectionRefusedError)
            limit = _MAX_CLOSED_SECONDS if is_closed else _MAX_SILENT_SECONDS
            if time.monotonic() - failing_since > limit:
                return error


def _probe(host: str, port: int) -> Exception | None:
    """Give the reason why /health fails, if it does. A server that says it is busy is alive."""
    try:
        with closing(http.client.HTTPConnection(host, port, _PROBE_TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/health")
            status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        return error
    return None if status in (200, 503) else RunError(f"status {status}")
