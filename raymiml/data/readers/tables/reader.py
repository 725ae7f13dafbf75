"""Build a data set from a `Table`: its ids, groups, split columns, labels and samples.

Every format comes through here. One that has decoded its samples says what its columns are for,
and the columns of any other table get their roles from `find_roles`.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raymiml.core.errors import GapError, InputError, warn_of_data
from raymiml.core.messages import counted, quoted
from raymiml.data.dataset import Checked, LabeledData, Origin, bag_sizes, is_on_storage, kind_of
from raymiml.data.gaps import filled, medians_of
from raymiml.data.kinds.texts import Text, read_each_text
from raymiml.data.label_lists import LabelMatrix, spelling_key
from raymiml.data.numbered_columns import numbered_places
from raymiml.data.readers.ambiguity import Reading, ambiguity, silenced, with_commands
from raymiml.data.readers.bag_list import load_bags
from raymiml.data.readers.bag_rows import RowGrouping, factorize, joint_codes, n_distinct_per_code
from raymiml.data.readers.file_kinds import BAG_FILES, TEXT_FILES
from raymiml.data.readers.file_search import FileSearch
from raymiml.data.readers.labels.label_cells import is_vote_column, name_columns
from raymiml.data.readers.labels.label_file import (
    FileLabels,
    is_in_label_file,
    read_keyed_labels,
    read_label_file,
    without_extra_ids,
)
from raymiml.data.readers.labels.label_rows import counted_rows, read_labels
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.split_columns import read_split_columns, role_of
from raymiml.data.readers.tables.cells import as_text
from raymiml.data.readers.tables.feature_cells import feature_columns, feature_matrix, not_a_number
from raymiml.data.readers.tables.label_roles import annotators_of, with_confidence
from raymiml.data.readers.tables.roles import ColumnRoles, find_roles, question_leaks
from raymiml.data.readers.tables.table import Samples, Table
from raymiml.data.readers.tables.usual_names import BAG_NAMES, LABEL_WORD, ROW_NUMBER, is_named
from raymiml.data.stored_samples import StoredSamples, sample_checksums

log = logging.getLogger(__name__)


_TOTALS = ("total", "totals", "grand total", "sum")
_KEY_ROLES = ("id", "group", "instance", "path", "text", "annotator")


def read_table(table: Table, options: ReadOptions, roles: ColumnRoles | None = None) -> LabeledData:
    """Build a data set. `roles` are those that an earlier piece of the same file was given."""
    if table.label_file or table.labels or (table.samples and table.known_as("labels")):
        # A format that gives labels has already used the keyword's file, or refused it.
        options = replace(options, label_file=table.label_file)
    if table.samples:
        roles = _known_roles(table, options)
    elif roles is None:
        if not (options.annotator or options.samples_only or options.label_file):
            table = table.take(counted_rows(table, options))
        table, options = with_confidence(table, options, "labels")
        roles = find_roles(table, options, lambda column: is_in_label_file(column, options))
    grouping = _group_rows(table, roles, options)
    labels, from_file = None, None
    if options.label_file and not options.samples_only:
        from_file = _read_second_file(table, roles, grouping, options)
        labels = from_file.labels
    elif not options.samples_only:
        labels = _read_own_labels(table, roles, grouping, options)
    samples = _read_samples(table, roles, grouping, options)
    if roles.group:
        codes, groups = table.factorize_nonempty(roles.group)
        codes = grouping.per_sample(codes[:, None], [roles.group], table.place)[:, 0]
        samples = replace(samples, groups=[groups[code] for code in codes.tolist()])
    if samples.is_blank is not None and samples.is_blank.any():
        _require_no_labels(samples.is_blank, _is_labelled(labels, options), grouping, table)

    columns = _listed_roles(table, roles) | (from_file.roles if from_file else {})
    if from_file and from_file.extra_ids:
        samples, labels = _settle_extra_ids(samples, from_file, table, options)
    n_samples, own = len(samples.ids), [table[name] for name in roles.split_columns]
    split_columns = read_split_columns(own, grouping.sample_of_row, n_samples)
    if from_file:
        split_columns = from_file.split_columns(n_samples) | split_columns
        if options.group and not roles.group:
            groups = from_file.groups(options.group, n_samples, options.label_file)
            samples, columns["group"] = replace(samples, groups=groups), options.group
    samples = samples.with_origin(source=table.source, columns=columns, split_columns=split_columns)
    if not (labels or table.samples or options.samples_only):
        samples = samples.with_origin(labels_hint=_labels_hint(table, roles, options))
    if samples.are_bag_files:
        samples = load_bags(samples, labels.names if labels else (), roles.array, options)
    elif options.samples_only and _are_text_files(samples.X):
        texts, problems = read_each_text(samples.X)
        samples = replace(samples, X=texts).with_origin(problems=problems)
    has_labels = labels and (labels.names or (labels.is_open and not from_file))
    data = samples.as_data(labels if has_labels else None, options.accepts_gaps)
    return with_gaps_mended(data, samples.medians, options) if samples.is_finite is False else data


def _are_text_files(X: Any) -> bool:
    return isinstance(X, list) and all(type(x) is str and TEXT_FILES.has_name(x) for x in X)


def find_stored_roles(head: Table, options: ReadOptions) -> ColumnRoles:
    """Find the columns' roles from some rows of a table whose samples are to stay on storage."""
    roles = find_roles(head, options, lambda column: is_in_label_file(column, options))
    has_features = not (roles.path or roles.text or roles.annotator)
    if has_features and options.label_file and not options.samples_only:
        with silenced():
            _read_second_file(head, roles, _group_rows(head, roles, options), options)
    return roles


