"""Read bags, vectors or pictures from a table with a row per instance or per sample."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from raymiml.core.errors import GapError, InputError
from raymiml.core.messages import counted, quoted
from raymiml.data.dataset import LabeledData, Origin
from raymiml.data.label_lists import LabelMatrix, spelling_key
from raymiml.data.readers.ambiguity import Reading, ambiguity, silenced, with_commands
from raymiml.data.readers.assembly import assemble
from raymiml.data.readers.bag_list import load_bags
from raymiml.data.readers.bag_rows import RowGrouping
from raymiml.data.readers.file_kinds import BAG_FILES
from raymiml.data.readers.file_search import FileSearch
from raymiml.data.readers.labels import label_cells
from raymiml.data.readers.labels.label_file import (
    FileLabels,
    is_in_label_file,
    read_label_file,
    without_extra_ids,
)
from raymiml.data.readers.labels.open_images import with_confidence
from raymiml.data.readers.labels.rejected_rows import counted_rows
from raymiml.data.readers.labels.repeated_samples import first_copies, group_by_features
from raymiml.data.readers.labels.vote_cells import VoteTable
from raymiml.data.readers.labels.vote_roles import offering_votes
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.split_columns import read_split_columns
from raymiml.data.readers.tables.cells import as_text
from raymiml.data.readers.tables.feature_cells import feature_columns, feature_matrix
from raymiml.data.readers.tables.number_cells import not_a_number
from raymiml.data.readers.tables.roles import ColumnRoles, find_roles
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import BAG_NAMES, ROW_NUMBER
from raymiml.data.stored_samples import StoredSamples
from raymiml.data.texts import Text

log = logging.getLogger(__name__)

_TOTALS = ("total", "totals", "grand total", "sum")
_REPORTED_ROLES = (
    "id",
    "group",
    "instance",
    "path",
    "text",
    "annotator",
    "features",
    "labels",
    "carried",
)


def read_table(
    table: Table,
    options: ReadOptions,
    roles: ColumnRoles | None = None,
    stored: dict[str, Any] | None = None,
) -> LabeledData:
    """Build a data set from a table. The columns' roles are inferred unless they are given.

    stored: `X` and `feature_names` of samples that stay on storage, whose features the table lacks.
    """
    if roles is None:
        if not (options.annotator or options.samples_only or options.label_file):
            table = table.take(counted_rows(table, options))
        table, options = with_confidence(table, options, "labels")
        roles = find_roles(table, options, lambda column: is_in_label_file(column, options))
    grouping = _group_rows(table, roles, options)
    labels, from_file = None, None
    if options.label_file and not options.samples_only:
        from_file = _read_second_file(table, roles, grouping, options)
        labels = from_file.labels
    elif roles.labels:
        labels = _read_own_labels(table, roles, grouping, options)
    fields: dict[str, Any] = {"ids": grouping.ids}
    if roles.group:
        codes, groups = table.factorize_nonempty(roles.group)
        codes = grouping.per_sample(codes[:, None], [roles.group], table.place)[:, 0]
        fields["groups"] = [groups[code] for code in codes.tolist()]
    origin = _origin(table, roles, from_file, options)
    if roles.path:
        first_rows = grouping.order[grouping.starts].tolist()
        paths, ids = table.texts(roles.path), table.texts(roles.id or roles.path)
        search = FileSearch(table.folder, options, is_foreign=table.has_foreign_paths)
        kind = roles.file_kind
        fields["X"] = search.resolve([paths[row] for row in first_rows], table.source, kind)
        fields["ids"] = [ids[row] for row in first_rows]
        origin = replace(origin, were_files_searched=search.has_searched)
    elif roles.text:
        fields["X"] = _read_texts(table, roles.text, grouping, is_votes=bool(roles.annotator))
    elif stored:
        _require_whole_bags(stored["X"], grouping, table)
        if options.gaps != "drop" and not stored["X"].sizes.all():
            is_blank = stored["X"].sizes == 0
            _require_no_labels(is_blank, _is_labelled(labels, options), grouping, table)
        fields, origin = fields | stored, replace(origin, carried=None)
    else:
        fields |= _read_features(table, roles, grouping, labels, options)
    if from_file and from_file.extra_ids:
        _refuse_totals(from_file.extra_ids[-1], lambda: options.label_file)
        if options.annotator and not _are_empty_bags(from_file, fields, options):
            labels = without_extra_ids(from_file, options, table.source).labels
        else:
            _add_empty_bags(fields, from_file, table, options)
    columns, n_samples = [table[name] for name in roles.split_columns], len(fields["ids"])
    if options.group and not roles.group and from_file:
        fields["groups"] = from_file.groups(options.group, n_samples, options.label_file)
        origin = replace(origin, columns=origin.columns | {"group": options.group})
    split_columns = read_split_columns(columns, grouping.sample_of_row, n_samples)
    split_columns = (from_file.split_columns(n_samples) if from_file else {}) | split_columns
    origin = replace(origin, rows=fields.pop("rows", None), split_columns=split_columns)
    if roles.path and roles.file_kind == BAG_FILES:
        bags, origin = load_bags(fields["X"], origin, labels.names if labels else (), options)
        fields |= bags
    return assemble(fields.pop("X"), labels, origin, options, **fields)


def find_stored_roles(sample: Table, options: ReadOptions) -> ColumnRoles:
    """Find the columns' roles from some rows of a table whose samples are to stay on storage."""
    roles = find_roles(sample, options, lambda column: is_in_label_file(column, options))
    is_whole = roles.path or roles.text or roles.annotator
    if options.label_file and not (is_whole or options.samples_only):
        with silenced():
            _read_second_file(sample, roles, _group_rows(sample, roles, options), options)
    return roles


