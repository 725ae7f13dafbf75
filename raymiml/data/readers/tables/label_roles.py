"""Decide which columns of a table are its labels, and whether its rows are votes on them."""

import re
from collections.abc import Sequence
from itertools import groupby, islice

import numpy as np

from raymiml.core.errors import InputError, quoted
from raymiml.data.groups import SPLIT
from raymiml.data.label_lists import spelling_key
from raymiml.data.readers.bag_rows import factorize, joint_codes, n_distinct_per_code
from raymiml.data.readers.labels.label_cells import (
    complement_each_other,
    is_vote_column,
    lists_names,
)
from raymiml.data.readers.options import NO_ANNOTATOR, Reading, ReadOptions, ambiguity
from raymiml.data.readers.split_columns import role_of
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.cells import Column, is_number, names_of
from raymiml.data.readers.tables.table import Table

# What labels such as "fault_dent" and "y2" have in common. "is_" and "has_" also start features.
_PREFIX = re.compile(r"[^\W_]+[\W_]|\D+(?=\d)|[a-z]+(?=[A-Z])")
_MIN_PREFIX = 5
_MAX_CUTS = 5
# A column of words with more values than this is carried along, and not learned from.
_MAX_CATEGORIES = 50
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}")
# Like a time, these say where in its sample a row belongs.
_PLACE = re.compile(
    r"(second|sec|minute|frame|window|segment|instance|call|selection|index)s?(_?(id|no|number))?"
)


def is_metadata(table: Table, column: Column) -> bool:
    """Tell whether the format or the name says that a column is neither a label nor a measure."""
    if table.known.get(column.name) == "carried" or role_of(column) == SPLIT:
        return True
    if column.is_named(usual.TIMES):
        return not column.is_marks
    return column.is_named(usual.BOOKKEEPING) and not column.is_fractional


def is_category(table: Table, column: Column, key: Column | None) -> bool:
    """Tell whether a column holds a few words that recur among the samples, as colours do."""
    if table.is_events or column.is_nested or not column.is_text or is_metadata(table, column):
        return False
    if role_of(column) or column.is_named(usual.NO_CATEGORY, usual.ANNOTATORS, usual.LABEL_WORD):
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


def may_be_label(column: Column, key: Column | None) -> bool:
    """Tell whether a column changes between samples, but not within one."""
    return len(column.distinct) > 1 and column.is_constant_within(key)


def find_labels(
    table: Table, options: ReadOptions, free: list[Column], key: str | None, has_samples: bool
) -> list[str]:
    """Find the labels among the `free` columns.

    key: the column that says which sample a row belongs to.
    has_samples: the features or files are known, so 0/1 columns can only be labels.
    """
    if known := table.known_as("labels"):
        return known
    key_column = table.get(key)
    plain = [column for column in free if not is_metadata(table, column)]
    annotator = options.annotator and table.find(options.annotator)
    if annotator and (found := _find_single_votes(plain, table[annotator], key_column)):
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
        return names_of(table.in_order(marks))

    def reading(description: str, columns: list[Column]) -> Reading:
        named = table.as_patterns(names_of(table.in_order(columns)))
        return Reading(f"{description} {quoted(named, 4)}", {options.labels_keyword: named})

    readings = vote_readings(table, key, [c.name for c in names + marks], options)
    readings += [reading("the names in", [column]) for column in names]
    for column in entries:
        readings.append(reading("a row per label, with its name and answer in", [column, *marks]))
    readings += [reading("all names in", names)] if len(names) > 1 else []
    readings += [reading("the labels", own) for own in choices if own]
    other = "something else" if names or has_samples else "a feature"
    each = f"each of {quoted(names_of(table.in_order(names, marks)))}"
    raise ambiguity(f"{table.source}: {each} could be a label or {other}.", readings, options)


def _find_names(table: Table, columns: list[Column]) -> list[Column]:
    """Find the columns that are called labels, or else those whose cells are lists of names."""
    texts = [column for column in columns if column.is_text]
    exact = (c for c in columns if c.name.lower() in usual.LABEL_NAMES and lists_names(c))
    called = table.in_order(exact, (c for c in texts if c.is_named(usual.LABEL_WORD)))
    return called or [c for c in texts if c.is_lists or table.is_events or not table.has_header]


