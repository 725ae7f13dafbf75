"""Read bags that have a file each: NumPy, HDF5, torch, CSV or Parquet."""

import hashlib
import io
import math
import os
import pickle
import threading
import zipfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raymiml.core import limits, memory
from raymiml.core.errors import InputError, counted, listing, quoted, warn_of_data
from raymiml.core.progress import stage
from raymiml.data import checks
from raymiml.data.align import places_among_unnamed
from raymiml.data.dataset import Checked, LabeledData
from raymiml.data.passes import INDEX_TYPE, StoredSamples, sample_checksums, split_rows
from raymiml.data.readers.file_search import is_array_name
from raymiml.data.readers.options import (
    AmbiguityError,
    Reading,
    ReadOptions,
    UnknownNameError,
    ambiguity,
    require_names,
    silenced,
)
from raymiml.data.readers.stored_files import SampleFile, StoredFile, in_order, odd_ones
from raymiml.data.readers.tables.cells import is_number, names_of
from raymiml.data.readers.tables.delimited import numbers_columns, read_text_table, sniff_delimiter
from raymiml.data.readers.tables.feature_cells import feature_columns
from raymiml.data.readers.tables.table import Samples, Table
from raymiml.data.readers.tables.usual_names import is_usual_name
from raymiml.storage.documents import (
    parquet_table,
    read_text,
    record_documents,
    recording_documents,
)
from raymiml.storage.location import Location
from raymiml.storage.prefetch import in_memory, prefetch

_FEATURES, _COORDINATES = "features", "coords"
_ENDINGS = ("npy", "h5", "hdf5", "pt", "pth", "csv", "tsv", "parquet")
_COORDINATE_COLUMNS = (("x", "y"), ("coord_x", "coord_y"), ("x_coord", "y_coord"))
# Training loads files on several threads. If two silenced the notes at once, they would stay so.
_SILENCING = threading.Lock()
# More than this stays on storage, and each file is read again where it is needed.
MAX_BYTES_IN_MEMORY = 2**30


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


Decode = Callable[[bytes, str], DecodedBag]


_EMPTY = DecodedBag(np.empty((0, 0), np.float32))


def decode_bag(
    content: bytes, reference: str, array: str | None = None, labels: Collection[str] = ()
) -> DecodedBag:
    """Decode a file by the ending of `reference`, or raise an `InputError` that names it.

    array: what the features are called within the file, if an option says so.
    labels: the names, in lower case, of columns that are no features.
    """
    file = in_memory(content, reference)
    if (ending := file.name.lower().rpartition(".")[2]) not in _ENDINGS:
        raise InputError(f"{file}: a bag's file ends in one of {quoted(_ENDINGS)}.")
    if not content and ending not in ("csv", "tsv"):
        raise InputError(f"{file}: it has no bytes, as after a copy that failed. Copy it again.")
    try:
        if ending in ("h5", "hdf5", "pt", "pth"):
            return (_decode_hdf5 if ending in ("h5", "hdf5") else _decode_torch)(file, array)
        require_names([array], [], file, "column in its list, nor an array")
        if ending == "npy":
            return _decode_npy(file)
        if ending == "parquet":
            table = (
                Table.of(own, str(file), file.parent) if len(own := parquet_table(file)) else None
            )
        else:
            table = _open_text(file)
        return _from_table(table, labels) if table else _EMPTY
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each library has its own kinds of error for a damaged file.
        cause = str(error).partition("\n")[0][:120] or type(error).__name__
        problem = f"this is not a .{ending} file, or it is damaged or cut short ({cause})."
        raise InputError(f"{file}: {problem}") from error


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
            problem = f'"{name}" is a link or a group, or lies in another file.'
            raise InputError(f"{file}: {problem} Store the array itself.")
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
        problem = "it is damaged, or holds other objects than tensors, which could run code"
        raise InputError(f"{file}: {problem} when loaded. {mend}") from None
    saved = saved if isinstance(saved, dict) else {_FEATURES: saved}
    name = _find_features(saved, array, file)
    coordinates = as_array(saved[_COORDINATES]) if _COORDINATES in saved else None
    return _as_bag(as_array(saved[name]), coordinates, file)


def _open_text(file: Location) -> Table | None:
    # An outer recording would keep every file's content, and the notes would repeat for each.
    with recording_documents(), _SILENCING, silenced():
        if not read_text(file).strip(' \t\r\n",;'):
            return None
        rows = sniff_delimiter(file)[2]
        first = [cell for cell in rows[0].cells if cell]
        # Of rows of numbers, only pandas' 0, 1, 2 is a header, or clearly such numbers reordered.
        is_counting = len(first) > 1 and first == [str(n) for n in range(len(first))]
        is_counting |= len(first) > 2 and numbers_columns(first, rows[1:])
        is_numbers = [is_number(cell) or cell.lower() == "nan" for cell in first]
        has_header = is_counting or (False if all(is_numbers) else None)
        is_names = not any(is_numbers) or is_counting or first[0].lower() == "x"
        is_empty = len(rows) == 1 and is_names
        return None if is_empty else read_text_table(file, ReadOptions(header=has_header))


