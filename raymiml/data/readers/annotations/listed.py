"""Build a data set from the pictures and the marks that an export lists."""

from collections.abc import Sequence
from typing import Any

from raymiml.data.dataset import LabeledData, Origin
from raymiml.data.label_lists import LabelMatrix
from raymiml.data.readers.assembly import assemble
from raymiml.data.readers.file_search import FileSearch
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.storage.location import Location


def listed_pictures(
    names: Sequence[str],
    labels: LabelMatrix | None,
    source: Location,
    options: ReadOptions,
    folder: Location | None = None,
    **fields: Any,
) -> LabeledData:
    """Find the pictures from `folder` or the file's own, and keep the labels that are asked for."""
    options.refuse_label_file(source, "this export")
    if labels and options.labels:
        require_names(options.labels, labels.names, source, "category")
        columns = [labels.names.index(name) for name in options.labels]
        labels = LabelMatrix(labels.Y[:, columns], list(options.labels))
    paths = FileSearch(folder or source.parent, options).resolve(names, source)
    return assemble(paths, labels, Origin(str(source)), options, **{"ids": names, **fields})
