"""Job files and `--set` as plain nested mappings. `job.py` gives the keys their meaning."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar

import yaml

from raymiml.errors import InputError
from raymiml.storage.location import Location


class _TextLoader(yaml.SafeLoader):
    """Leaves every scalar but null as text, for each setting's own type to convert.

    YAML's guesses would make a label `no` false, an id `007` seven, and `1e-4` text.
    """

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f'the key "{key.value}" is given twice'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_job_file(source: Location) -> dict[str, Any]:
    content = _parse(source.read_text(), str(source)) or {}
    if not isinstance(content, dict):
        raise InputError(f"{source}: a job file holds sections such as `data:` and `model:`.")
    return content


def parse_override(text: str) -> dict[str, Any]:
    """`model.k=4` as {"model": {"k": "4"}}."""
    path, equals, value = text.partition("=")
    if not equals or not path.strip():
        raise InputError(f'--set takes KEY=VALUE, such as model.k=4, and got "{text}".')
    is_yaml = value.strip() in ("", "null") or value.lstrip()[0] in "[{'\""
    nested: Any = _parse(value, f"--set {path}") if is_yaml else value.strip()
    for key in reversed(path.split(".")):
        nested = {key.strip(): nested}
    return dict(nested)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result


def plain(value: Any) -> Any:
    """A caller's mapping with its paths as text and its tuples as lists, as a file would give."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = (
            " Use plain spaces, not tabs or no-break spaces." if {"\t", "\xa0"} & set(text) else ""
        )
        raise InputError(
            f"{source}{line}: this is not valid YAML: {error.problem}.{hint}"
        ) from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{source}: this is not valid YAML: {error}") from error