def read_features(table: Table, roles: ColumnRoles, options: ReadOptions) -> Samples:
    """Read only the bags or vectors of a table, with their ids and their instances' columns."""
    named = [roles.id, roles.group, roles.instance, *roles.labels, *roles.features, *roles.carried]
    if lacking := [name for name in named if name and name not in table.columns]:
        raise InputError(f"{table.source}: it lacks the columns {quoted(lacking, 5)}.")
    grouping = _group_rows(table, replace(roles, labels=[]), options)
    return _read_features(table, roles, grouping, options)


def _known_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Take the roles from the keywords and from the format alone. Nothing is inferred."""

    def column(role: str, is_optional: object) -> str | None:
        if name := getattr(options, role):
            return table.find(name) if is_optional else table.require(name)
        return next(iter(table.known_as(role)), None)

    roles = ColumnRoles(
        id=column("id", options.id == ROW_NUMBER),
        group=column("group", options.label_file) if options.has_groups else None,
        annotator=column(
            "annotator", options.label_file or options.samples_only or not table.names
        ),
        text=column("text", options.schema),
        labels=[name for name in table.known_as("labels") if name in table.columns],
        array=next((n for n in reversed(options.features or ()) if not table.find(n)), None),
    )
    others = {*roles.labels, roles.annotator}
    roles.split_columns = [n for n, c in table.columns.items() if n not in others and role_of(c)]
    if options.samples_only:
        roles.group, roles.split_columns, roles.labels = None, [], []
    return roles


def _listed_roles(table: Table, roles: ColumnRoles) -> dict[str, Any]:
    """List the columns by their roles, as `inspect` shows them."""
    listed = {role: getattr(roles, role) for role in (*_KEY_ROLES, "features", "labels", "carried")}
    if table.samples and table.known:
        listed |= {r: table.known_as(r) for r in table.known.values() if r not in ("id", "group")}
        used = {roles.id, roles.group, roles.annotator, *roles.labels, *table.known}
        listed["unused"] = [*table.known_as("unused"), *(n for n in table.names if n not in used)]
    if table.has_counter:
        listed["unused"] = ["the nameless row counter"]
    return {role: names for role, names in listed.items() if names}


def _labels_hint(table: Table, roles: ColumnRoles, options: ReadOptions) -> str:
    words = [name for name in roles.features if name in roles.nominal]
    names = [name for name in words + roles.carried if not table[name].is_fractional]
    readings = [Reading(f'the labels in "{name}"', {"labels": [name]}) for name in names[:4]]
    return with_commands("", readings, options)


def _group_rows(table: Table, roles: ColumnRoles, options: ReadOptions) -> RowGrouping:
    """Group the rows by sample. A picture's rows of marks stay apart, and those of names do not."""
    ready = table.samples
    n_rows = len(ready.X) if ready else table.cells.num_rows
    if ready and not (ready.by_id and roles.id):
        ids = table.texts(roles.id) if roles.id else ready.ids or table.row_numbers(n_rows)
        return RowGrouping.of(*factorize(ids) if roles.annotator else (np.arange(n_rows), ids))
    joins = roles.annotator or (options.label_file and str(options.label_file) == table.source)
    key = roles.key(table)
    if roles.path and key == roles.path and not (joins or name_columns(table, roles.labels)):
        grouping = RowGrouping.of(np.arange(n_rows), table.texts(roles.id or roles.path))
    elif roles.text and roles.annotator and not roles.id:
        codes, texts = table[roles.text].factorized
        grouping = RowGrouping.of(codes, table.row_numbers(len(texts)))
    elif key:
        grouping = RowGrouping.of(*table.factorize_nonempty(key))
    else:
        grouping = RowGrouping.of(np.arange(n_rows), table.row_numbers(n_rows))
        if roles.annotator and options.id != ROW_NUMBER:
            grouping = group_by_features(table, roles, grouping)
    last_row = len(grouping.order) - 1
    _refuse_totals(grouping.ids[grouping.sample_of_row[-1]], lambda: table.place(last_row))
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
) -> LabelMatrix | None:
    """Read a row of labels per sample: from those that the format has decoded, or from cells."""
    if roles.labels or table.labels:
        options = replace(options, annotator=roles.annotator)
        joins = bool(roles.path) or table.is_events
        return read_labels(table, roles.labels, grouping, options, roles.key(table), joins)
    if not (table.samples and roles.annotator):
        return None
    keyed = replace(options, label_columns=options.labels)
    _, labels, found = read_keyed_labels(table, table.require(roles.id or "id"), keyed)
    roles.labels = found["labels"]
    return labels


