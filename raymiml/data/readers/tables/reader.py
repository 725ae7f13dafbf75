"""Build a data set from a `Table`: its ids, groups, split columns, labels and samples.

Every format comes through here. One that has decoded its samples says what its columns are for,
and the columns of any other table get their roles from `find_roles`.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from raymiml.core.errors import GapError, InputError, counted, quoted, warn_of_data
from raymiml.data.align import numbered_places
from raymiml.data.dataset import Checked, LabeledData, Origin, bag_sizes, is_on_storage, kind_of
from raymiml.data.gaps import filled, medians_of
from raymiml.data.kinds.texts import Text, read_each_text
from raymiml.data.label_lists import LabelMatrix
from raymiml.data.passes import StoredSamples, sample_checksums, stacked
from raymiml.data.readers.bag_list import load_bags
from raymiml.data.readers.bag_rows import RowGrouping, factorize, joint_codes, n_distinct_per_code
from raymiml.data.readers.file_search import BAG_FILES, TEXT_FILES, FileSearch
from raymiml.data.readers.labels.label_cells import is_vote_column, name_columns
from raymiml.data.readers.labels.label_file import (
    FileLabels,
    read_keyed_labels,
    read_label_file,
    take_labels,
)
from raymiml.data.readers.labels.label_rows import counted_rows, read_labels
from raymiml.data.readers.options import Reading, ReadOptions, ambiguity, with_commands
from raymiml.data.readers.split_columns import read_split_columns
from raymiml.data.readers.tables.cells import as_text, names_of
from raymiml.data.readers.tables.feature_cells import feature_columns, feature_matrix, not_a_number
from raymiml.data.readers.tables.label_roles import annotators_of, with_confidence
from raymiml.data.readers.tables.roles import ColumnRoles, find_roles, question_leaks
from raymiml.data.readers.tables.table import Samples, Table
from raymiml.data.readers.tables.usual_names import BAG_NAMES, LABEL_WORD, ROW_NUMBER, is_named

log = logging.getLogger(__name__)

_TOTALS = ("total", "totals", "grand total", "sum")
_KEYS = ("id", "group")
_LISTED_ROLES = (*_KEYS, "instance", "path", "text", "annotator", "features", "labels", "carried")


def read_table(table: Table, options: ReadOptions, roles: ColumnRoles | None = None) -> LabeledData:
    """Build a data set. `roles` are those that an earlier piece of the same file was given."""
    if table.label_file or table.labels or (table.samples and table.known_as("labels")):
        # A format that gives labels has already used the keyword's file, or refused it.
        options = replace(options, label_file=table.label_file)
    if not (roles or table.samples):
        if not (options.annotator or options.samples_only or options.label_file):
            table = table.take(counted_rows(table, options))
        table, options = with_confidence(table, options, "labels")
    return Builder(table, roles or find_roles(table, options), options).build()


class Builder:
    """Reads the labels and the samples of a table whose columns have their roles."""

    def __init__(self, table: Table, roles: ColumnRoles, options: ReadOptions) -> None:
        self.table, self.roles, self.options = table, roles, options
        self.grouping = grouping = _group_rows(table, roles, options)
        last_row = len(grouping.order) - 1
        if not table.samples or (table.samples.by_id and roles.id):
            _refuse_totals(grouping.ids[grouping.sample_of_row[-1]], lambda: table.place(last_row))

    def build(self) -> LabeledData:
        table, roles, options = self.table, self.roles, self.options
        from_file = self.read_second_file()
        labels = from_file.labels if from_file else self._read_own_labels()
        samples = self._read_samples()
        if roles.group:
            codes, groups = table.factorize_nonempty(roles.group)
            codes = self.grouping.per_sample(codes[:, None], [roles.group], table.place)[:, 0]
            samples = replace(samples, groups=[groups[code] for code in codes.tolist()])
        if samples.is_blank is not None and samples.is_blank.any():
            self._require_no_labels(samples.is_blank, labels)
        if from_file and from_file.extra_ids:
            samples, from_file = self._settle_extra_ids(samples, from_file)
        samples = self._with_origin(samples, has_labels=bool(labels))
        if from_file:
            samples = from_file.with_columns(samples, None if roles.group else options.group)
            labels = from_file.labels
        if samples.are_bag_files:
            samples = load_bags(samples, labels.names if labels else (), roles.array, options)
        elif options.samples_only and _are_text_files(samples.X):
            texts, problems = read_each_text(samples.X)
            samples = replace(samples, X=texts).with_origin(problems=problems)
        has_labels = labels and (labels.names or (labels.is_open and not from_file))
        data = samples.as_data(labels if has_labels else None, options.accepts_gaps)
        return _mend_gaps(data, samples.medians, options) if samples.is_finite is False else data

    def _with_origin(self, samples: Samples, has_labels: bool) -> Samples:
        """Record the split's columns, and all columns by their roles, as `inspect` shows them."""
        table, roles = self.table, self.roles
        listed = {role: getattr(roles, role) for role in _LISTED_ROLES}
        if table.samples and table.known:
            listed |= {r: table.known_as(r) for r in table.known.values() if r not in _KEYS}
            used = roles.id, roles.group, roles.annotator, *roles.labels, *table.known
            listed["unused"] = table.known_as("unused") + names_of(table.apart_from(*used))
        if table.has_counter:
            listed["unused"] = ["the nameless row counter"]
        if not (has_labels or table.samples or self.options.samples_only):
            words = [name for name in roles.features if name in roles.nominal]
            names = [name for name in words + roles.carried if not table[name].is_fractional]
            readings = [Reading(f'the labels in "{n}"', {"labels": [n]}) for n in names[:4]]
            samples = samples.with_origin(labels_hint=with_commands("", readings, self.options))
        own = [table[name] for name in roles.split_columns]
        split = read_split_columns(own, self.grouping.sample_of_row, len(samples.ids))
        columns = {role: names for role, names in listed.items() if names}
        return samples.with_origin(source=table.source, columns=columns, split_columns=split)

    def _read_own_labels(self) -> LabelMatrix | None:
        """Read a row of labels per sample: those that the format has decoded, or from cells."""
        table, roles, options = self.table, self.roles, self.options
        if options.samples_only:
            return None
        if roles.labels or table.labels:
            options = replace(options, annotator=roles.annotator)
            joins = bool(roles.path) or table.is_events
            return read_labels(table, roles.labels, self.grouping, options, roles.key(table), joins)
        if not (table.samples and roles.annotator):
            return None
        keyed = replace(options, label_columns=options.labels)
        _, labels, roles.labels = read_keyed_labels(table, table.require(roles.id or "id"), keyed)
        return labels

    def read_second_file(self) -> FileLabels | None:
        """Read the label file, if any. Columns that it has as labels are no features here."""
        table, roles, options = self.table, self.roles, self.options
        if not options.label_file or options.samples_only:
            return None
        if not (key := roles.id or roles.path or (table.samples and table.samples.ids and "id")):
            keys = [c.name for c in table.columns.values() if not (c.is_fractional or c.is_marks)]
            readings = [Reading(f'the ids in "{name}"', {"id": name}) for name in keys[:4]]
            problem = f"no column is known to hold the ids that {options.label_file} has."
            raise ambiguity(f"{table.source}: {problem}", readings, options)
        key = roles.key(table) if roles.path and str(options.label_file) == table.source else key
        found = read_label_file(options, key, self.grouping.ids, table.source)
        if table.has_header and not options.features:
            copies = set(map(table.find, [*found.labels.names, *found.columns["labels"]]))
            if features := [name for name in roles.features if name not in copies]:
                roles.carried += [name for name in roles.features if name in copies]
                roles.features = features
        if found.labels.names:
            marks = (np.nan_to_num(own, nan=2).astype(np.int8) for own in found.labels.Y.T)
            question_leaks(table, roles, options, (y[self.grouping.sample_of_row] for y in marks))
        return found

    def _read_samples(self) -> Samples:
        """Give a sample and an id for each group of rows."""
        table, roles, grouping = self.table, self.roles, self.grouping
        if roles.text:
            # Rows with one id are a text's paragraphs, or ballots that repeat it.
            cells = table.cells[roles.text].to_pylist()
            texts = [cell if isinstance(cell, str) else as_text(cell) for cell in cells]
            parts = ([texts[row] for row in rows] for rows in grouping.split(grouping.order))
            X = [Text("\n\n".join(dict.fromkeys(own) if roles.annotator else own)) for own in parts]
            return Samples(X, ids=grouping.ids)
        if table.samples:
            return replace(self._join_rows(table.samples), ids=grouping.ids)
        return self._find_files(roles.path) if roles.path else self.read_features()

    def _find_files(self, column: str) -> Samples:
        table, roles, grouping = self.table, self.roles, self.grouping
        ids, (codes, names) = table.texts(roles.id or column), table.factorize_nonempty(column)
        search = FileSearch(table.folder, self.options, table.has_foreign_paths, table.lookups)
        paths = [table.embedded[name] for name in names if table.embedded]
        paths = paths or search.resolve(names, table.source, roles.file_kind)
        X: list[Any] = [paths[code] for code in codes[grouping.first_rows].tolist()]
        if roles.key(table) != column:
            own = grouping.split(codes[grouping.order])
            X = [list(dict.fromkeys(paths[code] for code in files)) for files in own]
        ids = [ids[row] for row in grouping.first_rows.tolist()]
        origin = Origin(were_files_searched=search.has_searched)
        return Samples(X, ids=ids, origin=origin, are_bag_files=roles.file_kind == BAG_FILES)

    def _join_rows(self, ready: Samples) -> Samples:
        """Make one sample of the decoded rows with one id: their bag, or the one they repeat."""
        grouping = self.grouping
        if len(grouping.ids) == len(ready.X) or isinstance(ready.X, StoredSamples):
            return ready
        if ready.by_id:
            numbers = grouping.order + 1 if ready.instance_ids is None else ready.instance_ids
            X = grouping.split(ready.X[grouping.order])
            return replace(ready, X=X, instance_ids=grouping.split(numbers))
        keys = ready.X if isinstance(ready.X[0], str) else sample_checksums(ready.X).tolist()
        hint = "Repeat the whole sample on the row of each vote."
        grouping.per_sample(factorize(keys)[0][:, None], ["the features"], self.table.place, hint)
        return ready.take(grouping.first_rows)

    def read_features(self) -> Samples:
        """Read bags or vectors from columns. A bag whose one row has no features is empty."""
        table, roles, grouping, options = self.table, self.roles, self.grouping, self.options
        columns = feature_columns(table, roles.features, roles.nominal, options.expected_features)
        (matrix, has_gaps), names = feature_matrix(columns, grouping, table), columns.column_names
        if roles.annotator:
            is_kept = self._first_copies(matrix)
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
            is_word = np.array([name.startswith(stems) for name in names])
            matrix[:, is_word] = np.nan_to_num(matrix[:, is_word])
        has_gaps = has_gaps and len(gaps := np.argwhere(np.isnan(matrix))) > 0
        if has_gaps and not options.accepts_gaps:
            row, column = gaps[grouping.order[gaps[:, 0]].argmin()]
            raise GapError(not_a_number(table, names[column], int(grouping.order[row])))
        rows = instance_ids = grouping.split(grouping.order + 1)
        if roles.instance:
            instance_ids = grouping.split(table[roles.instance].map(str, object)[grouping.order])
        elif table.n_before:
            instance_ids = grouping.split(grouping.order + 1 + table.n_before)
        carried = table.cells.select(roles.carried) if roles.carried else None
        return Samples(
            grouping.split(matrix) if is_bags else matrix,
            None if table.has_generated_names else names,
            grouping.ids,
            instance_ids=instance_ids,
            origin=Origin(table.source, {}, frozenset(roles.nominal), carried, rows=rows),
            is_finite=not has_gaps,
            is_blank=is_blank,
        )

    def _first_copies(self, matrix: np.ndarray) -> np.ndarray:
        """Mark one copy of the features that the row of each vote repeats, in a sorted matrix.

        A sample whose rows differ is a bag, and each of its annotators must have all its instances.
        """
        table, roles, grouping = self.table, self.roles, self.grouping

        def codes(*names: str | None) -> list[np.ndarray]:
            return [table[name].codes[grouping.order] for name in names if name]

        samples = grouping.sample_of_row[grouping.order]
        instances = joint_codes(samples, _row_codes(matrix))
        if instances.max() + 1 == len(grouping.ids):
            return np.isin(np.arange(len(matrix)), grouping.starts)
        instances = joint_codes(instances, *codes(roles.instance))
        annotators = annotators_of(table[str(roles.annotator)])[0][grouping.order]
        n_annotators = n_distinct_per_code(annotators, samples)[samples]
        if (lacks := n_distinct_per_code(annotators, instances)[instances] < n_annotators).any():
            alike = [n for n in roles.features if table[n].is_constant_within(table.get(roles.id))]
            differing = [name for name in roles.features if name not in alike]
            problem = (
                f'{table.source}: the annotators of "{grouping.ids[samples[lacks][0]]}" have rows '
                f"with different features, in {quoted(differing, 4)}. Repeat the whole sample for "
                "each annotator, or give the votes in a file of their own with --labels."
            )
            readings = [Reading("the other features alone", {"features": table.as_patterns(alike)})]
            raise ambiguity(problem, readings if len(alike) >= len(differing) else [], self.options)
        # Instances of one bag may be equal. There are as many as every answer repeats.
        votes = names_of(filter(is_vote_column, table.columns.values()))
        labels = roles.labels or [n for n in roles.carried if is_named(n, LABEL_WORD)]
        answers = joint_codes(instances, annotators, *codes(*labels, *votes))
        n_copies = np.full(instances.max() + 1, len(matrix))
        np.minimum.at(n_copies, instances, np.bincount(answers)[answers])
        by_instance = RowGrouping.of(instances, [])
        rank = np.argsort(by_instance.order) - by_instance.starts[instances]
        return np.asarray(rank < n_copies[instances])

    def _is_labelled(self, labels: LabelMatrix) -> np.ndarray:
        """Mark the samples that have a label, other than a word for none."""
        kept = [n for n, name in enumerate(labels.names) if not self.options.means_none(name)]
        return np.asarray((labels.Y[:, kept] == 1).any(axis=1))

    def _require_no_labels(self, is_blank: np.ndarray, labels: LabelMatrix | None) -> None:
        """Refuse a sample whose one row is blank, if it has labels."""
        if labels and (is_wrong := is_blank & self._is_labelled(labels)[: len(is_blank)]).any():
            place = self.table.place(int(self.grouping.first_rows[is_wrong.argmax()]))
            raise InputError(
                f'{place}: "{self.grouping.ids[is_wrong.argmax()]}" has labels but no features. '
                "Check its id, fill them in, or remove the sample."
            )
        n_empty = counted(is_blank.sum(), "sample")
        log.info("%s: %s with a blank row became empty bags.", self.table.source, n_empty)

    def _settle_extra_ids(self, samples: Samples, found: FileLabels) -> tuple[Samples, FileLabels]:
        """Append the ids that only the label file has as empty bags. They must have no labels."""
        ids, source, file = found.extra_ids, self.table.source, self.options.label_file
        _refuse_totals(ids[-1], lambda: file)
        is_lost = self._is_labelled(found.labels)[-len(ids) :] | (not samples.holds_bags)
        if not (lost := list(compress(ids, is_lost))):
            note = "%s: %s with no row and no label became empty bags: %s."
            log.info(note, source, counted(len(ids), "id"), quoted(ids, 5))
            return samples.with_empty_bags(ids), found
        if not self.options.annotator:
            raise InputError(
                f"{source}: there is no row for {quoted(lost, 5)}, which {file} has. Check the "
                "ids, or remove the labels of samples that are not there."
            )
        note = "%s: the votes on %s that %s lacks serve only to rate the annotators: %s."
        log.info(note, file, counted(len(ids), "sample"), source, quoted(ids, 3))
        labels = take_labels(found.labels, list(range(len(found.ids))), np.nan)
        return samples, found._replace(labels=labels, extra_ids=[])


