"""Read what each row of a table says of its labels: marks, names, or the mark of one name."""

import ast
import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, combinations, product
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.errors import InputError, counted, quoted
from raymiml.data.label_lists import LabelMatrix, NameLists, numbered_labels, spelling_key
from raymiml.data.readers.bag_rows import factorize
from raymiml.data.readers.options import BLANK_READINGS, MARK_OF, Reading, ReadOptions, ambiguity
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.cells import MISSING, Column, as_text, parse_mark
from raymiml.data.readers.tables.table import Table

log = logging.getLogger(__name__)

_NAME = re.compile(r"""\w[^;|,'"\]]*""")
_CLASS_NUMBER = re.compile(r"\d*(\.0+)?")
_VOTE = re.compile("vote")
_ANSWER = re.compile(r"answer|response|value|mark|judge?ment|decision|(is_)?present")
_MEANING = {"absent": "absent", "unchecked": "not checked"}
_MINUS_ONES = ("unchecked", "absent", "present")
# Empty cells are asked about if more samples have them than both of these, or this many in a row.
_MAX_EMPTY_SHARE, _MAX_EMPTY, _LONG_RUN = 1 / 3, 4, 20
_SEPARATORS = ";|,"
# doccano joins names with "#", and Appen puts each on a line. Both may also be part of a name.
# Each is given as an option writes it.
_DOUBTFUL_SEPARATORS = {r"\n": re.compile(r"[\r\n]"), "#": re.compile(r"[^\s#]#[^\s#]")}
_LIST_STARTS = ("[", "{", "('")
# The keys under which an object of JSON holds the names of its labels.
_NAME_KEY = re.compile(r"choices|taxonomy|\w*labels?|name|category|class")
# Spaces may separate labels if this share of the cells with spaces look like combinations.
_MIN_COMBINED, _MAX_COMPARED = 0.2, 200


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


ParsedRows = LabelMatrix | RowNames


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
        are_apart = set().union(*first).isdisjoint(chain(*second))
        if shared and (are_apart or np.mean(shared) > 0.1):
            return False
    return True


def is_vote_column(column: Column) -> bool:
    """Tell whether a column is named as the one that says yes or no to a row's label."""
    is_answer = column.is_named(_ANSWER) and column.is_mostly_marks
    return is_answer or column.is_named(_VOTE)


def parse_labels(
    table: Table, columns: Sequence[str], samples: np.ndarray, options: ReadOptions, joins: bool
) -> ParsedRows:
    """Parse the label columns, in whichever form they are. A matrix has a row per row.

    samples: the sample of each row.
    joins: a sample may have a row for each of its labels.
    """
    if decoded := table.labels:
        return decoded._replace(Y=_without_minus_one(decoded.Y, table.source, options))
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
        Y = _without_minus_one(marks, table.source, options)[found.codes]
        return LabelMatrix(Y, numbered_labels(Y.shape[1]), is_unnamed=True)
    return _with_empty_cells(found, table, columns, samples, options)


def parse_entries(table: Table, label: str, mark: str, options: ReadOptions) -> RowNames:
    """Parse rows that each name one label, and say whether it is present."""
    marks = _read_marks(table, [mark], options)[0][:, 0]
    codes, texts = table[label].factorized
    if "" in texts:
        table.take(np.flatnonzero(marks == 1)).factorize_nonempty(label)
    meant = _MEANING[_blank_mark(marks, options)]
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
        nones = (all(map(options.means_none, row)) for row in found.lists if row is not None)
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
        is_empty &= has_empty and column.codes == column.distinct.index("")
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
    if is_many or has_run or says_none or options.is_trusted:
        problem = (
            f"{found}, which may mean none or not checked. Write ? where nobody checked, and [] or "
            "0 where there is none. Or say it once, for all of a run's files."
        )
        raise ambiguity(problem, BLANK_READINGS, options)
    log.info("%s, and are read as none. If nobody checked them, add --blank unchecked.", found)


def _are_classes(table: Table, names: Sequence[str], options: ReadOptions) -> bool:
    """Tell whether a lone column's numbers are names, though most are 0 or 1.

    A 2 among marks may be a slip, so it takes a `separator`, which only names have. A later file
    need not hold more than 0 and 1.
    """
    if len(names) > 1 or not options.separator or lists_names(table[names[0]]):
        return False
    texts = set(table[names[0]].distinct) - {""}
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
            f"{max(lengths)} values. Give every sample one for each label."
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
        if None in (marks := list(map(parse_mark, texts))):
            raise _not_a_mark(table, name, texts[marks.index(None)], names, options)
        np.take(np.array(marks, dtype=np.float32), codes, out=row)
        if "" in texts:
            blanks[:] = codes == texts.index("")
    n_blank = int(is_blank.sum())
    Y = _without_minus_one(Y, table.source, options, has_blanks=n_blank > 0)
    if not n_blank:
        return Y.T, is_blank[0]
    Y[is_blank] = MARK_OF[meaning := _blank_mark(Y, options)]
    log.info("%s: %d empty label cells mean %s.", table.source, n_blank, _MEANING[meaning])
    return Y.T, np.asarray(is_blank.all(axis=0)) & (meaning == "absent")


