"""Resolve the values of a job that name files."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from raymiml.data.groups import SPLIT_NAMES
from raymiml.data.readers.digits import DEMO_PREFIX
from raymiml.data.readers.in_memory import MEMORY_PREFIX
from raymiml.data.readers.options import is_label_file
from raymiml.encoders.names import is_onnx
from raymiml.estimators.coasl import CoASL
from raymiml.estimators.settings import check_settings
from raymiml.storage.location import Location
from raymiml.storage.uri import is_uri

_PATH_KEYS = (*SPLIT_NAMES, "root", "trusted")
_NETWORK_KEYS = ("encoder", "backbone")


def with_absolute_paths(content: Mapping[str, Any]) -> dict[str, Any]:
    return _map_paths(content, lambda path: Location.of(path).absolute)


def with_paths_beside(content: Mapping[str, Any], file: Location) -> dict[str, Any]:
    """Start each relative path at the folder of the job file."""

    def beside(path: str) -> str:
        return path if is_uri(path) or path.startswith(("/", "~")) else (file.parent / path).shown

    return _map_paths(content, beside)


def named_paths(content: Mapping[str, Any]) -> list[str]:
    """List the job's values that name files."""
    paths: list[str] = []

    def collect(path: str) -> str:
        paths.append(path)
        return path

    _map_paths(content, collect)
    return paths


def _map_paths(content: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Apply `change` to each of a job's values that names a file."""

    def is_path(key: str, value: Any) -> bool:
        if not isinstance(value, str) or value.startswith((DEMO_PREFIX, MEMORY_PREFIX)):
            return False
        if key in _NETWORK_KEYS:
            # A name on the hub has a slash too.
            return value.startswith((".", "~")) or os.path.isabs(value) or is_onnx(value)
        if key == "pretrained":
            return isinstance(check_settings(CoASL, {key: value})[key], str)
        return "/" in value or is_label_file(value) if key == "labels" else key in _PATH_KEYS

    def visit(key: str, value: Any) -> Any:
        if key == "space" and isinstance(value, Mapping):
            return {name: visit(name, values) for name, values in value.items()}
        if key == "models" and isinstance(value, Mapping):
            return {name: visit("space", model) for name, model in value.items()}
        if key in ("pretrained", "trusted", *_NETWORK_KEYS) and isinstance(value, list):
            return [visit(key, item) for item in value]
        if not is_path(key, value):
            return value
        changed = change(value)
        if key != "labels" or is_label_file(changed):
            return changed
        # A column's name may hold a slash too.
        return changed + "/" if value.endswith("/") else value

    return dict(content) | {
        name: {key: visit(key, value) for key, value in content[name].items()}
        for name in ("data", "model", "search", "compare")
        if isinstance(content.get(name), Mapping)
    }