def _group_rows(table: Table, roles: ColumnRoles, options: ReadOptions) -> RowGrouping:
    """Group the rows by sample. A picture's rows of marks stay apart, and those of names do not."""
    ready, key = table.samples, roles.key(table)
    rows = np.arange(len(ready.X) if ready else table.cells.num_rows)
    if ready and not (ready.by_id and roles.id):
        ids = table.texts(roles.id) if roles.id else ready.ids or table.row_numbers(len(rows))
        return RowGrouping.of(*factorize(ids) if roles.annotator else (rows, ids))
    joins = roles.annotator or (options.label_file and str(options.label_file) == table.source)
    if roles.path and key == roles.path and not (joins or name_columns(table, roles.labels)):
        return RowGrouping.of(rows, table.texts(roles.id or roles.path))
    if key:
        return RowGrouping.of(*table.factorize_nonempty(key))
    if roles.text and roles.annotator:
        codes, texts = table[roles.text].factorized
        return RowGrouping.of(codes, table.row_numbers(len(texts)))
    apart = RowGrouping.of(rows, table.row_numbers(len(rows)))
    if not roles.annotator or options.id == ROW_NUMBER:
        return apart
    # Votes on the same features are on one sample, which is named after the first.
    columns = feature_columns(table, roles.features, roles.nominal)
    codes = _row_codes(feature_matrix(columns, apart, table)[0])
    return RowGrouping.of(codes, [apart.ids[n] for n in np.unique(codes, return_index=True)[1]])


def _row_codes(matrix: np.ndarray) -> np.ndarray:
    """Number the distinct rows in order of appearance."""
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(row.tobytes(), len(seen)) for row in matrix])


def _refuse_totals(last_id: str, place: Callable[[], object]) -> None:
    """Refuse a last row that is called a total. Finding its `place` may read the file again."""
    if last_id.lower().rstrip(":") in _TOTALS:
        mend = "Remove it, or give that sample another name."
        raise InputError(f'{place()}: "{last_id}" looks like a row of totals. {mend}')


def _are_text_files(X: Any) -> bool:
    return isinstance(X, list) and all(type(x) is str and TEXT_FILES.has_name(x) for x in X)


def _mend_gaps(data: LabeledData, medians: Any, options: ReadOptions) -> LabeledData:
    """Mend bags or vectors that hold NaN. Those on storage come with their features' `medians`."""
    if is_on_storage(data) and options.gaps == "drop":
        # A shard drops such rows as it is loaded, which leaves a vector without any.
        return data if kind_of(data).has_instances else data[bag_sizes(data) > 0]
    if not is_on_storage(data):
        values = stacked(data.X)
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
