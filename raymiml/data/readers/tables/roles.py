"""Give each column of a table its role, by the rules in docs/tables.md.

An option, a model's own names or the file's format come first. Then the rules find the samples, the
ids, the labels and the features. What they leave open is refused, with a command for each reading.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import listing, quoted
from raymiml.data.readers.ambiguity import Reading, ambiguity, silenced
from raymiml.data.readers.bag_rows import joint_codes
from raymiml.data.readers.file_kinds import (
    BAG_FILES,
    PICTURES,
    SAMPLE_FILES,
    FileType,
    file_kinds,
    kind_of_files,
)
from raymiml.data.readers.file_search import FEW_FOLDERS, MAX_FOLDERS, FileSearch
from raymiml.data.readers.options import ReadOptions, UnknownNameError
from raymiml.data.readers.split_columns import role_of
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.cells import Column
from raymiml.data.readers.tables.label_roles import (
    ColumnLayout,
    find_labels,
    follows_from_labels,
    is_category,
    is_metadata,
    names_in_table_order,
    vote_readings,
    with_vote_column,
)
from raymiml.data.readers.tables.table import Table

# In a shorter table, a feature's values may rise by chance, or count the rows in some order.
_MIN_COUNTED_ROWS, _MIN_SHUFFLED_ROWS = 8, 20
# More numbers than these are a vector of features, and not a few facts about a file or a text.
_MAX_FACTS = 8
_MIN_WORDS = 4


@dataclass
class ColumnRoles:
    """The names of a table's columns, by what each is used for.

    file_kind: what the files in `path` are. text: the column whose cells are the samples.
    nominal: those of the features that are one-hot encoded.
    carried: the columns that are kept with the samples, but not learned from.
    array: what the features are called within each file of `path`, if an option says so.
    split_columns: those that name people, sites or parts. They may have another role too.
    """

    id: str | None = None
    group: str | None = None
    instance: str | None = None
    path: str | None = None
    annotator: str | None = None
    labels: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    nominal: set[str] = field(default_factory=set)
    carried: list[str] = field(default_factory=list)
    file_kind: FileType = PICTURES
    text: str | None = None
    split_columns: list[str] = field(default_factory=list)
    array: str | None = None

    def key(self, table: Table) -> str | None:
        """Give the column that says which sample a row belongs to. A bag may have several files."""
        may_join = self.path and self.id and self.file_kind == BAG_FILES
        if may_join and not table[str(self.path)].is_constant_within(table[str(self.id)]):
            return self.id
        return self.path or self.id

    def free(self, table: Table) -> list[Column]:
        """List the table's columns that have no role yet."""
        used = {self.id, self.group, self.instance, self.path, self.text, self.annotator}
        used.update(self.labels, self.features)
        return [column for name, column in table.columns.items() if name not in used]


def find_roles(
    table: Table, options: ReadOptions, is_in_label_file: Callable[[Column], bool] = lambda _: False
) -> ColumnRoles:
    """Assign the roles that are given, and then the samples, the ids, the labels and the rest."""
    try:
        roles = _given_roles(table, options)
    except UnknownNameError as error:
        columns = [name for name in options.features or () if name != error.name]
        # One of the features may name an array within the files of bags.
        if len(columns) < len(options.features or ()) <= 2:
            with suppress(UnknownNameError):
                roles = _given_roles(table, own := replace(options, features=columns))
                with suppress(InputError), silenced():
                    _assign_samples(table, roles, own)
                if roles.path and roles.file_kind == BAG_FILES:
                    return replace(find_roles(table, own, is_in_label_file), array=error.name)
        raise
    if table.embedded:
        [roles.path] = table.known_as("path")
    elif not (roles.text or table.is_events or len(roles.features) > 1):
        _assign_samples(table, roles, options)
    if roles.path or roles.text:
        roles.features = []
    if options.id != usual.ROW_NUMBER:
        _assign_ids(table, roles, options, is_in_label_file)
    has_samples = bool(roles.path or roles.text or roles.features)
    if not (roles.labels or options.label_file or (options.samples_only and has_samples)):
        key = roles.key(table)
        roles.labels = find_labels(table, options, roles.free(table), key, has_samples)
    if roles.annotator:
        roles.labels = with_vote_column(table, roles.labels)
    if options.has_groups and not options.group:
        roles.group = next((c.name for c in _named(table, ("group",), roles.free(table))), None)
    others = {*roles.labels, roles.annotator, roles.path, roles.text}
    roles.split_columns = [n for n, c in table.columns.items() if n not in others and role_of(c)]
    if not has_samples:
        roles.features = _find_features(table, roles, options)
    roles.nominal |= {name for name in roles.features if _is_nominal(table[name])}
    roles.nominal -= {name for name in roles.nominal if table[name].number_lists}
    _refuse_names_as_features(table, roles, options)
    if roles.labels:
        question_leaks(table, roles, options, (table[n].factorized[0] for n in roles.labels))
    if options.samples_only:
        roles.group, roles.split_columns = None, []
    roles.carried = [column.name for column in roles.free(table)]
    roles.labels = [] if options.samples_only else roles.labels
    return roles


