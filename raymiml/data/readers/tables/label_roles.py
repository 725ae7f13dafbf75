"""Decide which columns of a table are its labels: those of 0 and 1, or those that list names."""

import re
from itertools import groupby

import numpy as np

from raymiml.core.messages import quoted
from raymiml.data.groups import SPLIT
from raymiml.data.label_lists import spelling_key
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.bag_rows import n_distinct_per_code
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
_MAX_CUTS = 5
# A column of words with more values than this is carried along, and not learned from.
_MAX_CATEGORIES = 50
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}")
# Fewer samples with the same labels may have the same word by chance.
_MIN_REPEATS = 4


def is_metadata(table: Table, column: Column) -> bool:
    """Tell whether the format or the name says that a column is neither a label nor a measure."""
    if table.known.get(column.name) == "carried" or role_of(column) == SPLIT:
        return True
    if usual.is_named(column.name, usual.TIMES):
        return not column.is_marks
    return usual.is_named(column.name, usual.BOOKKEEPING) and not column.is_fractional


def is_category(table: Table, column: Column, key: Column | None) -> bool:
    """Tell whether a column holds a few words that recur among the samples, as colours do."""
    if table.is_events or column.is_nested or not column.is_text:
        return False
    if is_metadata(table, column) or role_of(column):
        return False
    if usual.is_named(column.name, usual.NO_CATEGORY, usual.ANNOTATORS, usual.LABEL_WORD):
        return False
    is_filled = 2 * sum(map(bool, column.sample)) > len(column.sample)
    if not is_filled or len(set(column.sample)) > _MAX_CATEGORIES or column.is_lists:
        return False
    # Words that name other columns only say which of those is marked.
    if any(map(_DATE.match, column.sample)) or all(map(table.find, filter(None, column.sample))):
        return False
    n_samples = len(key.distinct if key and column.is_constant_within(key) else column.cells)
    n_words = len(set(map(spelling_key, column.distinct)) - {""})
    return 2 <= n_words <= min(_MAX_CATEGORIES, n_samples / 2)


def follows_from_labels(column: Column, label_sets: np.ndarray, samples: np.ndarray) -> bool:
    """Tell whether samples with the same labels have the same word, as if it restated them.

    label_sets, samples: each row's code for its labels, and for its sample.
    """
    words = column.factorized[0]
    if n_distinct_per_code(words, label_sets).max() > 1:
        return False
    n_repeats = n_distinct_per_code(samples, words) - n_distinct_per_code(label_sets, words)
    return bool(np.count_nonzero(n_repeats >= _MIN_REPEATS) > 1)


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
    layout = ColumnLayout(table, [c for c in free if c not in names], key_column)
    marks = layout.marks if has_samples else layout.possible_labels(bool(names))
    marks = [column for column in marks if column.is_marks or not names]
    if names and all(len(column.distinct) == 1 for column in marks):
        marks = []
    if len(marks) == 1 and not (names or has_samples or options.schema):
        # A table's last column is where a class usually stands.
        names = [column for column in plain[-1:] if is_category(table, column, key_column)]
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
        return names_in_table_order(table, marks)

    def reading(description: str, columns: list[Column]) -> Reading:
        named = table.as_patterns(names_in_table_order(table, columns))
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
    problem = (
        f"each of {quoted(names_in_table_order(table, names, marks))} could be a label or {other}."
    )
    raise ambiguity(f"{table.source}: {problem}", readings, options)


def names_in_table_order(table: Table, *parts: list[Column]) -> list[str]:
    """List the names of some columns in the table's order."""
    chosen = {column.name for part in parts for column in part}
    return [name for name in table.columns if name in chosen]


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


