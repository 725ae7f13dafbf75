"""Infer which of a table's columns are ids, features and labels, and refuse what is ambiguous."""

import logging
import re
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np

from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import quoted
from raymiml.data.pictures import is_picture_name
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.label_cells import (
    NAME_COLUMNS,
    is_mostly_binary,
    is_name_column,
    label_value,
)
from raymiml.data.readers.tables.number_cells import MISSING, holds_numbers
from raymiml.data.readers.tables.table import ROW_NAMES, Table, normalize_name

log = logging.getLogger(__name__)

BAG_NAMES = ("bag", "bag_id", "bagid", "bag_name")
_SAMPLE_NOUNS = ("recording", "rec", "clip", "sample", "image")
_SAMPLE_NAMES = tuple(noun + suffix for noun in _SAMPLE_NOUNS for suffix in ("_id", ""))
_ID_NAMES = (*BAG_NAMES, *_SAMPLE_NAMES, "id", "file", "filename", "file_name", "path")
_INSTANCE_NAMES = ("instance_id", "instance", "segment_id", "segment", "id")
_FILE_NAME = re.compile(r"\.\w{3,4}$")
_CARRIED = re.compile(
    r"(?i)((start|begin|end|stop|onset|offset)([ _-]?time)?|t[ _]?(start|end)|time(stamp)?)"
    r"([ _-]?\(?(s|ms|secs?|seconds)\)?)?|date|site|night|patient|group|fold|split"
    r"|instance_labels?|.*_id|unnamed:_0|index|selection|row_name"
)


@dataclass
class ColumnRoles:
    """The names of a table's columns, by what each is used for.

    path: the column of pictures' paths, if the samples are pictures.
    nominal: those of the features that are one-hot encoded.
    carried: the columns that are kept with the samples, but not learned from.
    """

    id: str | None = None
    group: str | None = None
    instance: str | None = None
    path: str | None = None
    labels: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    nominal: set[str] = field(default_factory=set)
    carried: list[str] = field(default_factory=list)


def is_carried(name: str) -> bool:
    """Tell whether a column's name is that of metadata, such as a time or a site."""
    return _CARRIED.fullmatch(normalize_name(name)) is not None


def is_special_name(name: str) -> bool:
    """Tell whether a column's name is a usual one for ids, label names or metadata."""
    usual = (*_ID_NAMES, *_INSTANCE_NAMES, *NAME_COLUMNS)
    return normalize_name(name) in usual or is_carried(name)


def find_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Assign each column its role, from the keywords, a model's names, and its content."""
    roles = ColumnRoles(
        id=options.id and table.require(options.id),
        group=table.require(options.group) if options.group else table.find("group"),
        labels=table.matching(options.labels or ()),
        features=table.matching(options.features or ()),
    )
    taken = {roles.id, roles.group, *roles.labels}
    roles.features = [name for name in roles.features if name not in taken]
    _assign_expected(table, options, roles)
    roles.features = roles.features or [n for n in table.names if re.search(r"\[\d+\]$", n)]

    def unused() -> list[str]:
        used = {roles.id, roles.group, roles.instance, roles.path, *roles.labels, *roles.features}
        return [name for name in table.names if name not in used]

    roles.path = _picture_column(table, roles, unused())
    if roles.path:
        roles.features, roles.id = [], roles.id or table.find("id")
    else:
        roles.id = roles.id or _id_column(table, unused())
        roles.instance = next((n for n in map(table.find, _INSTANCE_NAMES) if n in unused()), None)
    is_settled = options.label_file or (options.samples_only and (roles.path or roles.features))
    if not roles.labels and not is_settled:
        roles.labels = _label_columns(table, roles, unused())
    if not roles.path and not roles.features:
        numeric = [n for n in unused() if _could_be_feature(table, n) and not is_carried(n)]
        roles.features = _drop_adjacent_binary(table, numeric, roles)
        if not roles.features:
            raise InputError(
                f"{table.source}: none of the columns {quoted(table.names)} is left for features "
                "or for pictures' paths. Name them with --features."
            )
    roles.nominal |= {name for name in roles.features if not _could_be_feature(table, name)}
    roles.group = None if options.samples_only else roles.group
    roles.carried = unused()
    roles.labels = [] if options.samples_only else roles.labels
    return roles