def _given_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Assign the columns that the keywords name, or the file's format, or a model's own names."""
    given_id = options.id or next(iter(table.known_as("id")), None)
    roles = ColumnRoles(labels=table.matching(options.labels or ()))
    if given_id:
        roles.id = table.find(given_id) if given_id == usual.ROW_NUMBER else table.require(given_id)
    roles.text = options.text and table.require(options.text)
    if options.group:
        roles.group = (table.find if options.label_file else table.require)(options.group)
    if options.annotator:
        is_optional = options.label_file or options.samples_only
        roles.annotator = (table.find if is_optional else table.require)(options.annotator)
        roles.labels = [name for name in roles.labels if name != roles.annotator]
    taken = {roles.id, roles.group or table.find("group"), roles.annotator, *roles.labels}
    roles.features = [name for name in table.matching(options.features or ()) if name not in taken]
    if not roles.labels and not options.label_file:
        roles.labels = list(filter(None, map(table.find, options.expected_labels)))
    plain = [table.find(name) for name in options.expected_features]
    stems = [
        found or table.find(name.partition("=")[0]) or table.find(name.rpartition("[")[0])
        for found, name in zip(plain, options.expected_features, strict=True)
    ]
    if stems and all(stems):
        roles.features = list(dict.fromkeys(filter(None, stems)))
        roles.nominal = set(roles.features).difference(plain)
    dimensions = (n for n in table.names if n.endswith("]") and n.rpartition("[")[2][:-1].isdigit())
    roles.features = roles.features or list(dimensions)
    return roles


def _assign_samples(table: Table, roles: ColumnRoles, options: ReadOptions) -> None:
    """Find the column of files or of texts, unless the samples are the table's own numbers."""
    free = roles.free(table)
    given = [table[name] for name in roles.features or table.known_as("path")]
    numbers = [] if given else _own_numbers(table, free, options)
    own = given or [*free, *([table[roles.id]] if roles.id else [])]
    if found := find_file_column(table, options, own, numbers):
        roles.path, roles.file_kind = found
    elif not given and (text := find_text_column(table, options, free, numbers)):
        roles.text = options.inferred["text"] = text


def _own_numbers(table: Table, free: list[Column], options: ReadOptions) -> list[Column]:
    """List the columns that the table could be learned from without any file."""
    plain = [c for c in free if not (is_metadata(table, c) or usual.is_usual_name(c.name))]
    numbers = [c for c in plain if c.is_measure and not (c.is_mostly_marks or role_of(c))]
    if options.labels or options.label_file or table.find(*usual.LABEL_NAMES):
        marks = [column for column in plain if column.is_marks]
        numbers += marks if len(usual.in_series([column.name for column in marks])) > 2 else []
    if not _form_a_vector(numbers) and table.cells.num_rows > 1:
        numbers = [column for column in numbers if len(column.distinct) > 1]
    if options.schema and not any(column.is_vectors for column in numbers):
        return numbers if 0 < options.schema.n_features <= len(plain) else []
    return numbers


def _assign_ids(
    table: Table, roles: ColumnRoles, options: ReadOptions, is_matched: Callable[[Column], bool]
) -> None:
    """Find what names each sample and, in a bag, each instance."""
    free = roles.free(table)
    if roles.path:
        roles.id = roles.id or table.find("id")
    elif roles.text:
        # A title is no id, so it takes an id's name or the label file's values.
        keys = _named(table, usual.ID_NAMES, free)
        keys += [c for c in free if usual.is_id_name(c.name) and c.is_unique]
        matched = (c for c in free if options.label_file and not c.is_nested and is_matched(c))
        roles.id = roles.id or next((c.name for own in (keys, matched) for c in own), None)
    else:
        is_votes = roles.annotator and (key := _find_voted_id(free))
        roles.id = roles.id or (key if is_votes else _find_id(table, options, free, is_matched))
        named = _named(table, usual.INSTANCE_NAMES, roles.free(table))
        bag = table[roles.id] if roles.id else None
        roles.instance = next((c.name for c in named if not _may_be_label(c, bag)), None)


