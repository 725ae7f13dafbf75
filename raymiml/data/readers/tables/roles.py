"""Give each column of a table its role, by the rules in docs/tables.md.

An option, a model's own names or the file's format come first. Then the rules find the samples, the
ids, the labels and the features. What they leave open is refused, with a command for each reading.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from statistics import median

import numpy as np

from raymiml.core.errors import InputError, listing, quoted
from raymiml.data.readers.bag_rows import joint_codes, n_distinct_per_code
from raymiml.data.readers.file_search import (
    BAG_FILES,
    PICTURES,
    SAMPLE_FILES,
    FileSearch,
    FileType,
    file_kinds,
    kind_of_files,
)
from raymiml.data.readers.labels.label_file import is_in_label_file
from raymiml.data.readers.options import (
    Reading,
    ReadOptions,
    UnknownNameError,
    ambiguity,
    silenced,
    which_samples,
)
from raymiml.data.readers.split_columns import role_of
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.cells import Column, names_of
from raymiml.data.readers.tables.label_roles import (
    ColumnLayout,
    find_labels,
    is_category,
    is_metadata,
    may_be_label,
    vote_readings,
    with_vote_column,
)
from raymiml.data.readers.tables.table import Table

# In a shorter table, a feature's values may rise by chance, or count the rows in some order.
_MIN_COUNTED_ROWS, _MIN_SHUFFLED_ROWS = 8, 20
# More numbers than these are a vector of features, and not a few facts about a file or a text.
_MAX_FACTS = 8
_MIN_WORDS = 4
# Fewer samples with the same labels may have the same word by chance.
_MIN_REPEATS = 4
# Columns that list files, each with the kind of those.
_Listed = list[tuple[Column, FileType]]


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

    @property
    def has_only_features(self) -> bool:
        """Whether a row is just an instance or a vector, so that some can be read alone."""
        return not (self.path or self.text or self.annotator)

    def free(self, table: Table) -> list[Column]:
        """List the table's columns that have no role yet."""
        keys = self.id, self.group, self.instance, self.path, self.text, self.annotator
        return table.apart_from(*keys, *self.labels, *self.features)


def find_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Assign the roles that are given. Unless the format has decoded the samples, find the rest."""
    if table.samples:
        roles = _key_roles(table, options)
        roles.labels = [name for name in table.known_as("labels") if name in table.columns]
        roles.array = next((n for n in reversed(options.features or ()) if not table.find(n)), None)
        roles.split_columns = _split_columns(table, roles)
    else:
        try:
            roles = _given_roles(table, options)
        except UnknownNameError as error:
            if others := _options_without_array(table, options, error.name):
                return replace(find_roles(table, others), array=error.name)
            raise
        _infer_roles(table, roles, options)
    if options.samples_only:
        roles.group, roles.split_columns = None, []
    roles.carried = [] if table.samples else names_of(roles.free(table))
    return replace(roles, labels=[]) if options.samples_only else roles


def _key_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Assign the single columns that a keyword names, or else the format."""

    def column(role: str, is_optional: object) -> str | None:
        if name := getattr(options, role):
            return table.find(name) if is_optional else table.require(name)
        return next(iter(table.known_as(role)), None)

    may_lack_votes = options.label_file or options.samples_only or not table.names
    return ColumnRoles(
        id=column("id", options.id == usual.ROW_NUMBER),
        text=column("text", table.samples and options.schema),
        group=column("group", options.label_file) if options.has_groups else None,
        annotator=column("annotator", may_lack_votes),
    )


