"""Parse a column whose cells list label names."""

import ast
import json
import logging
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.label_lists import NameLists, spelling_key
from raymiml.data.readers.ambiguity import Reading, ambiguity, warn_of_reading
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.cells import MISSING, as_text
from raymiml.data.readers.tables.table import Table, first_row

log = logging.getLogger(__name__)

_SEPARATORS = ";|,"
_LIST_STARTS = ("[", "{", "('")
# The keys under which an object of JSON holds the names of its labels.
_NAME_KEY = re.compile(r"choices|taxonomy|\w*labels?|name|category|class")


def parse_names(table: Table, name: str, options: ReadOptions) -> tuple[np.ndarray, NameLists]:
    """Parse a column into each row's code, and a list of names per code or None for not checked."""
    column = table[name]
    if column.is_nested:
        codes = np.arange(len(column.cells))
        return codes, [cell and names_in(cell) for cell in column.cells.to_pylist()]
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
            if not text:
                lists.append(None if options.blank == "unchecked" else [])
            elif spelling_key(text) in whole or text in options.expected_labels:
                lists.append([text])
            else:
                lists.append(None if text.lower() in MISSING else split_names(text, separator))
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            raise InputError(
                f'{table.place(first_row(codes, code))}: column "{name}" holds {text[:60]!r}, '
                "which cannot be read. Write names on one line with ; between them, and close "
                "every quote."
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
    if symbol := next((s for s in symbols if any(s in text for text in texts)), None):
        return symbol
    if not _spaces_separate(texts, known):
        return None
    options.inferred["separator"] = " "
    log.info('%s: spaces are taken to separate the labels in "%s".', table.source, name)
    return " "


def _spaces_separate(texts: Sequence[str], known: Collection[str]) -> bool:
    """Tell whether spaces separate labels, or are part of their names.

    Distinct cells that outnumber their words are combinations of those words.
    """
    cells = set(map(spelling_key, filter(None, texts)))
    words = {word for cell in cells for word in cell.split()}
    spaced = [cell for cell in cells if " " in cell]
    if known:
        are_known = any(set(cell.split()) <= set(map(spelling_key, known)) for cell in spaced)
        return are_known and not any(" " in label for label in known)
    if all(re.fullmatch(r"-?\d+(\.0)?", word) for word in words):
        return bool(spaced)
    return len(cells) > len(words)


def split_names(text: str, separator: str | None) -> list[str]:
    """Split a cell into label names, at the separator or as a list of Python or JSON."""
    if ("\n" in text or "\r" in text) and not text.startswith("["):
        raise ValueError(text)
    if not text.startswith(_LIST_STARTS):
        parts = text.split(None if separator == " " else separator) if separator else [text]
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
    """Refuse mixed separators, and warn of names that may be several with spaces between."""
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
    keys = set(map(spelling_key, labels))
    spaced = sorted(label for label in labels if " " in label)
    words = [word for key in keys for word in key.split()]
    has_other = any(symbol in text for text in table[name].distinct for symbol in ";|,[")
    least = 1 if all(map(str.islower, spaced)) else 1.4
    do_recur = not has_other and len(words) > least * len(set(words))
    joined = [label for label in spaced if do_recur or keys.issuperset(label.casefold().split())]
    if joined and not options.schema:
        problem = f"{table.source}: {quoted(joined, 4)} are read as one label each."
        warn_of_reading(problem, Reading("a label per word", {"separator": " "}), options)
