"""`read_dataset`, and the steps that the reading of every format shares."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from raymiml.core.errors import GapError, InputError
from raymiml.core.messages import counted, first_and_last
from raymiml.data.dataset import LabeledData
from raymiml.data.readers.ambiguity import AmbiguityError, Reading, ambiguity, with_tried_readings
from raymiml.data.readers.formats import read_source
from raymiml.data.readers.no_label import without_no_label
from raymiml.data.readers.options import Blank, Gaps, MinusOne, ReadOptions, UnknownNameError
from raymiml.storage.location import Location, PathLike

log = logging.getLogger(__name__)

# A larger file is not read again to try the commands that its refusal prints.
_MAX_TRIED_BYTES = 2**22
_GAP_READINGS = (
    Reading("each gap filled with its feature's median", {"gaps": "median"}),
    Reading("the rows with gaps left out", {"gaps": "drop"}),
)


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
) -> LabeledData:
    """Read bags, vectors or pictures, with their labels, from a file or a table.

    Parameters
    ----------
    path : str, path-like, pandas.DataFrame, pyarrow.Table or dict of columns
        A file, folder or URI, a table in memory, or "demo:bags". A file's suffix gives its format:
        CSV or TSV, Excel, JSON, Parquet, ARFF, MAT, LIBSVM, CVAT's XML or YOLO's YAML. A folder
        holds pictures, with an export's file or a subfolder per class, Raven's tables, or a
        file per bag.
    labels : str, path-like or sequence of str, optional
        A second file with the labels, a folder with a file per sample, or the names of the label
        columns or variables.
    features : str or sequence of str, optional
        The columns or variables that hold the features, where that is not evident.
    id : str, optional
        The column or variable of sample ids. Rows of features with the same id form a bag.
    group : str, optional
        The column or variable of groups. A group's samples stay on one side of a split.
    root : str or path-like, optional
        The folder of the pictures or bags that a list names, if not in or below the list's own.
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
        What -1 means as a label's mark. By default it is absent, and refused beside 0.
    blank : {"absent", "unchecked"}, optional
        What an empty label cell means, and a row that the second file lacks.
    gaps : {"refuse", "median", "drop"}, default="refuse"
        What to do about missing features: fill in each one's median, or leave out the rows.
    annotator : str, optional
        The column that says who voted, in a table with a row per ballot or per single vote. `Y` is
        then the votes' consensus, and `weights` says how sure each of its marks is.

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
    options = ReadOptions().with_keywords(
        labels=labels,
        features=features,
        id=id,
        group=group,
        root=root,
        label_columns=label_columns,
        header=header,
        sheet=sheet,
        separator=separator,
        no_label=no_label,
        minus_one=minus_one,
        blank=blank,
        gaps=gaps,
        annotator=annotator,
    )
    return read_with(path, options)


def read_with(path: Any, options: ReadOptions) -> LabeledData:
    """Read a path or table as `read_dataset` does, and log each column's role."""
    is_path = isinstance(path, str | os.PathLike)
    source = os.fspath(path) if is_path else _as_table(path)
    options = replace(options, path=source if is_path else None)
    try:
        data = _read(source, options)
    except AmbiguityError as error:
        if not _is_small(source, options):
            raise
        raise with_tried_readings(error, partial(_read, source), options) from None
    data.origin = replace(data.origin, inferred_options=options.inferred)
    log_roles(data, options)
    return data


def log_roles(data: LabeledData, options: ReadOptions) -> None:
    """Log each column's role, unless training's names account for them all."""
    roles = data.origin.columns
    has_others = any(role.endswith(("carried", "unused")) for role in roles)
    if roles and (has_others or not options.schema):
        lines = (f"\n  {role}: {first_and_last(names)}" for role, names in roles.items())
        log.info("%s is read with these columns:%s", data.origin.source, "".join(lines))
    if annotators := data.origin.annotators:
        n_votes = counted(annotators.n_votes.sum(), "vote")
        n_annotators = counted(len(annotators.names), "annotator")
        note = "%s: its labels are the consensus of %s by %s."
        log.info(note, data.origin.source, n_votes, n_annotators)


def _read(source: str | pa.Table, options: ReadOptions) -> LabeledData:
    if options.label_columns and not options.label_file and not options.labels:
        options = replace(options, labels=options.label_columns)
    try:
        data = without_no_label(read_source(source, options), options)
    except GapError as error:
        raise ambiguity(str(error), _GAP_READINGS, options) from None
    except UnknownNameError as error:
        # A bare word is a column if the file has it, and else may be a folder of labels.
        if list(options.labels or ()) != [error.name] or not Location.of(error.name).is_dir():
            raise
        return _read(source, options.with_keywords(labels=f"{error.name}/"))
    if options.annotator and not (data.origin.annotators or options.samples_only):
        if "annotator" in data.origin.columns:
            raise InputError(
                f"{data.origin.source}: no column is known to hold the votes. Name it with "
                f"--labels.{data.origin.labels_hint}"
            )
        options.refuse_annotator(data.origin.source)
    return data


def _is_small(source: str | pa.Table, options: ReadOptions) -> bool:
    if not isinstance(source, str):
        return bool(source.nbytes <= _MAX_TRIED_BYTES)
    files = filter(None, [Location.of(source), options.label_file])
    sizes = (file.filesystem.get_file_info(file.path).size or 0 for file in files)
    return bool(sum(sizes) <= _MAX_TRIED_BYTES)


def _as_table(table: Any) -> pa.Table:
    try:
        return table if isinstance(table, pa.Table) else pa.table(table)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            f"read_dataset takes a path, or a pandas or Arrow table, and cannot make a table of "
            f"this {type(table).__name__}: {error}"
        ) from error