def _read_second_file(
    table: Table, roles: ColumnRoles, grouping: RowGrouping, options: ReadOptions
) -> FileLabels:
    """Read the label file, and take its label columns from the features if this file has them."""
    if not (key := roles.id or roles.path or (table.samples and table.samples.ids and "id")):
        keys = [c.name for c in table.columns.values() if not (c.is_fractional or c.is_marks)]
        readings = [Reading(f'the ids in "{name}"', {"id": name}) for name in keys[:4]]
        problem = (
            f"{table.source}: no column is known to hold the ids that {options.label_file} has."
        )
        raise ambiguity(problem, readings, options)
    is_own = roles.path and str(options.label_file) == table.source
    found = read_label_file(
        options, roles.key(table) if is_own else key, grouping.ids, table.source
    )
    if not options.features:
        copies = set(map(table.find, [*found.labels.names, *found.columns["labels"]]))
        copies = copies if table.has_header else set()
        if features := [name for name in roles.features if name not in copies]:
            roles.carried += [name for name in roles.features if name in copies]
            roles.features = features
    if found.labels.names:
        marks = (np.nan_to_num(own, nan=2).astype(np.int8) for own in found.labels.Y.T)
        question_leaks(table, roles, options, (own[grouping.sample_of_row] for own in marks))
    return found


