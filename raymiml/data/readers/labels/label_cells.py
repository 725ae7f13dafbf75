"""Read what each row of a table says of its labels: marks, names, or the mark of one name."""

import logging
import re
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import counted
from raymiml.data.label_lists import LabelMatrix, NameLists, numbered_labels, spelling_key
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.labels.name_cells import parse_together
from raymiml.data.readers.options import MARK_OF, ReadOptions
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.cells import parse_mark
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.table import Table, first_row

log = logging.getLogger(__name__)

_NAME = re.compile(r"""\w[^;|,'"\]]*""")
_CLASS_NUMBER = re.compile(r"\d*(\.0+)?")
_VOTE = re.compile("vote")
_ANSWER = re.compile(r"answer|response|value|mark|judge?ment|decision|(is_)?present")
# Empty cells are asked about if more samples have them than both of these, or this many in a row.
_MAX_EMPTY_SHARE, _MAX_EMPTY, _LONG_RUN = 1 / 3, 4, 20


class RowNames(NamedTuple):
    """The labels that each row names. Rows with the same cells share a code and a list.

    marks: if each row is one entry, whether the label that it names is present.
    """

    codes: np.ndarray
    lists: NameLists
    marks: np.ndarray | None = None

    @property
    def is_checked(self) -> np.ndarray:
        """Mark the rows that say anything, if only that there is no label."""
        if self.marks is not None:
            return ~np.isnan(self.marks)
        return np.asarray(np.array([row is not None for row in self.lists])[self.codes])

    def unlisted(self, options: ReadOptions) -> float:
        """Give the mark of a label that has no row. It is like an empty cell of marks."""
        return 0 if self.marks is None else MARK_OF[_blank_mark(self.marks, options)]


def lists_names(column: Column) -> bool:
    """Tell whether a label column lists names or class numbers, and holds no marks."""
    has_class_numbers = any(text.isdecimal() and parse_mark(text) is None for text in column.sample)
    is_usual = column.name.lower() in usual.LABEL_NAMES
    has_classes = has_class_numbers or "present" in map(str.lower, column.sample)
    return not column.is_mostly_marks or (has_classes and is_usual)


def name_columns(table: Table, names: Sequence[str]) -> list[str]:
    """List those of the label columns that list names. Among several, counts are not names."""
    if len(names) == 1:
        return [name for name in names if lists_names(table[name])]
    worded = [n for n in names if usual.is_named(n, usual.LABEL_WORD) and lists_names(table[n])]
    texts = [name for name in names if table[name].is_text]
    if len(worded) == len(names) or (texts and all(table[n].is_blank or n in texts for n in names)):
        return list(names) if texts or not any(table[n].is_marks for n in names) else []
    return texts + [n for n in worded if n not in texts] if len(names) == 2 else []


def complement_each_other(columns: list[Column]) -> bool:
    """Tell whether columns share names but seldom in one row, as first and further species do."""
    rows = [[set(_NAME.findall(cell)) for cell in column.sample] for column in columns]
    for first, second in combinations(rows, 2):
        shared = [bool(a & b) for a, b in zip(first, second, strict=True) if a and b]
        if shared and (
            np.mean(shared) > 0.1 or set().union(*first).isdisjoint(set().union(*second))
        ):
            return False
    return True


def is_vote_column(column: Column) -> bool:
    """Tell whether a column is named as the one that says yes or no to a row's label."""
    is_answer = usual.is_named(column.name, _ANSWER) and column.is_mostly_marks
    return is_answer or usual.is_named(column.name, _VOTE)


def parse_labels(
    table: Table, columns: Sequence[str], samples: np.ndarray, options: ReadOptions, joins: bool
) -> LabelMatrix | RowNames:
    """Parse the label columns, in whichever form they are. A matrix has a row per row.

    samples: the sample of each row.
    joins: a sample may have a row for each of its labels.
    """
    if decoded := table.labels:
        return decoded._replace(Y=without_minus_one(decoded.Y, table.source, options))
    are_classes = _are_classes(table, columns, options)
    listing = list(columns) if are_classes else name_columns(table, columns)
    if len(columns) == 2 and joins:
        listing = [name for name in listing if not is_vote_column(table[name])]
        if len(listing) == 1:
            [mark] = set(columns).difference(listing)
            return parse_entries(table, listing[0], mark, options)
    if len(listing) < len(columns):
        Y, is_unticked = _read_marks(table, columns, options)
        if not options.blank and is_unticked.any():
            _question_empty(table, samples, is_unticked, ~is_unticked, options)
        return LabelMatrix(Y, [*columns], is_unnamed=not table.has_header)
    found = RowNames(*parse_together(table, columns, options))
    if are_classes:
        found = found._replace(lists=[row and list(map(_class_name, row)) for row in found.lists])
    elif (marks := _marks_in_cells(found.lists, table)) is not None:
        Y = without_minus_one(marks, table.source, options)[found.codes]
        return LabelMatrix(Y, numbered_labels(Y.shape[1]), is_unnamed=True)
    return _with_empty_cells(found, table, columns, samples, options)