def _drop_adjacent_binary(table: Table, numeric: list[str], roles: ColumnRoles) -> list[str]:
    """Drop the 0/1 columns that stand beside the labels from the features.

    They are labels that were not asked for, and would leak into the model.
    """
    if not roles.labels or is_name_column(table, roles.labels):
        return numeric
    labels, ordered = set(roles.labels), [n for n in table.names if n in {*numeric, *roles.labels}]
    runs = groupby(ordered, lambda name: name in labels or _is_binary_column(table, name))
    beside = {n for _, names in runs if not labels.isdisjoint(run := list(names)) for n in run}
    features = [name for name in numeric if name not in beside] or numeric
    integers = [name for name in features if all(map(str.isdecimal, table.sample(name)))]
    counts = [name for name in integers if "0" in table.sample(name)]
    neighbours = {n for pair in pairwise(ordered) if beside.intersection(pair) for n in pair}
    if 2 * len(counts) <= len(features) and (suspects := [n for n in counts if n in neighbours]):
        warn_of_data(
            f"{table.source}: {quoted(suspects)} holds counts and stands beside the labels, but is "
            "read as a feature. If it is a label, write it as 0 and 1."
        )
    return features


def _assign_expected(table: Table, options: ReadOptions, roles: ColumnRoles) -> None:
    """Assign the columns that have the names of a model's features and labels."""
    if not roles.labels and not options.label_file:
        roles.labels = list(filter(None, map(table.find, options.expected_labels)))
    plain = [table.find(name) for name in options.expected_features]
    stems = [
        found or table.find(name.partition("=")[0])
        for found, name in zip(plain, options.expected_features, strict=True)
    ]
    if stems and all(stems):
        roles.features = list(dict.fromkeys(filter(None, stems)))
        roles.nominal = set(roles.features).difference(plain)


def _could_be_feature(table: Table, name: str) -> bool:
    return holds_numbers(table, name) or _is_boolean(table.sample(name))


def _is_boolean(texts: list[str]) -> bool:
    return {text.lower() for text in texts} <= {"true", "false"}


def _picture_column(table: Table, roles: ColumnRoles, unused: list[str]) -> str | None:
    """Find the column of pictures' paths, or None if the samples are not pictures."""
    if picture_names := [name for name in table.names if is_picture_name(name)]:
        raise InputError(
            f'{table.source}, line 1: "{picture_names[0]}" stands where a header should. Start the '
            "file with a row such as: path,labels"
        )
    candidates = roles.features or [*unused, *filter(None, [roles.id])]
    texts = [name for name in candidates if not holds_numbers(table, name)]
    found = [name for name in texts if any(map(is_picture_name, table.sample(name)))]
    numbers = [name for name in unused if holds_numbers(table, name)]
    fractional = [n for n in numbers if any(re.search(r"[.,]\d*[1-9]", x) for x in table.sample(n))]
    named = table.find("path")
    is_other_file = named and numbers and any(map(_FILE_NAME.search, table.sample(named)))
    if named in texts and (named in found or not (fractional or is_other_file)):
        found = [str(named)]
    if not found or len(roles.features) > 1 or (fractional and found == [roles.id]):
        return None
    if len(found) > 1:
        raise InputError(
            f"{table.source}: exactly one column must hold the pictures' paths. Call it "
            f'"path", or pick one of {quoted(found)} with --features.'
        )
    if fractional and not roles.features:
        raise InputError(
            f'{table.source}: the samples could be the pictures in "{found[0]}", or the numbers in '
            f"{quoted(fractional, 3)}. Give --features {found[0]} for the one, or --id {found[0]} "
            "for the other."
        )
    return found[0]