def _read_samples(
    table: Table, roles: ColumnRoles, grouping: RowGrouping, options: ReadOptions
) -> Samples:
    """Give a sample and an id for each group of rows."""
    if roles.text:
        return Samples(_read_texts(table, roles, grouping), ids=grouping.ids)
    if table.samples:
        return replace(_join_rows(table, table.samples, grouping), ids=grouping.ids)
    if not roles.path:
        return _read_features(table, roles, grouping, options)
    first_rows = grouping.order[grouping.starts].tolist()
    ids, (codes, names) = table.texts(roles.id or roles.path), table.factorize_nonempty(roles.path)
    search = FileSearch(
        table.folder, options, is_foreign=table.has_foreign_paths, lookups=table.lookups
    )
    paths = [table.embedded[name] for name in names if table.embedded]
    paths = paths or search.resolve(names, table.source, roles.file_kind)
    X: list[Any] = [paths[code] for code in codes[first_rows].tolist()]
    if roles.key(table) != roles.path:
        own = grouping.split(codes[grouping.order])
        X = [list(dict.fromkeys(paths[code] for code in files)) for files in own]
    return Samples(
        X,
        ids=[ids[row] for row in first_rows],
        origin=Origin(were_files_searched=search.has_searched),
        are_bag_files=roles.file_kind == BAG_FILES,
    )


def _join_rows(table: Table, ready: Samples, grouping: RowGrouping) -> Samples:
    """Make one sample of the decoded rows that share an id: their bag, or the one they repeat."""
    if len(grouping.ids) == len(ready.X) or isinstance(ready.X, StoredSamples):
        return ready
    if ready.by_id:
        numbers = grouping.order + 1 if ready.instance_ids is None else ready.instance_ids
        X = grouping.split(ready.X[grouping.order])
        return replace(ready, X=X, instance_ids=grouping.split(numbers))
    keys = factorize(
        ready.X if isinstance(ready.X[0], str) else sample_checksums(ready.X).tolist()
    )[0]
    hint = "Repeat the whole sample on the row of each vote."
    grouping.per_sample(keys[:, None], ["the features"], table.place, hint)
    return ready.take(grouping.order[grouping.starts])


def _read_texts(table: Table, roles: ColumnRoles, grouping: RowGrouping) -> list[Text]:
    """Read each sample's text. Rows with one id are its paragraphs, or ballots that repeat it."""
    cells = [c if isinstance(c, str) else as_text(c) for c in table.cells[roles.text].to_pylist()]
    paragraphs = ([cells[row] for row in rows] for rows in grouping.split(grouping.order))
    return [Text("\n\n".join(dict.fromkeys(own) if roles.annotator else own)) for own in paragraphs]


def _read_features(
    table: Table, roles: ColumnRoles, grouping: RowGrouping, options: ReadOptions
) -> Samples:
    """Read bags or vectors from columns. A bag whose one row has no features is empty."""
    columns = feature_columns(table, roles.features, roles.nominal, options.expected_features)
    matrix, has_gaps = feature_matrix(columns, grouping, table)
    if roles.annotator:
        is_kept = first_copies(matrix, table, roles, grouping, options)
        matrix, grouping = matrix[is_kept], grouping.keeping(is_kept)
    is_bags, is_blank = len(grouping.ids) < len(matrix) or table.is_events, None
    is_bags = is_bags or bool(roles.id and roles.id == table.find(*BAG_NAMES))
    takes_bags = roles.id and options.schema and options.schema.sample_kind.has_instances
    if has_gaps and (is_bags or takes_bags):
        is_blank = np.isnan(matrix[grouping.starts]).all(axis=1) & (grouping.sizes == 1)
        if is_blank.any():
            is_bags, is_kept = True, np.repeat(~is_blank, grouping.sizes)
            matrix, grouping = matrix[is_kept], grouping.keeping(is_kept)
    if has_gaps and not options.gaps:
        # An empty cell among words is none of them.
        stems = tuple(f"{name}=" for name in roles.nominal)
        is_word = np.array([name.startswith(stems) for name in columns.column_names])
        matrix[:, is_word] = np.nan_to_num(matrix[:, is_word])
    has_gaps = has_gaps and len(gaps := np.argwhere(np.isnan(matrix))) > 0
    if has_gaps and not options.accepts_gaps:
        row, column = gaps[grouping.order[gaps[:, 0]].argmin()]
        raise GapError(not_a_number(table, columns.column_names[column], int(grouping.order[row])))
    rows = instance_ids = grouping.split(grouping.order + 1)
    if roles.instance:
        codes, texts = table[roles.instance].factorized
        instance_ids = grouping.split(np.array(texts, dtype=object)[codes[grouping.order]])
    elif table.n_before:
        instance_ids = grouping.split(grouping.order + 1 + table.n_before)
    carried = table.cells.select(roles.carried) if roles.carried else None
    return Samples(
        grouping.split(matrix) if is_bags else matrix,
        None if table.has_generated_names else columns.column_names,
        grouping.ids,
        instance_ids=instance_ids,
        origin=Origin(table.source, {}, frozenset(roles.nominal), carried, rows=rows),
        is_finite=not has_gaps,
        is_blank=is_blank,
    )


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


