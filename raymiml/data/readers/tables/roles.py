"""Give each column of a table its role: from the keywords, a model, the format, or its cells."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.pictures import is_picture_name
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.file_kinds import BAG_FILES, PICTURES, FileKind
from raymiml.data.readers.labels.vote_roles import vote_readings, with_vote_column
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.split_columns import role_of
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.bag_file_role import find_bag_file_column
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.label_roles import find_labels, is_metadata, runs_of_marks
from raymiml.data.readers.tables.media_role import find_media_column
from raymiml.data.readers.tables.picture_role import find_picture_column
from raymiml.data.readers.tables.table import Table


@dataclass
class ColumnRoles:
    """The names of a table's columns, by what each is used for.

    file_kind: what the files in `path` are. text: the column whose cells are the samples.
    nominal: those of the features that are one-hot encoded.
    carried: the columns that are kept with the samples, but not learned from.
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
    file_kind: FileKind = PICTURES
    text: str | None = None
    split_columns: list[str] = field(default_factory=list)


def find_roles(
    table: Table, options: ReadOptions, is_in_label_file: Callable[[Column], bool] = lambda _: False
) -> ColumnRoles:
    """Assign the roles that are given, then files or ids, then labels, and last features."""
    roles = _given_roles(table, options)

    def free() -> list[Column]:
        used = {roles.id, roles.group, roles.instance, roles.path, roles.text, roles.annotator}
        used.update(roles.labels, roles.features)
        return [column for name, column in table.columns.items() if name not in used]

    if not roles.text:
        roles.path, roles.file_kind = _find_files(table, options, free(), roles.features, roles.id)
    if roles.text:
        roles.features = []
        if options.id != usual.ROW_NUMBER:
            roles.id = roles.id or _find_text_id(table, options, free(), is_in_label_file)
    elif roles.path:
        roles.features, roles.id = [], roles.id or table.find("id")
    elif options.id != usual.ROW_NUMBER:
        roles.id = roles.id or _find_id(table, options, free(), is_in_label_file)
        key = table[roles.id] if roles.id else None
        named = _named(table, usual.INSTANCE_NAMES, free())
        roles.instance = next((c.name for c in named if not _is_label(c, key)), None)
    numbers = (c for c in free() if c.is_numeric and not c.is_marks and not is_metadata(table, c))
    has_samples = bool(roles.path or roles.text or roles.features)
    has_samples |= not any(numbers) and any(column.is_vectors for column in free())
    if not (roles.labels or options.label_file or (options.samples_only and has_samples)):
        roles.labels = find_labels(table, options, free(), roles.path or roles.id, has_samples)
    if roles.annotator:
        roles.labels = with_vote_column(table, roles.labels)
    if options.has_groups and not options.group:
        roles.group = next((column.name for column in _named(table, ("group",), free())), None)
    others = {*roles.labels, roles.annotator, roles.path, roles.text}
    roles.split_columns = [n for n, c in table.columns.items() if n not in others and role_of(c)]
    if not (roles.path or roles.text or roles.features):
        may_be_groups = roles.split_columns if options.infers_group else []
        measures = [column for column in free() if column.name not in may_be_groups]
        roles.features = _find_features(table, measures, roles.labels)
    roles.nominal |= {
        name for name in roles.features if not (_is_feature(table[name]) or table[name].is_blank)
    }
    roles.nominal -= {name for name in roles.nominal if table[name].number_lists}
    roles.group = None if options.samples_only else roles.group
    roles.split_columns = [] if options.samples_only else roles.split_columns
    roles.carried = [column.name for column in free()]
    roles.labels = [] if options.samples_only else roles.labels
    return roles


def _find_files(
    table: Table, options: ReadOptions, free: list[Column], features: list[str], id: str | None
) -> tuple[str | None, FileKind]:
    """Find the column that names a file for each sample, if there is one, and what those are."""
    if name := find_bag_file_column(table, options, free, features, id):
        return name, BAG_FILES
    names_pictures = any(is_picture_name(cell) for c in free if c.is_text for cell in c.sample)
    if (options.schema or features or not names_pictures) and (
        found := find_media_column(table, options, free, features, id)
    ):
        return found
    return find_picture_column(table, options, free, features, id), PICTURES


