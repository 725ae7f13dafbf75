"""Watch a running server through its route /health."""

import http.client
import logging
import time
from contextlib import closing

from raymiml.core.errors import RunError

log = logging.getLogger(__name__)

# How long Ray gets to bring back a server whose port is closed, and one that gives no answer.
_MAX_CLOSED_SECONDS, _MAX_SILENT_SECONDS = 30, 120
_PROBE_EVERY_SECONDS, _PROBE_TIMEOUT_SECONDS = 2, 20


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
