"""Turn a request's body into checked samples. Nothing in a request is taken for a path or a URL."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import counted, quoted
from raymiml.data import checks, recordings
from raymiml.data.kinds.pictures_in_memory import as_picture_files
from raymiml.data.label_lists import spelling_key
from raymiml.data.pictures import decode_picture
from raymiml.data.texts import Text
from raymiml.estimators.fitted import FittedModel
from raymiml.storage.documents import parse_json

MAX_BYTES, MAX_SAMPLES = 2**25, 1000
MAX_SECONDS, MAX_CHARACTERS = 600, 200_000
FILE_KINDS = ("pictures", "recordings")


class TooLargeError(InputError):
    """A request is past one of the server's limits."""


def require_at_most(count: float, limit: int, what: str) -> None:
    if count > limit:
        raise TooLargeError(f"A request may hold {limit:,} {what}, and this one has more.")


def read_samples(model: FittedModel, body: bytes, is_json: bool, folder: Path) -> list[Any]:
    """Read `{"samples": [...]}`, or one file. Recordings are written to the empty `folder`."""
    kind, items = model.schema.kind, _listed(body) if is_json else [body]
    names = [f"sample {number}" for number in range(1, len(items) + 1)]
    if kind == "texts":
        texts = [Text(_as_text(item, name)) for item, name in zip(items, names, strict=True)]
        require_at_most(sum(map(len, texts)), MAX_CHARACTERS, "characters")
        return texts
    if kind not in FILE_KINDS:
        return [_as_numbers(model, item, name) for item, name in zip(items, names, strict=True)]
    files = dict(zip(names, map(_as_bytes, items, names) if is_json else items, strict=True))
    if kind == "recordings":
        return _write_recordings(files, folder)
    size = model.parameters["image_size"]
    return as_picture_files([decode_picture(own, name, size) for name, own in files.items()])


def _listed(body: bytes) -> list[Any]:
    content = parse_json(body, "The request")
    items = content.get("samples") if isinstance(content, dict) else None
    if not (isinstance(items, list) and items) or len(content) > 1:
        raise InputError('The request must be {"samples": [...]}, with one or more in the list.')
    require_at_most(len(items), MAX_SAMPLES, "samples")
    return items


def _as_text(item: Any, name: str) -> str:
    if not isinstance(item, str):
        raise InputError(f"{name} is {item!r:.40}. This model takes texts, each as a string.")
    return item


def _as_bytes(item: Any, name: str) -> bytes:
    try:
        content = item.partition(";base64,")[2] if item.startswith("data:") else item
        return base64.b64decode("".join(content.split()), validate=True)
    except (AttributeError, ValueError):
        raise InputError(
            f"{name} is not base64. Send each file's content: the server opens no path or URL."
        ) from None


def _write_recordings(files: dict[str, bytes], folder: Path) -> list[str]:
    """Decode each recording once, and stop as soon as all together are too long."""
    paths, seconds = [], 0.0
    for name, content in files.items():
        # libsndfile tells the format from the content, whatever the name's ending.
        (path := folder / f"{name}.wav").write_bytes(content)
        paths.append(str(path))
        try:
            seconds += recordings.decoded_seconds(str(path), 1 + MAX_SECONDS - seconds)
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from None
        require_at_most(seconds, MAX_SECONDS, "seconds of sound")
    return paths


def _as_numbers(model: FittedModel, item: Any, name: str) -> np.ndarray:
    """Convert a vector, or a bag of them. Each is a list in the model's order, or has its names."""
    schema, is_bag = model.schema, model.schema.kind == "bags"
    rows = item if is_bag else [item]
    if not (isinstance(rows, list) and all(isinstance(row, list | dict) for row in rows)):
        form = "a list of instances, each " * is_bag
        raise InputError(f"{name} must be {form}a list of {counted(schema.n_features, 'number')}.")
    rows = [_in_order(row, schema.feature_names, name) for row in rows]
    if widths := {len(row) for row in rows} - {schema.n_features}:
        found = counted(min(widths), "feature")
        raise InputError(f"{name} has {found}, but training used {schema.n_features:,}.")
    if odd := [v for row in rows for v in row if not (v is None or isinstance(v, int | float))]:
        raise InputError(f"{name} holds {odd[0]!r:.40}, which is no number.")
    try:
        values = np.array(rows, dtype=float).reshape(len(rows), schema.n_features)
    except OverflowError:
        raise InputError(f"{name} holds a number beyond {checks.MAX_MAGNITUDE:g}.") from None
    if model.reader_options.get("gaps") == "median" and (medians := model.medians) is not None:
        values = np.where(np.isnan(values), medians, values)
    values = values if is_bag else values[0]
    checks.require_finite([values], [name.removeprefix("sample ")], schema.feature_names)
    return values


def _in_order(row: list[Any] | dict[str, Any], features: list[str] | None, name: str) -> list[Any]:
    """List a mapping's values by the features' names. A nominal feature is called column=value."""
    if isinstance(row, list):
        return row
    if features is None:
        raise InputError(f"{name} has names, and the model's features have none. Give a list.")
    parts = {feature: feature.partition("=") for feature in features if feature not in row}
    if missing := [column for column, _, _ in parts.values() if column not in row]:
        raise InputError(f"{name} lacks the features {quoted(dict.fromkeys(missing))}.")
    values: dict[str, list[str]] = {}
    for column, _, value in parts.values():
        values.setdefault(column, []).append(value)
    chosen = {c: _nominal_value(row[c], own, f'{name}: "{c}"') for c, own in values.items()}
    marks = {f: chosen[c] and chosen[c] == value for f, (c, _, value) in parts.items()}
    return [row[feature] if feature in row else marks[feature] for feature in features]


def _nominal_value(given: Any, values: list[str], place: str) -> str | None:
    """Find which of training's values is meant. JSON's 1.0 is "1", and null is a gap."""
    if given is None:
        return None
    text = str(int(given)) if isinstance(given, float) and given.is_integer() else str(given)
    if text in values:
        return text
    found = [value for value in values if spelling_key(value) == spelling_key(text)]
    if len(found) != 1:
        raise InputError(f"{place} is {given!r:.40}, and training had only {quoted(values)}.")
    return found[0]
