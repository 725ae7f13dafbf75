"""Take a data set's groups from its column of people or of sites."""

import re
from dataclasses import replace

from raymiml.data.dataset import LabeledData

# The roles of `Origin.split_columns`.
PERSON, SITE, SPLIT = "person", "site", "split"
# The value of the option `group` which says that samples are independent.
NO_GROUP = "none"
# With fewer, a held-out part would be one site, and training would lose too much.
MIN_SITES = 5

_PARTS = {
    "train": "train(ing)?|trn|tr|trainval|learn(ing)?",
    "validation": "val(id(ation|ate)?)?|va|dev(el(opment)?)?|tun(e|ing)",
    "test": "test(ing)?|tst|te|holdout|heldout|eval(uation)?|(public|private)test",
}


def part_named(text: str) -> str | None:
    """Give the part of a split that a cell names, as "Val" and "test_set" do."""
    word = re.sub(r"[\W_]", "", text.lower())
    patterns = {part: rf"({words})(set|data|split)?\d*" for part, words in _PARTS.items()}
    return next((part for part in patterns if re.fullmatch(patterns[part], word)), None)


def inferred_role(data: LabeledData) -> str | None:
    """Tell whether the people or the sites are the groups, if nothing else says which are."""
    person, site = (data.origin.split_columns.get(role) for role in (PERSON, SITE))
    if person and person.repeats:
        return PERSON
    return SITE if site and site.repeats and len(site.distinct) >= MIN_SITES else None


def grouped_by(data: LabeledData, role: str) -> LabeledData:
    """Make this column the groups. A sample with an empty cell is a group of its own."""
    column, source = data.origin.split_columns[role], data.origin.source
    pairs = zip(column.values, data.groups or data.ids, strict=True)
    groups = [value or f"{source}: {name}" for value, name in pairs]
    origin = replace(data.origin, columns=data.origin.columns | {"group": column.name})
    return replace(data, groups=groups, origin=replace(origin, group_role=role), _verified=data.X)


def without_groups(data: LabeledData) -> LabeledData:
    columns = {role: names for role, names in data.origin.columns.items() if role != "group"}
    origin = replace(data.origin, columns=columns, group_role=None)
    return replace(data, groups=None, origin=origin, _verified=data.X)