def _named(table: Table, names: tuple[str, ...], free: list[Column]) -> list[Column]:
    return [table[name] for name in map(table.find, names) if name and table[name] in free]


def _find_id(
    table: Table, options: ReadOptions, free: list[Column], is_matched: Callable[[Column], bool]
) -> str | None:
    """Find the ids: by their name, by a label file's, or as values that differ in every row."""
    named = _named(table, usual.ID_NAMES, free)
    if unlike_labels := [c for c in named if c is free[0] or not c.is_marks]:
        return unlike_labels[0].name
    keys = [
        column
        for column in free
        if usual.is_id_name(column.name) or (column.is_text and not is_metadata(table, column))
        if not (column.is_blank or column.is_nested or column.is_fractional)
        if not column.is_mostly_marks or column.name == usual.ROW_NAMES
        if not usual.is_named(column.name, usual.LABEL_WORD)
    ]
    first = table[table.names[0]]
    labels = [c for c in free if c.is_marks or usual.is_named(c.name, usual.LABEL_WORD)]
    keys = [c for c in keys if c is first or not _is_no_bag(table, c, labels, options)]
    is_whole = first in free and first.is_numeric and not (first.is_fractional or first.is_marks)
    is_whole = is_whole and not usual.is_named(first.name, usual.INDEX, usual.TIMES)
    if is_whole and not keys and _counts_rows(first):
        # Some of these rows, in a later file, no longer show that they were counted.
        options.inferred["id"] = first.name
        return first.name
    may_be_ids = not table.has_header or (not (keys or role_of(first)) and _rises(first))
    if is_whole and may_be_ids and first not in keys:
        keys.insert(0, first)
    elif not keys or keys[0].is_unique:
        return next((column.name for column in keys), None)
    if matched := list(filter(is_matched, keys[:3])):
        return max(matched, key=lambda column: len(column.distinct)).name
    if options.schema and not options.schema.sample_kind.has_instances:
        return keys[0].name if keys[0].is_unique else None
    readings = vote_readings(table, keys[0].name, [c.name for c in labels], options)
    readings += [Reading(f'a sample per value of "{c.name}"', {"id": c.name}) for c in keys[:3]]
    readings.append(Reading("a sample per row", {"id": usual.ROW_NUMBER}))
    if keys[-1] is free[-1] and not (labels or options.labels or options.label_file):
        readings.append(Reading(f'the labels in "{keys[-1].name}"', {"labels": [keys[-1].name]}))
    problem = f'the rows could be instances of the bags named in "{keys[0].name}", or each a sample'
    if keys[0].is_unique:
        problem = f'"{keys[0].name}" could name the samples, or be a feature'
    raise ambiguity(f"{table.source}: {problem}.", readings, options)


def _is_no_bag(table: Table, column: Column, labels: list[Column], options: ReadOptions) -> bool:
    """Tell whether a column has a few words, whose rows agree on no label and are no votes."""
    if options.label_file or usual.is_id_name(column.name) or not is_category(table, column, None):
        return False
    labels = [*labels, *(table[name] for name in table.matching(options.labels or ()))]
    if not labels or any(c.is_constant_within(column) for c in labels if len(c.distinct) > 1):
        return False
    return not vote_readings(table, column.name, [c.name for c in labels], options)


def _find_voted_id(free: list[Column]) -> str | None:
    """Find the ids among rows of votes: a column that repeats, and with it the features."""
    measures = [column for column in free if column.is_fractional][:3]
    keys = [
        column
        for column in free
        if not (column.is_unique or column.is_nested or column.is_marks or column.is_fractional)
        if column.is_text or usual.is_named(column.name, usual.VOTED_IDS)
        if not usual.is_named(column.name, usual.LABEL_WORD, usual.GROUPS, usual.TIMES)
    ]
    named = (c for name in usual.ID_NAMES for c in keys if usual.normalize_name(c.name) == name)
    fitting = (key for key in keys if measures and all(c.is_constant_within(key) for c in measures))
    return next((key.name for own in (named, fitting) for key in own), None)


