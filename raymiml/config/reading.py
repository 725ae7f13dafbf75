"""`read_dataset`: the readers as a Python program calls them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raymiml.cluster.connection import require_usable
from raymiml.cluster.resources import Resources
from raymiml.data.dataset import LabeledData
from raymiml.data.readers.dispatch import read_with
from raymiml.data.readers.options import KEYWORDS, Blank, Gaps, MinusOne, ReadOptions
from raymiml.data.readers.shards.reader import reading_on
from raymiml.estimators.context import FitContext
from raymiml.storage.location import PathLike


def read_dataset(
    path: Any,
    labels: PathLike | Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    id: str | None = None,
    group: str | None = None,
    *,
    root: PathLike | None = None,
    label_columns: str | Sequence[str] | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    separator: str | None = None,
    no_label: str | Sequence[str] | None = None,
    minus_one: MinusOne | None = None,
    blank: Blank | None = None,
    gaps: Gaps | None = None,
    annotator: str | None = None,
    text: str | None = None,
    resources: Resources | None = None,
) -> LabeledData:
    """Read bags, vectors, pictures, recordings or texts, with their labels.

    Parameters
    ----------
    path : str, path-like, pandas.DataFrame, pyarrow.Table, a Dataset or dict of columns
        A file, folder or URI, a table in memory, or "demo:bags". A file's suffix gives its format:
        CSV or TSV, Excel, JSON, Parquet, ARFF, MAT, LIBSVM, CVAT's XML or YOLO's YAML. A folder
        holds pictures, with an export's file or a subfolder per class; recordings, with Raven's
        tables or Audacity's tracks; a file per bag; or Parquet shards, which stay on storage.
        Parquet and a Hugging Face `Dataset` may have the pictures or the sound within a column.
        A Ray `Dataset` is run, and its blocks stay in the object store, as shards stay on storage.
    labels : str, path-like or sequence of str, optional
        A second file with the labels, a folder with a file per sample, or the names of the label
        columns or variables.
    features : str or sequence of str, optional
        The columns or variables that hold the features, where that is not evident.
    id : str, optional
        The column or variable of sample ids. Rows of features with the same id form a bag.
    group : str, optional
        The column or variable of groups. A group's samples stay on one side of a split. By
        default it is `group`, or a column of people or sites such as `patient`. "none" says that
        the samples are independent.
    root : str or path-like, optional
        The folder of the files that a list names, if not in or below the list's own.
    label_columns : str or sequence of str, optional
        The label columns of the second file.
    header : bool, optional
        Whether the first row names the columns, where its cells do not show that.
    sheet : str, optional
        The sheet of a workbook that has several.
    separator : str, optional
        What separates the label names within a cell.
    no_label : str or sequence of str, optional
        A word that stands for no label, such as "No Finding".
    minus_one : {"absent", "unchecked", "present"}, optional
        What -1 means in a label cell. By default it is absent, and refused beside 0.
    blank : {"absent", "unchecked"}, optional
        What an empty label cell means, and a row that the second file lacks.
    gaps : {"refuse", "median", "drop"}, default="refuse"
        What to do about missing features: fill in each one's median, or leave out the rows.
    annotator : str, optional
        The column that says who voted, in a table with a row per ballot or per single vote. `Y` is
        then the votes' consensus, and `weights` says how sure each of its labels is. "none"
        gives a sample the labels of all its rows, though they look like votes.
    text : str, optional
        The column whose cells are texts. Each becomes a bag of sentences.
    resources : Resources, optional
        The Ray workers that check a folder of shards. Without them this process does.

    Returns
    -------
    LabeledData
        The samples, their labels if the source has any, and the names of both.

    Raises
    ------
    InputError
        If the source is malformed, or can be read in more than one way.

    Examples
    --------
    >>> from raymiml import read_dataset
    >>> columns = {
    ...     "bag": ["dawn", "dawn", "dusk"],
    ...     "pitch": [0.5, 2.5, 1.5],
    ...     "owl": [0, 0, 1],
    ...     "wren": [1, 1, 0],
    ... }
    >>> data = read_dataset(columns, labels=["owl", "wren"])
    >>> [bag.shape for bag in data.X]
    [(2, 1), (1, 1)]
    >>> data.Y.tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    arguments = locals()
    options = ReadOptions().with_keywords(**{name: arguments[name] for name in KEYWORDS})
    require_usable(resources)
    with reading_on(FitContext(resources).executor):
        data = read_with(path, options)
    # It would not follow a caller's changes to X.
    data.origin = replace(data.origin, with_gaps=None)
    return data
