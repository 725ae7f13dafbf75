"""The names by which a file of marks points at the samples of a run's files."""

import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches

from raymiml.core.credentials import without_credentials
from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.copies import are_identical, rows_by_key
from raymiml.data.dataset import LabeledData
from raymiml.data.groups import SPLIT_NAMES
from raymiml.data.readers.labels.label_file import in_spelling_of
from raymiml.data.readers.tables.delimited import PADDING
from raymiml.storage.tables import without_guard

_MAX_SUGGESTED_FROM = 20_000


def cell_key(text: str) -> str:
    """Give what is left of a text after it was written to a table, and read again."""
    text = without_credentials(without_guard(text))
    return unicodedata.normalize("NFC", text.strip(PADDING).strip())


class SampleNames:
    """Names each sample of several files, and finds the samples that a name stands for.

    The files' rows are counted one file after the other. As in split.parquet, a bare id belongs to
    the first file that has it, and `test:7` to the test file. `7#2` is a file's second sample
    with the id 7, if those differ.

    names: a name per row, which `find` leads back to that row.
    """

    def __init__(self, files: Mapping[str, LabeledData]) -> None:
        self.names: list[str] = []
        self._rows: dict[str, dict[str, list[int]]] = {}
        self._repeated: dict[str, dict[str, int]] = {}
        for part, data in files.items():
            own, start = list(data.ids), len(self.names)
            by_key = rows_by_key(map(cell_key, own))
            repeated = {str(k): len(r) for k, r in by_key.items() if not are_identical(data, r)}
            for key in repeated:
                mark = "#"
                while any(f"{key}{mark}{n + 1}" in by_key for n in range(repeated[key])):
                    mark += "#"
                for number, row in enumerate(by_key[key], start=1):
                    own[row] = f"{key}{mark}{number}"
            rows = {str(k): r for k, r in rows_by_key(map(cell_key, own)).items()}
            is_reused = any(self._parts_with(key) for key in [*rows, *repeated])
            self.names += [f"{part}:{name}" for name in own] if is_reused else own
            self._rows[part] = {key: [start + row for row in found] for key, found in rows.items()}
            self._repeated[part] = repeated

    @property
    def ids(self) -> list[str]:
        """The bare names of all files."""
        return [key for part in self._rows for key in [*self._rows[part], *self._repeated[part]]]

    def find(self, names: Sequence[str], source: str) -> list[list[int]]:
        """List the rows that each name stands for. An unknown name gets none."""
        keys = [self._with_folder(cell_key(name)) for name in names]
        if not any(self._locate(key) for key in keys):
            keys = in_spelling_of(self.ids, keys)
        matches = []
        for located in map(self._locate, keys):
            part, key = located or ("", "")
            if located and key not in self._rows[part]:
                raise InputError(
                    f"{source}: {self._repeated[part][key]:,} different samples have the id "
                    f'"{key}". Write "{key}#1" for the first of them, and so on.'
                )
            matches.append(self._rows[part][key] if located else [])
        return matches

    def refuse_shared(self, names: Sequence[str], source: str) -> None:
        """Raise if several files have one of these bare ids."""
        shared = {key: p for key in map(cell_key, names) if len(p := self._parts_with(key)) > 1}
        for key, (first, second, *_) in shared.items():
            raise InputError(
                f"{source}: the {first} and {second} files both have the ids {quoted(shared, 3)}. "
                f'Write "{first}:{key}" or "{second}:{key}" to say which.'
            )

    def describe_unknown(self, name: str) -> str:
        """Say what may have become of a name that is unknown."""
        key, ids = cell_key(name), self.ids
        number = _as_number(key)
        if alike := [known for known in ids if number is not None and _as_number(known) == number]:
            return (
                f'It has "{alike[0]}", and a spreadsheet rewrites such an id as a number, without '
                "its leading zeros. Import the column of ids as text, or correct them."
            )
        if near := get_close_matches(key, ids[:_MAX_SUGGESTED_FROM], n=1, cutoff=0.8):
            return f'Did you mean "{near[0]}"? Correct the id, or remove the row.'
        return f"Its ids are such as {quoted(ids[:3])}. Correct the id, or remove the row."

    def _with_folder(self, key: str) -> str:
        """Complete an id in which a report has written "..." for the folder that all share."""
        if not key.startswith((".../", "...\\")):
            return key
        return min((name for name in self.ids if name.endswith(key[3:])), key=len, default=key)

    def _parts_with(self, key: str) -> list[str]:
        return [p for p in self._rows if key in self._rows[p] or key in self._repeated[p]]

    def _locate(self, key: str) -> tuple[str, str] | None:
        """Find a name's file and its bare id. A part without a file is split from the first."""
        if parts := self._parts_with(key):
            return parts[0], key
        part, _, rest = key.partition(":")
        part = "train" if part in SPLIT_NAMES and part not in self._rows else part
        return (part, cell_key(rest)) if part in self._parts_with(cell_key(rest)) else None


def _as_number(text: str) -> Decimal | None:
    with suppress(InvalidOperation):
        return number if (number := Decimal(text)).is_finite() else None
    return None
