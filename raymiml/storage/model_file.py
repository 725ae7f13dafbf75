"""The model file: safetensors arrays, with one JSON header in its metadata. No pickle."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import safetensors
import safetensors.numpy
from scipy import sparse

from raymiml.core import limits
from raymiml.core.credentials import values_without_credentials
from raymiml.core.errors import InputError
from raymiml.core.version import VERSION
from raymiml.storage.documents import parse_json
from raymiml.storage.location import Location
from raymiml.storage.old_formats import upgrade

FORMAT_VERSION = 3
FILE_NAME = "model.safetensors"
_KEY = "raymiml"
_PARSING_ERRORS = (KeyError, TypeError, ValueError, OverflowError)

Arrays = dict[str, np.ndarray]


def write_model(target: Location, header: Mapping[str, Any], arrays: Arrays) -> None:
    """Write the arrays and the header, adding the versions and a checksum."""
    # safetensors writes an array's memory as it lies, which is wrong for a strided view.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    full = {"format_version": FORMAT_VERSION, "raymiml_version": VERSION, **header}
    full = values_without_credentials(full)
    full["checksum"] = checksum(full, arrays)
    target.write(safetensors.numpy.save(arrays, metadata={_KEY: json.dumps(full)}))


def is_model(source: Location) -> bool:
    """Tell whether a file starts as a model of raymiml does."""
    with source.open() as file:
        return bool(file.read(64)[8:].startswith(b'{"__metadata__":{"%b":' % _KEY.encode()))


def require_model_or_nothing(target: Location) -> None:
    """Refuse to replace a file that is neither empty nor a model."""
    if target.size() and not is_model(target):
        raise InputError(
            f"{target}: this file is not a raymiml model, so it is not replaced. Name another "
            "file, or delete this one."
        )


def read_model(source: Location) -> tuple[dict[str, Any], Arrays]:
    """Read the header and the arrays in today's format, after checking the checksum."""
    content = source.read_bytes()
    length = int.from_bytes(content[:8], "little")
    if length <= len(content):
        limits.require_within(length, limits.MAX_HEADER_BYTES, "bytes in a model's header", source)
    try:
        arrays = safetensors.numpy.load(content)
        metadata = parse_json(content[8 : 8 + length], source).get("__metadata__") or {}
        header = parse_json(metadata[_KEY], source)
        version = int(header["format_version"])
    except (safetensors.SafetensorError, *_PARSING_ERRORS) as error:
        raise InputError(
            f"{source}: this is not a raymiml model file, or it is damaged or cut short. "
            f"Name a run directory or its {FILE_NAME}, or copy the file again."
        ) from error
    is_whole = header.pop("checksum", None) == checksum(header, arrays)
    if version > FORMAT_VERSION:
        doubt = "" if is_whole else " If it is up to date, the file is damaged."
        raise InputError(
            f"{source}: the model has format version {version}, and raymiml {VERSION} reads up to "
            f"version {FORMAT_VERSION}. Upgrade raymiml.{doubt}"
        )
    if not is_whole:
        raise InputError(
            f"{source}: the model file is damaged: its content does not match its checksum. "
            "Copy it again from where it was trained."
        )
    if version == FORMAT_VERSION:
        return header, arrays
    try:
        return upgrade(header | {"format_version": FORMAT_VERSION}, arrays)
    except (IndexError, *_PARSING_ERRORS) as error:
        raise InputError(f"{source}: this is no model of format {version} ({error!r}).") from error


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Put `prefix` and a dot before each array's name."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def strip_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Select the arrays under `prefix`, and remove it: the inverse of `add_prefix`."""
    start = f"{prefix}."
    return {name.removeprefix(start): a for name, a in arrays.items() if name.startswith(start)}


def to_arrays(value: Any, name: str) -> Arrays:
    """Flatten nested dataclasses, tuples and lists into arrays, each named by its path from `name`.

    So the fields of a class that is stored this way are a part of the format. To rename one, give
    the format a new version, and the old name a line in `old_formats`.
    """
    if isinstance(value, sparse.csr_array):
        parts = {"data": value.data, "shape": np.array(value.shape)}
        parts |= {"indices": value.indices.astype(np.int32), "indptr": value.indptr.astype(int)}
    elif is_dataclass(value) or hasattr(value, "_fields"):
        parts = {field: getattr(value, field) for field in get_type_hints(type(value))}
    elif isinstance(value, list | tuple):
        parts = {str(number): item for number, item in enumerate(value)}
    else:
        return {} if value is None else {name: np.asarray(value, order="C")}
    flattened = (to_arrays(part, f"{name}.{key}") for key, part in parts.items())
    return {path: array for own in flattened for path, array in own.items()}


def from_arrays(annotation: Any, arrays: Arrays, name: str) -> Any:
    """Rebuild what `to_arrays` has flattened. The annotation says which classes, never the file.

    A union is read as its first member, or as None if it allows that and no array is there.
    """

    def part(own_annotation: Any, key: object) -> Any:
        return from_arrays(own_annotation, arrays, f"{name}.{key}")

    origin, members = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        is_none = NoneType in members and name not in arrays and not strip_prefix(name, arrays)
        return None if is_none else from_arrays(members[0], arrays, name)
    if origin is list:
        numbers = {path.partition(".")[0] for path in strip_prefix(name, arrays)}
        return [part(members[0], number) for number in range(len(numbers))]
    if origin is tuple:
        return tuple(part(member, number) for number, member in enumerate(members))
    if annotation is sparse.csr_array:
        content = tuple(arrays[f"{name}.{key}"] for key in ("data", "indices", "indptr"))
        matrix = sparse.csr_array(content, shape=tuple(arrays[f"{name}.shape"]))
        matrix.check_format(full_check=True)
        return matrix
    if annotation in (bool, int, float):
        return annotation(arrays[name])
    if annotation is np.ndarray:
        return arrays[name]
    return annotation(*(part(own, field) for field, own in get_type_hints(annotation).items()))


def checksum(header: Mapping[str, Any], arrays: Arrays) -> str:
    """Compute the SHA-256 of the header and of each array's name, type, shape and bytes."""
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
