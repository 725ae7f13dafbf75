"""Decide which columns of a table are its labels: those of 0 and 1, or those that list names."""

import re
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

# What labels such as "fault_dent" and "y2" have in common. "is_" and "has_" also start features.
_PREFIX = re.compile(r"[^\W_]+[\W_]|\D+(?=\d)|[a-z]+(?=[A-Z])")
_MIN_PREFIX = 5


def is_metadata(table: Table, column: Column) -> bool:
    """Tell whether the format or the name says that a column is neither a label nor a measure."""
    if table.known.get(column.name) == "carried" or role_of(column) == SPLIT:
        return True
    if usual.is_named(column.name, usual.TIMES):
        return not column.is_marks
    return usual.is_named(column.name, usual.BOOKKEEPING) and not column.is_fractional


def find_labels(
    table: Table, options: ReadOptions, free: list[Column], key: str | None, has_samples: bool
) -> list[str]:
    """Find the labels among the `free` columns.

    key: the column that says which sample a row belongs to.
    has_samples: the features or files are known, so 0/1 columns can only be labels.
    """
    if known := table.known_as("labels"):
        return known
    key_column = table[key] if key else None
    plain = [column for column in free if not is_metadata(table, column)]
    annotator = options.annotator and table.find(options.annotator)
    if annotator and (found := find_single_votes(plain, table[annotator], key_column)):
        return found
    names = _find_names(table, plain)
    layout = Layout(table, [c for c in free if c not in names], key_column)
    marks = layout.marks if has_samples else layout.possible_labels(bool(names))
    marks = [column for column in marks if column.is_marks or not names]
    if names and all(len(column.distinct) == 1 for column in marks):
        marks = []
    if len(marks) > 1 and table.has_header:
        # Beside columns of marks, a comma alone does not make a list of labels.
        names = [column for column in names if _is_surely_names(column)]

    if not marks and (len(names) < 2 or complement_each_other(names)):
        return [column.name for column in names]
    choices = [marks] if has_samples or options.schema else layout.choices(marks)
    choices += [sure for own in choices if (sure := layout.without_edges(own)) != own]
    entries = []
    if has_samples and key_column and len(marks) == 1:
        is_per_row = not marks[0].is_constant_within(key_column)
        texts = names or [column for column in plain if column.is_text]
        entries = [c for c in texts if is_per_row and (annotator or c.is_unique_within(key_column))]
    if not (names or entries) and len(choices) == 1:
        return [column.name for column in marks]

    def reading(description: str, columns: list[Column]) -> Reading:
        named = table.as_patterns(column.name for column in columns)
        keyword = "label_columns" if options.label_file else "labels"
        return Reading(f"{description} {quoted(named, 4)}", {keyword: named})

    readings = vote_readings(table, key, [c.name for c in names + marks], options)
    readings += [reading("the names in", [column]) for column in names]
    readings += [
        reading("a row per label, with its name and mark in", [c, *marks]) for c in entries
    ]
    readings += [reading("all names in", names)] if len(names) > 1 else []
    readings += [reading("the labels", own) for own in choices if own]
    other = "something else" if names or has_samples else "a feature"
    problem = f"each of {quoted(c.name for c in names + marks)} could be a label or {other}."
    raise ambiguity(f"{table.source}: {problem}", readings, options)


def _find_names(table: Table, columns: list[Column]) -> list[Column]:
    """Find the columns that are called labels, or else those whose cells are lists of names."""
    texts = [column for column in columns if column.is_text]
    called = [
        column
        for column in columns
        if (column.name.lower() in usual.LABEL_NAMES and lists_names(column))
        or (column.is_text and usual.is_named(column.name, usual.LABEL_WORD))
    ]
    return called or [c for c in texts if c.is_lists or table.is_events or not table.has_header]


def _is_surely_names(column: Column) -> bool:
    is_list = column.is_nested or any(re.search(r"[;|\[]", cell) for cell in column.sample)
    return is_list or usual.is_named(column.name, usual.LABEL_WORD)