def _find_features(table: Table, roles: ColumnRoles, options: ReadOptions) -> list[str]:
    """Take the numbers and the categories that have no other role."""
    key, labels = table[roles.id] if roles.id else None, set(roles.labels)
    passed_over = set(roles.split_columns if options.infers_group else ())
    free = [column for column in roles.free(table) if column.name not in passed_over]
    with_labels = labels.union(column.name for column in free)
    layout = ColumnLayout(table, [c for n, c in table.columns.items() if n in with_labels], key)
    unread = layout.unread_labels(labels)
    numbers = [
        column
        for column in free
        if (column.is_measure or column.is_boolean) and column not in unread
        if not (is_metadata(table, column) or _is_index(table, column, key))
    ]
    words = [c for c in free if not options.schema and is_category(table, c, key)]
    if not numbers and (len(words) < 2 or not table.has_header):
        raise InputError(
            f"{table.source}: none of the columns {quoted(table.names)} is left for features, "
            "or names pictures, recordings or files of features in or below the file's folder. Say "
            "where they are with --root, or name a column of texts with --text."
        )

    names = partial(names_in_table_order, table)
    vectors = [column for column in numbers if column.is_vectors]
    plain = [column for column in numbers if not column.is_vectors]
    if vectors and plain and not options.schema:
        choices = [names(numbers, words), names(vectors), names(plain, words)]
        raise _which_features(table, options, names(vectors), choices)
    doubtful = _doubtful_times(table, free, numbers, key)
    if len(numbers) > 1 and table.cells.num_rows >= _MIN_COUNTED_ROWS:
        leading = [c for c in numbers[:1] if not c.is_fractional and _rises(c) and c.is_unique]
        doubtful += list(filter(_counts_rows, numbers)) or ([] if options.id else leading)
    if doubtful and not options.schema:
        sure = [column for column in numbers if column not in doubtful]
        choices = [names(sure, words), names(sure, words, doubtful)]
        raise _which_features(table, options, names(doubtful), choices)
    return names(numbers, words)


def _doubtful_times(
    table: Table, free: list[Column], numbers: list[Column], key: Column | None
) -> list[Column]:
    """List the columns such as "time" that may be a measure as well as a sample's place in time.

    A start with an end is a place. So is a time before or after the features of a bag.
    """
    times = [c for c in free if usual.is_named(c.name, usual.TIMES) and c.name not in table.known]
    spans = [[c for c in times if usual.is_named(c.name, own)] for own in usual.SPAN]
    times = [c for c in times if c.is_numeric and not c.is_marks]
    times = [c for c in times if not (all(spans) and any(c in own for own in spans))]
    if times and numbers and key and not key.is_unique:
        inner = free[free.index(numbers[0]) : free.index(numbers[-1])]
        return [column for column in times if column in inner]
    return times


def question_leaks(
    table: Table, roles: ColumnRoles, options: ReadOptions, labels: Iterable[np.ndarray]
) -> None:
    """Refuse to learn unasked from words that follow from the labels, as a class's name does.

    labels: for each label column, a code for each row's cell.
    """
    if options.features or options.schema or not roles.nominal:
        return
    label_sets = joint_codes(*labels)
    samples = table[roles.id].factorized[0] if roles.id else np.arange(len(label_sets))
    words = [table[name] for name in roles.features if name in roles.nominal]
    if leaks := [c.name for c in words if follows_from_labels(c, label_sets, samples)]:
        choices = [[name for name in roles.features if name not in leaks], roles.features]
        raise _which_features(table, options, leaks, choices, "only restate the labels")


def _which_features(
    table: Table,
    options: ReadOptions,
    doubtful: list[str],
    choices: list[list[str]],
    otherwise: str = "only describe the sample",
) -> InputError:
    patterns = [table.as_patterns(names) for names in choices if names]
    readings = [Reading(f"the features {quoted(own, 6)}", {"features": own}) for own in patterns]
    problem = f"{quoted(doubtful)} could be a feature, or {otherwise}."
    return ambiguity(f"{table.source}: {problem}", readings, options)


def _is_index(table: Table, column: Column, key: Column | None) -> bool:
    """Tell whether a column numbers the rows, and either stands first or is called an index."""
    if usual.is_named(column.name, usual.INDEX) and not column.is_fractional:
        return column.is_unique or bool(key and not key.is_unique and column.is_unique_within(key))
    return column.name == table.cells.field(0).name and _counts_rows(column)


def _counts_rows(column: Column) -> bool:
    """Tell whether a column is a running number, which in a long table may be shuffled."""
    numbers, n_rows = column.numbers, len(column.cells)
    if numbers is None or n_rows < 3 or column.is_fractional or not np.ptp(numbers) < n_rows:
        return False
    if len(np.unique(numbers)) < len(numbers) or not column.is_unique:
        return False
    return n_rows > _MIN_SHUFFLED_ROWS or _rises(column)