def parse_entries(table: Table, label: str, mark: str, options: ReadOptions) -> RowNames:
    """Parse rows that each name one label, and say whether it is present."""
    marks = _read_marks(table, [mark], options)[0][:, 0]
    codes, texts = table[label].factorized
    if "" in texts:
        table.take(np.flatnonzero(marks == 1)).factorize_nonempty(label)
    meant = "absent" if _blank_mark(marks, options) == "absent" else "not checked"
    log.info('%s: a label with no row in "%s" is %s.', table.source, label, meant)
    return RowNames(codes, [[text] if text else [] for text in texts], marks)


def _with_empty_cells(
    found: RowNames, table: Table, columns: Sequence[str], samples: np.ndarray, options: ReadOptions
) -> RowNames:
    """Give the rows whose cells of names are empty their meaning."""
    is_empty = _are_empty(table, columns)
    # A column that is empty throughout holds no labels, unless the file is to be scored.
    if not is_empty.any() or (is_empty.all() and not options.schema):
        return found
    codes, lists = found.codes, [*found.lists, []]
    if table.is_events:
        # A row that holds only an id stands for an empty label file, or a recording without calls.
        is_bare = _are_empty(table, [n for n in table.names if table.known.get(n) != "id"])
        codes, is_empty = np.where(is_bare, len(lists) - 1, codes), is_empty & ~is_bare
    if not options.blank:
        words = set(map(spelling_key, options.no_label or ()))
        nones = (words.issuperset(map(spelling_key, row)) for row in found.lists if row is not None)
        is_filled = RowNames(codes, lists).is_checked
        _question_empty(table, samples, is_empty, is_filled, options, says_none=any(nones))
    if options.blank != "unchecked":
        codes = np.where(is_empty, len(lists) - 1, codes)
    return RowNames(codes, lists)


def _are_empty(table: Table, columns: Sequence[str]) -> np.ndarray:
    """Mark the rows in which all these columns are empty. A list, even an empty one, is not."""
    is_empty = np.ones(table.cells.num_rows, dtype=bool)
    for column in (table[name] for name in columns):
        has_empty = not column.is_nested and "" in column.distinct
        is_empty &= has_empty and column.factorized[0] == column.distinct.index("")
    return is_empty


def _question_empty(
    table: Table,
    samples: np.ndarray,
    is_empty: np.ndarray,
    is_filled: np.ndarray,
    options: ReadOptions,
    says_none: bool = False,
) -> None:
    """Refuse samples whose label cells are all empty, unless they are few and scattered.

    says_none: the file has another way to say that there is no label.
    """
    is_bare = (np.bincount(samples, is_empty) > 0) & (np.bincount(samples, is_filled) == 0)
    if not (n_bare := int(is_bare.sum())):
        return
    share = f"{n_bare:,} of {counted(len(is_bare), 'sample')}"
    found = f"{table.source}: the labels of {share} are empty"
    is_many = n_bare > max(_MAX_EMPTY, _MAX_EMPTY_SHARE * len(is_bare))
    # So many in a row are where the labelling stopped.
    has_run = np.ones(_LONG_RUN, dtype=bool).tobytes() in is_bare.tobytes()
    if not (is_many or has_run or says_none or options.is_trusted):
        log.info("%s, and are read as none. If nobody checked them, add --blank unchecked.", found)
        return
    readings = [
        Reading("an empty cell as no label", {"blank": "absent"}),
        Reading("an empty cell as not checked", {"blank": "unchecked"}),
    ]
    problem = (
        f"{found}, which may mean none or not checked. Write ? where nobody checked, and [] or 0 "
        "where there is none. Or say it once, for all of a run's files."
    )
    raise ambiguity(problem, readings, options)


def _are_classes(table: Table, names: Sequence[str], options: ReadOptions) -> bool:
    """Tell whether a lone column's numbers are names, though most are 0 or 1.

    A 2 among marks may be a slip, so it takes a `separator`, which only names have. A later file
    need not hold more than 0 and 1.
    """
    if len(names) > 1 or not options.separator or lists_names(table[names[0]]):
        return False
    texts = set(table[names[0]].factorized[1]) - {""}
    is_known = bool(texts) and set(map(_class_name, texts)) <= set(options.expected_labels)
    are_numbers = all(map(_CLASS_NUMBER.fullmatch, texts))
    return are_numbers and (is_known or any(parse_mark(text) is None for text in texts))


