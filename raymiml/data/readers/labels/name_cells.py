"""Parse a column whose cells list label names."""

import ast
import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.label_lists import NameLists, spelling_key
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.bag_rows import factorize
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.cells import MISSING, as_text
from raymiml.data.readers.tables.table import Table, first_row

log = logging.getLogger(__name__)

_SEPARATORS = ";|,"
# doccano joins names with "#", and Appen puts each on a line. Both may also be part of a name.
# Each is given as an option writes it.
_DOUBTFUL_SEPARATORS = {r"\n": re.compile(r"[\r\n]"), "#": re.compile(r"[^\s#]#[^\s#]")}
_LIST_STARTS = ("[", "{", "('")
# The keys under which an object of JSON holds the names of its labels.
_NAME_KEY = re.compile(r"choices|taxonomy|\w*labels?|name|category|class")
# Spaces may separate labels if this share of the cells with spaces look like combinations.
_MIN_COMBINED, _MAX_COMPARED = 0.2, 200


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
    whole = set(map(spelling_key, options.no_label or ()))
    plain = [t for t in texts if not t.startswith(_LIST_STARTS) and spelling_key(t) not in whole]
    separator = options.separator or _find_separator(plain, table, name, options)
    if separator == " " and options.schema:
        # A model remembers that spaces separated its labels, but a later file may use a symbol.
        separator = next((s for s in ";|," if any(s in text for text in plain)), " ")
    lists: NameLists = []
    for code, text in enumerate(texts):
        try:
            if text and (spelling_key(text) in whole or text in options.expected_labels):
                lists.append([text])
            else:
                lists.append(None if text.lower() in MISSING else split_names(text, separator))
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            raise InputError(
                f'{table.place(first_row(codes, code))}: column "{name}" holds {text[:60]!r}, '
                "which cannot be read. Write names with ; between them, and close every quote."
            ) from None
    if unchecked := [text for text, row in zip(texts, lists, strict=True) if text and row is None]:
        log.info('%s: %s in "%s" means not checked.', table.source, quoted(unchecked), name)
    if not options.separator:
        _check_separator({label for row in lists for label in row or ()}, table, name, options)
    return codes, lists


def _find_separator(
    texts: Sequence[str], table: Table, name: str, options: ReadOptions
) -> str | None:
    """Find what separates the names in a cell. A model's labels show what is part of a name."""
    known = options.expected_labels
    symbols = [symbol for symbol in _SEPARATORS if not any(symbol in label for label in known)]
    symbol = next((s for s in symbols if any(s in text for text in texts)), None)
    for doubtful, pattern in _DOUBTFUL_SEPARATORS.items():
        joined = [text for text in texts if pattern.search(text) and text not in known]
        if joined and not (symbol and doubtful == "#"):
            counts = Counter(part for t in texts for part in split_names(t, doubtful))
            counts.update(known)
            if any(min(counts[x] for x in split_names(t, doubtful)) > 1 for t in joined):
                return doubtful
            raise _one_or_several(joined, doubtful, table, name, options)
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
            raise _one_or_several([t for t in texts if " " in t], " ", table, name, options)
    if not separate:
        return None
    options.inferred["separator"] = " "
    log.info('%s: spaces are taken to separate the labels in "%s".', table.source, name)
    return " "


def _one_or_several(
    cells: list[str], separator: str, table: Table, name: str, options: ReadOptions
) -> InputError:
    readings = [
        Reading("a label per word" if separator == " " else "several", {"separator": separator}),
        Reading("one label per cell", {"separator": ";"}),
    ]
    examples = quoted((" ".join(cell.split()) for cell in cells), 3)
    problem = f'{table.source}: {examples} in "{name}" could each be one label or several.'
    return ambiguity(problem, readings, options)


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


def split_names(text: str, separator: str | None) -> list[str]:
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


def _check_separator(labels: set[str], table: Table, name: str, options: ReadOptions) -> None:
    """Refuse a name that holds a separator, if a part of it is a label too."""
    for label in sorted(labels):
        for symbol in _SEPARATORS:
            if symbol in label and any(part.strip() in labels for part in label.split(symbol)):
                used = (s for s in _SEPARATORS if any(s in text for text in table[name].distinct))
                problem = (
                    f'{table.source}: "{label}" in column "{name}" could be one label or several, '
                    "since other cells separate labels in another way. Use ; throughout."
                )
                reading = Reading("one label", {"separator": next(used)})
                raise ambiguity(problem, [reading], options)
