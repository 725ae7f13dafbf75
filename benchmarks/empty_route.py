"""A Ray Serve route that reads a request and predicts nothing, for `benchmarks.serving`."""

import signal
import sys
from typing import Any

from ray import serve

from raymiml.cluster.connection import connect


@serve.deployment(max_ongoing_requests=100)
async def empty(request: Any) -> dict[str, Any]:
    await request.body()
    return {"predictions": []}


if __name__ == "__main__":
    logs = {"log_level": "ERROR", "enable_access_log": False}
    with connect("local", start_local=True):
        serve.start(
            http_options={"host": "127.0.0.1", "port": int(sys.argv[1])}, logging_config=logs
        )
        serve.run(empty.bind(), logging_config=logs)
        signal.pause()
