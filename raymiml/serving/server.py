"""`raymiml serve`, and the application that Ray Serve's own commands deploy."""

import logging
import socket
from functools import partial
from importlib.util import find_spec
from typing import Any

from raymiml.cluster.connection import connect
from raymiml.core.errors import InputError, MissingExtraError, RunError
from raymiml.estimators.settings import refuse_unknown
from raymiml.runs.prediction.predict import open_model
from raymiml.serving import health
from raymiml.storage.location import Location

log = logging.getLogger(__name__)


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
        cause = health.wait_until_down(host, port)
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