class Layout:
    """The order of a table's columns of numbers, which may show where the labels begin.

    measures: those that hold other numbers than 0 and 1, or are in a numbered series that does.
    runs: the others, in runs of neighbours. A nearly 0/1 column is there too: it is more likely a
        label with a typo, which is named when it is read.
    """

    def __init__(self, table: Table, columns: list[Column], key: Column | None) -> None:
        self._table, self._key = table, key
        self._has_bags = bool(key and not key.is_unique)
        numbers = [c for c in columns if c.is_marks or c.is_mostly_marks or c.is_measure]
        numbers = [c for c in numbers if c.is_marks or not is_metadata(table, c)]
        self._series = usual.in_series([column.name for column in numbers])
        stems = {self._series.get(c.name) for c in numbers if not (c.is_marks or c.is_mostly_marks)}
        stems -= {None} if table.has_header else stems
        self.measures = {
            column
            for column in numbers
            if not (column.is_marks or column.is_mostly_marks)
            or self._series.get(column.name) in stems
        }
        runs = [
            list(run) for is_so, run in groupby(numbers, self.measures.__contains__) if not is_so
        ]
        self.runs = [run for run in runs if self._may_be_labels(run)]
        self.marks = [column for run in self.runs for column in run]
        kept = self.measures.union(self.marks)
        self._numbers = [column for column in numbers if column in kept]

    def _may_be_labels(self, run: list[Column]) -> bool:
        return any(any(column.sample) for column in self.without_edges(run))

    def without_edges(self, run: list[Column]) -> list[Column]:
        """Leave out the columns such as "fold" that do not stand between other labels."""
        places = [n for n, column in enumerate(run) if not is_metadata(self._table, column)]
        return run[places[0] : places[-1] + 1] if places else []

    def possible_labels(self, has_names: bool) -> list[Column]:
        """List the 0/1 columns of a table with features, less those that must be features.

        Those stand between measures, and never change, or change within a bag.
        """
        if has_names and not self.measures:
            return []
        ends = {self._numbers[0], self._numbers[-1]} if self._numbers else set()
        outer = [run for run in self.runs if ends.intersection(run)]
        if len(outer) > 1 or has_names:
            outer = [run for run in outer if any(c.is_constant_within(self._key) for c in run)]
        kept = {column for run in outer for column in run}
        return [
            column
            for column in self.marks
            if column in kept or (len(column.distinct) > 1 and column.is_constant_within(self._key))
        ]

    def choices(self, marks: list[Column]) -> list[list[Column]]:
        """List the sets of these columns that may be the labels: one, if that is evident."""
        chosen = set(marks)
        runs = [own for run in self.runs if (own := [c for c in run if c in chosen])]
        if not runs or (len(runs) == 1 and self.is_evident(marks)):
            return [marks]
        if self._numbers[0] not in chosen or self._numbers[-1] in chosen:
            runs.reverse()
        run, step = runs[0], 1 if runs[0][0] is not self._numbers[0] or not self.measures else -1
        own = run[::step]
        # The features end somewhere in the run. Where the names change their form is the likeliest.
        cuts = sorted(
            range(len(own)), key=lambda n: n > 0 and _prefix(own[n - 1]) == _prefix(own[n])
        )
        choices = [own[cut:][::step] for cut in sorted(cuts[:5])]
        return choices + runs[1:] + [marks if len(runs) > 1 else []]

    def is_evident(self, run: list[Column]) -> bool:
        """Tell whether a run stands at one end, and something shows that it holds no feature."""
        is_first, is_last = run[0] is self._numbers[0], run[-1] is self._numbers[-1]
        if is_first == is_last:
            return (len(run) == 1 and is_first) or (self._has_bags and not is_first)
        own = run if is_last else run[::-1]
        neighbour = self._numbers[-len(run) - 1 if is_last else len(run)]
        prefixes = [_prefix(column) for column in own]
        if len(run) > 2 and prefixes[-1] and prefixes[0] != prefixes[-1] == prefixes[-2]:
            n_odd = prefixes.index(prefixes[-1])
            if set(prefixes[n_odd:]) == {prefixes[-1]} and 2 * n_odd <= len(run):
                return False
        if self._has_bags:
            return neighbour.is_fractional or not self._is_count_per_bag(neighbour)
        are_alike = len(set(prefixes)) == 1 and self._table.has_header
        if len(run) == 1 or (
            are_alike and (len(prefixes[0]) >= _MIN_PREFIX or self._in_series(own[0]))
        ):
            return True
        n_in_series = sum(map(self._in_series, self.measures))
        return self._in_series(neighbour) and 4 * n_in_series > 3 * len(self.measures)

    def _in_series(self, column: Column) -> bool:
        return column.name in self._series or column.is_vectors

    def _is_count_per_bag(self, column: Column) -> bool:
        """Tell whether a column may be a label that counts its calls instead of saying 1."""
        is_count = "0" in column.sample and not self._in_series(column)
        return is_count and column.is_constant_within(self._key)

    def unread_labels(self, labels: set[str]) -> set[Column]:
        """Give the 0/1 columns that are further labels beside those that were named.

        They would leak into the features. Of a run that is not evidently all labels, those between
        the features and the named labels are features.
        """
        unread: set[Column] = set()
        for run in self.runs if self.measures else ():
            places = [place for place, column in enumerate(run) if column.name in labels]
            if places and self.is_evident(run):
                unread.update(run)
            elif places:
                unread.update(run[: places[-1]] if run[0] is self._numbers[0] else run[places[0] :])
        return unread


def _prefix(column: Column) -> str:
    return found[0] if (found := _PREFIX.match(column.name)) else ""
