"""Read vectors and their class numbers from LIBSVM's sparse text."""

import io
import re

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError, refusing
from raymiml.data.label_lists import LabelMatrix, NameLists, from_lists
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.cells import as_text
from raymiml.data.readers.tables.table import Samples, Table, listed_samples
from raymiml.storage.documents import open_decompressed, read_text
from raymiml.storage.location import Location

SUFFIXES = (".svm", ".libsvm", ".svmlight")
# The extreme classification repository starts a file with its rows, features and labels.
_COUNTS = re.compile(r"(\d{1,12}) (\d{1,12}) (\d{1,12}) *\r?\n")
_ROW = re.compile(rb"[-+\d,.]*(\s+qid:\d+)?((^|\s+)\d+:[-+\d.eE]+)+\s*(#.*)?")


def looks_like_libsvm(source: Location) -> bool:
    """Tell whether most of a file's first rows are class numbers and then index:value pairs."""
    with open_decompressed(source) as file:
        lines = file.read(2**16).splitlines()
    # The first may hold counts, and the last may be cut off.
    rows = [line for line in lines[1:-1][:20] or lines[-1:] if line.strip()[:1] not in b"#"]
    return 2 * sum(bool(_ROW.fullmatch(row)) for row in rows) > len(rows)


def open_libsvm(source: Location, options: ReadOptions) -> Table:
    """Read the file with scikit-learn. A feature is named by its index as written, such as f7."""
    from sklearn.datasets import load_svmlight_file

    text = read_text(source)
    counts = _COUNTS.match(text)
    n_rows, n_features, n_labels = map(int, counts.groups()) if counts else (None, 0, 0)
    content = io.BytesIO(text[counts.end() if counts else 0 :].encode())
    with refusing(f"{source}: this is not LIBSVM's format", "", ValueError, OverflowError):
        sparse, classes = load_svmlight_file(content, multilabel=True, zero_based=True)
    if n_rows not in (None, len(classes)):
        raise InputError(f"{source}: line 1 counts {n_rows:,} rows, but {len(classes):,} follow.")
    is_zero_based = (sparse.indices == 0).any() or sparse.shape[1] <= n_features
    first, end = int(not is_zero_based), max(sparse.shape[1], n_features)
    limits.require_numbers(len(classes) * max(end, 1) + 100 * n_labels, source, len(text))
    limits.require_numbers(100 * end, source, len(text))
    sparse.resize((len(classes), end))
    labels = _read_classes(classes, n_labels, source)
    names = [f"f{index}" for index in range(first, end)]
    samples = Samples.of_numbers(sparse[:, first:].toarray(), feature_names=names)
    return listed_samples(source, samples.with_origin(has_sparse_features=True), labels, options)


def _read_classes(classes: list[tuple[float, ...]], n_labels: int, source: Location) -> LabelMatrix:
    """Make a label of each class number, or one of a file that has only +1 and -1."""
    numbers = {number for row in classes for number in row}
    if -1 in numbers and numbers <= {-1, 1} and set(map(len, classes)) == {1}:
        return LabelMatrix(np.array(classes, dtype=np.float32), ["label1"], is_unnamed=True)
    if odd := [number for number in numbers if not number.is_integer()]:
        raise InputError(f"{source}: {odd[0]:g} stands where a class's number should.")
    lists: NameLists = [[as_text(number) for number in row] for row in classes]
    first = int(max(numbers, default=0) == n_labels and 0 not in numbers)
    return from_lists(lists, source, [str(first + number) for number in range(n_labels)])
