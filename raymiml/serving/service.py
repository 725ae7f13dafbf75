"""The routes of a served model, as a FastAPI application.

What requests may hold and wait for is bounded, so that slow and large ones keep no other waiting.
"""

import asyncio
import logging
import os
import tempfile
from bisect import bisect_left
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from scipy.special import expit
from starlette.requests import ClientDisconnect

from raymiml.core.errors import InputError, printable
from raymiml.core.limits import MAX_OPEN_REQUESTS, LimitError
from raymiml.core.version import VERSION
from raymiml.data.dataset import LabeledData
from raymiml.data.kinds.pictures import as_picture_files, decode_picture
from raymiml.estimators.context import FitContext
from raymiml.runs.prediction.predict import open_model
from raymiml.serving import samples
from raymiml.serving.samples import CheckedRequest

log = logging.getLogger(__name__)

Answers = list[dict[str, Any]]

_MAX_BYTES_READ_AT_ONCE = 2**13
_VECTOR = {
    "oneOf": [
        {"type": "array", "items": {"type": "number"}, "description": "In the model's order"},
        {"type": "object", "description": "By the features' names"},
    ]
}
_FILE = {"type": "string", "contentEncoding": "base64"}
_SAMPLE_SCHEMAS = {
    "vectors": _VECTOR,
    "bags": {"type": "array", "items": _VECTOR},
    "texts": {"type": "string"},
}
# The bytes of all open requests. A small one is taken all the same.
MAX_HELD_BYTES, SMALL_BYTES = 2**28, 2**18
# An upload may fall so many seconds behind this rate.
MAX_DELAY_SECONDS, MIN_BYTES_PER_SECOND = 10, 10_000
# The most work of a request in each queue, and what one queue may hold.
QUEUE_BOUNDS = (0.1, 1, 10, np.inf)
MAX_QUEUED_REQUESTS, MAX_QUEUED_WORK = 256, 120


class Prediction(BaseModel):
    labels: list[str]
    probabilities: dict[str, float]


class Predictions(BaseModel):
    predictions: list[Prediction]


class Refusal(BaseModel):
    detail: str


class PredictionService:
    """A loaded model with its routes, as a `cluster.serve.Service`."""

    def __init__(self, model_path: str, threshold: str | None) -> None:
        self._model = open_model(model_path, threshold)

    def predict(self, requests: list[CheckedRequest]) -> list[JSONResponse]:
        """Answer requests as one batch. If that fails, each is predicted alone."""
        try:
            # The files belong to this call, since a client may hang up in the middle of it.
            takes_files = self._model.schema.sample_kind.is_file
            with tempfile.TemporaryDirectory() if takes_files else nullcontext("none") as folder:
                answers = self._predict_together(requests, Path(folder))
            return [JSONResponse({"predictions": own}) for own in answers]
        except Exception as error:
            if len(requests) == 1:
                return [_refusal(error)]
        return [self.predict([request])[0] for request in requests]

    def _predict_together(self, requests: list[CheckedRequest], folder: Path) -> list[Answers]:
        listed = (sample for request in requests for sample in request.samples)
        X: Any = [self._load(own, samples.sample_name(n), folder) for n, own in enumerate(listed)]
        ending = "".join(self._model.schema.sample_kind.endings[:1])
        try:
            predictions = self._model.predict(LabeledData(X), FitContext(cache_bytes=0))
        except InputError as error:
            cause = str(error).replace(f"{folder}{os.sep}", "").replace(ending, "")
            raise type(error)(cause) from None
        names = self._model.schema.label_names
        answers = (
            {
                "labels": [names[label] for label in np.flatnonzero(labels)],
                "probabilities": dict(zip(names, own.round(6).tolist(), strict=True)),
            }
            for labels, own in zip(predictions.labels, expit(predictions.logits), strict=True)
        )
        return [list(islice(answers, len(request.samples))) for request in requests]

    def _load(self, sample: Any, name: str, folder: Path) -> Any:
        """Give a sample as the model takes it: a picture at its size, another file as a path."""
        kind = self._model.schema.sample_kind
        if kind.name == "pictures":
            config = self._model.encoder_config
            picture = decode_picture(sample, name, config["image_size"], config.get("pixel_range"))
            return as_picture_files([picture])[0]
        if kind.is_file:
            # The format is told from the content, whatever the name's ending.
            (path := folder / f"{name}{kind.endings[0]}").write_bytes(sample)
            return str(path)
        return sample

    def build_app(
        self, predict_in_batch: Callable[[CheckedRequest], Awaitable[JSONResponse]]
    ) -> FastAPI:
        uploads, schema = Uploads(), self._model.schema
        # These run side by side, so that a request waits only behind ones of its own size.
        reading, predicting = ([WorkQueue() for _ in QUEUE_BOUNDS] for _ in range(2))
        description = f"A model that gives {schema.kind} their labels."
        app = FastAPI(title="raymiml", version=VERSION, description=description, redoc_url=None)
        refusals: Any = {status: {"model": Refusal} for status in (408, 413, 415, 422, 503)}

        @app.get("/health")
        async def health() -> dict[str, Any]:
            """Say that the model is loaded, and what it takes and gives."""
            names = {"feature_names": schema.feature_names, "label_names": schema.label_names}
            return {"status": "ok", "kind": schema.kind, "n_features": schema.n_features, **names}

        @app.post(
            "/predict",
            response_model=Predictions,
            responses=refusals,
            openapi_extra={"requestBody": self._request_schema()},
        )
        async def predict(request: Request) -> JSONResponse:
            """Give each sample its labels, and the probability of every label."""
            is_json = self._is_json(request)
            try:
                async with uploads.received(request) as body:
                    work = samples.WORK_PER_BYTE * len(body)
                    arguments = self._model, body, is_json
                    # Numbers and texts of this size are read sooner than a thread would wake.
                    if len(body) <= _MAX_BYTES_READ_AT_ONCE and not schema.sample_kind.is_file:
                        checked = samples.read_request(*arguments)
                    else:
                        queue = reading[bisect_left(QUEUE_BOUNDS, work)]
                        checked = await queue.run(work, samples.read_request, *arguments)
                    queue = predicting[bisect_left(QUEUE_BOUNDS, checked.work)]
                    if queue is not predicting[0]:
                        return (await queue.run(checked.work, self.predict, [checked]))[0]
                    with queue.holding(checked.work):
                        return await predict_in_batch(checked)
            except (InputError, MemoryError) as error:
                return _refusal(error)
            except ClientDisconnect:
                return _refusal(InputError("The body is cut short."))

        return app

    def _is_json(self, request: Request) -> bool:
        """Tell JSON from a single file, by the request's Content-Type."""
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        takes_files = self._model.schema.sample_kind.is_file
        is_file = media_type.startswith(("image/", "audio/", "application/octet-stream"))
        if media_type != "application/json" and not (takes_files and is_file):
            file = ", or one file as image/*, audio/* or application/octet-stream" * takes_files
            raise HTTPException(415, f'Send "Content-Type: application/json"{file}.')
        return not is_file

    def _request_schema(self) -> dict[str, Any]:
        schema = self._model.schema
        listed = {"type": "array", "items": _SAMPLE_SCHEMAS.get(schema.kind, _FILE)}
        listed |= {"minItems": 1, "maxItems": samples.MAX_SAMPLES}
        body = {"type": "object", "properties": {"samples": listed}, "required": ["samples"]}
        vector = [0.0] * schema.n_features
        example = {"vectors": vector, "bags": [vector], "texts": "A text."}.get(schema.kind, "")
        content: Any = {"application/json": {"schema": body, "example": {"samples": [example]}}}
        if schema.sample_kind.is_file:
            content["application/octet-stream"] = {"schema": {"type": "string", "format": "binary"}}
        limit = f"At most {samples.MAX_BYTES:,} bytes."
        return {"required": True, "description": limit, "content": content}


