"""A file's content as bytes, text, XML or YAML: unpacked if need be, and within the limits."""

import io
from typing import Any, ClassVar
from xml.etree import ElementTree

import pyarrow as pa
import yaml

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.storage.location import Location

_PACKINGS = {".gz": "gzip", ".bz2": "bz2"}


def plain_name(name: str) -> str:
    """Without the ending of its compression."""
    return next((name[: -len(end)] for end in _PACKINGS if name.lower().endswith(end)), name)


def open_unpacked(source: Location) -> pa.NativeFile:
    packing = _PACKINGS.get(source.name[len(plain_name(source.name)) :].lower())
    if not packing:
        return source.open()
    content = pa.BufferOutputStream()
    with source.open() as file:
        n_packed, stream = file.size(), pa.CompressedInputStream(file, packing)
        try:
            while piece := stream.read(2**22):
                limits.require_unpacked(content.tell() + len(piece), n_packed, source)
                content.write(piece)
        except OSError as error:
            raise InputError(f"{source}: this is not {packing}, or it is cut short.") from error
    return pa.BufferReader(content.getvalue())


def read_text(source: Location) -> str:
    try:
        with open_unpacked(source) as file:
            return str(file.read(), "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{source}, line {line}: this is not UTF-8 text. Save the file as UTF-8."
        ) from error


def read_xml(source: Location) -> ElementTree.Element:
    """expat itself refuses entities that expand to many times the file, and fetches none."""
    content, depth = io.BytesIO(source.read_bytes()), 0
    try:
        for event, element in ElementTree.iterparse(content, ("start", "end")):  # noqa: B007
            depth += 1 if event == "start" else -1
            limits.require_within(depth, limits.MAX_NESTING, "levels of nesting", source)
    except InputError:
        raise
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{source}: this is not readable XML: {error}.") from error
    return element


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


def parse_yaml(text: str, source: object) -> Any:
    try:
        _measure_yaml(text, source)
        return yaml.load(text, _TextLoader)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        message = f"{source}{line}: this is not valid YAML: {error.problem}."
        if {"\t", "\xa0"} & set(text):
            message += " Use plain spaces, not tabs or no-break spaces."
        raise InputError(message) from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{source}: this is not valid YAML: {error}") from error


def _measure_yaml(text: str, source: object) -> None:
    """An alias counts as all that it stands for, and one inside its own anchor as endless."""
    n_values, opened = 0, []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, n_values))
            sizes[event.anchor] = limits.MAX_YAML_VALUES + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = n_values - before
        n_values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        limits.require_within(len(opened), limits.MAX_NESTING, "levels of nesting", source)
        limits.require_within(n_values, limits.MAX_YAML_VALUES, "values, aliases expanded", source)