def _rises(column: Column) -> bool:
    numbers = column.numbers
    return bool(numbers is not None and (np.diff(numbers) >= 0).all() and len(column.distinct) > 2)


def _may_be_label(column: Column, key: Column | None) -> bool:
    return column.is_marks and len(column.distinct) > 1 and column.is_constant_within(key)


def _is_nominal(column: Column) -> bool:
    return not (column.is_numeric or column.is_boolean or column.is_blank)


def _refuse_names_as_features(table: Table, roles: ColumnRoles, options: ReadOptions) -> None:
    """Refuse to one-hot encode a column that only names the samples, as lost pictures do."""
    if options.schema or len(roles.features) != 1 or not roles.nominal:
        return
    column = table[roles.features[0]]
    if not column.is_nested and len(column.distinct) > max(3, 0.9 * len(column.cells)):
        raise InputError(
            f'{table.source}: "{column.name}" holds another text in each row, such as '
            f'"{column.sample[0]:.60}", so nothing can be learned from it as a feature. If it '
            "names pictures, they were not found: say where they are with --root."
        )


def find_file_column(
    table: Table, options: ReadOptions, columns: list[Column], numbers: list[Column]
) -> tuple[str, FileType] | None:
    """Find the one of `columns` that names each sample's file, and the kind of those files.

    numbers: the columns that could be learned from instead.
    """
    numbers = [] if options.root else numbers
    max_folders = FEW_FOLDERS if numbers else MAX_FOLDERS
    search = FileSearch(table.folder, options, max_folders, lookups=table.lookups)
    kinds = file_kinds(options.schema)
    columns = [c for c in columns if not (c.is_nested or c.is_mostly_marks or c.is_fractional)]
    found = with_endings = _by_endings(columns, kinds, search)
    if not found and kinds and not _form_a_vector(numbers):
        found = _by_search(table, options, columns, numbers, search)
    if len(found) > 1:
        readings = [_as_files(column, kind) for column, kind in found.items()]
        plural = " or ".join(dict.fromkeys(kind.plural for kind in found.values()))
        raise ambiguity(f"{table.source}: several columns name {plural}.", readings, options)
    if not found:
        return None
    [(column, kind)] = found.items()
    if with_endings and not options.schema and _names_slides(column, kind, search):
        kind = BAG_FILES
    if options.header is None and table.has_header and search.share_found([column.name], kind):
        problem = (
            f'{table.source}: "{column.name}" in the first row names one of the {kind.plural}.'
        )
        readings = [Reading("data", {"header": False}), Reading("a header", {"header": True})]
        raise ambiguity(problem, readings, options)
    if not (numbers := [other for other in numbers if other is not column]):
        return column.name, kind
    are_there = search.share_found(column.sample, kind) > 0
    are_instances = kind.has_instances and not (column.is_unique or options.annotator)
    is_id = column.name == options.id and any(other.is_fractional for other in numbers)
    if are_instances or is_id or options.schema or (_form_a_vector(numbers) and not are_there):
        return None
    if with_endings and are_there and _are_few_and_whole(numbers):
        return column.name, kind
    raise _or_numbers(table, options, _as_files(column, kind), numbers, options.id or column.name)


def _by_endings(
    columns: list[Column], kinds: list[FileType], search: FileSearch
) -> dict[Column, FileType]:
    """Find the columns whose cells end as files do. Of several, those whose files are there."""
    found = {
        column: kind
        for column in columns
        if column.is_text
        for kind in kinds[::-1]
        if 2 * sum(map(kind.has_name, column.sample)) >= max(1, sum(map(bool, column.sample)))
    }
    if len(found) < 2:
        return found
    paths = {column: kind for column, kind in found.items() if column.name.lower() == "path"}
    return paths or {c: k for c, k in found.items() if search.share_found(c.sample, k)} or found


def _names_slides(column: Column, kind: FileType, search: FileSearch) -> bool:
    """Tell whether files such as "a.tif" are not there, but their features such as "a.h5" are."""
    is_lost = not search.share_found(column.sample, kind)
    return is_lost and search.share_found(column.sample, BAG_FILES) > 0