def read_samples(table: Table, roles: ColumnRoles, options: ReadOptions) -> LabeledData:
    """Read only the bags or vectors of a table, with their ids and their instances' columns.

    Gaps that the options accept are left as NaN.
    """
    named = [roles.id, roles.group, roles.instance, *roles.labels, *roles.features, *roles.carried]
    if lacking := [name for name in named if name and name not in table.columns]:
        raise InputError(f"{table.source}: it lacks the columns {quoted(lacking, 5)}.")
    grouping = _group_rows(table, replace(roles, labels=[]), options)
    fields = _read_features(table, roles, grouping, None, options)
    carried = table.cells.select(roles.carried) if roles.carried else None
    origin = Origin(table.source, {}, frozenset(roles.nominal), carried, rows=fields.pop("rows"))
    fields["_verified"] = fields["X"]
    return LabeledData(ids=grouping.ids, origin=origin, **fields)


def _require_whole_bags(X: Any, grouping: RowGrouping, table: Table) -> None:
    """Refuse an id that stands in several shards, other than across the end of one."""
    if len(grouping.ids) == len(X):
        return
    highest = np.maximum.accumulate(grouping.sample_of_row)
    late = np.flatnonzero(grouping.sample_of_row < highest).tolist()
    places = ((row, grouping.order[grouping.starts[grouping.sample_of_row[row]]]) for row in late)
    for row, first in places:
        here, there = (table.place(n).rpartition(", row")[0] for n in (row, first))
        if here != there:
            raise InputError(
                f'{table.place(row)}: "{grouping.ids[grouping.sample_of_row[row]]}" also has rows '
                f"in {there}. Sort the rows by their id before they are cut into shards or, if "
                "these are different samples, give each its own id."
            )
    raise InputError(
        f"{table.source}: some ids stand in several shards. Sort the rows by their id."
    )


def _group_rows(table: Table, roles: ColumnRoles, options: ReadOptions) -> RowGrouping:
    """Group the rows by sample. A picture's rows of marks stay apart, and those of names do not."""
    n_rows = table.cells.num_rows
    is_own_label_file = options.label_file and str(options.label_file) == table.source
    joins = roles.annotator or is_own_label_file or label_cells.name_columns(table, roles.labels)
    if roles.path and not joins:
        grouping = RowGrouping.of(np.arange(n_rows), table.texts(roles.id or roles.path))
    elif roles.text and roles.annotator and not roles.id:
        codes, texts = table[roles.text].factorized
        grouping = RowGrouping.of(codes, [str(number + 1) for number in range(len(texts))])
    elif key := roles.path or roles.id:
        grouping = RowGrouping.of(*table.factorize_nonempty(key))
    else:
        ids = [str(table.n_before + row + 1) for row in range(n_rows)]
        grouping = RowGrouping.of(np.arange(n_rows), ids)
        if roles.annotator and options.id != ROW_NUMBER:
            grouping = group_by_features(table, roles, grouping)
    _refuse_totals(grouping.ids[grouping.sample_of_row[-1]], lambda: table.place(n_rows - 1))
    return grouping


