"""Turn a request's body into checked samples, and estimate their work before any is decoded.

Nothing in a request is taken for a path or a URL.
"""

import base64
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.errors import InputError, counted, quoted
from raymiml.core.limits import LimitError
from raymiml.data import checks
from raymiml.data.kinds.pictures import measure_picture
from raymiml.data.kinds.recordings import measure_sound
from raymiml.data.kinds.texts import Text, rules_of
from raymiml.data.label_lists import spelling_key
from raymiml.estimators.fitted import FittedModel
from raymiml.storage.documents import parse_json

MAX_BYTES, MAX_SAMPLES = 2**25, 1000
MAX_INSTANCES, MAX_NUMBERS = 250_000, 5_000_000
MAX_SECONDS, MAX_WINDOWS, MAX_SOUND_NUMBERS = 600, 20_000, 250_000_000
MAX_PIXELS, MAX_PICTURE_BYTES = 500_000_000, 2**30
MAX_CHARACTERS, MAX_SENTENCES = 200_000, 20_000

# Work is in rough seconds of one core. It only sorts requests into queues and batches.
WORK_PER_BYTE = 1e-7
_WORK_PER_SAMPLE, _WORK_PER_INSTANCE, _WORK_PER_NUMBER = 2e-4, 3e-5, 5e-8
_WORK_PER_WINDOW, _WORK_PER_PICTURE, _WORK_PER_PIXEL = 0.02, 0.015, 1e-8
_WORK_PER_SENTENCE, _WORK_PER_CHARACTER = 3e-3, 1e-4


class CheckedRequest(NamedTuple):
    """A request's samples, and the work to predict them. Files are still their bytes."""

    samples: list[Any]
    work: float


def require_at_most(count: float, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"A request may hold {limit:,} {what}, and this one has more.")


def sample_name(position: int) -> str:
    return f"sample {position + 1}"


def read_request(model: FittedModel, body: bytes, is_json: bool) -> CheckedRequest:
    """Read `{"samples": [...]}`, or one file."""
    kind = model.schema.sample_kind
    items: list[Any] = _listed(body) if is_json else [body]
    names = list(map(sample_name, range(len(items))))
    if kind.is_file:
        items = list(map(_as_bytes, items, names)) if is_json else items
        # These kinds' small files can hold much work.
        measure = {"pictures": _measure_pictures, "recordings": _measure_recordings}.get(kind.name)
        files = dict(zip(names, items, strict=True))
        work = measure(model, files) if measure else WORK_PER_BYTE * sum(map(len, items))
    elif kind.encoder:
        items = list(map(_as_text, items, names))
        work = _measure_texts(model, items)
    else:
        work = _measure_numbers(model, items)
        items = [_as_numbers(model, item, name) for item, name in zip(items, names, strict=True)]
    return CheckedRequest(items, work + _WORK_PER_SAMPLE * len(items))


def _listed(body: bytes) -> list[Any]:
    """Parse a body, if its punctuation shows few enough values."""
    n_containers = body.count(b"[") + body.count(b"{")
    require_at_most(n_containers - MAX_SAMPLES - 2, MAX_INSTANCES, "instances")
    require_at_most(body.count(b",") + body.count(b'"'), MAX_NUMBERS, "numbers and names")
    # Only in calls of Python functions does the parser let other threads run, such as /health's.
    hooks = {"parse_float": lambda text: float(text), "parse_int": lambda text: int(text)}
    content = parse_json(body, "The request", **hooks)
    items = content.get("samples") if isinstance(content, dict) else None
    if not (isinstance(items, list) and items) or len(content) > 1:
        raise InputError('The request must be {"samples": [...]}, with one or more in the list.')
    require_at_most(len(items), MAX_SAMPLES, "samples")
    return items


def _measure_texts(model: FittedModel, texts: list[Text]) -> float:
    assert model.encoder
    require_at_most(n_characters := sum(map(len, texts)), MAX_CHARACTERS, "characters")
    n_sentences = sum(len(text.find_spans(rules_of(model.encoder.config))) for text in texts)
    require_at_most(n_sentences, MAX_SENTENCES, "sentences")
    return _WORK_PER_SENTENCE * n_sentences + _WORK_PER_CHARACTER * n_characters


def _measure_pictures(model: FittedModel, files: dict[str, bytes]) -> float:
    n_pixels = 0
    for name, content in files.items():
        size = measure_picture(content, name)
        require_at_most(n_pixels := n_pixels + size.n_pixels, MAX_PIXELS, "pixels")
        require_at_most(size.n_bytes, MAX_PICTURE_BYTES, "bytes of memory for one picture")
    return _WORK_PER_PICTURE * len(files) + _WORK_PER_PIXEL * n_pixels


def _measure_recordings(model: FittedModel, files: dict[str, bytes]) -> float:
    """A recording that is shorter than a window is repeated, and so costs a whole one."""
    assert model.encoder
    window, hop = model.encoder.config["window"], model.encoder.config["hop"]
    total_seconds = n_windows = n_numbers = 0.0
    for name, content in files.items():
        seconds, numbers_per_second = measure_sound(content, name)
        total_seconds += seconds
        n_windows += 1 + max(0, seconds - window) / hop
        n_numbers += numbers_per_second * max(seconds, window)
        require_at_most(total_seconds, MAX_SECONDS, "seconds of sound")
        require_at_most(n_windows, MAX_WINDOWS, "windows of sound")
        require_at_most(n_numbers, MAX_SOUND_NUMBERS, "numbers of sound, over all channels")
    return _WORK_PER_WINDOW * n_windows + _WORK_PER_NUMBER * n_numbers * window / hop


def _measure_numbers(model: FittedModel, items: list[Any]) -> float:
    """Count by the model's width, since one nominal value stands for many numbers."""
    n_instances = len(items)
    if model.schema.sample_kind.has_instances:
        n_instances = sum(len(item) for item in items if isinstance(item, list))
    require_at_most(n_instances, MAX_INSTANCES, "instances")
    require_at_most(n_numbers := n_instances * model.schema.n_features, MAX_NUMBERS, "numbers")
    return _WORK_PER_INSTANCE * n_instances + _WORK_PER_NUMBER * n_numbers


def _as_text(item: Any, name: str) -> Text:
    if not isinstance(item, str):
        raise InputError(f"{name} is {item!r:.40}. This model takes texts, each as a string.")
    return Text(item)


def _as_bytes(item: Any, name: str) -> bytes:
    try:
        content = item.partition(";base64,")[2] if item.startswith("data:") else item
        return base64.b64decode("".join(content.split()), validate=True)
    except (AttributeError, ValueError):
        raise InputError(
            f"{name} is not base64. Send each file's content: the server opens no path or URL."
        ) from None


def _as_numbers(model: FittedModel, item: Any, name: str) -> np.ndarray:
    """Convert a vector, or a bag of them. Each is a list in the model's order, or has its names."""
    schema, is_bag = model.schema, model.schema.sample_kind.has_instances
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