def _find_text_id(
    table: Table, options: ReadOptions, free: list[Column], is_matched: Callable[[Column], bool]
) -> str | None:
    """Find the ids of texts: by their name, or by a label file's. A title is no id."""
    named = _named(table, usual.ID_NAMES, free)
    keys = [c for c in free if usual.normalize_name(c.name).endswith("_id") and c.is_unique]
    matched = (c for c in free if options.label_file and not c.is_nested and is_matched(c))
    return next((column.name for column in chain(named, keys, matched)), None)


def _given_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Assign the columns that the keywords name, or the file's format, or a model's own names."""
    given_id = options.id or next(iter(table.known_as("id")), None)
    roles = ColumnRoles(labels=table.matching(options.labels or ()))
    if given_id:
        roles.id = table.find(given_id) if given_id == usual.ROW_NUMBER else table.require(given_id)
    roles.text = options.text and table.require(options.text)
    roles.group = options.group and (table.find if options.label_file else table.require)(
        options.group
    )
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


def _named(table: Table, names: tuple[str, ...], free: list[Column]) -> list[Column]:
    return [table[name] for name in map(table.find, names) if name and table[name] in free]


def _find_id(
    table: Table, options: ReadOptions, free: list[Column], is_matched: Callable[[Column], bool]
) -> str | None:
    """Find the ids: by their name, by a label file's, or as text that differs in every row."""
    if options.annotator and table.find(options.annotator) and (key := _find_voted_id(free)):
        return key
    marks = {c for run in runs_of_marks(free[1:]) if len(run) > 1 for c in run}
    named = _named(table, usual.ID_NAMES, free)
    if unlike_labels := [column for column in named if column not in marks]:
        return unlike_labels[0].name
    keys = [
        column
        for column in free
        if usual.normalize_name(column.name).endswith(("_id", "row_name"))
        or (column.is_text and not is_metadata(table, column))
        if not (column.is_blank or column.is_nested or column.name.lower() in usual.LABEL_NAMES)
        if not column.is_mostly_marks or column.name == usual.ROW_NAMES
    ]
    keys = [c for c in keys if c.is_unique or not usual.is_named(c.name, usual.LABEL_WORD)]
    first = table[table.names[0]]
    if not table.has_header and first.is_numeric and not (first.is_fractional or first.is_marks):
        keys.insert(0, first)
    elif not keys or keys[0].is_unique:
        return next((column.name for column in keys or named), None)
    if matched := list(filter(is_matched, keys[:3])):
        return max(matched, key=lambda column: len(column.distinct)).name
    others = [c.name for c in free if c.is_marks or usual.is_named(c.name, usual.LABEL_WORD)]
    readings = vote_readings(table, keys[0].name, others, options)
    readings += [Reading(f'a sample per value of "{c.name}"', {"id": c.name}) for c in keys[:3]]
    readings.append(Reading("a sample per row", {"id": usual.ROW_NUMBER}))
    problem = f'the rows could be instances of the bags named in "{keys[0].name}", or each a sample'
    raise ambiguity(f"{table.source}: {problem}.", readings, options)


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
    if named := [
        c for name in usual.ID_NAMES for c in keys if usual.normalize_name(c.name) == name
    ]:
        return named[0].name
    fitting = (key for key in keys if all(c.is_constant_within(key) for c in measures))
    return next((key.name for key in fitting if measures), None)


def _find_features(table: Table, free: list[Column], labels: list[str]) -> list[str]:
    """Take the numbers, or else the vectors. 0/1 columns beside the labels would leak into them."""
    numeric = {c for c in free if _is_feature(c) and not is_metadata(table, c)}
    marks = {table[name] for name in labels if table[name].is_marks or len(labels) > 1}
    ordered = [column for column in table.columns.values() if column in numeric or column in marks]
    beside = {c for run in runs_of_marks(ordered) if marks.intersection(run) for c in run}
    kept = numeric - beside - marks or {c for c in free if c.is_vectors} or numeric
    if not kept:
        raise InputError(
            f"{table.source}: none of the columns {quoted(table.names)} is left for features, "
            "or names pictures, recordings or files of features in or below the file's folder. Say "
            "where they are with --root, or name a column of texts with --text."
        )
    return [column.name for column in free if column in kept]


def _is_label(column: Column, key: Column | None) -> bool:
    return column.is_marks and len(column.distinct) > 1 and column.is_constant_within(key)


def _is_feature(column: Column) -> bool:
    return column.is_numeric or column.is_boolean