def _given_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Assign the columns that the keywords name, or the file's format, or a model's own names."""
    labels, roles = table.matching(options.labels or ()), _key_roles(table, options)
    roles.labels = [name for name in labels if name != roles.annotator]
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


def _options_without_array(table: Table, options: ReadOptions, name: str) -> ReadOptions | None:
    """Leave out one of the features, if it may name an array within the files of bags."""
    others = replace(options, features=[own for own in options.features or () if own != name])
    if name in (options.features or ()) and len(options.features or ()) <= 2:
        with suppress(InputError), silenced():
            _assign_samples(table, roles := _given_roles(table, others), others)
            return others if roles.file_kind == BAG_FILES else None
    return None


def _infer_roles(table: Table, roles: ColumnRoles, options: ReadOptions) -> None:
    """Find the samples, the ids, the labels and the features, as far as they are not given."""
    if table.embedded:
        [roles.path] = table.known_as("path")
    elif not (roles.text or table.is_events or len(roles.features) > 1):
        _assign_samples(table, roles, options)
    if roles.path or roles.text:
        roles.features = []
    if options.id != usual.ROW_NUMBER:
        _assign_ids(table, roles, options)
    has_samples = bool(roles.path or roles.text or roles.features)
    if not (roles.labels or options.label_file or (options.samples_only and has_samples)):
        roles.labels = find_labels(table, options, roles.free(table), roles.key(table), has_samples)
    if roles.annotator:
        roles.labels = with_vote_column(table, roles.labels)
    if options.has_groups and not options.group:
        roles.group = _first(_named(table, ("group",), roles.free(table)))
    roles.split_columns = _split_columns(table, roles)
    if not has_samples:
        roles.features = _find_features(table, roles, options)
    features = (table[name] for name in roles.features)
    roles.nominal |= {c.name for c in features if not (c.is_numeric or c.is_boolean or c.is_blank)}
    roles.nominal -= {name for name in roles.nominal if table[name].number_lists}
    if roles.nominal and len(roles.features) == 1 and not options.schema:
        _refuse_names_as_feature(table[roles.features[0]])
    if roles.labels:
        question_leaks(table, roles, options, (table[name].codes for name in roles.labels))


def _split_columns(table: Table, roles: ColumnRoles) -> list[str]:
    others = table.apart_from(*roles.labels, roles.annotator, roles.path, roles.text)
    return names_of(filter(role_of, others))


def _first(*choices: Iterable[Column]) -> str | None:
    return next((column.name for column in chain(*choices)), None)


def _assign_samples(table: Table, roles: ColumnRoles, options: ReadOptions) -> None:
    """Find the column of files or of texts, unless the samples are the table's own numbers."""
    free = roles.free(table)
    given = [table[name] for name in roles.features or table.known_as("path")]
    numbers = [] if given else _own_numbers(table, free, options)
    own = given or [*free, *filter(None, [table.get(roles.id)])]
    if found := _find_file_column(table, options, own, [] if options.root else numbers):
        roles.path, roles.file_kind = found
    elif not (given or _form_a_vector(numbers) or (options.schema and numbers)):
        texts = [c for c in free if not (numbers and c.is_named(usual.NOTES)) and _is_prose(c)]
        readings = [Reading(f'the texts in "{c.name}"', {"text": c.name}) for c in texts]
        if len(texts) > 1:
            raise ambiguity(f"{table.source}: several columns hold texts.", readings, options)
        if texts and numbers:
            readings.append(_as_numbers(table, numbers, options.id))
            raise which_samples(table.source, readings, options)
        if texts:
            roles.text = options.inferred["text"] = texts[0].name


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


