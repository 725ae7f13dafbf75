"""Read job files and `--set` as nested mappings. `job.py` gives the keys their meaning."""

import os
from collections.abc import Mapping
from typing import Any

from raymiml.core.errors import InputError
from raymiml.storage.documents import parse_yaml, read_text, require_shallow
from raymiml.storage.location import Location


def read_job_file(source: Location) -> dict[str, Any]:
    content = parse_yaml(read_text(source), source) or {}
    if not isinstance(content, dict):
        raise InputError(f"{source}: a job file holds sections such as `data:` and `model:`.")
    return content


def parse_override(text: str) -> dict[str, Any]:
    """Parse `model.k=4` into {"model": {"k": "4"}}."""
    path, equals, value = text.partition("=")
    if not equals or not path.strip():
        raise InputError(f'--set takes KEY=VALUE, such as model.k=4, and got "{text}".')
    is_yaml = value.strip() in ("", "null") or value.lstrip()[0] in "[{'\""
    nested: Any = parse_yaml(value, f"--set {path}") if is_yaml else value.strip()
    for key in reversed(path.split(".")):
        nested = {key.strip(): nested}
    require_shallow(nested, f"--set {path:.60}")
    return dict(nested)


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply nested `changes` to `base`, key by key."""
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        # A threshold has one aim, so a new one replaces the old.
        result[key] = merge(result[key], value) if both and key != "threshold" else value
    return result


def to_plain_values(value: Any) -> Any:
    """Convert a caller's paths to text and tuples to lists, as a job file would give them."""
    if isinstance(value, Mapping):
        return {key: to_plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_values(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