def _from_table(table: Table, labels: Collection[str]) -> DecodedBag:
    """Take the columns of numbers as features, but for coordinates, labels, ids and the like."""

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
    unused = names_of(table.apart_from(*numeric))
    if 0 < sum(is_kept := [name.lower() not in labels for name in names]) < len(names):
        unused += [name for name in names if name.lower() in labels]
        instances, names = instances[:, is_kept], list(compress(names, is_kept))
    return DecodedBag(instances, coordinates, None if table.has_generated_names else names, unused)


def _as_bag(features: np.ndarray, coordinates: np.ndarray | None, file: Location) -> DecodedBag:
    """Check the shapes. A vector is one instance, and a batch of one bag is that bag."""
    if not features.size:
        return _EMPTY
    if not features.ndim or math.prod(features.shape[:-2]) != 1:
        problem = f"the features have the shape {features.shape}. A bag is (instances, features)."
        raise InputError(f"{file}: {problem}")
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
    require_names([array], list(map(str, arrays)), file, "array")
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


class _CheckedFile(NamedTuple):
    """A decoded file of `size` instances, which its `bag` has lost if it stays on storage."""

    bag: DecodedBag
    size: int = 0
    width: int = 0
    digest: str = ""
    key: int = 0
    is_finite: bool = True


def load_bags(
    listed: Samples, label_names: Collection[str], array: str | None, options: ReadOptions
) -> Samples:
    """Replace the paths of files with their bags. A column named as a label is no feature.

    array: what the features are called within each file, if an option says so.
    """
    files_of = [[own] if isinstance(own, str) else own for own in listed.X]
    paths, source = [path for own in files_of for path in own], listed.origin.source
    labels = frozenset(name.lower() for name in (*label_names, *options.expected_labels))
    decode = partial(decode_bag, array=array, labels=labels)
    found, faults = _check_all(list(dict.fromkeys(paths)), decode, source, options)
    record_documents(map(Location.of, found))
    if empty := [path for path, own in found.items() if not own.size]:
        files = f"{counted(len(empty), 'file')} without instances"
        warn_of_data(f"{source}: {files} became empty bags: {listing(empty, 5)}.")
    found |= dict.fromkeys(faults, _CheckedFile(DecodedBag(np.empty((0, 0)))))
    problems = [next((faults[path] for path in own if path in faults), "") for own in files_of]
    filled = [own for own in found.values() if own.size]
    width, named = filled[0].width if filled else 0, [own.bag.feature_names for own in filled]
    names = list(mode([tuple(own) for own in named if own] or [()]))
    if not all(named):
        names = [names[column] for column in np.argsort(places_among_unnamed(names, source))]
    parts_of = [[found[path] for path in own] for own in files_of]
    sizes = [sum(part.size for part in parts) for parts in parts_of]
    X: Any
    if all(len(own.bag.instances) for own in filled):
        X = [
            _joined([in_order(p.bag.instances, p.bag.feature_names, names, width) for p in parts])
            for parts in parts_of
        ]
    else:
        entries = np.zeros(len(sizes), INDEX_TYPE)
        entries["source"], entries["size"] = range(len(sizes)), sizes
        entries["key"] = [sum(int(part.key) for part in parts) % 2**64 for parts in parts_of]
        stored = {p: SampleFile(Location.of(p).absolute, p, found[p].digest) for p in found}
        read = partial(_read_again, decode)
        sources = (StoredFile([stored[p] for p in own], read, 1, names, width) for own in files_of)
        X = StoredSamples(tuple(sources), entries, width, has_instances=True)
    return replace(
        _with_places(listed, paths, found, sizes),
        X=X,
        feature_names=names if names and all(named) else None,
        instance_ids=[_joined([np.arange(p.size) + 1 for p in parts]) for parts in parts_of],
        is_finite=all(own.is_finite for own in filled),
    ).with_origin(problems=problems if faults else None)


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


def _read_again(decode: Decode, file: SampleFile) -> LabeledData:
    bag = decode(file.fetch()[0].read_bytes(), file.reference)
    return LabeledData(Checked([bag.instances]), feature_names=bag.feature_names)


