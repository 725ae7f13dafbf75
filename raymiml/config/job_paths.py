"""Which of a job's values name files, and where those start."""

from collections.abc import Callable, Mapping
from typing import Any

from raymiml.data.readers.digits import DEMO_PREFIX
from raymiml.data.readers.dispatch import is_label_file
from raymiml.estimators import settings
from raymiml.estimators.registry import METHODS
from raymiml.storage.location import Location, is_uri

PARTS = ("train", "validation", "test")


def with_absolute_paths(content: Mapping[str, Any]) -> dict[str, Any]:
    return _map_paths(content, lambda path: Location.of(path).absolute)


def with_paths_beside(content: Mapping[str, Any], file: Location) -> dict[str, Any]:
    def beside(path: str) -> str:
        return path if is_uri(path) or path.startswith(("/", "~")) else str(file.parent / path)

    return _map_paths(content, beside)


def _map_paths(content: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """A job's sections, with `change` applied to each value that names a file."""

    def is_path(key: str, value: Any) -> bool:
        if not isinstance(value, str) or value.startswith(DEMO_PREFIX):
            return False
        if key == "pretrained":
            return isinstance(settings.checked(METHODS["coasl"], {key: value})[key], str)
        return is_label_file(value) if key == "labels" else key in PARTS

    def changed(key: str, value: Any) -> Any:
        if key == "space" and isinstance(value, Mapping):
            return {name: changed(name, values) for name, values in value.items()}
        if key == "models" and isinstance(value, Mapping):
            return {name: changed("space", model) for name, model in value.items()}
        if key == "pretrained" and isinstance(value, list):
            return [changed(key, item) for item in value]
        return change(value) if is_path(key, value) else value

    return dict(content) | {
        name: {key: changed(key, value) for key, value in content[name].items()}
        for name in ("data", "model", "search", "compare")
        if isinstance(content.get(name), Mapping)
    }
