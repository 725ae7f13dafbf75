"""Decode the file of one bag: NumPy, HDF5, torch, CSV or Parquet."""

import io
import math
import pickle
import threading
import zipfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raymiml.core import limits, memory
from raymiml.core.errors import InputError
from raymiml.core.messages import counted, quoted
from raymiml.data.readers.ambiguity import Reading, ambiguity, silenced
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.tables.cells import is_number
from raymiml.data.readers.tables.delimited import read_text_table
from raymiml.data.readers.tables.feature_cells import feature_columns
from raymiml.data.readers.tables.header import numbers_columns
from raymiml.data.readers.tables.rows import sniff_delimiter
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import is_usual_name
from raymiml.storage.documents import read_text, recording_documents
from raymiml.storage.location import Location
from raymiml.storage.parquet import parquet_table
from raymiml.storage.prefetch import in_memory

_FEATURES, _COORDINATES = "features", "coords"
_COORDINATE_COLUMNS = (("x", "y"), ("coord_x", "coord_y"), ("x_coord", "y_coord"))
# Training loads files on several threads. If two silenced the notes at once, they would stay so.
_SILENCING = threading.Lock()


class DecodedBag(NamedTuple):
    """What the file of one bag holds.

    instances: (n_instances, n_features) in float32 or float64, which may hold NaN.
    coordinates: (n_instances, 2), with x and y.
    feature_names, unused: a table's columns that were read as features, and those that were not.
    """

    instances: np.ndarray
    coordinates: np.ndarray | None = None
    feature_names: list[str] | None = None
    unused: Sequence[str] = ()


_EMPTY = DecodedBag(np.empty((0, 0), np.float32))


def decode_bag(content: bytes, reference: str, array: str | None = None) -> DecodedBag:
    """Decode a file by the ending of `reference`, or raise an `InputError` that names it.

    array: what the features are called within the file, if an option says so.
    """
    file = in_memory(content, reference)
    ending = file.name.lower().rpartition(".")[2]
    if ending not in _DECODERS:
        raise InputError(f"{file}: a bag's file ends in one of {quoted(_DECODERS)}.")
    if not content and _DECODERS[ending] is not _decode_text:
        raise InputError(f"{file}: it has no bytes, as after a copy that failed. Copy it again.")
    try:
        if _DECODERS[ending] in (_decode_hdf5, _decode_torch):
            return _DECODERS[ending](file, array)
        require_names([array] if array else [], [], file, "column in its list, nor an array")
        return _DECODERS[ending](file)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each library has its own kinds of error for a damaged file.
        cause = str(error).partition("\n")[0][:120] or type(error).__name__
        raise InputError(
            f"{file}: this is not a .{ending} file, or it is damaged or cut short ({cause})."
        ) from error


def _decode_npy(file: Location) -> DecodedBag:
    stream, npy = io.BytesIO(file.read_bytes()), np.lib.format
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    _require_real(dtype, file)
    _require_room(shape, dtype.itemsize, file)
    stream.seek(0)
    return _as_bag(npy.read_array(stream, allow_pickle=False), None, file)


def _decode_hdf5(file: Location, array: str | None) -> DecodedBag:
    import h5py

    def own(name: str) -> Any:
        # A soft link may lead on to an external one.
        return root[name] if isinstance(root.get(name, getlink=True), h5py.HardLink) else None

    def read(name: str) -> np.ndarray:
        if not isinstance(node := own(name), h5py.Dataset) or node.is_virtual or node.external:
            raise InputError(
                f'{file}: "{name}" is a link or a group, or lies in another file. Store the array '
                "itself."
            )
        _require_real(node.dtype, file)
        for shape in filter(None, (node.shape, node.chunks)):
            _require_room(shape, node.dtype.itemsize, file)
        return np.empty(0) if node.shape is None else np.asarray(node[()])

    with h5py.File(io.BytesIO(file.read_bytes())) as root:
        name = _find_features({name: own(name) for name in root}, array, file)
        return _as_bag(read(name), read(_COORDINATES) if _COORDINATES in list(root) else None, file)


def _decode_torch(file: Location, array: str | None) -> DecodedBag:
    import torch

    def as_array(tensor: Any) -> np.ndarray:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise InputError(f"{file}: it holds a {type(tensor).__name__}. {mend}")
        # A view may repeat a small storage any number of times.
        _require_room(tensor.shape, tensor.element_size(), file)
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        array = (tensor.float() if is_narrow else tensor).numpy(force=True)
        _require_real(array.dtype, file)
        return array

    mend = f'Save one dense tensor, or a dict with the tensors "{_FEATURES}" and "{_COORDINATES}".'
    content = file.read_bytes()
    if content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            n_bytes = sum(member.file_size for member in archive.infolist())
        limits.require_decompressed(n_bytes, len(content), file)
    try:
        saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{file}: it is damaged, or holds other objects than tensors, which could run code "
            f"when loaded. {mend}"
        ) from None
    saved = saved if isinstance(saved, dict) else {_FEATURES: saved}
    name = _find_features(saved, array, file)
    coordinates = as_array(saved[_COORDINATES]) if _COORDINATES in saved else None
    return _as_bag(as_array(saved[name]), coordinates, file)


def _decode_parquet(file: Location) -> DecodedBag:
    cells = parquet_table(file)
    return _from_table(Table.of(cells, str(file), file.parent)) if cells.num_rows else _EMPTY