def _check_all(
    paths: list[str], decode: Decode, source: str, options: ReadOptions
) -> tuple[dict[str, _CheckedFile], dict[str, str]]:
    """Decode each file, and name all that are at fault. Only a prediction goes on without those.

    Mending gaps takes all of the files in memory.
    """
    found, faults, n_bytes = dict[str, _CheckedFile](), {}, 0
    if options.accepts_gaps:
        local = (path for path in paths if is_array_name(path) and os.path.isfile(path))
        _require_memory(sum(map(os.path.getsize, local)), source)
    with stage("Reading bags", total=len(paths)) as progress:
        for path, file in zip(paths, progress.track(prefetch(paths)), strict=True):
            try:
                bag = decode(content := file.read_bytes(), path)
                if not (is_finite := checks.in_range(values := bag.instances)):
                    _refuse_values(bag, path, options)
            except (InputError, FileNotFoundError) as error:
                if isinstance(error, AmbiguityError) and not found:
                    given, pairs = list(options.features or ()), error.readings
                    readings = [Reading(d, {"features": given + k["features"]}) for d, k in pairs]
                    raise ambiguity(error.problem, readings, options) from None
                if isinstance(error, UnknownNameError) and not found:
                    raise
                faults[path] = str(error)
                continue
            n_bytes += values.nbytes
            if options.accepts_gaps:
                _require_memory(n_bytes, source)
            elif n_bytes > MAX_BYTES_IN_MEMORY:
                bag = bag._replace(instances=np.empty((0, 0)))
            digest, [key] = hashlib.sha256(content).hexdigest(), sample_checksums([values])
            found[path] = _CheckedFile(bag, len(values), values.shape[1], digest, key, is_finite)
    traits = {
        path: {"features": own.width, "columns": frozenset(own.bag.feature_names or ()) or None}
        for path, own in found.items()
        if own.size
    }
    faults |= {path: f"{path}: {fault}" for path, fault in odd_ones(traits, "most files").items()}
    lines = [faults[path] for path in paths if path in faults]
    if not lines or (options.samples_only and len(lines) < len(paths)):
        return found, faults
    if not found and all(line.endswith("no such file.") for line in lines):
        problem = f"{source}: none of its files of features is in or below its folder."
        raise InputError(f"{problem} Name theirs with --root. The first is {lines[0]}")
    problem = f"{source}: {len(lines):,} of {counted(len(paths), 'file')} cannot be used."
    raise InputError("\n  ".join([f"{problem} Replace them, or take them off the list:", *lines]))


def _require_memory(n_bytes: int, source: str) -> None:
    if n_bytes > memory.machine_bytes():
        raise InputError(
            f"{source}: its bags take at least {memory.gigabytes(n_bytes)} of memory, and this "
            f"machine has {memory.gigabytes(memory.machine_bytes())}. Mend the gaps in the "
            "files and leave out --gaps: the bags can then stay on storage."
        )


def _refuse_values(bag: DecodedBag, path: str, options: ReadOptions) -> None:
    """Say where a bag is not finite, unless those are all gaps that the options accept."""
    own, values = bag.feature_names, bag.instances
    is_odd = np.abs(values) > checks.MAX_MAGNITUDE
    is_odd |= np.isnan(values) & (not options.accepts_gaps)
    if is_odd.any():
        row, column = np.unravel_index(is_odd.argmax(), is_odd.shape)
        value, feature = values[row, column], f'"{own[column]}"' if own else column + 1
        hint = " --gaps drop leaves out such instances." if np.isnan(value) else ""
        raise InputError(f"{path}: feature {feature} of instance {row + 1} is {value:g}.{hint}")


def _with_places(
    samples: Samples, paths: list[str], found: dict[str, _CheckedFile], sizes: list[int]
) -> Samples:
    """Carry each instance's coordinates, which may be null, and its file if a bag has several."""
    columns, carried = dict(samples.origin.columns), {}
    bags, counts = [found[path].bag for path in paths], [found[path].size for path in paths]
    if unused := list(dict.fromkeys(name for bag in bags for name in bag.unused)):
        columns["files' unused"] = unused
    if len(paths) > len(sizes):
        names = pa.array([Location.of(path).name for path in paths])
        carried["file"] = names.take(np.repeat(range(len(paths)), counts))
    if known := [bag.coordinates for bag in bags if bag.coordinates is not None]:
        is_known = np.repeat([bag.coordinates is not None for bag in bags], counts)
        rows = pa.array(np.cumsum(is_known) - 1, mask=~is_known)
        places = zip("xy", np.concatenate(known).T, strict=True)
        carried |= {name: pa.array(values).take(rows) for name, values in places}
        columns["coordinates"] = ["x", "y"]
    if carried:
        rows = split_rows(np.arange(sum(sizes)) + 1, np.array(sizes))
        samples = samples.with_origin(carried=pa.table(carried), rows=rows)
    return samples.with_origin(columns=columns)
