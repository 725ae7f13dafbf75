"""Take a data set's groups from its column of people or of sites."""

import re
from dataclasses import replace

import numpy as np

from raymiml.data.dataset import LabeledData, SplitColumn
from raymiml.data.label_lists import spelling_key

# The roles of `Origin.split_columns`.
PERSON, SITE, SPLIT = "person", "site", "split"
SPLIT_NAMES = ("train", "validation", "test")
# The value of the option `group` which says that samples are independent.
NO_GROUP = "none"
# With fewer, a held-out part would be one site, and training would lose too much.
MIN_SITES = 5

_PARTS = {
    "train": "train(ing)?|trn|tr|trainval",
    "validation": "val(id(ation|ate)?)?|va|dev(el(opment)?)?|tun(e|ing)",
    "test": "test(ing)?|tst|te|holdout|heldout|eval(uation)?|(public|private)test",
}


def bare_name(name: str) -> str:
    """Keep only a name's letters and digits, in lower case: "Patient_ID" is "patientid"."""
    return re.sub(r"[\W_]", "", name.lower())


def part_named(text: str) -> str | None:
    """Give the part of a split that a cell names, as "Val" and "test_set" do."""
    patterns = {part: rf"({words})(set|data|split)?\d*" for part, words in _PARTS.items()}
    return next((part for part in patterns if re.fullmatch(patterns[part], bare_name(text))), None)


def can_group(role: str, column: SplitColumn) -> bool:
    """Say whether a split can be grouped by this column of persons or of sites."""
    return column.repeats and (role == PERSON or len(column.distinct) >= MIN_SITES)


def inferred_role(data: LabeledData) -> str | None:
    """Tell whether the people or the sites are the groups, if no option says which are.

    A column called `group` stays the groups, unless it would part a person's samples.
    """
    columns = data.origin.split_columns
    roles = [role for role in (PERSON, SITE) if role in columns and can_group(role, columns[role])]
    if "group" not in data.origin.columns:
        return next(iter(roles), None)
    if PERSON not in roles:
        return None
    pairs = {pair for pair in zip(columns[PERSON].values, data.groups, strict=True) if pair[0]}
    return PERSON if len(pairs) > len(columns[PERSON].distinct) else None


def has_same(role: str, data: LabeledData, other: LabeledData) -> np.ndarray:
    """Mark the samples whose person or site `other` has too."""
    own, theirs = (each.origin.split_columns.get(role) for each in (data, other))
    if not (own and theirs):
        return np.zeros(len(data), bool)
    known = set(map(spelling_key, theirs.distinct))
    shared = {value for value in own.distinct if spelling_key(value) in known}
    return np.array([value in shared for value in own.values])


def grouped_by(data: LabeledData, role: str) -> LabeledData:
    """Make this column the groups. A sample with an empty cell is a group of its own."""
    column, source = data.origin.split_columns[role], data.origin.source
    pairs = zip(column.values, data.groups or data.ids, strict=True)
    groups = [value or f"{source}: {name}" for value, name in pairs]
    origin = replace(data.origin, columns=data.origin.columns | {"group": column.name})
    return replace(data, groups=groups, origin=replace(origin, group_role=role))


def without_groups(data: LabeledData) -> LabeledData:
    """Drop the groups, and the record of the column that gave them."""
    columns = {role: names for role, names in data.origin.columns.items() if role != "group"}
    origin = replace(data.origin, columns=columns, group_role=None)
    return replace(data, groups=None, origin=origin)


def as_independent(data: LabeledData) -> LabeledData:
    """Drop the groups, and the people, who would keep their samples together too."""
    data = without_groups(data)
    others = {role: own for role, own in data.origin.split_columns.items() if role != PERSON}
    data.origin = replace(data.origin, split_columns=others)
    return data
