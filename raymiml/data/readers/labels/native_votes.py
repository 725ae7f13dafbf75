"""Read votes on samples in the native layout: a row per ballot, or votes in a second file."""

from dataclasses import replace

import pyarrow as pa

from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.label_lists import LabelMatrix, NameLists
from raymiml.data.readers import native
from raymiml.data.readers.assembly import labels_as_fields
from raymiml.data.readers.bag_rows import RowGrouping, factorize
from raymiml.data.readers.labels import label_file
from raymiml.data.readers.labels.vote_cells import VoteTable
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.column import is_list
from raymiml.data.readers.tables.table import Table
from raymiml.storage.location import Location


def from_table(cells: pa.Table, options: ReadOptions, source: str, folder: Location) -> LabeledData:
    """Read a table in the native layout, whose rows may repeat a sample for each vote."""
    plain = [field.name for field in cells.schema if not is_list(field.type)]
    table = Table.of(cells.select(plain), source, folder)
    if not (options.label_file or options.samples_only):
        table.require(str(options.annotator))
    has_lists = all(
        n in cells.column_names and n not in plain for n in options.labels or ["labels"]
    )
    own = replace(options, label_file=None, labels=options.labels if has_lists else None)
    name = (own.labels or ["labels"])[0]
    ballots = _ballots(cells, name) if has_lists and len(own.labels or [name]) == 1 else None
    if ballots:
        # As a matrix, they would take memory for every label that a ballot does not tick.
        rows = native.from_table(
            cells.drop_columns(name), replace(own, labels=None), source, folder
        )
    else:
        rows = native.from_table(cells, own, source, folder)
    if options.samples_only and not table.find(str(options.annotator)):
        return rows
    keys = factorize(list(kind_of(rows).duplicate_keys(rows.X)))[0]
    grouping = RowGrouping.of(*factorize(rows.ids))
    hint = "Repeat the whole sample on the row of each vote."
    grouping.per_sample(keys[:, None], ["the features"], table.place, hint)
    if rows.groups:
        grouping.per_sample(factorize(rows.groups)[0][:, None], ["the group"], table.place, "")
    data = rows[grouping.order[grouping.starts]]
    if options.samples_only:
        return replace(data, Y=None, label_names=None)
    columns = {role: names for role, names in data.origin.columns.items() if role != "unused"}
    if options.label_file:
        found = label_file.read_label_file(options, options.id or "id", data.ids, source)
        labels = label_file.without_extra_ids(found, options, source).labels
        columns.pop("labels", None)
        columns |= found.roles
    else:
        if ballots:
            votes = VoteTable(table, grouping, options)
            lists = [ballots[row] for row in votes.rows]
            labels, columns["labels"] = votes.of_lists(lists, native.declared_labels(cells)), [name]
        elif rows.Y is None:
            key, named = table.require(options.id or "id"), options.labels or options.label_columns
            keyed = replace(options, label_columns=named)
            _, labels, roles = label_file.read_keyed_labels(table, key, keyed)
            columns["labels"] = roles["labels"]
        else:
            votes = VoteTable(table, grouping, options)
            marks = LabelMatrix(rows.Y[votes.rows], rows.label_names, rows.origin.has_open_labels)
            labels = votes.of_marks(marks)
        columns["annotator"] = [table.require(str(options.annotator))]
    used = {name for names in columns.values() if isinstance(names, list) for name in names}
    if unused := [name for name in cells.column_names if name not in used]:
        columns["unused"] = unused
    origin, fields = labels_as_fields(labels, replace(data.origin, columns=columns), options)
    return replace(data, **fields, origin=origin)


def _ballots(cells: pa.Table, name: str) -> NameLists | None:
    """Give a column's lists of names, if each is a sound ballot on all the labels."""
    lists: NameLists = cells[name].to_pylist()
    listed = [label for row in lists for label in row or ()]
    if "unknown" in cells.column_names or set(map(type, listed)) != {str} or "" in listed:
        return None
    return lists if set(listed) <= set(native.declared_labels(cells) or listed) else None