def _settle_extra_ids(
    samples: Samples, from_file: FileLabels, table: Table, options: ReadOptions
) -> tuple[Samples, LabelMatrix]:
    """Append the ids that only the label file has as empty bags. They must have no labels."""
    ids = from_file.extra_ids
    _refuse_totals(ids[-1], lambda: options.label_file)
    pairs = zip(ids, _is_labelled(from_file.labels, options)[-len(ids) :], strict=True)
    if not (lost := [name for name, has_labels in pairs if has_labels or not samples.holds_bags]):
        note = "%s: %s with no row and no label became empty bags: %s."
        log.info(note, table.source, counted(len(ids), "id"), quoted(ids, 5))
        return samples.with_empty_bags(ids), from_file.labels
    if options.annotator:
        return samples, without_extra_ids(from_file, options, table.source).labels
    raise InputError(
        f"{table.source}: there is no row for {quoted(lost, 5)}, which {options.label_file} has. "
        "Check the ids, or remove the labels of samples that are not there."
    )


def _row_codes(matrix: np.ndarray) -> np.ndarray:
    """Number the distinct rows in order of appearance."""
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(row.tobytes(), len(seen)) for row in matrix])


def group_by_features(table: Table, roles: ColumnRoles, rows: RowGrouping) -> RowGrouping:
    """Make one sample of the `rows` that have the same features. It is named after the first."""
    columns = feature_columns(table, roles.features, roles.nominal)
    codes = _row_codes(feature_matrix(columns, rows, table)[0])
    return RowGrouping.of(codes, [rows.ids[n] for n in np.unique(codes, return_index=True)[1]])


def first_copies(
    matrix: np.ndarray,
    table: Table,
    roles: ColumnRoles,
    grouping: RowGrouping,
    options: ReadOptions,
) -> np.ndarray:
    """Mark the rows to keep of a matrix that is sorted by sample.

    A sample whose rows differ is a bag, and each of its annotators must have all its instances.
    """

    def codes(names: Sequence[str | None]) -> list[np.ndarray]:
        return [table[name].factorized[0][grouping.order] for name in names if name]

    samples = grouping.sample_of_row[grouping.order]
    instances = joint_codes(samples, _row_codes(matrix))
    if instances.max() + 1 == len(grouping.ids):
        return np.isin(np.arange(len(matrix)), grouping.starts)
    instances = joint_codes(instances, *codes([roles.instance]))
    annotators = annotators_of(table[str(roles.annotator)])[0][grouping.order]
    n_annotators = n_distinct_per_code(annotators, samples)[samples]
    for row in np.flatnonzero(n_distinct_per_code(annotators, instances)[instances] < n_annotators)[
        :1
    ]:
        _refuse_differing_rows(table, roles, grouping.ids[samples[row]], options)
    # Instances of one bag may be equal. There are as many as every answer repeats.
    votes = [name for name, column in table.columns.items() if is_vote_column(column)]
    labels = roles.labels or [n for n in roles.carried if is_named(n, LABEL_WORD)]
    answers = joint_codes(instances, annotators, *codes([*labels, *votes]))
    n_copies = np.full(instances.max() + 1, len(matrix))
    np.minimum.at(n_copies, instances, np.bincount(answers)[answers])
    by_instance = RowGrouping.of(instances, [])
    rank = np.argsort(by_instance.order) - by_instance.starts[instances]
    return np.asarray(rank < n_copies[instances])


