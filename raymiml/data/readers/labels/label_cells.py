"""Read labels from their columns: a mark per column, names in a cell, or a row per entry."""

import logging
import re
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.label_lists import (
    LabelMatrix,
    NameLists,
    from_lists,
    in_natural_order,
    numbered_labels,
    spelling_key,
)
from raymiml.data.readers.ambiguity import Reading, ambiguity, warn_of_reading
from raymiml.data.readers.bag_rows import RowGrouping, factorize
from raymiml.data.readers.labels.name_cells import parse_names
from raymiml.data.readers.options import MARK_OF, ReadOptions
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.cells import parse_mark
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.table import Table, first_row

log = logging.getLogger(__name__)

_NAME = re.compile(r"""\w[^;|,'"\]]*""")
_CLASS_NUMBER = re.compile(r"\d*(\.0+)?")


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


def read_labels(
    table: Table, names: Sequence[str], grouping: RowGrouping, options: ReadOptions, joins: bool
) -> LabelMatrix:
    """Read a row of labels per sample.

    joins: a sample gets the names of all its rows. Otherwise they have to agree, as marks do.
    """
    are_classes = _are_classes(table, names, options)
    listing = list(names) if are_classes else name_columns(table, names)
    if len(listing) == 1 and len(names) == 2 and joins:
        marks = next(name for name in names if name not in listing)
        return _from_entries(table, listing[0], marks, grouping, options)
    if len(listing) < len(names):
        Y = read_marks(table, names, options)
        is_unnamed = not table.has_header
        return LabelMatrix(
            grouping.per_sample(Y, list(names), table.place), [*names], False, is_unnamed
        )
    codes, lists = parse_together(table, names, options)
    if are_classes:
        lists = [row and list(map(_class_name, row)) for row in lists]
    elif (in_cells := marks_in_cells(lists, table)) is not None:
        Y = grouping.per_sample(in_cells[codes], list(names) * len(lists[0] or ()), table.place)
        return LabelMatrix(Y, numbered_labels(Y.shape[1]), is_unnamed=True)
    if joins:
        return from_lists(_join_rows(table, codes, lists, grouping), table.source)
    keys = [None if row is None else frozenset(map(spelling_key, row)) for row in lists]
    try:
        grouping.per_sample(
            factorize(keys)[0][codes, None], [" and ".join(names)], table.place, hint=""
        )
    except InputError as error:
        keywords = {"labels": options.path, "label_columns": list(names)}
        readings = [
            Reading("the labels of all its rows, name this same file with --labels", keywords)
        ]
        raise ambiguity(str(error).strip(), readings if options.path else [], options) from None
    codes = codes[grouping.order[grouping.starts]]
    limits.require_numbers(len(codes) * len({x for row in lists for x in row or ()}), table.source)
    used, codes = np.unique(codes, return_inverse=True)
    labels = from_lists([lists[code] for code in used], table.source)
    return labels._replace(Y=labels.Y[codes])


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


def read_marks(table: Table, names: Sequence[str], options: ReadOptions) -> np.ndarray:
    """Read (n_rows, len(names)) marks as 1, 0 and NaN.

    Unless the keywords say otherwise, -1 is absent. An empty cell is not checked, or absent if
    some cell says present and none says absent.
    """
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
    if (is_minus_one := Y == -1).any():
        _question_minus_one(table, bool((Y == 0).any()), n_blank > 0, options)
        Y[is_minus_one] = MARK_OF[options.minus_one or "absent"]
    if n_blank:
        only_present = (Y == 1).any() and not (Y == 0).any()
        Y[is_blank] = MARK_OF[
            meaning := options.blank or ("absent" if only_present else "unchecked")
        ]
        reason = ", since no cell says 0" if only_present and not options.blank else ""
        meant = "absent" if meaning == "absent" else "not checked"
        log.info("%s: %d empty label cells mean %s%s.", table.source, n_blank, meant, reason)
    return Y.T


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


