"""Find a table's label columns: those of marks, those that list names, or one of each."""

from itertools import groupby

from raymiml.core.messages import quoted
from raymiml.data.groups import SPLIT
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.labels.label_cells import complement_each_other, lists_names
from raymiml.data.readers.labels.vote_roles import find_single_votes, vote_readings
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.split_columns import role_of
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.table import Table


def is_metadata(table: Table, column: Column) -> bool:
    is_known = table.known.get(column.name) == "carried" or role_of(column) == SPLIT
    return is_known or usual.is_named(column.name, usual.TIMES, usual.GROUPS, usual.BOOKKEEPING)


def runs_of_marks(columns: list[Column]) -> list[list[Column]]:
    return [list(run) for is_marks, run in groupby(columns, lambda c: c.is_marks) if is_marks]


def find_labels(
    table: Table, options: ReadOptions, free: list[Column], key: str | None, has_samples: bool
) -> list[str]:
    """Find the labels among the `free` columns.

    key: the column that says which sample a row belongs to.
    has_samples: the features or pictures are known, so 0/1 columns can only be labels.
    """
    if known := table.known_as("labels"):
        return known
    key_column = table[key] if key else None
    plain = [column for column in free if not is_metadata(table, column)]
    annotator = options.annotator and table.find(options.annotator)
    if annotator and (found := find_single_votes(plain, table[annotator], key_column)):
        return found
    usual_named = [c for c in plain if c.name.lower() in usual.LABEL_NAMES and lists_names(c)]
    texts = [column for column in plain if column.is_text]
    worded = [c for c in texts if usual.is_named(c.name, usual.LABEL_WORD) or not table.has_header]
    names = usual_named or worded or [c for c in texts if c.is_lists or table.is_events]
    others = [column for column in plain if column not in usual_named]
    marks, is_settled = _find_marks(others, key_column, has_samples, bool(names))
    if not names or marks:
        marks = _with_marks_named_as_metadata(table, free, marks, key_column, has_samples)
    keyword = "label_columns" if options.label_file else "labels"

    def reading(description: str, columns: list[Column]) -> Reading:
        named = table.as_patterns(column.name for column in columns)
        return Reading(f"{description} {quoted(named, 4)}", {keyword: named})

    readings = [reading("the names in", [column]) for column in names]
    is_lone_mark = len(marks) == 1 and has_samples
    if is_lone_mark and key_column and not marks[0].is_constant_within(key_column):
        entries = [[c, *marks] for c in names or texts if c.is_unique_within(key_column)]
        entries = entries or [[column, *marks] for column in names if annotator]
        readings += [reading("a row per label, with its name and mark in", x) for x in entries]
    if not marks and len(names) > 1 and not usual_named and complement_each_other(names):
        return [column.name for column in names]
    # Several named 0/1 columns outweigh a column that only looks like names.
    are_marks_sure = len(marks) > 1 and table.has_header and not usual_named
    if is_settled and (are_marks_sure or len(readings) + bool(marks) < 2):
        return [column.name for column in marks or names]
    readings += [reading("all names in", names)] if len(names) > 1 else []
    runs = [run for run in runs_of_marks(plain) if set(run) < set(marks)] if not is_settled else []
    readings += [reading("the 0/1 columns", run) for run in [*runs[::-1], marks] if run]
    readings = vote_readings(table, key, [c.name for c in names + marks], options) + readings
    other = "something else" if names or has_samples else "a feature"
    problem = f"each of {quoted(c.name for c in names + marks)} could be a label or {other}."
    raise ambiguity(f"{table.source}: {problem}", readings, options)


def _find_marks(
    columns: list[Column], key: Column | None, has_samples: bool, has_names: bool
) -> tuple[list[Column], bool]:
    """Find the 0/1 columns that may be labels, and tell whether their place proves them so.

    Among features, they stand together at one end, or are constant in every bag. A column that is
    nearly 0/1 is probably a label with a typo, which is named when it is read.
    """
    numbers = [c for c in columns if c.is_marks or c.is_mostly_marks or c.is_numeric]
    n_nearly = sum(c.is_mostly_marks and not c.is_marks for c in numbers)
    are_typos = has_samples or 2 * n_nearly <= sum(not c.is_marks for c in numbers)
    groups = groupby(numbers, lambda c: c.is_marks or (are_typos and c.is_mostly_marks))
    runs = [list(run) for is_marks, run in groups if is_marks]
    filled = [run for run in runs if any(any(column.sample) for column in run)]
    if not has_samples and any(len(column.distinct) > 1 for run in filled for column in run):
        # A feature that is always 0 looks like a label that never occurs, but for its place.
        ends = {numbers[0], numbers[-1]}
        filled = [run for run in filled if any(c in ends or len(c.distinct) > 1 for c in run)]
    found = [column for run in (runs if has_samples and filled else filled) for column in run]
    if has_names and all(len(column.distinct) == 1 for column in found):
        return [], True
    if has_samples or not found:
        return found, True
    is_at_an_end = len(filled) == 1 and (found[0] is numbers[0]) != (found[-1] is numbers[-1])
    if not key or key.is_unique:
        return found, is_at_an_end
    constant = [column for column in found if column.is_constant_within(key)]
    if (has_names and not constant) or (not is_at_an_end and constant in (found, filled[-1])):
        return constant, True
    return found, is_at_an_end


def _with_marks_named_as_metadata(
    table: Table, free: list[Column], marks: list[Column], key: Column | None, has_samples: bool
) -> list[Column]:
    """Add the 0/1 columns that stand between labels, or beside them with a name such as "night".

    One between features and labels, or one of groups, is as likely to be what its name says.
    """
    labels = set(marks)
    for run in runs_of_marks(free):
        places = [place for place, column in enumerate(run) if column in labels]
        for place, column in enumerate(run if places or has_samples else ()):
            is_between = bool(places) and places[0] < place < places[-1]
            is_last = column is free[-1] and usual.is_named(column.name, usual.TIMES)
            is_word = is_last or (
                has_samples and not usual.is_named(column.name, usual.BOOKKEEPING)
            )
            is_beside = is_word and len(column.distinct) > 1
            is_free = is_metadata(table, column) and column.name not in table.known
            if is_free and (is_between or is_beside) and column.is_constant_within(key):
                labels.add(column)
    return [column for column in free if column in labels]