def _by_search(
    table: Table,
    options: ReadOptions,
    columns: list[Column],
    numbers: list[Column],
    search: FileSearch,
) -> dict[Column, FileType]:
    """Find the columns of ids that are the names of files without their endings."""
    keys = [c for c in columns if len(columns) == 1 or _may_be_ids(table, c)]
    keys = [c for c in keys if c.is_unique or not numbers]
    has_other_samples = bool(numbers) or any(map(is_prose, columns))
    # A table that is named as a sample may hold its labels, so it counts only without other files.
    for sought in file_kinds(options.schema) if options.schema else (SAMPLE_FILES, BAG_FILES):
        shares = {column: search.share_found(column.sample, sought) for column in keys}
        found = [column for column in keys if shares[column] > 0.5]
        if sought is SAMPLE_FILES and not has_other_samples:
            found = found or [column for column in keys if shares[column]]
        if found:
            files = {
                c: search.resolve(c.sample, table.source, sought, is_quiet=True) for c in found
            }
            return {column: kind_of_files(own) for column, own in files.items()}
    for key in keys if _are_few_and_whole(numbers) else ():
        if parts := search.files_with_suffix(key.sample):
            raise _several_files(table, options, key, parts, numbers)
    paths = [c for c in columns if "path" in (c.name.lower(), table.known.get(c.name))]
    kind = file_kinds(options.schema)[0] if options.schema else PICTURES
    return dict.fromkeys(paths, kind) if _are_few_and_whole(numbers) else {}


def _may_be_ids(table: Table, column: Column) -> bool:
    if usual.is_named(column.name, usual.LABEL_WORD) or is_prose(column):
        return False
    is_first = column.name == table.names[0]
    return is_first or usual.is_id_name(column.name) or (column.is_text and column.is_unique)


def find_text_column(
    table: Table, options: ReadOptions, columns: list[Column], numbers: list[Column]
) -> str | None:
    """Find the one of `columns` whose cells are the samples, as `find_file_column` does files."""
    if _form_a_vector(numbers) or (options.schema and numbers):
        return None
    columns = [c for c in columns if not (numbers and usual.is_named(c.name, usual.NOTES))]
    texts = [column for column in columns if is_prose(column)]
    readings = [Reading(f'the texts in "{c.name}"', {"text": c.name}) for c in texts]
    if len(texts) > 1:
        raise ambiguity(f"{table.source}: several columns hold texts.", readings, options)
    if texts and numbers:
        raise _or_numbers(table, options, readings[0], numbers, options.id)
    return texts[0].name if texts else None


def is_prose(column: Column) -> bool:
    """Tell whether a column is called "text", or holds sentences of which over a fifth differ."""
    if not column.is_text or column.is_nested or usual.is_named(column.name, usual.LABEL_WORD):
        return False
    if usual.normalize_name(column.name) == "text":
        return True
    is_long = median(len(cell.split(None, _MIN_WORDS)) for cell in column.sample) >= _MIN_WORDS
    return is_long and 5 * len(set(column.sample)) > len(column.sample) and not column.is_lists


def _form_a_vector(numbers: list[Column]) -> bool:
    """Tell a vector of features from a few facts: many columns, a series, or a cell of many."""
    names = [column.name for column in numbers]
    is_long = len(numbers) > _MAX_FACTS or len(usual.in_series(names)) > 2
    return is_long or any(column.is_vectors for column in numbers)


def _are_few_and_whole(numbers: list[Column]) -> bool:
    return not (_form_a_vector(numbers) or any(column.is_fractional for column in numbers))


def _as_files(column: Column, kind: FileType) -> Reading:
    return Reading(f'the {kind.plural} in "{column.name}"', {"features": [column.name]})


def _as_numbers(table: Table, numbers: list[Column], id: str | None) -> Reading:
    names = table.as_patterns(column.name for column in numbers)
    keywords = {"features": names} | ({"id": id} if id else {})
    return Reading(f"the numbers in {quoted(names, 3)}", keywords)


def _or_numbers(
    table: Table, options: ReadOptions, first: Reading, numbers: list[Column], id: str | None
) -> InputError:
    second = _as_numbers(table, numbers, id)
    problem = f"the samples could be {first.description}, or {second.description}."
    return ambiguity(f"{table.source}: {problem}", [first, second], options)


def _several_files(
    table: Table, options: ReadOptions, key: Column, files: list[str], numbers: list[Column]
) -> InputError:
    problem = (
        f'{table.source}: the names in "{key.name}" are only the start of files\' names '
        f"({listing(files, 4)}). A sample is one file, so list it by its whole name. If it has a "
        "picture per channel, join those into one picture."
    )
    return ambiguity(problem, [_as_numbers(table, numbers, key.name)] if numbers else [], options)