def _is_surely_names(column: Column) -> bool:
    is_list = column.is_nested or any(re.search(r"[;|\[]", cell) for cell in column.sample)
    return is_list or column.is_named(usual.LABEL_WORD)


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
        self.measures = measures = {c for c in numbers if not (c.is_marks or c.is_mostly_marks)}
        stems = {self._series.get(c.name) for c in self.measures if table.has_header} - {None}
        self.measures.update(c for c in numbers if self._series.get(c.name) in stems)
        if numbers and numbers[-1] in self.measures:
            numbers.reverse()
        runs = (list(run) for is_in, run in groupby(numbers, lambda c: c in measures) if not is_in)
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
        last = set(self.runs[-1] if self.marks[-1] is self._numbers[-1] and not has_names else ())
        return [c for c in self.marks if c in last or may_be_label(c, self._key)]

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
            is_count = is_count and neighbour.is_constant_within(self._key)
            return self._in_series(neighbour) or not is_count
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


def with_confidence(table: Table, options: ReadOptions, keyword: str) -> tuple[Table, ReadOptions]:
    """Make the column "confidence" a label column, beside the one that names the label.

    keyword: the one that names this table's label columns.
    """
    confidence = table.find("confidence")
    if not confidence or (keyword == "labels" and options.label_file):
        return table, options
    given = list(filter(None, map(table.find, getattr(options, keyword) or ())))
    names = given or [name for name in table.names if usual.is_named(name, usual.LABEL_WORD)]
    if len(names) != 1 or not table[names[0]].is_text or table[names[0]].is_lists:
        return table, options
    others = table.apart_from(confidence, *names)
    image_id = table.find("ImageID") if names[0] == "LabelName" else None
    has_features = keyword == "labels" and not image_id and any(c.is_numeric for c in others[1:])
    if has_features or not (image_id or any(not column.is_unique for column in others[:2])):
        return table, options
    if not table[confidence].is_marks:
        values = [float(x.replace(",", ".")) for x in filter(is_number, table[confidence].distinct)]
        if values and min(values) == 0 and max(values) <= 1:
            raise InputError(
                f'{table.source}: "{confidence}" holds fractions and 0, so it is not clear which '
                "rows say that a label is present. Round it to 1 and 0."
            )
        return table, options
    labels = [*names, confidence]
    paths = {image_id: "path"} if image_id and not options.features else {}
    table = table.with_known(dict.fromkeys(labels, "labels") | paths)
    return table, options.with_keywords(**{keyword: labels}) if given else options


def with_vote_column(table: Table, labels: list[str]) -> list[str]:
    """Add the column of votes to a lone column of names, or the names to the votes.

    Either one alone would be misread.
    """
    if len(labels) != 1 or (given := table[labels[0]]).is_lists:
        return labels
    others = [c for c in table.columns.values() if c is not given and not c.is_blank]
    if lists_names(given):
        return labels + [column.name for column in others if is_vote_column(column)][:1]
    names = [c.name for c in others if is_vote_column(given) and _names_one_label(c)]
    return names[:1] + labels


def _names_one_label(column: Column) -> bool:
    return column.is_named(usual.LABEL_WORD) and lists_names(column) and not column.is_lists


def _find_single_votes(free: list[Column], annotator: Column, key: Column | None) -> list[str]:
    """Find the columns of the label and the vote, if each row is one vote.

    Either their names show that, or the labels tell apart the rows of one annotator and sample.

    key: the column that says which sample a row belongs to.
    """
    marks = [column for column in free if column.is_mostly_marks]
    named = [column for column in free if is_vote_column(column)]
    if len(votes := named or marks) != 1:
        return []
    others = [c for c in free if c not in votes and not c.is_lists and not c.is_nested]
    worded = list(filter(_names_one_label, others))
    if named and len(worded) == 1:
        return [worded[0].name, votes[0].name]
    if key is None:
        return []
    ballots = joint_codes(key.codes, annotator.codes)
    texts = worded or [column for column in others if column.is_text and not column.is_unique]
    varying = [column for column in texts if n_distinct_per_code(column.codes, ballots).max() > 1]
    # A mark that is the same on all rows of a ballot may say something else of it.
    is_vote = named or n_distinct_per_code(votes[0].codes, ballots).max() > 1
    return [varying[0].name, votes[0].name] if len(varying) == 1 and is_vote else []