class ColumnLayout:
    """A table's columns of numbers, turned so that a run of 0/1 columns at one end comes last.

    measures: those that hold other numbers than 0 and 1, or are in a numbered series that does.
    runs: the others, in runs of neighbours. A nearly 0/1 column is there too: it is more likely a
        label with a typo, which is named when it is read.
    """

    def __init__(self, table: Table, columns: list[Column], key: Column | None) -> None:
        self._table, self._key = table, key
        numbers = [c for c in columns if c.is_marks or c.is_mostly_marks or c.is_measure]
        numbers = [c for c in numbers if c.is_marks or not is_metadata(table, c)]
        self._series = usual.in_series([column.name for column in numbers])
        self.measures = {c for c in numbers if not (c.is_marks or c.is_mostly_marks)}
        stems = {self._series.get(c.name) for c in self.measures if table.has_header} - {None}
        self.measures.update(c for c in numbers if self._series.get(c.name) in stems)
        if numbers and numbers[-1] in self.measures:
            numbers.reverse()
        runs = (
            list(run) for is_in, run in groupby(numbers, self.measures.__contains__) if not is_in
        )
        self.runs = [run for run in runs if any(any(c.sample) for c in self.without_edges(run))]
        self.marks = [column for run in self.runs for column in run]
        kept = self.measures.union(self.marks)
        self._numbers = [column for column in numbers if column in kept]

    def without_edges(self, run: list[Column]) -> list[Column]:
        """Leave out the columns such as "fold" that do not stand between other labels."""
        places = [n for n, column in enumerate(run) if not is_metadata(self._table, column)]
        return run[places[0] : places[-1] + 1] if places else []

    def possible_labels(self, has_names: bool) -> list[Column]:
        """List the 0/1 columns of a table with features, less those that must be features.

        Those never change, or change within a bag. In the last run, that is a fault in the labels.
        """
        if not self.marks or (has_names and not self.measures):
            return []
        last = self.runs[-1] if self.marks[-1] is self._numbers[-1] and not has_names else []
        varying = (c for c in self.marks if len(c.distinct) > 1 and c.is_constant_within(self._key))
        kept = {*last, *varying}
        return [column for column in self.marks if column in kept]

    def choices(self, marks: list[Column]) -> list[list[Column]]:
        """List the sets of these columns that may be the labels: one, if that is evident."""
        chosen = set(marks)
        runs = [own for run in self.runs if (own := [c for c in run if c in chosen])]
        if not runs or (len(runs) == 1 and self.is_evident(marks)):
            return [marks]
        # The features end somewhere in the last run, most likely where the names change their form.
        last, prefixes = runs[-1], list(map(_prefix, runs[-1]))
        cuts = sorted(range(len(last)), key=lambda n: n > 0 and prefixes[n - 1] == prefixes[n])
        tails = [last[cut:] for cut in sorted(cuts[:_MAX_CUTS])]
        return [*tails, *runs[-2::-1], marks if len(runs) > 1 else []]

    def is_evident(self, run: list[Column]) -> bool:
        """Tell whether a run stands at the end, and something shows that it holds no feature."""
        if run[-1] is not self._numbers[-1] or len(run) == len(self._numbers):
            return len(self._numbers) == 1
        neighbour, prefixes = self._numbers[-len(run) - 1], list(map(_prefix, run))
        n_alike = prefixes.count(prefixes[-1]) if prefixes[-1] else 0
        if prefixes[0] != prefixes[-1] and n_alike >= max(2, len(run) / 2):
            return False
        if self._key and not self._key.is_unique:
            # A count per bag may be a label that says how many calls there were.
            is_count = "0" in neighbour.sample and not neighbour.is_fractional
            return self._in_series(neighbour) or not (
                is_count and neighbour.is_constant_within(self._key)
            )
        is_word = len(prefixes[0]) >= _MIN_PREFIX or self._in_series(run[0])
        if len(run) == 1 or (n_alike == len(run) and is_word):
            return True
        n_in_series = sum(map(self._in_series, self.measures))
        return self._in_series(neighbour) and 4 * n_in_series > 3 * len(self.measures)

    def _in_series(self, column: Column) -> bool:
        return column.name in self._series or column.is_vectors

    def unread_labels(self, labels: set[str]) -> set[Column]:
        """Give the 0/1 columns that are further labels beside those that were named.

        They would leak into the features. Of a run that is not evidently all labels, those between
        the features and the named labels are features.
        """
        unread: set[Column] = set()
        for run in self.runs if self.measures else ():
            if places := [place for place, column in enumerate(run) if column.name in labels]:
                unread.update(run if self.is_evident(run) else run[places[0] :])
        return unread


def _prefix(column: Column) -> str:
    return found[0] if (found := _PREFIX.match(column.name)) else ""