def _refuse_differing_rows(
    table: Table, roles: ColumnRoles, sample: str, options: ReadOptions
) -> None:
    key = table[roles.id] if roles.id else None
    alike = [name for name in roles.features if table[name].is_constant_within(key)]
    differing = [name for name in roles.features if name not in alike]
    problem = (
        f'{table.source}: the annotators of "{sample}" have rows with different features, in '
        f"{quoted(differing, 4)}. Repeat the whole sample for each annotator, or give the votes "
        "in a file of their own with --labels."
    )
    readings = [Reading("the other features alone", {"features": table.as_patterns(alike)})]
    raise ambiguity(problem, readings if len(alike) >= len(differing) else [], options)


def with_gaps_mended(data: LabeledData, medians: Any, options: ReadOptions) -> LabeledData:
    """Mend bags or vectors that hold NaN. Those on storage come with their features' `medians`."""
    if is_on_storage(data) and options.gaps == "drop":
        # A shard drops such rows as it is loaded, which leaves a vector without any.
        return data if kind_of(data).has_instances else data[bag_sizes(data) > 0]
    if not is_on_storage(data):
        values = np.concatenate(kind_of(data).matrices(data.X))
        is_gap, source = np.isnan(values), data.origin.source
        names = np.array(data.feature_names or range(1, data.n_features + 1), dtype=str)
        found = f"{counted(is_gap.sum(), 'gap')} in {quoted(names[is_gap.any(axis=0)])}"
        if options.gaps == "drop":
            n_rows = counted(is_gap.any(axis=1).sum(), "row")
            warn_of_data(f"{source}: {n_rows} left out, for {found}.")
            return without_gap_rows(data)
        log.info("%s: %s filled with the feature's median.", source, found)
        medians = medians_of(values)
    origin = replace(data.origin, with_gaps=None if options.samples_only else data.X)
    X = filled(_fill_values(medians, data.feature_names, options), data.X)
    return replace(data, X=Checked(X), origin=origin)


def without_gap_rows(data: LabeledData) -> LabeledData:
    """Keep the vectors that have no gap, or such instances of each bag."""
    masks = [~np.isnan(matrix).any(axis=1) for matrix in kind_of(data).matrices(data.X)]
    if not kind_of(data).has_instances:
        return data[masks[0]]

    def kept(per_bag: Any) -> Any:
        return per_bag and [np.asarray(a)[mask] for a, mask in zip(per_bag, masks, strict=True)]

    fields = {name: kept(getattr(data, name)) for name in ("instance_ids", "instance_labels")}
    origin = replace(data.origin, rows=kept(data.origin.rows))
    return replace(data, X=Checked(kept(data.X)), **fields, origin=origin)


def _fill_values(medians: np.ndarray, names: list[str] | None, options: ReadOptions) -> np.ndarray:
    """Give each feature's median in training, or else the one that it has in this file."""
    if not options.training_medians:
        return medians
    trained = options.training_medians()
    if not (names and options.expected_features):
        places = numbered_places(names or ()) or slice(None)
        return trained[places] if len(trained) == len(medians) else medians
    by_name = dict(zip(map(str.lower, options.expected_features), trained, strict=True))
    pairs = zip(names, medians, strict=True)
    return np.array([by_name.get(name.lower(), own) for name, own in pairs])