def annotators_of(column: Column) -> tuple[np.ndarray, list[str]]:
    """Give each row's annotator as a code, and the names. Spellings of one become the first."""
    codes, texts = column.factorized
    merged = factorize(list(map(spelling_key, texts)))[0]
    return merged[codes], [texts[n] for n in np.unique(merged, return_index=True)[1]]


def refuse_votes(table: Table, key: str, labels: Sequence[str], options: ReadOptions) -> None:
    """Refuse to join a sample's rows if they look like votes, as one slip would become a label.

    key: the column that says which sample a row belongs to.
    """
    if not options.may_hold_votes or table[key].is_unique:
        return
    readings, lists_differ = vote_readings(table, key, labels, options), False
    if not readings and len(labels) == 1 and table[labels[0]].is_lists:
        n_lists = n_distinct_per_code(_answer_codes(table[labels[0]]), table[key].codes)
        lists_differ = bool(np.mean(n_lists > 1) >= 1 / 3) and not _are_events(table, key, labels)
    if readings or lists_differ:
        problem = (
            f"{table.source}: the rows of one sample disagree on its labels, as the votes of "
            "several annotators do. To weigh them, name the column that says who voted with "
            "--annotator."
        )
        joined = Reading("every label that any row gives", {"annotator": NO_ANNOTATOR})
        raise ambiguity(problem, [*readings, joined], options)


def vote_readings(
    table: Table, key: str | None, labels: Sequence[str], options: ReadOptions
) -> list[Reading]:
    """Offer to read rows as votes, by each column whose annotators disagree on some sample."""
    if options.annotator or not (options.may_hold_votes and key and labels) or table[key].is_unique:
        return []
    samples, said = table[key].codes, with_vote_column(table, list(labels))
    answers = joint_codes(samples, *(_answer_codes(table[name]) for name in said))
    others = table.apart_from(key, *said)
    voters = [column for column in others if column.is_named(usual.ANNOTATORS)]
    if not voters:
        # Among rows of calls or boxes, it takes three names per sample to suggest voters.
        are_events = _are_events(table, key, said)
        others = [c for c in others if c.is_text or not (are_events or c.is_fractional)]
        voters = [c for c in others if _acts_as_voter(c, samples, answers, 2 + are_events)]

    def disagree(voter: Column) -> bool:
        codes = annotators_of(voter)[0]
        n_voters = n_distinct_per_code(codes, samples)[samples]
        return bool((n_distinct_per_code(codes, answers)[answers] < n_voters).any())

    names = names_of(filter(disagree, voters))
    return [Reading(f'the votes of the annotators in "{n}"', {"annotator": n}) for n in names]


def _answer_codes(column: Column) -> np.ndarray:
    """Give each row a code that it shares with those that list the same names, in any order."""
    codes, texts = column.factorized
    names = (map(spelling_key, re.findall(r"""[^;|,'"\[\]]+""", text)) for text in texts)
    return np.asarray(factorize([frozenset(row) - {""} for row in names])[0][codes])


def _are_events(table: Table, key: str, labels: Sequence[str]) -> bool:
    """Tell whether a sample's rows differ in a place, or in three numbers, as calls or boxes do."""
    numbers = (c for name, c in table.columns.items() if c.is_numeric and name not in labels)
    varying = list(islice((c for c in numbers if not c.is_constant_within(table[key])), 3))
    has_place = any(c.is_named(usual.TIMES, _PLACE) for c in varying)
    return table.is_events or has_place or len(varying) == 3


def _acts_as_voter(column: Column, samples: np.ndarray, answers: np.ndarray, n_least: int) -> bool:
    """Tell whether a column's values behave as annotators do, whatever it is called.

    They recur, and most samples have `n_least` of them. Each gives an answer once, and some agree.
    """
    if column.is_nested or column.is_named(usual.TIMES, usual.LABEL_WORD, _PLACE):
        return False
    codes, recur = column.codes, 3 * len(column.distinct) <= 2 * len(column.cells)
    if not recur or np.median(n_distinct_per_code(codes, samples)) < n_least:
        return False
    n_votes, n_answers = joint_codes(answers, codes).max() + 1, answers.max() + 1
    return bool(n_votes > 0.9 * len(codes) and n_answers < 0.9 * n_votes)