def _refusal(error: Exception) -> JSONResponse:
    """Give the cause if it lies in the request. Any other may show a path, and is only logged."""
    if isinstance(error, InputError):
        status = 413 if isinstance(error, LimitError) else 422
        return JSONResponse({"detail": printable(str(error))}, status)
    log.error("A request failed.", exc_info=error)
    cause = f"The server failed on this request ({type(error).__name__}). Its log has the cause."
    return JSONResponse({"detail": cause}, 500)


def _busy() -> HTTPException:
    return HTTPException(503, "The server is busy. Try again shortly.", {"Retry-After": "5"})


class Uploads:
    """Receives the requests' bodies, and counts them until they are answered."""

    def __init__(self) -> None:
        self._n_bytes: dict[int, int] = {}

    @asynccontextmanager
    async def received(self, request: Request) -> AsyncIterator[bytes]:
        declared = int(request.headers.get("content-length", "0"))
        samples.require_at_most(declared, samples.MAX_BYTES, "bytes")
        if len(self._n_bytes) >= MAX_OPEN_REQUESTS:
            raise _busy()
        self._n_bytes[id(request)] = 0
        try:
            yield await self._read(request)
        finally:
            del self._n_bytes[id(request)]

    async def _read(self, request: Request) -> bytes:
        """Read a body, and stop as soon as it is too large or too slow."""
        now, body = asyncio.get_running_loop().time, bytearray()
        deadline = now() + MAX_DELAY_SECONDS
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for chunk in request.stream():
                    body += chunk
                    self._n_bytes[id(request)] = len(body)
                    samples.require_at_most(len(body), samples.MAX_BYTES, "bytes")
                    if len(body) > SMALL_BYTES and sum(self._n_bytes.values()) > MAX_HELD_BYTES:
                        raise _busy()
                    deadline += len(chunk) / MIN_BYTES_PER_SECOND
                    timeout.reschedule(deadline := min(deadline, now() + MAX_DELAY_SECONDS))
        except TimeoutError:
            cause = f"The body stalled, or came at under {MIN_BYTES_PER_SECOND:,} bytes a second."
            raise HTTPException(408, cause, {"Connection": "close"}) from None
        return bytes(body)


class WorkQueue:
    """Runs one call at a time on a thread of its own, and refuses more than it may hold."""

    def __init__(self) -> None:
        self._works: list[float] = []
        self._turn, self._thread = asyncio.Lock(), ThreadPoolExecutor(1)

    @contextmanager
    def holding(self, work: float) -> Iterator[None]:
        """Count a request as queued for as long as the block lasts."""
        if len(self._works) >= MAX_QUEUED_REQUESTS or sum(self._works) >= MAX_QUEUED_WORK:
            raise _busy()
        self._works.append(work)
        try:
            yield
        finally:
            self._works.remove(work)

    async def run(self, work: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function in its turn. If the client hangs up before that, it is dropped."""
        with self.holding(work):
            await self._turn.acquire()
            call = asyncio.wrap_future(self._thread.submit(function, *arguments))
            # A thread cannot be cancelled, so the turn lasts until the call has ended.
            call.add_done_callback(lambda _: self._turn.release())
            return await asyncio.shield(call)