def _blank_mark(marks: np.ndarray, options: ReadOptions) -> str:
    """Say what a mark that is left out means: absent only if none says so, and some say present."""
    if options.is_trusted:
        return "unchecked"
    return options.blank or ("absent" if (marks == 1).any() and 0 not in marks else "unchecked")


def _without_minus_one(
    Y: np.ndarray, source: object, options: ReadOptions, has_blanks: bool = False
) -> np.ndarray:
    """Replace -1 with what it means. It is absent, unless 0 or an empty cell may say that."""
    if np.fmin.reduce(Y, axis=None, initial=0) >= 0:
        return Y
    has_blanks = has_blanks and options.blank != "unchecked" and not options.is_trusted
    if not options.minus_one and (0 in Y or has_blanks):
        readings = [Reading(f"-1 as {mark}", {"minus_one": mark}) for mark in _MINUS_ONES]
        if has_blanks and not options.blank:
            readings = [
                Reading(f"{description} and a blank as {blank}", keywords | {"blank": blank})
                for (description, keywords), blank in product(readings, _MEANING)
            ]
        other = "0" if 0 in Y else "empty cells"
        problem = f"{source}: the labels hold both {other} and -1, so -1 may mean not checked."
        raise ambiguity(problem, readings, options)
    return np.where(Y == -1, np.float32(MARK_OF[options.minus_one or "absent"]), Y)


def _not_a_mark(
    table: Table, name: str, text: str, names: Sequence[str], options: ReadOptions
) -> InputError:
    keyword, readings = options.labels_keyword, []
    if others := table.as_patterns(other for other in names if table[other].is_marks):
        readings.append(Reading("only the columns of 0 and 1 as labels", {keyword: others}))
    if len(names) == 1 and all(map(_CLASS_NUMBER.fullmatch, table[name].distinct)):
        classes = {keyword: [name], "separator": ";"}
        readings.append(Reading(f'the numbers in "{name}" as classes', classes))
    texts = [c.name for c in table.columns.values() if c.is_text and not c.is_unique]
    readings += [Reading(f'the names in "{own}"', {keyword: [own]}) for own in texts[:3]]
    problem = f'{table.place_of(name, text)}: label "{name}" is "{text[:40]}".'
    mend = "Use 1 for present, 0 for absent and ? for not checked."
    return ambiguity(f"{problem} {mend}", readings, options)


def parse_together(
    table: Table, names: Sequence[str], options: ReadOptions
) -> tuple[np.ndarray, NameLists]:
    """Parse columns into each row's code, and for each code the names in all its cells.

    A code has None if its cells are all empty, or say not checked.
    """
    codes, lists = _parse_names(table, names[0], options)
    for name in names[1:]:
        more_codes, more = _parse_names(table, name, options)
        codes, pairs = factorize(list(zip(codes.tolist(), more_codes.tolist(), strict=True)))
        lists = [union([lists[first], more[second]]) for first, second in pairs]
    return codes, lists


def union(lists: NameLists) -> list[str] | None:
    """Join the lists that were checked, or give None if none was."""
    checked = [names for names in lists if names is not None]
    return [name for names in checked for name in names] if checked else None


def _parse_names(table: Table, name: str, options: ReadOptions) -> tuple[np.ndarray, NameLists]:
    column = table[name]
    if column.is_nested:
        cells = column.cells.to_pylist()
        codes, rows = factorize([None if cell is None else tuple(names_in(cell)) for cell in cells])
        return codes, [None if row is None else list(row) for row in rows]
    codes, texts = column.factorized
    plain = [t for t in texts if not (t.startswith(_LIST_STARTS) or options.means_none(t))]
    separator = options.separator or _find_separator(plain, column, options)
    if separator == " " and options.schema:
        # A model remembers that spaces separated its labels, but a later file may use a symbol.
        separator = next((s for s in ";|," if any(s in text for text in plain)), " ")
    lists: NameLists = []
    for text in texts:
        try:
            if text and (options.means_none(text) or text in options.expected_labels):
                lists.append([text])
            else:
                lists.append(None if text.lower() in MISSING else _split_names(text, separator))
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            raise InputError(
                f'{table.place_of(name, text)}: column "{name}" holds {text[:60]!r}, '
                "which cannot be read. Write names with ; between them, and close every quote."
            ) from None
    if unchecked := [text for text, row in zip(texts, lists, strict=True) if text and row is None]:
        log.info('%s: %s in "%s" means not checked.', table.source, quoted(unchecked), name)
    if not options.separator:
        _check_separator({label for row in lists for label in row or ()}, column, options)
    return codes, lists


