"""Make a table of samples whose format has no columns of features or labels to choose among."""

from collections.abc import Mapping, Sequence
from typing import Any

from raymiml.data.label_lists import LabelMatrix
from raymiml.data.readers.file_search import FileSearch
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.tables.samples import Samples
from raymiml.data.readers.tables.table import Table
from raymiml.storage.location import Location


def listed_samples(
    source: object,
    samples: Samples,
    labels: LabelMatrix | None,
    options: ReadOptions,
    columns: Mapping[str, Sequence[Any]] | None = None,
) -> Table:
    """Keep the labels that the keyword `labels` names. `columns` have a value for each sample."""
    if not samples.are_bag_files:
        require_names(options.features or (), (), source, "column")
    if not (labels and labels.names) or options.samples_only:
        labels = None
    else:
        options.refuse_label_file(source, "this format")
    if options.labels and not options.samples_only:
        require_names(options.labels, labels.names if labels else (), source, "label")
        assert labels
        kept = [labels.names.index(name) for name in options.labels]
        labels = LabelMatrix(labels.Y[:, kept], list(options.labels))
    return Table.of_samples(source, samples, labels, columns or {})


def found_pictures(
    names: Sequence[str], source: Location, options: ReadOptions, folder: Location | None = None
) -> Samples:
    """Find the pictures that an export names, from `folder` or from the export's own."""
    return Samples(FileSearch(folder or source.parent, options).resolve(names, source), ids=names)
