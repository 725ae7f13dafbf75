"""Load a MAT file's variables, in SciPy's form for every version of the format."""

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

_LOADMAT = "import io, sys, scipy.io; scipy.io.loadmat(io.BytesIO(sys.stdin.buffer.read()))"
_HEADER_BYTES = 128
_COMPRESSED = 15

Variables = dict[str, Any]


def load_variables(source: Location) -> Variables:
    """Load all variables by name. A struct's fields are called `outer.inner`."""
    content = source.read_bytes()
    try:
        is_hdf5 = b"\x89HDF" in (content[:4], content[512:516])
        found = _Hdf5MatReader(content, source).read() if is_hdf5 else _loadmat(content, source)
        return dict(_flatten(found, "", source))
    except InputError:
        raise
    except Exception as error:  # Both libraries raise a dozen kinds of error for a damaged file.
        raise InputError(
            f"{source}: this is not a MAT file, or it is damaged or cut short ({error})."
        ) from error


def _loadmat(content: bytes, source: Location) -> Variables:
    """Load a file older than version 7.3, after checking the sizes that it declares."""
    _check_decompressed_size(content, source)
    for _, shape, kind in scipy.io.whosmat(io.BytesIO(content)):
        # A cell takes far more room than a number does.
        n_numbers = math.prod(shape) * (100 if kind in ("cell", "struct") else 1)
        limits.require_numbers(n_numbers, source, len(content))
    # A damaged file can crash SciPy's parser outright, so another process goes first.
    child = subprocess.run([sys.executable, "-Pc", _LOADMAT], input=content, capture_output=True)
    if child.returncode not in (0, 1):
        raise InputError(f"{source}: this MAT file is damaged, or too large to fit in memory.")
    # No squeezing: it would turn a bag of one instance into a vector.
    variables = scipy.io.loadmat(io.BytesIO(content))
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _check_decompressed_size(content: bytes, source: Location) -> None:
    """Raise if the file's compressed elements expand past the limit."""
    tag_dtype = "<u4" if content[126:_HEADER_BYTES] == b"IM" else ">u4"
    start, total = _HEADER_BYTES, 0
    while start + 8 <= len(content):
        kind, size = np.frombuffer(content, tag_dtype, 2, start).tolist()
        start, decompressor = start + 8, zlib.decompressobj()
        end = min(start + size, len(content)) if kind == _COMPRESSED else start
        for offset in range(start, end, 2**14):
            total += len(decompressor.decompress(content[offset : min(offset + 2**14, end)]))
            limits.require_decompressed(total, len(content), source)
        start += size


def _flatten(variables: Variables, prefix: str, source: Location) -> Iterator[tuple[str, Any]]:
    """Yield each variable with its name, and each field of a struct with its dotted name."""
    limits.require_within(prefix.count("."), limits.MAX_NESTING, "levels of nesting", source)
    for name, value in variables.items():
        if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
            value = {field: value.flat[0][field] for field in value.dtype.names}
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.", source)
            continue
        items = value.flat if getattr(value, "dtype", None) == "O" else [value]
        limits.require_numbers(sum(math.prod(x.shape) for x in items if sparse.issparse(x)), source)
        yield prefix + name, value


class _Hdf5MatReader:
    """A reader of MAT version 7.3, which is HDF5.

    MATLAB stores each array transposed, and a cell array as references.
    """

    def __init__(self, content: bytes, source: Location) -> None:
        import h5py

        self._h5py, self._source = h5py, source
        self._n_file_bytes, self._n_bytes_read = len(content), 0
        self._file = h5py.File(io.BytesIO(content))

    def read(self) -> Variables:
        with self._file:
            return dict(self._read_node(self._file, 0))

    def _read_node(self, node: Any, depth: int) -> Any:
        """Convert an HDF5 group or data set to what `scipy.io.loadmat` would give."""
        limits.require_within(depth, limits.MAX_NESTING, "levels of nesting", self._source)
        self._n_bytes_read += 1024
        limits.require_decompressed(self._n_bytes_read, self._n_file_bytes, self._source)
        if isinstance(node, self._h5py.Group):
            # A link could lead into another file.
            names = [n for n in node if isinstance(node.get(n, getlink=True), self._h5py.HardLink)]
            fields = {n: self._read_node(node[n], depth + 1) for n in names if n[0] != "#"}
            return _to_csc(fields, int(node.attrs["MATLAB_sparse"])) if "jc" in fields else fields
        if node.is_virtual or node.external:
            raise InputError(f"{self._source}: {node.name} lies in another file.")
        self._n_bytes_read += node.nbytes
        limits.require_decompressed(self._n_bytes_read, self._n_file_bytes, self._source)
        is_text, values = node.attrs.get("MATLAB_class") == b"char", np.asarray(node[()]).T
        if node.attrs.get("MATLAB_empty"):
            return np.array([""]) if is_text else np.empty((0, 0))
        if is_text:
            return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in values])
        if not self._h5py.check_dtype(ref=node.dtype):
            return values
        cells = np.empty(values.shape, dtype=object)
        for index, reference in np.ndenumerate(values):
            cells[index] = self._read_node(self._file[reference], depth + 1)
        return cells


def _to_csc(parts: Variables, n_rows: int) -> sparse.csc_array:
    """Build a CSC matrix from MATLAB's `data`, `ir` and `jc` arrays."""
    data, rows, offsets = (np.ravel(parts.get(name, [])) for name in ("data", "ir", "jc"))
    arrays = data, rows.astype(np.int64), offsets.astype(np.int64)
    matrix = sparse.csc_array(arrays, shape=(n_rows, len(offsets) - 1))
    matrix.check_format(full_check=True)
    return matrix