def _find_file_column(
    table: Table, options: ReadOptions, columns: list[Column], numbers: list[Column]
) -> tuple[str, FileType] | None:
    """Find the one of `columns` that names each sample's file, and the kind of those files.

    numbers: the columns that could be learned from instead.
    """
    search = FileSearch(table.folder, options, lookups=table.lookups, is_brief=bool(numbers))
    columns = [c for c in columns if not (c.is_nested or c.is_mostly_marks or c.is_fractional)]
    found = with_endings = _by_endings(columns, kinds := file_kinds(options.schema), search)
    if not found and kinds and not _form_a_vector(numbers):
        found = _by_search(table, options, columns, numbers, search)
    readings = [Reading(f'the {k.plural} in "{c.name}"', {"features": [c.name]}) for c, k in found]
    if len(found) > 1:
        plural = " or ".join(dict.fromkeys(kind.plural for _, kind in found))
        raise ambiguity(f"{table.source}: several columns name {plural}.", readings, options)
    if not found:
        return None
    [(column, kind)] = found
    if options.header is None and table.has_header and search.share_found([column.name], kind):
        problem = f'"{column.name}" in the first row names one of the {kind.plural}.'
        readings = [Reading("data", {"header": False}), Reading("a header", {"header": True})]
        raise ambiguity(f"{table.source}: {problem}", readings, options)
    if not (numbers := [other for other in numbers if other is not column]):
        return column.name, kind
    are_there = search.share_found(column.sample, kind) > 0
    are_instances = kind.has_instances and not (column.is_unique or options.annotator)
    is_id = column.name == options.id and any(other.is_fractional for other in numbers)
    if are_instances or is_id or options.schema or (_form_a_vector(numbers) and not are_there):
        return None
    if with_endings and are_there and _are_few_and_whole(numbers):
        return column.name, kind
    readings.append(_as_numbers(table, numbers, options.id or column.name))
    raise which_samples(table.source, readings, options)


def _by_endings(columns: list[Column], kinds: list[FileType], search: FileSearch) -> _Listed:
    """Find the columns whose cells end as files do. Of several, those whose files are there."""
    found: _Listed = []
    for column in (column for column in columns if column.is_text):
        n_filled = max(1, sum(map(bool, column.sample)))
        own = [kind for kind in kinds if 2 * sum(map(kind.has_name, column.sample)) >= n_filled]
        found += [(column, kind) for kind in own[:1]]
    if len(found) > 1:
        paths = [(column, kind) for column, kind in found if column.name.lower() == "path"]
        found = paths or [(c, k) for c, k in found if search.share_found(c.sample, k)] or found
    # A slide such as "a.tif" may not be there, while its features in "a.h5" are.
    if len(found) == 1 and len(kinds) > 1:
        [(column, kind)] = found
        is_lost = not search.share_found(column.sample, kind)
        if is_lost and search.share_found(column.sample, BAG_FILES):
            return [(column, BAG_FILES)]
    return found


def _by_search(
    table: Table,
    options: ReadOptions,
    columns: list[Column],
    numbers: list[Column],
    search: FileSearch,
) -> _Listed:
    """Find the columns of ids that are the names of files without their endings."""
    keys = [c for c in columns if len(columns) == 1 or _may_be_ids(table, c)]
    keys = [c for c in keys if c.is_unique or not numbers]
    has_other_samples = bool(numbers) or any(map(_is_prose, columns))
    # A table that is named as a sample may hold its labels, so it counts only without other files.
    for sought in file_kinds(options.schema) if options.schema else (SAMPLE_FILES, BAG_FILES):
        shares = {column: search.share_found(column.sample, sought) for column in keys}
        found = [column for column in keys if shares[column] > 0.5]
        if sought is SAMPLE_FILES and not has_other_samples:
            found = found or [column for column in keys if shares[column]]
        if found:
            resolve = partial(search.resolve, source=table.source, kind=sought, is_quiet=True)
            return [(column, kind_of_files(resolve(column.sample))) for column in found]
    if not _are_few_and_whole(numbers):
        return []
    for key in keys:
        if parts := search.files_with_suffix(key.sample):
            problem = (
                f'{table.source}: the names in "{key.name}" are only the start of files\' names '
                f"({listing(parts, 4)}). A sample is one file, so list it by its whole name. If it "
                "has a picture per channel, join those into one picture."
            )
            readings = [_as_numbers(table, numbers, key.name)] if numbers else []
            raise ambiguity(problem, readings, options)
    kind = file_kinds(options.schema)[0] if options.schema else PICTURES
    return [(c, kind) for c in columns if "path" in (c.name.lower(), table.known.get(c.name))]


def _may_be_ids(table: Table, column: Column) -> bool:
    if column.is_named(usual.LABEL_WORD) or _is_prose(column):
        return False
    is_first = column.name == table.names[0]
    return is_first or usual.is_id_name(column.name) or (column.is_text and column.is_unique)