def _id_column(table: Table, unused: list[str]) -> str | None:
    """Find the column of sample ids: by its name, or as text that is distinct in every row."""
    if named := next((name for name in map(table.find, _ID_NAMES) if name in unused), None):
        return named
    for name in unused:
        if name.lower() in NAME_COLUMNS or table.is_list(name):
            continue
        is_numeric, texts = holds_numbers(table, name), table.sample(name)
        is_blank = set(map(str.lower, texts)) <= set(MISSING)
        if is_blank or (is_mostly_binary(texts) and name != ROW_NAMES):
            continue
        is_id_like = normalize_name(name).endswith("_id") or name == ROW_NAMES
        if not is_id_like and (is_numeric or is_carried(name)):
            continue
        if len(table.factorize(name)[1]) == table.cells.num_rows:
            return name
        raise InputError(
            f'{table.source}: the rows could be instances of the bags named in "{name}", or each '
            f'a sample of its own. Give --id "{name}" for bags. For samples, add a column "id" '
            "that tells the rows apart."
        )
    return None


def _label_columns(table: Table, roles: ColumnRoles, unused: list[str]) -> list[str]:
    """Find the label columns: either one that lists names, or those of 0 and 1.

    Among 0/1 columns, an empty one is a label that nobody filled in.
    """
    if table.n_labels:
        return table.names[-table.n_labels :]
    listed = [n for n in unused if n.lower() in NAME_COLUMNS and is_name_column(table, [n])]
    columns = [n for n in unused if n not in listed and not is_carried(n)]
    if roles.path or roles.features:
        binary = [name for name in columns if is_mostly_binary(table.sample(name))]
        binary = [n for n in columns if n in binary or (binary and _is_binary_column(table, n))]
    else:
        binary = _labels_among_features(table, columns, roles.id, bool(listed))
    if len(listed) + bool(binary) > 1:
        readings = [f'the names in "{name}"' for name in listed]
        readings += [f"the 0/1 columns {quoted(binary)}"] if binary else []
        raise InputError(
            f"{table.source}: the labels could be {' or '.join(readings)}. Pick with --labels."
        )
    return listed or binary


def _is_binary_column(table: Table, name: str) -> bool:
    """Tell whether every cell reads as present, absent or not checked."""
    if table.is_list(name) or None in map(label_value, table.sample(name)):
        return False
    return None not in map(label_value, table.factorize(name)[1])


def _labels_among_features(
    table: Table, columns: list[str], id_column: str | None, has_names: bool
) -> list[str]:
    """Find the 0/1 columns that stand together at one end, or are constant in every bag.

    A nearly binary column is probably a label with a typo, which is named when it is read.
    """
    binary = {name for name in columns if _is_binary_column(table, name)}
    numeric = [name for name in columns if name not in binary and holds_numbers(table, name)]
    nearly_binary = [n for n in columns if n not in binary and is_mostly_binary(table.sample(n))]
    if 2 * len(nearly_binary) <= len(set(nearly_binary + numeric)):
        binary.update(nearly_binary)
    ordered = [name for name in columns if name in binary or name in numeric]
    runs = [list(run) for is_binary, run in groupby(ordered, binary.__contains__) if is_binary]
    runs = [run for run in runs if any(any(table.sample(name)) for name in run)]
    found = [name for run in runs for name in run]
    if not found or (has_names and all(len(table.factorize(name)[1]) == 1 for name in found)):
        return []
    constant = _constant_in_bags(table, found, id_column)
    if has_names and constant == []:
        return []
    is_at_an_end = len(runs) == 1 and (found[0] == ordered[0]) != (found[-1] == ordered[-1])
    if is_at_an_end or constant == found or (len(runs) > 1 and constant == runs[-1]):
        return found if is_at_an_end else constant or []
    raise InputError(
        f"{table.source}: each of the 0/1 columns {quoted(found)} could be a label or a feature. "
        "Name the labels with --labels, or the features with --features."
    )


def _constant_in_bags(table: Table, names: list[str], id_column: str | None) -> list[str] | None:
    """List the columns that are constant in every bag, or None if no bag has several rows."""
    bag_of_row, ids = table.factorize(id_column) if id_column else (np.empty(0, int), [])
    if len(ids) == len(bag_of_row):
        return None
    first_of_bag = np.unique(bag_of_row, return_index=True)[1][bag_of_row]
    return [n for n in names if np.array_equal(codes := table.factorize(n)[0], codes[first_of_bag])]