def _refuse_totals(last_id: str, place: Callable[[], object]) -> None:
    """Refuse a last row that is called a total. Finding its `place` may read the file again."""
    if last_id.lower().rstrip(":") in _TOTALS:
        raise InputError(
            f'{place()}: "{last_id}" looks like a row of totals. Remove it, or give that sample '
            "another name."
        )


def _read_own_labels(
    table: Table, roles: ColumnRoles, grouping: RowGrouping, options: ReadOptions
) -> LabelMatrix:
    if roles.annotator:
        return VoteTable(table, grouping, options).read(roles.labels)
    with offering_votes(table, roles.path or roles.id, roles.labels, options):
        if roles.path:
            label_cells.refuse_ballots(table, roles.labels, grouping, options)
        joins = bool(roles.path) or table.is_events
        return label_cells.read_labels(table, roles.labels, grouping, options, joins)


def _read_second_file(
    table: Table, roles: ColumnRoles, grouping: RowGrouping, options: ReadOptions
) -> FileLabels:
    """Read the label file, and take its label columns from the features if this file has them."""
    if not (key := roles.id or roles.path):
        keys = [c.name for c in table.columns.values() if not c.is_fractional and not c.is_marks]
        readings = [Reading(f'the ids in "{name}"', {"id": name}) for name in keys[:4]]
        problem = (
            f"{table.source}: no column is known to hold the ids that {options.label_file} has."
        )
        raise ambiguity(problem, readings, options)
    is_own = roles.path and str(options.label_file) == table.source
    found = read_label_file(options, roles.path if is_own else key, grouping.ids, table.source)
    if not options.features:
        copies = set(map(table.find, [*found.labels.names, *found.columns["labels"]]))
        copies = copies if table.has_header else set()
        if features := [name for name in roles.features if name not in copies]:
            roles.carried += [name for name in roles.features if name in copies]
            roles.features = features
    return found


def _origin(
    table: Table, roles: ColumnRoles, from_file: FileLabels | None, options: ReadOptions
) -> Origin:
    columns = {role: getattr(roles, role) for role in _REPORTED_ROLES if getattr(roles, role)}
    if table.has_counter:
        columns["unused"] = ["the nameless row counter"]
    if from_file:
        columns |= from_file.roles
    carried = (
        table.cells.select(roles.carried)
        if roles.carried and not (roles.path or roles.text)
        else None
    )
    origin = Origin(table.source, columns, frozenset(roles.nominal), carried)
    if roles.labels or options.label_file or options.samples_only:
        return origin
    words = [name for name in roles.features if name in roles.nominal]
    names = [name for name in words + roles.carried if not table[name].is_fractional]
    readings = [Reading(f'the labels in "{name}"', {"labels": [name]}) for name in names[:4]]
    return replace(origin, labels_hint=with_commands("", readings, options))


def _read_texts(table: Table, name: str, grouping: RowGrouping, is_votes: bool) -> list[Text]:
    """Read each sample's text. Rows with one id are its paragraphs, or ballots that repeat it."""
    cells = [
        cell if isinstance(cell, str) else as_text(cell) for cell in table.cells[name].to_pylist()
    ]
    paragraphs = ([cells[row] for row in rows] for rows in grouping.split(grouping.order))
    return [Text("\n\n".join(dict.fromkeys(own) if is_votes else own)) for own in paragraphs]


