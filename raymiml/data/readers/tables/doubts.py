"""Warn where a table's cells suggest another role for a column than the one that it was given.

Earlier releases read these files in the same way, so they are not refused.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from raymiml.core.messages import quoted
from raymiml.data.readers.ambiguity import Reading, warn_of_reading
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.label_roles import is_metadata, runs_of_marks
from raymiml.data.readers.tables.roles import ColumnRoles
from raymiml.data.readers.tables.table import Table

Doubts = Iterator[tuple[str, Reading]]


def warn_of_doubts(table: Table, roles: ColumnRoles, options: ReadOptions, keyword: str) -> None:
    """Warn of the roles that no keyword, model or format settled.

    keyword: the one that names this table's label columns.
    """
    if options.schema:
        return
    doubts: list[tuple[str, Reading]] = []
    if roles.labels and not getattr(options, keyword) and not table.known:
        doubts += _about_labels(table, roles, options, keyword)
    if roles.features and not options.features and not table.is_events:
        doubts += _about_features(table, roles, options)
    for problem, other in doubts:
        warn_of_reading(f"{table.source}: {problem}", other, options)


def _about_labels(table: Table, roles: ColumnRoles, options: ReadOptions, keyword: str) -> Doubts:
    labels, unused = roles.labels, {*roles.carried, None if options.group else roles.group}

    def with_labels(description: str, names: list[str]) -> Reading:
        chosen = set(names)
        return Reading(
            description, {keyword: table.as_patterns(n for n in table.names if n in chosen)}
        )

    for column in (table[name] for name in table.names if name in unused and table[name].is_text):
        has_tags = column.is_lists and any(re.search(r"[;|\[]", cell) for cell in column.sample)
        has_tags = has_tags and table[labels[0]].is_marks
        is_named = usual.is_named(column.name, usual.LABEL_WORD)
        if (is_named or has_tags) and not is_metadata(table, column):
            names = [column.name] if table[labels[0]].is_marks else [*labels, column.name]
            problem = f'"{column.name}" is not read, though it may hold labels.'
            yield problem, with_labels(f"the names in {quoted(names)}", names)
    if not table[labels[0]].is_marks:
        return
    run = next(
        (r for r in runs_of_marks(list(table.columns.values())) if table[labels[0]] in r), []
    )
    if beside := [c.name for c in run if c.name in unused and len(c.distinct) > 1]:
        problem = f"{quoted(beside)} holds 0 and 1 beside the labels, but is not read as one."
        yield problem, with_labels("a label", labels + beside)
    odd = [name for name in {labels[0], labels[-1]} if is_metadata(table, table[name])]
    odd += _without_shared_prefix(labels) if roles.features else []
    if odd and (others := [name for name in labels if name not in odd]):
        reading = with_labels("the other labels alone", others)
        if roles.features and (features := [n for n in odd if not is_metadata(table, table[n])]):
            names = table.as_patterns([*roles.features, *features])
            reading = Reading("a feature", reading.keywords | {"features": names})
        yield f"{quoted(sorted(set(odd)))} is read as a label, but is named unlike one.", reading


def _without_shared_prefix(labels: list[str]) -> list[str]:
    """List the first or last labels that lack a prefix which the others share, such as "is_"."""
    for names in labels, labels[::-1]:
        prefix = re.match(r"[^\W_]+[\W_]|\D+(?=\d)|[a-z]+(?=[A-Z])", names[-1])
        is_odd = [not name.startswith(prefix[0] if prefix else "") for name in names]
        if 0 < sum(is_odd) <= min(len(names) / 2, len(names) - 2) and not any(
            is_odd[sum(is_odd) :]
        ):
            return names[: sum(is_odd)]
    return []


def _about_features(table: Table, roles: ColumnRoles, options: ReadOptions) -> Doubts:
    features, is_per_row = set(roles.features), not roles.id or table[roles.id].is_unique
    places = [place for place, name in enumerate(table.names) if name in features]
    inner = set(table.names[places[0] : places[-1]])
    times = [n for n in roles.carried if usual.is_named(n, usual.TIMES) and table[n].is_numeric]
    skipped = [name for name in times if is_per_row or name in inner]
    if skipped := skipped + [name for name in roles.carried if table[name].is_vectors]:
        names = table.as_patterns(n for n in table.names if n in features or n in skipped)
        problem = f"{quoted(skipped)} holds numbers, but is not learned from."
        yield problem, Reading("a feature", {"features": names})
    first = table[roles.features[0]]
    if len(features) > 1 and first.numbers is not None and not first.is_fractional:
        steps = np.diff(first.numbers)
        is_counter = (
            (steps >= 0).all() and len(first.distinct) > 2 and (first.is_unique or not roles.id)
        )
        is_shuffled = first.is_unique and np.ptp(first.numbers) < len(first.cells) > 20
        if (is_counter or is_shuffled) and places[0] < 2 and not options.id:
            others = {"features": table.as_patterns(roles.features[1:])}
            reading = Reading("the other features alone", others)
            reading = reading if roles.id else Reading("ids", {"id": first.name})
            yield f'"{first.name}" is read as a feature, but looks like a running number.', reading
    labels = {name for name in roles.labels if table[name].is_marks}
    beside = {n for pair in pairwise(table.names) if labels.intersection(pair) for n in pair}
    counts = [n for n in roles.features if _holds_counts(table, n)] if beside & features else []
    if 2 * len(counts) <= len(features) and (suspects := [n for n in counts if n in beside]):
        problem = (
            f"{quoted(suspects)} holds counts and stands beside the labels, but is read as a "
            "feature. If it is a label, write it as 0 and 1."
        )
        names = table.as_patterns(name for name in roles.features if name not in suspects)
        yield problem, Reading("the other features alone", {"features": names})


def _holds_counts(table: Table, name: str) -> bool:
    numbers = table[name].numbers
    return numbers is not None and numbers.min() == 0 and not table[name].is_fractional
