"""`raymiml serve`, and the application that Ray Serve's own commands deploy."""

import http.client
import logging
import socket
import time
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from typing import Any

from raymiml.cluster.connection import connect
from raymiml.core.errors import InputError, MissingExtraError, RunError
from raymiml.estimators.settings import refuse_unknown
from raymiml.runs.prediction.predict import open_model
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

# How long Ray gets to bring back a server whose port is closed, and one that gives no answer.
_MAX_CLOSED_SECONDS, _MAX_SILENT_SECONDS = 30, 120
_PROBE_EVERY_SECONDS, _PROBE_TIMEOUT_SECONDS = 2, 20


def app(args: dict[str, Any]) -> Any:
    """Build the Ray Serve application from `model`, which every node reads, and `threshold`."""
    refuse_unknown(args, ("model", "threshold"), "")
    if "model" not in args:
        raise InputError("Name the model, as in: serve run raymiml.serving:app model=s3://runs/a")
    threshold = None if args.get("threshold") is None else str(args["threshold"])
    open_service = _checked_service(args["model"], threshold)
    from raymiml.cluster.serve import application

    return application(open_service)


def serve_model(model_path: str, host: str, port: int, threshold: str | None) -> None:
    """Serve a model on a local Ray, until this process is interrupted."""
    open_service = _checked_service(model_path, threshold)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except (OSError, UnicodeError, TypeError) as error:
        raise InputError(
            f"Nothing can listen at {host}, port {port} ({error}). Give another --host or --port."
        ) from error
    with connect("local", start_local=True):
        from raymiml.cluster.serve import serve_locally

        log_folder = serve_locally(open_service, host, port)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info(f"Serving {model_path} at {url}/predict. {url}/docs describes it. Ctrl-C ends it.")
        cause = wait_until_down(host, port)
        raise RunError(
            f"The server has stopped answering at port {port} ({cause}), and Ray did not bring it "
            f"back. The machine may have run out of memory. Ray's logs: {log_folder}"
        )


def _checked_service(model_path: str, threshold: str | None) -> Any:
    """Refuse here what a replica would fail on, and give the function that opens the model."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise MissingExtraError.of("Serving", "serve")
    from raymiml.serving.service import PredictionService

    open_model(model_path, threshold)
    return partial(PredictionService, Location.of(model_path).absolute, threshold)


def wait_until_down(host: str, port: int) -> Exception:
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