def _read_features(
    table: Table,
    roles: ColumnRoles,
    grouping: RowGrouping,
    labels: LabelMatrix | None,
    options: ReadOptions,
) -> dict[str, Any]:
    """Read the bags or vectors, as fields of `LabeledData` along with the samples' `rows`."""
    columns = feature_columns(table, roles.features, roles.nominal)
    matrix, has_gaps = feature_matrix(columns, grouping, table)
    if roles.annotator:
        is_kept = first_copies(matrix, table, roles, grouping, options)
        matrix, grouping = matrix[is_kept], grouping.keeping(is_kept)
    is_bags = len(grouping.ids) < len(matrix) or table.is_events
    is_bags = is_bags or bool(roles.id and roles.id == table.find(*BAG_NAMES))
    if has_gaps:
        takes_bags = bool(roles.id and options.schema and options.schema.kind == "bags")
        is_blank = np.isnan(matrix[grouping.starts]).all(axis=1) & (grouping.sizes == 1)
        if is_blank.any() and (is_bags or takes_bags):
            _require_no_labels(is_blank, _is_labelled(labels, options), grouping, table)
            is_bags, is_kept = True, np.repeat(~is_blank, grouping.sizes)
            matrix, grouping = matrix[is_kept], grouping.keeping(is_kept)
        has_gaps = len(gaps := np.argwhere(np.isnan(matrix))) > 0
        if has_gaps and not options.accepts_gaps:
            row, column = gaps[grouping.order[gaps[:, 0]].argmin()]
            raise GapError(
                not_a_number(table, columns.column_names[column], int(grouping.order[row]))
            )
    X = grouping.split(matrix) if is_bags else matrix
    fields: dict[str, Any] = {"X": X, "_verified": None if has_gaps else X}
    fields["feature_names"] = None if table.has_generated_names else columns.column_names
    fields["rows"] = fields["instance_ids"] = grouping.split(grouping.order + 1)
    if table.n_before:
        fields["instance_ids"] = grouping.split(grouping.order + 1 + table.n_before)
    if roles.instance:
        codes, texts = table[roles.instance].factorized
        instance_ids = np.array(texts, dtype=object)[codes[grouping.order]]
        fields["instance_ids"] = grouping.split(instance_ids)
    return fields


def _is_labelled(labels: LabelMatrix | None, options: ReadOptions) -> np.ndarray:
    """Mark the samples that have a label, other than a word for none."""
    if not labels:
        return np.zeros(1, dtype=bool)
    words = set(map(spelling_key, options.no_label or ()))
    is_label = np.array([spelling_key(name) not in words for name in labels.names], dtype=bool)
    return np.asarray((labels.Y[:, is_label] == 1).any(axis=1))


def _require_no_labels(
    is_blank: np.ndarray, is_labelled: np.ndarray, grouping: RowGrouping, table: Table
) -> None:
    """Refuse a sample whose one row is blank, if it has labels."""
    for sample in np.flatnonzero(is_blank & is_labelled[: len(is_blank)])[:1]:
        row = int(grouping.order[grouping.starts[sample]])
        raise InputError(
            f'{table.place(row)}: "{grouping.ids[sample]}" has labels but no features. Check its '
            "id, fill them in, or remove the sample."
        )
    n_empty = counted(is_blank.sum(), "sample")
    log.info("%s: %s with a blank row became empty bags.", table.source, n_empty)


def _are_empty_bags(from_file: FileLabels, fields: dict[str, Any], options: ReadOptions) -> bool:
    """Tell whether the ids that only the label file has can all be bags without instances."""
    is_labelled = _is_labelled(from_file.labels, options)[-len(from_file.extra_ids) :]
    return _holds_bags(fields) and not is_labelled.any()


def _holds_bags(fields: dict[str, Any]) -> bool:
    if isinstance(X := fields["X"], StoredSamples):
        return X.has_instances
    return isinstance(X, list) and "rows" in fields


def _add_empty_bags(
    fields: dict[str, Any], from_file: FileLabels, table: Table, options: ReadOptions
) -> None:
    """Append the ids that only the label file has, as empty bags. They must have no labels."""
    ids, X = from_file.extra_ids, fields["X"]
    is_labelled = _is_labelled(from_file.labels, options)[-len(ids) :]
    is_bags = _holds_bags(fields)
    if is_labelled.any() or not is_bags:
        lost = [name for name, has in zip(ids, is_labelled, strict=True) if has or not is_bags]
        raise InputError(
            f"{table.source}: there is no row for {quoted(lost, 5)}, which {options.label_file} "
            "has. Check the ids, or remove the labels of samples that are not there."
        )
    if isinstance(X, StoredSamples):
        empty = [np.empty((0, X.n_features), np.float32)] * len(ids)
        fields["X"] = StoredSamples.concatenate([X, empty])
    else:
        for name in ("X", "rows", "instance_ids"):
            fields[name] = fields[name] + [fields[name][0][:0]] * len(ids)
        fields["_verified"] = fields["_verified"] and fields["X"]
    fields |= {name: fields[name] + ids for name in ("ids", "groups") if name in fields}
    note = "%s: %s with no row and no label became empty bags: %s."
    log.info(note, table.source, counted(len(ids), "id"), quoted(ids, 5))