def _is_prose(column: Column) -> bool:
    """Tell whether a column is called "text", or holds sentences of which over a fifth differ."""
    if not column.is_text or column.is_nested or column.is_named(usual.LABEL_WORD):
        return False
    if usual.normalize_name(column.name) == "text":
        return True
    is_long = median(len(cell.split(None, _MIN_WORDS)) for cell in column.sample) >= _MIN_WORDS
    return is_long and 5 * len(set(column.sample)) > len(column.sample) and not column.is_lists


def _form_a_vector(numbers: list[Column]) -> bool:
    """Tell a vector of features from a few facts: many columns, a series, or a cell of many."""
    is_long = len(numbers) > _MAX_FACTS or len(usual.in_series(names_of(numbers))) > 2
    return is_long or any(column.is_vectors for column in numbers)


def _are_few_and_whole(numbers: list[Column]) -> bool:
    return not (_form_a_vector(numbers) or any(column.is_fractional for column in numbers))


def _as_numbers(table: Table, numbers: list[Column], id: str | None) -> Reading:
    names = table.as_patterns(column.name for column in numbers)
    keywords = {"features": names} | ({"id": id} if id else {})
    return Reading(f"the numbers in {quoted(names, 3)}", keywords)


def _assign_ids(table: Table, roles: ColumnRoles, options: ReadOptions) -> None:
    """Find what names each sample and, in a bag, each instance."""
    free = roles.free(table)
    if roles.path:
        roles.id = roles.id or table.find("id")
    elif roles.text:
        # A title is no id, so it takes an id's name or the label file's values.
        unique = (c for c in free if usual.is_id_name(c.name) and c.is_unique)
        matched = (c for c in free if not c.is_nested and is_in_label_file(c, options))
        roles.id = roles.id or _first(_named(table, usual.ID_NAMES, free), unique, matched)
    else:
        roles.id = roles.id or (roles.annotator and _find_voted_id(free))
        roles.id = roles.id or _find_id(table, options, free)
        named, bag = _named(table, usual.INSTANCE_NAMES, roles.free(table)), table.get(roles.id)
        roles.instance = _first(c for c in named if not (c.is_marks and may_be_label(c, bag)))


def _named(table: Table, names: tuple[str, ...], free: list[Column]) -> list[Column]:
    return [table[name] for name in map(table.find, names) if name and table[name] in free]


def _find_id(table: Table, options: ReadOptions, free: list[Column]) -> str | None:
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
        if not column.is_named(usual.LABEL_WORD)
    ]
    first = table[table.names[0]]
    labels = [c for c in free if c.is_marks or c.is_named(usual.LABEL_WORD)]
    keys = [c for c in keys if c is first or not _is_no_bag(table, c, labels, options)]
    is_whole = first in free and first.is_numeric and not (first.is_fractional or first.is_marks)
    is_whole = is_whole and not first.is_named(usual.INDEX, usual.TIMES)
    if is_whole and not keys and _counts_rows(first):
        # Some of these rows, in a later file, no longer show that they were counted.
        options.inferred["id"] = first.name
        return first.name
    may_be_ids = not table.has_header or (not (keys or role_of(first)) and _rises(first))
    if is_whole and may_be_ids and first not in keys:
        keys.insert(0, first)
    elif not keys or keys[0].is_unique:
        return _first(keys)
    if matched := [column for column in keys[:3] if is_in_label_file(column, options)]:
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
    if not labels or any(may_be_label(label, column) for label in labels):
        return False
    return not vote_readings(table, column.name, names_of(labels), options)


def _find_voted_id(free: list[Column]) -> str | None:
    """Find the ids among rows of votes: a column that repeats, and with it the features."""
    measures = [column for column in free if column.is_fractional][:3]
    keys = [
        column
        for column in free
        if not (column.is_unique or column.is_nested or column.is_marks or column.is_fractional)
        if column.is_text or column.is_named(usual.VOTED_IDS)
        if not column.is_named(usual.LABEL_WORD, usual.GROUPS, usual.TIMES)
    ]
    named = (c for name in usual.ID_NAMES for c in keys if usual.normalize_name(c.name) == name)
    fitting = (key for key in keys if measures and all(c.is_constant_within(key) for c in measures))
    return _first(named, fitting)


