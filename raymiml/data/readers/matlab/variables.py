"""A MAT file's variables, in SciPy's form for every version. A struct's are `outer.inner`."""

import io
import math
import subprocess
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.io
from scipy import sparse

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.storage.location import Location

_TRIAL = "import io, sys, scipy.io; scipy.io.loadmat(io.BytesIO(sys.stdin.buffer.read()))"
_HEADER_BYTES = 128
_COMPRESSED = 15

Variables = dict[str, Any]


def load_variables(source: Location) -> Variables:
    content = source.read_bytes()
    try:
        is_hdf5 = b"\x89HDF" in (content[:4], content[512:516])
        variables = _Hdf5(content, source).read() if is_hdf5 else _by_scipy(content, source)
        return dict(_flattened(variables, "", source))
    except InputError:
        raise
    except Exception as error:  # Both libraries raise a dozen kinds of error for a damaged file.
        raise InputError(
            f"{source}: this is not a MAT file, or it is damaged or cut short ({error})."
        ) from error


def _by_scipy(content: bytes, source: Location) -> Variables:
    _measure_unpacked(content, source)
    for _, shape, kind in scipy.io.whosmat(io.BytesIO(content)):
        # A cell takes far more room than a number does.
        n_numbers = math.prod(shape) * (100 if kind in ("cell", "struct") else 1)
        limits.require_numbers(n_numbers, source, len(content))
    # A damaged file can crash SciPy's parser outright, so another process goes first.
    trial = subprocess.run([sys.executable, "-Pc", _TRIAL], input=content, capture_output=True)
    if trial.returncode not in (0, 1):
        raise InputError(f"{source}: this MAT file is damaged, or too large to fit in memory.")
    # No squeezing: it would turn a bag of one instance into a vector.
    variables = scipy.io.loadmat(io.BytesIO(content))
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _measure_unpacked(content: bytes, source: Location) -> None:
    kind_of_tag = "<u4" if content[126:_HEADER_BYTES] == b"IM" else ">u4"
    start, total = _HEADER_BYTES, 0
    while start + 8 <= len(content):
        kind, size = np.frombuffer(content, kind_of_tag, 2, start).tolist()
        start, unpacker = start + 8, zlib.decompressobj()
        end = min(start + size, len(content)) if kind == _COMPRESSED else start
        for piece in range(start, end, 2**14):
            total += len(unpacker.decompress(content[piece : min(piece + 2**14, end)]))
            limits.require_unpacked(total, len(content), source)
        start += size


def _flattened(variables: Variables, prefix: str, source: Location) -> Iterator[tuple[str, Any]]:
    limits.require_within(prefix.count("."), limits.MAX_NESTING, "levels of nesting", source)
    for name, value in variables.items():
        if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
            value = {field: value.flat[0][field] for field in value.dtype.names}
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.", source)
            continue
        items = value.flat if getattr(value, "dtype", None) == "O" else [value]
        limits.require_numbers(sum(math.prod(x.shape) for x in items if sparse.issparse(x)), source)
        yield prefix + name, value


class _Hdf5:
    """Version 7.3. MATLAB stores each array transposed, and a cell as references."""

    def __init__(self, content: bytes, source: Location) -> None:
        import h5py

        self._h5py, self._source, self._n_packed, self._n_read = h5py, source, len(content), 0
        self._file = h5py.File(io.BytesIO(content))

    def read(self) -> Variables:
        with self._file:
            return dict(self._value(self._file, 0))

    def _value(self, node: Any, depth: int) -> Any:
        limits.require_within(depth, limits.MAX_NESTING, "levels of nesting", self._source)
        self._n_read += 1024
        limits.require_unpacked(self._n_read, self._n_packed, self._source)
        if isinstance(node, self._h5py.Group):
            # A link could lead into another file.
            own = [n for n in node if isinstance(node.get(n, getlink=True), self._h5py.HardLink)]
            inner = {n: self._value(node[n], depth + 1) for n in own if not n.startswith("#")}
            return _sparse(inner, int(node.attrs["MATLAB_sparse"])) if "jc" in inner else inner
        if node.is_virtual or node.external:
            raise InputError(f"{self._source}: {node.name} lies in another file.")
        self._n_read += node.nbytes
        limits.require_unpacked(self._n_read, self._n_packed, self._source)
        is_text, values = node.attrs.get("MATLAB_class") == b"char", np.asarray(node[()]).T
        if node.attrs.get("MATLAB_empty"):
            return np.array([""]) if is_text else np.empty((0, 0))
        if is_text:
            return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in values])
        if not self._h5py.check_dtype(ref=node.dtype):
            return values
        cells = np.empty(values.shape, dtype=object)
        for place, reference in np.ndenumerate(values):
            cells[place] = self._value(self._file[reference], depth + 1)
        return cells


def _sparse(parts: Variables, n_rows: int) -> sparse.csc_array:
    data, rows, offsets = (np.ravel(parts.get(name, [])) for name in ("data", "ir", "jc"))
    arrays = data, rows.astype(np.int64), offsets.astype(np.int64)
    matrix = sparse.csc_array(arrays, shape=(n_rows, len(offsets) - 1))
    matrix.check_format(full_check=True)
    return matrix
