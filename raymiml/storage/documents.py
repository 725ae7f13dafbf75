"""Read a file as bytes, text, JSON, XML, YAML or Parquet, within the limits."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, ClassVar
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from raymiml.core import limits
from raymiml.core.errors import InputError, refusing
from raymiml.core.process import set_within
from raymiml.storage.location import Location

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2"}

_opened: ContextVar[list[Location]] = ContextVar("opened")


def recording_documents() -> AbstractContextManager[list[Location]]:
    """List the files that this module opens in the block, such as those a reader finds itself."""
    return set_within(_opened, [])


def record_documents(files: Iterable[Location]) -> None:
    """Add files that were read in another way to those that `recording_documents` lists."""
    _opened.get([]).extend(files)


def uncompressed_name(name: str) -> str:
    """Remove a compression suffix, such as .gz, from a file's name."""
    return next((name[: -len(end)] for end in _COMPRESSIONS if name.lower().endswith(end)), name)


def open_decompressed(source: Location) -> pa.NativeFile:
    """Open a file, decompressing it into memory if its name ends in .gz or .bz2."""
    _opened.get([]).append(source)
    compression = _COMPRESSIONS.get(source.name[len(uncompressed_name(source.name)) :].lower())
    if not compression:
        return source.open()
    content = pa.BufferOutputStream()
    with source.open() as file:
        n_compressed, stream = file.size(), pa.CompressedInputStream(file, compression)
        try:
            while chunk := stream.read(2**22):
                limits.require_decompressed(content.tell() + len(chunk), n_compressed, source)
                content.write(chunk)
        except OSError as error:
            raise InputError(f"{source}: this is not {compression}, or it is cut short.") from error
    return pa.BufferReader(content.getvalue())


def read_text(source: Location) -> str:
    """Read a UTF-8 file, which may be compressed or start with a byte order mark."""
    try:
        with open_decompressed(source) as file:
            return str(file.read(), "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = "this is not UTF-8 text. Save the file as UTF-8."
        raise InputError(f"{source}, line {line}: {problem}") from error


def parse_json(text: str | bytes, source: object, **options: Any) -> Any:
    """Parse JSON within the nesting limit. `options` go to `json.loads`."""
    try:
        content = json.loads(text, **options)
    except RecursionError:
        problem = f"this is past the limit of {limits.MAX_NESTING} levels of nesting."
        raise InputError(f"{source}: {problem}") from None
    except ValueError as error:
        raise InputError(f"{source}: this is not valid JSON: {error}.") from error
    require_shallow(content, source)
    return content


def require_shallow(content: Any, source: object) -> None:
    """Raise if lists and mappings are nested past the limit, or hold themselves."""
    depth, level = 0, chain([content])
    # By identity, since YAML's aliases would multiply.
    while parents := {id(own): own for own in level if isinstance(own, (dict, list, tuple))}:
        limits.require_within(depth := depth + 1, limits.MAX_NESTING, "levels of nesting", source)
        children = (own.values() if isinstance(own, dict) else own for own in parents.values())
        level = chain.from_iterable(children)


def read_xml(source: Location) -> ElementTree.Element:
    """Parse an XML file within the nesting limit, and return its root.

    expat itself refuses entities that expand to many times the file, and fetches none.
    """
    _opened.get([]).append(source)
    content, depth = io.BytesIO(source.read_bytes()), 0
    errors = ElementTree.ParseError, LookupError, ValueError
    with refusing(f"{source}: this is not readable XML", "", *errors):
        for event, element in ElementTree.iterparse(content, ("start", "end")):  # noqa: B007
            depth += 1 if event == "start" else -1
            limits.require_within(depth, limits.MAX_NESTING, "levels of nesting", source)
    return element


class _NoTypeGuessingLoader(yaml.SafeLoader):
    """A YAML loader that leaves every scalar but null as text, for each setting to convert.

    YAML's guesses would make a label `no` false, an id `007` seven, and `1e-4` text.
    """

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping, refusing a key that is given twice."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f'the key "{key.value}" is given twice'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, source: object) -> Any:
    """Parse YAML within the limits, with every scalar but null as text."""
    try:
        _check_yaml_size(text, source)
        content = yaml.load(text, _NoTypeGuessingLoader)
        # Aliases nest deeper than the text does.
        require_shallow(content, source)
        return content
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


def _check_yaml_size(text: str, source: object) -> None:
    """Raise if the YAML is nested too deeply, or has too many values.

    An alias counts as all that it stands for, and one inside its own anchor as endless.
    """
    n_values, stack = 0, []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _NoTypeGuessingLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, n_values))
            sizes[event.anchor] = limits.MAX_YAML_VALUES + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = stack.pop()
            sizes[anchor] = n_values - before
        n_values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        limits.require_within(len(stack), limits.MAX_NESTING, "levels of nesting", source)
        limits.require_within(n_values, limits.MAX_YAML_VALUES, "values, aliases expanded", source)


@contextmanager
def open_parquet(source: Location, **options: object) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file after checking its declared sizes. A read error is an `InputError`."""
    errors = pa.ArrowException, OSError, UnicodeDecodeError
    readable = refusing(f"{source}: this is not a readable Parquet file", "", *errors)
    with source.open() as file, readable:
        parquet = pq.ParquetFile(file, **options)
        groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
        limits.require_numbers(_n_values(parquet), source, file.size())
        limits.require_decompressed(sum(g.total_byte_size for g in groups), file.size(), source)
        yield parquet


def _n_values(parquet: pq.ParquetFile) -> int:
    """Count the values that the file's metadata declares, over all columns."""
    groups = (parquet.metadata.row_group(n) for n in range(parquet.num_row_groups))
    return sum(group.column(n).num_values for group in groups for n in range(group.num_columns))


def parquet_table(source: Location, use_threads: bool = True) -> pa.Table:
    """Read and validate a whole Parquet file."""
    with open_parquet(source) as parquet:
        table = parquet.read(use_threads=use_threads)
        table.validate(full=True)
    return table


def parquet_batches(source: Location, n_numbers: int, max_rows: int) -> Iterator[pa.Table]:
    """Yield a Parquet file's rows in tables of about `n_numbers` values, without reading ahead."""
    with open_parquet(source, buffer_size=2**20, pre_buffer=False) as file:
        n_rows = n_numbers * file.metadata.num_rows // max(1, _n_values(file))
        for batch in file.iter_batches(max(1, min(n_rows, max_rows)), use_threads=False):
            batch.validate(full=True)
            yield pa.Table.from_batches([batch])
