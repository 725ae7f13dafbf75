"""The routes of a served model, as a FastAPI application."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from scipy.special import expit

from raymiml.core.errors import InputError
from raymiml.core.messages import printable
from raymiml.core.version import VERSION
from raymiml.data.dataset import LabeledData
from raymiml.runs.predict import open_model
from raymiml.serving import samples

Answers = list[dict[str, Any]]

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

    def predict(self, requests: list[list[Any]]) -> list[Answers]:
        """Predict the checked samples of several requests as one batch."""
        X: Any = [sample for own in requests for sample in own]
        X = np.array(X) if self._model.schema.kind == "vectors" else X
        predictions = self._model.predict(LabeledData(X, _verified=X))
        names = self._model.schema.label_names
        answers = (
            {
                "labels": [names[label] for label in np.flatnonzero(labels)],
                "probabilities": dict(zip(names, own.round(6).tolist(), strict=True)),
            }
            for labels, own in zip(predictions.labels, expit(predictions.logits), strict=True)
        )
        return [list(islice(answers, len(own))) for own in requests]

    def build_app(self, predict_in_batch: Callable[[list[Any]], Awaitable[Answers]]) -> FastAPI:
        schema = self._model.schema
        description = f"A model that gives {schema.kind} their labels."
        app = FastAPI(title="raymiml", version=VERSION, description=description, redoc_url=None)
        refusals: Any = {status: {"model": Refusal} for status in (413, 415, 422)}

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
            try:
                is_json, body = self._is_json(request), await _read_body(request)
                with tempfile.TemporaryDirectory() as folder:
                    arguments = self._model, body, is_json, Path(folder)
                    checked = await asyncio.to_thread(samples.read_samples, *arguments)
                    return JSONResponse({"predictions": await predict_in_batch(checked)})
            except InputError as error:
                status = 413 if isinstance(error, samples.TooLargeError) else 422
                raise HTTPException(status, printable(str(error))) from None

        return app

    def _is_json(self, request: Request) -> bool:
        """Tell JSON from a single file, by the request's Content-Type."""
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        takes_files = self._model.schema.kind in samples.FILE_KINDS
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
        if schema.kind in samples.FILE_KINDS:
            content["application/octet-stream"] = {"schema": {"type": "string", "format": "binary"}}
        limit = f"At most {samples.MAX_BYTES:,} bytes."
        return {"required": True, "description": limit, "content": content}


async def _read_body(request: Request) -> bytes:
    """Read the body, and stop as soon as it is declared or found to be too large."""
    declared, body = request.headers.get("content-length", "0"), bytearray()
    samples.require_at_most(int(declared), samples.MAX_BYTES, "bytes")
    async for chunk in request.stream():
        body += chunk
        samples.require_at_most(len(body), samples.MAX_BYTES, "bytes")
    return bytes(body)