def _question_minus_one(
    table: Table, has_zeros: bool, has_blanks: bool, options: ReadOptions
) -> None:
    """Refuse -1 beside 0, and warn of -1 beside blanks, unless a keyword says what it means."""
    if options.minus_one or not (has_zeros or (has_blanks and options.blank != "unchecked")):
        return
    readings = [
        Reading(
            f"-1 as {minus_one}" + (f" and a blank as {blank}" if blank else ""),
            {"minus_one": minus_one} | ({"blank": blank} if blank else {}),
        )
        for minus_one in ("unchecked", "absent", "present")
        for blank in (("absent", "unchecked") if has_blanks and not options.blank else (None,))
    ]
    if has_zeros:
        problem = f"{table.source}: the labels hold both 0 and -1, so -1 may mean not checked."
        raise ambiguity(problem, readings, options)
    problem = f"{table.source}: -1 is read as absent, but beside blanks it may mean uncertain."
    warn_of_reading(problem, readings[0], options)


def parse_together(
    table: Table, names: Sequence[str], options: ReadOptions
) -> tuple[np.ndarray, NameLists]:
    """Parse columns of names as `parse_names` does one. A row has the names of them all."""
    codes, lists = parse_names(table, names[0], options)
    for name in names[1:]:
        more_codes, more = parse_names(table, name, options)
        codes, pairs = factorize(list(zip(codes.tolist(), more_codes.tolist(), strict=True)))
        lists = [_union([lists[first], more[second]]) for first, second in pairs]
    return codes, lists


def _union(lists: NameLists) -> list[str] | None:
    checked = [names for names in lists if names is not None]
    return [name for names in checked for name in names] if checked else None


def marks_in_cells(lists: NameLists, table: Table) -> np.ndarray | None:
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


def _join_rows(
    table: Table, codes: np.ndarray, lists: NameLists, grouping: RowGrouping
) -> NameLists:
    """Give each sample the names of all its rows."""
    if len(codes) == len(grouping.ids):
        return [lists[code] for code in codes[grouping.order].tolist()]
    own = [dict.fromkeys(rows.tolist()) for rows in grouping.split(codes[grouping.order])]
    log.info("%s: a sample with several rows gets the labels of them all.", table.source)
    return [_union([lists[code] for code in cells]) for cells in own]


def refuse_ballots(
    table: Table, names: Sequence[str], grouping: RowGrouping, options: ReadOptions
) -> None:
    """Refuse a picture whose rows list names that overlap but differ, as annotators' ballots do.

    Where few pictures have several rows, those are corrections or repeats.
    """
    if np.mean(grouping.sizes > 1) < 1 / 3 or name_columns(table, names) != list(names):
        return
    codes, lists = parse_together(table, names, options)
    for sample, rows in zip(grouping.ids, grouping.split(codes[grouping.order]), strict=True):
        ballots = {frozenset(map(spelling_key, lists[code] or ())) for code in rows.tolist()}
        if sum(map(len, ballots)) > len(frozenset().union(*ballots)):
            problem = (
                f'{table.source}: the rows of "{sample}" each list its labels, and disagree, as '
                "the votes of several annotators do. To weigh them, name the column that says who "
                "voted with --annotator."
            )
            keywords = {"labels": options.path, "label_columns": list(names)}
            readings = [Reading("every label that any row gives", keywords)]
            raise ambiguity(problem, readings if options.path else [], options)


def _from_entries(
    table: Table, name: str, mark: str, grouping: RowGrouping, options: ReadOptions
) -> LabelMatrix:
    """Read rows that each mark one label of one sample.

    An entry without a row is like an empty cell: not checked, or absent if no row says absent.
    """
    marks = read_marks(table, [mark], options)[:, 0]
    codes, texts = table.factorize_nonempty(name)
    names = in_natural_order(texts)
    limits.require_numbers(len(grouping.ids) * len(names), table.source)
    entries = grouping.sample_of_row, factorize(texts, names)[0][codes]
    meaning = options.blank or ("unchecked" if (marks == 0).any() else "absent")
    Y = np.full((len(grouping.ids), len(names)), MARK_OF[meaning], dtype=np.float32)
    Y[entries] = marks
    if len(rows := np.flatnonzero((Y[entries] != marks) & ~np.isnan(marks))):
        sample, label = grouping.ids[entries[0][rows[0]]], names[entries[1][rows[0]]]
        raise InputError(
            f'{table.place(int(rows[0]))}: the rows of "{sample}" disagree on "{label}". Keep one.'
        )
    meant = "absent" if meaning == "absent" else "not checked"
    log.info("%s: a label with no row in %s is %s.", table.source, quoted([name]), meant)
    return LabelMatrix(Y, names, is_open=True, unlisted=MARK_OF[meaning])
