"""Build a data set from the pictures and the marks that an export lists."""

from collections.abc import Mapping, Sequence
from typing import Any

from raymiml.data.dataset import LabeledData, Origin
from raymiml.data.label_lists import LabelMatrix
from raymiml.data.readers.assembly import assemble
from raymiml.data.readers.file_search import FileSearch
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.split_columns import as_columns, read_split_columns
from raymiml.storage.location import Location


def listed_pictures(
    names: Sequence[str],
    labels: LabelMatrix | None,
    source: Location,
    options: ReadOptions,
    folder: Location | None = None,
    metadata: Mapping[str, Sequence[Any]] | None = None,
    **fields: Any,
) -> LabeledData:
    """Find the pictures from `folder` or the file's own, and keep the labels that are asked for.

    metadata: the export's other fields, with a value per picture.
    """
    options.refuse_label_file(source, "this export")
    if labels and options.labels:
        require_names(options.labels, labels.names, source, "category")
        columns = [labels.names.index(name) for name in options.labels]
        labels = LabelMatrix(labels.Y[:, columns], list(options.labels))
    paths = FileSearch(folder or source.parent, options).resolve(names, source)
    split_columns = read_split_columns(as_columns(metadata or {}, source))
    origin = Origin(str(source), split_columns=split_columns)
    return assemble(paths, labels, origin, options, **{"ids": names, **fields})