def _decode_text(file: Location) -> DecodedBag:
    # An outer recording would keep every file's content, and the notes would repeat for each.
    with recording_documents(), _SILENCING, silenced():
        if not read_text(file).strip(' \t\r\n",;'):
            return _EMPTY
        rows = sniff_delimiter(file)[2]
        first = [cell for cell in rows[0].cells if cell]
        # Of rows of numbers, only pandas' 0, 1, 2 is a header, or clearly such numbers reordered.
        is_counting = len(first) > 1 and first == [str(n) for n in range(len(first))]
        is_counting |= len(first) > 2 and numbers_columns(first, rows[1:])
        is_numbers = [is_number(cell) or cell.lower() == "nan" for cell in first]
        has_header = is_counting or (False if all(is_numbers) else None)
        is_names = not any(is_numbers) or is_counting or first[0].lower() == "x"
        if len(rows) == 1 and is_names:
            return _EMPTY
        return _from_table(read_text_table(file, ReadOptions(header=has_header)))


def _from_table(table: Table) -> DecodedBag:
    """Take the columns of numbers as features, but for coordinates, ids, times and the like."""

    def matrix(names: list[str]) -> tuple[np.ndarray, list[str]]:
        columns = feature_columns(table, names, set())
        return np.column_stack([c.to_numpy() for c in columns.columns]), columns.column_names

    numeric = [
        name
        for name, column in table.columns.items()
        if column.is_numeric or column.is_vectors or column.is_boolean or column.is_blank
        if not is_usual_name(name)
    ]
    pairs = ([table.find(name) or "" for name in pair] for pair in _COORDINATE_COLUMNS)
    place = next((pair for pair in pairs if set(pair) < set(numeric)), [])
    if not (features := [name for name in numeric if name not in place]):
        raise InputError(f"{table.source}: none of {quoted(table.names, 5)} holds features.")
    instances, names = matrix(features)
    coordinates = matrix(place)[0] if place else None
    if coordinates is not None and (np.abs(coordinates) < 2**53).all():
        coordinates = coordinates if (coordinates % 1).any() else coordinates.astype(np.int64)
    unused = [name for name in table.names if name not in numeric]
    return DecodedBag(instances, coordinates, None if table.has_generated_names else names, unused)


def _as_bag(features: np.ndarray, coordinates: np.ndarray | None, file: Location) -> DecodedBag:
    """Check the shapes. A vector is one instance, and a batch of one bag is that bag."""
    if not features.size:
        return _EMPTY
    if not features.ndim or math.prod(features.shape[:-2]) != 1:
        raise InputError(
            f"{file}: the features have the shape {features.shape}. A bag is (instances, features)."
        )
    dtype = np.float32 if np.can_cast(features.dtype, np.float32) else np.float64
    instances = np.ascontiguousarray(features.reshape(-1, features.shape[-1]), dtype)
    if coordinates is None:
        return DecodedBag(instances)
    if coordinates.shape[-1:] != (2,) or coordinates.size != 2 * len(instances):
        raise InputError(
            f'{file}: "{_COORDINATES}" has the shape {coordinates.shape}, for '
            f"{counted(len(instances), 'instance')}. It needs a row of x and y for each."
        )
    wide = np.float64 if coordinates.dtype.kind == "f" else np.int64
    return DecodedBag(instances, coordinates.reshape(-1, 2).astype(wide))


def _find_features(arrays: dict[str, Any], array: str | None, file: Location) -> str:
    """Name the features among a file's arrays: "features", or else the only matrix that fits."""
    require_names([array] if array else [], list(map(str, arrays)), file, "array")
    if array or _FEATURES in arrays:
        return array or _FEATURES
    shapes = {name: tuple(getattr(own, "shape", None) or ()) for name, own in arrays.items()}
    n_rows = shapes.pop(_COORDINATES, ())[-2:-1]
    # One or two columns are scores or places.
    fitting = [
        name
        for name, shape in shapes.items()
        if (len(shape) > 1 or len(shapes) == 1) and shape[-1:] > (2,)
        if math.prod(shape[:-2]) == 1 and n_rows in ((), shape[-2:-1])
    ]
    if len(fitting) == 1:
        return fitting[0]
    names = quoted(map(str, fitting or arrays), 5) or "nothing"
    readings = [Reading(f'the features in "{name}"', {"features": [name]}) for name in fitting]
    raise ambiguity(f'{file}: it has no "{_FEATURES}", but {names}.', readings, ReadOptions())


def _require_real(dtype: np.dtype, file: Location) -> None:
    if dtype.kind not in "fiub":
        raise InputError(f"{file}: its array has the type {dtype}. Save an array of real numbers.")


def _require_room(shape: Sequence[int], item_bytes: int, file: Location) -> None:
    """Check an array's declared size, before it is allocated."""
    n_numbers, n_file_bytes = math.prod(shape), len(file.read_bytes())
    limits.require_numbers(n_numbers, file, n_file_bytes)
    limits.require_decompressed(n_numbers * item_bytes, n_file_bytes, file)
    n_bytes = n_numbers * max(item_bytes, 4)
    limits.require_within(n_bytes, memory.machine_bytes(), "bytes of memory here", file)


_DECODERS: dict[str, Callable[..., DecodedBag]] = {
    "npy": _decode_npy,
    "h5": _decode_hdf5,
    "hdf5": _decode_hdf5,
    "pt": _decode_torch,
    "pth": _decode_torch,
    "csv": _decode_text,
    "tsv": _decode_text,
    "parquet": _decode_parquet,
}