def _class_name(text: str) -> str:
    """Drop the decimals that pandas gives the whole numbers of a column with a gap."""
    return text.partition(".")[0]


def _marks_in_cells(lists: NameLists, table: Table) -> np.ndarray | None:
    """Read cells such as 1,0,1 as a mark per nameless label, or give None if they list names."""
    marks = [[parse_mark(item) for item in row or ()] for row in lists]
    if not any(marks) or any(None in row for row in marks):
        return None
    if len(lengths := set(map(len, marks))) == 1 and lengths != {1}:
        return np.array(marks, dtype=np.float32)
    if any(len(row) > 2 and len(set(row)) < len(row) for row in marks):
        raise InputError(
            f"{table.source}: the labels are lists of 0 and 1, but of {min(lengths)} to "
            f"{max(lengths)} marks. Give every sample one for each label."
        )
    return None


def _read_marks(
    table: Table, names: Sequence[str], options: ReadOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Read (n_rows, len(names)) marks as 1, 0 and NaN. Mark the rows that only blanks make 0."""
    Y = np.empty((len(names), table.cells.num_rows), dtype=np.float32)
    is_blank = np.zeros(Y.shape, dtype=bool)
    for row, blanks, name in zip(Y, is_blank, names, strict=True):
        codes, texts = table[name].factorized
        marks = [parse_mark(text) for text in texts]
        if None in marks:
            raise _not_a_mark(table, name, marks.index(None), names, options)
        np.take(np.array(marks, dtype=np.float32), codes, out=row)
        if "" in texts:
            blanks[:] = codes == texts.index("")
    n_blank = int(is_blank.sum())
    Y = without_minus_one(Y, table.source, options, has_blanks=n_blank > 0)
    if not n_blank:
        return Y.T, is_blank[0]
    Y[is_blank] = MARK_OF[meaning := _blank_mark(Y, options)]
    meant = "absent" if meaning == "absent" else "not checked"
    log.info("%s: %d empty label cells mean %s.", table.source, n_blank, meant)
    return Y.T, np.asarray(is_blank.all(axis=0)) & (meaning == "absent")


def _blank_mark(marks: np.ndarray, options: ReadOptions) -> str:
    """Say what a mark that is left out means: absent only if none says so, and some say present."""
    if options.is_trusted:
        return "unchecked"
    return options.blank or ("absent" if (marks == 1).any() and 0 not in marks else "unchecked")


def without_minus_one(
    Y: np.ndarray, source: object, options: ReadOptions, has_blanks: bool = False
) -> np.ndarray:
    """Replace -1 with what it means. It is absent, unless 0 or an empty cell may say that."""
    if np.fmin.reduce(Y, axis=None, initial=0) >= 0:
        return Y
    has_blanks = has_blanks and options.blank != "unchecked" and not options.is_trusted
    if not options.minus_one and (0 in Y or has_blanks):
        blanks = ("absent", "unchecked") if has_blanks and not options.blank else (None,)
        readings = [
            Reading(
                f"-1 as {minus_one}" + (f" and a blank as {blank}" if blank else ""),
                {"minus_one": minus_one} | ({"blank": blank} if blank else {}),
            )
            for minus_one in ("unchecked", "absent", "present")
            for blank in blanks
        ]
        other = "0" if 0 in Y else "empty cells"
        problem = f"{source}: the labels hold both {other} and -1, so -1 may mean not checked."
        raise ambiguity(problem, readings, options)
    return np.where(Y == -1, np.float32(MARK_OF[options.minus_one or "absent"]), Y)


def _not_a_mark(
    table: Table, name: str, code: int, names: Sequence[str], options: ReadOptions
) -> InputError:
    codes, texts = table[name].factorized
    problem = (
        f'{table.place(first_row(codes, code))}: label "{name}" is "{texts[code][:40]}". Use 1 for '
        "present, 0 for absent and ? for not checked."
    )
    others = table.as_patterns(other for other in names if table[other].is_marks)
    keyword = "label_columns" if options.label_file else "labels"
    readings = [Reading("only the columns of 0 and 1 as labels", {keyword: others})]
    texts = [c.name for c in table.columns.values() if c.is_text and not c.is_unique]
    more = [Reading(f'the names in "{text}"', {keyword: [text]}) for text in texts[:3]]
    if len(names) == 1 and all(map(_CLASS_NUMBER.fullmatch, table[name].factorized[1])):
        classes = {keyword: [name], "separator": ";"}
        more.insert(0, Reading(f'the numbers in "{name}" as classes', classes))
    return ambiguity(problem, readings * bool(others) + more, options)