def _find_features(table: Table, roles: ColumnRoles, options: ReadOptions) -> list[str]:
    """Take the numbers and the categories that have no other role."""
    key, passed_over = table.get(roles.id), roles.split_columns if options.infers_group else ()
    free = [column for column in roles.free(table) if column.name not in passed_over]
    with_labels = table.in_order(free, map(table.__getitem__, roles.labels))
    unread = ColumnLayout(table, with_labels, key).unread_labels(set(roles.labels))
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

    vectors = [column for column in numbers if column.is_vectors]
    plain = [column for column in numbers if not column.is_vectors]
    if vectors and plain and not options.schema:
        raise _which_features(table, options, vectors, [numbers + words, vectors, plain + words])
    doubtful = _doubtful_times(table, free, numbers, key)
    if len(numbers) > 1 and table.cells.num_rows >= _MIN_COUNTED_ROWS:
        leading = [c for c in numbers[:1] if not c.is_fractional and _rises(c) and c.is_unique]
        doubtful += list(filter(_counts_rows, numbers)) or ([] if options.id else leading)
    if doubtful and not options.schema:
        sure = [column for column in numbers if column not in doubtful] + words
        raise _which_features(table, options, doubtful, [sure, sure + doubtful])
    return names_of(table.in_order(numbers, words))


def _doubtful_times(
    table: Table, free: list[Column], numbers: list[Column], key: Column | None
) -> list[Column]:
    """List the columns such as "time" that may be a measure as well as a sample's place in time.

    A start with an end is a place. So is a time before or after the features of a bag.
    """
    times = [c for c in free if c.is_named(usual.TIMES) and c.name not in table.known]
    spans = [[c for c in times if c.is_named(own)] for own in usual.SPAN]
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
    label_sets, features = joint_codes(*labels), [table[name] for name in roles.features]
    samples = table[roles.id].codes if roles.id else np.arange(len(label_sets))

    def restates_labels(words: np.ndarray) -> bool:
        n_repeats = n_distinct_per_code(samples, words) - n_distinct_per_code(label_sets, words)
        follows = n_distinct_per_code(words, label_sets).max() == 1
        return bool(follows and np.count_nonzero(n_repeats >= _MIN_REPEATS) > 1)

    if leaks := [c for c in features if c.name in roles.nominal and restates_labels(c.codes)]:
        choices = [[column for column in features if column not in leaks], features]
        raise _which_features(table, options, leaks, choices, "only restate the labels")


def _which_features(
    table: Table,
    options: ReadOptions,
    doubtful: list[Column],
    choices: list[list[Column]],
    otherwise: str = "only describe the sample",
) -> InputError:
    patterns = [table.as_patterns(names_of(table.in_order(own))) for own in choices if own]
    readings = [Reading(f"the features {quoted(own, 6)}", {"features": own}) for own in patterns]
    problem = f"{quoted(names_of(table.in_order(doubtful)))} could be a feature, or {otherwise}."
    return ambiguity(f"{table.source}: {problem}", readings, options)


def _is_index(table: Table, column: Column, key: Column | None) -> bool:
    """Tell whether a column numbers the rows, and either stands first or is called an index."""
    if column.is_named(usual.INDEX) and not column.is_fractional:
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


def _refuse_names_as_feature(column: Column) -> None:
    """Refuse to one-hot encode a column that only names the samples, as lost pictures do."""
    if not column.is_nested and len(column.distinct) > max(3, 0.9 * len(column.cells)):
        raise InputError(
            f'{column.source}: "{column.name}" holds another text in each row, such as '
            f'"{column.sample[0]:.60}", so nothing can be learned from it as a feature. If it '
            "names pictures, they were not found: say where they are with --root."
        )