def _find_separator(texts: Sequence[str], column: Column, options: ReadOptions) -> str | None:
    """Find what separates the names in a cell. A model's labels show what is part of a name."""
    known = options.expected_labels
    symbols = [symbol for symbol in _SEPARATORS if not any(symbol in label for label in known)]
    symbol = next((s for s in symbols if any(s in text for text in texts)), None)
    for doubtful, pattern in _DOUBTFUL_SEPARATORS.items():
        joined = [text for text in texts if pattern.search(text) and text not in known]
        if joined and not (symbol and doubtful == "#"):
            counts = Counter(part for t in texts for part in _split_names(t, doubtful))
            counts.update(known)
            if any(min(counts[x] for x in _split_names(t, doubtful)) > 1 for t in joined):
                return doubtful
            raise _one_or_several(joined, doubtful, column, options)
    if symbol:
        return symbol
    cells = list(dict.fromkeys(tuple(spelling_key(text).split()) for text in texts if text))
    if not (spaced := [cell for cell in cells if len(cell) > 1]):
        return None
    words = {word for cell in cells for word in cell}
    if known:
        keys = set(map(spelling_key, known))
        separate = any(map(keys.issuperset, spaced)) and not any(" " in label for label in known)
    elif not (separate := all(re.fullmatch(r"-?\d+(\.0)?", word) for word in words)):
        are_combined = _share_combined(spaced, cells) >= _MIN_COMBINED
        separate = are_combined and len(cells) > len(words)
        if not separate and (are_combined or len(spaced) > len(words)):
            raise _one_or_several([t for t in texts if " " in t], " ", column, options)
    if not separate:
        return None
    options.inferred["separator"] = " "
    log.info('%s: spaces are taken to separate the labels in "%s".', column.source, column.name)
    return " "


def _one_or_several(
    cells: list[str], separator: str, column: Column, options: ReadOptions
) -> InputError:
    split = Reading("a label per word" if separator == " " else "several", {"separator": separator})
    examples = quoted((" ".join(cell.split()) for cell in cells), 3)
    problem = f'{column.source}: {examples} in "{column.name}" could each be one label or several.'
    return ambiguity(problem, [split, Reading("one label per cell", {"separator": ";"})], options)


def _share_combined(spaced: list[tuple[str, ...]], cells: list[tuple[str, ...]]) -> float:
    """Give the share of the cells with spaces whose words combine as freely as tags do.

    A name puts a new word before a kind, as "barn owl" does. Tags also add words to another cell's,
    start with a word that ends another cell, or hold their own words together with an underscore.
    """
    # A Latin name such as "Bubo bubo" shows nothing.
    cells = [cell for cell in cells if len(set(cell)) == len(cell)]
    last_words, sets = {cell[-1] for cell in cells}, [set(cell) for cell in cells if len(cell) > 1]

    def is_combined(cell: tuple[str, ...]) -> bool:
        own = set(cell)
        return cell[0] in last_words or "_" in "".join(cell) or any(other < own for other in sets)

    return float(np.mean([is_combined(cell) for cell in spaced[:_MAX_COMPARED]]))


def _split_names(text: str, separator: str | None) -> list[str]:
    """Split a cell into label names, at the separator or as a list of Python or JSON."""
    if not text.startswith(_LIST_STARTS):
        text, separator = "\n".join(text.splitlines()), separator and separator.replace(r"\n", "\n")
        parts = text.split(None if separator == " " else separator) if separator else [text]
        parts = [part.replace("\n", " ") for part in parts]
    elif not {"'", '"'} & set(text) and text[-1] in "]}":
        parts = re.split("[,;|]" if re.search(r"[^-0-9.\s]", text[1:-1]) else r"[,\s]", text[1:-1])
    else:
        with suppress(ValueError):
            return names_in(json.loads(text))
        # pandas writes a list as Python does, and an array without the commas.
        return names_in(ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1, \2", text)))
    return [part.strip() for part in parts if part.strip()]


def names_in(value: Any) -> list[str]:
    """List the label names in a value of JSON: a name, a list of them, or an object with one."""
    if isinstance(value, dict):
        if value.get("confidence") == 0:
            return []
        keys = [key for key in value if _NAME_KEY.fullmatch(str(key))]
        if not keys:
            raise InputError(f'{value!s:.60} has no key that names a label, such as "label".')
        return names_in(value[next((key for key in keys if "label" in key), keys[0])])
    if isinstance(value, list | tuple | set):
        return [name for item in value for name in names_in(item)]
    return [as_text(value)] if as_text(value) else []


def _check_separator(labels: set[str], column: Column, options: ReadOptions) -> None:
    """Refuse a name that holds a separator, if a part of it is a label too."""
    for label, symbol in product(sorted(labels), _SEPARATORS):
        if symbol in label and any(part.strip() in labels for part in label.split(symbol)):
            used = next(s for s in _SEPARATORS if any(s in text for text in column.distinct))
            problem = (
                f'{column.source}: "{label}" in column "{column.name}" could be one label or '
                "several, since other cells separate labels in another way. Use ; throughout."
            )
            raise ambiguity(problem, [Reading("one label", {"separator": used})], options)
