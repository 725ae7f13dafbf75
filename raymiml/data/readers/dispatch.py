"""The steps that the reading of every format shares."""

import logging
import os
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from raymiml.core.errors import GapError, InputError
from raymiml.core.messages import counted, first_and_last
from raymiml.data.dataset import LabeledData
from raymiml.data.groups import NO_GROUP, PERSON, grouped_by, inferred_role, without_groups
from raymiml.data.readers.ambiguity import AmbiguityError, Reading, ambiguity, with_tried_readings
from raymiml.data.readers.formats import open_source
from raymiml.data.readers.hugging_face import as_table
from raymiml.data.readers.labels.no_label import without_no_label
from raymiml.data.readers.options import ReadOptions, UnknownNameError
from raymiml.data.readers.shards.blocks import block_files, is_ray_dataset
from raymiml.data.readers.shards.listing import shard_sizes
from raymiml.data.readers.tables.reader import read_table
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

# A larger file is not read again to try the commands that its refusal prints.
_MAX_TRIED_BYTES = 2**22
_GAP_READINGS = (
    Reading("each gap filled with its feature's median", {"gaps": "median"}),
    Reading("the rows with gaps left out", {"gaps": "drop"}),
)


def read_with(path: Any, options: ReadOptions) -> LabeledData:
    """Read a path or table as `read_dataset` does, and log each column's role."""
    is_path = isinstance(path, str | os.PathLike)
    source: Any = (
        os.fspath(path) if is_path else (block_files if is_ray_dataset(path) else as_table)(path)
    )
    options = replace(options, path=source if is_path else None)
    try:
        data = _read(source, options)
    except AmbiguityError as error:
        if not _is_small(source, options):
            raise
        raise with_tried_readings(error, partial(_read, source), options) from None
    data.origin = replace(data.origin, inferred_options=options.inferred)
    log_roles(data, options)
    return data if options.samples_only else _with_groups(data, options)


def _with_groups(data: LabeledData, options: ReadOptions) -> LabeledData:
    """Take the people or the sites for the groups, unless the groups are settled."""
    if not options.has_groups:
        data.origin.split_columns.pop(PERSON, None)
        return without_groups(data)
    if not options.infers_group or not (role := inferred_role(data)):
        return data
    column = data.origin.split_columns[role]
    log.info(
        '%s: "%s" is the group, so the samples of each of its %s stay on one side of every split. '
        "--group names another column, or %s.",
        *(data.origin.source, column.name, counted(len(column.distinct), "value"), NO_GROUP),
    )
    return grouped_by(data, role)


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
        data = without_no_label(read_table(open_source(source, options), options), options)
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
        return isinstance(source, pa.Table) and bool(source.nbytes <= _MAX_TRIED_BYTES)
    files = filter(None, [Location.of(source), options.label_file])
    sizes = (file.filesystem.get_file_info(file.path).size or 0 for file in files)
    return bool(sum(sizes) + sum(shard_sizes(Location.of(source)).values()) <= _MAX_TRIED_BYTES)
