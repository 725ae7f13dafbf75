"""Tell what a cell or a `Column` holds: numbers, marks of labels, names, or nothing."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core.errors import InputError
from raymiml.data.readers.bag_rows import factorize, n_distinct_per_code
from raymiml.data.readers.tables.usual_names import is_named

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null")
NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")

_MARK_OF_WORD = {
    **dict.fromkeys(("true", "yes", "y", "x", "present"), 1.0),
    **dict.fromkeys(("false", "no", "n", "absent"), 0.0),
    **dict.fromkeys((*MISSING, "none"), np.nan),
}
_SAMPLE_ROWS, _SLICE_ROWS = 500, 50
_NUMBER_LIKE = re.compile(r"[^\w]{0,3}\d([\d.,'\u2019\s]*\d)?([eE][-+]?\d+)?(\.|\s?[^\d\s.]{0,4})")
# A decimal comma, or thousands between commas or spaces.
_GROUPED = re.compile(r"[-+]?(\d*,\d+([eE][-+]?\d+)?|\d{1,3}([,.\s]\d{3})+([.,]\d+)?)")
# What NumPy, torch and JSON write around a vector's numbers, and between them.
VECTOR_WRAPPING = r"^(\w+\()?[\[({\s]*|[\])}\s]*(,\s*(dtype|device)=.*)?$"
VECTOR_SEPARATOR = r"\s*[,;]\s*|\s+"


def as_text(value: object) -> str:
    """Convert a cell to text, with "" for a missing value and 7 for 7.0."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        return "" if value != value else repr(value).removesuffix(".0")
    return "" if value is None else str(value)


def is_number(text: str) -> bool:
    return NUMBER.fullmatch(text) is not None


@lru_cache(maxsize=1024)
def parse_mark(text: str) -> float | None:
    """Parse a cell as 1, 0, -1 or NaN for not checked. Any other text gives None."""
    if text.lower() in _MARK_OF_WORD:
        return _MARK_OF_WORD[text.lower()]
    try:
        number = float(text.replace(",", ".").replace("_", " "))
    except ValueError:
        return None
    return number if number in (-1, 0, 1) else None


@dataclass(frozen=True, eq=False)
class Column:
    """A named column of raw cells. Most of its properties look at a sample of the rows."""

    name: str
    cells: pa.ChunkedArray
    source: str

    @cached_property
    def _sampled(self) -> pa.ChunkedArray:
        if len(self.cells) <= _SAMPLE_ROWS:
            return self.cells
        rows = np.unique(np.linspace(0, len(self.cells) - 1, _SAMPLE_ROWS).astype(int))
        if len(self.cells) <= _SAMPLE_ROWS**2:
            return self.cells.take(rows)
        # `take` would first join all of a long column's chunks.
        slices = (self.cells.slice(row, _SLICE_ROWS) for row in rows[::_SLICE_ROWS])
        return pa.chunked_array([chunk for part in slices for chunk in part.chunks])

    @cached_property
    def sample(self) -> list[str]:
        """Some cells from all over the column, as text."""
        return [as_text(value) for value in self._sampled.to_pylist()]

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """The sample as floats, if all are plain numbers. It spares a wide table Python's loops."""
        if not (is_numeric_type(self.cells.type) or self.cells.type == pa.string()):
            return None
        try:
            return np.asarray(self._sampled.cast(pa.float64(), safe=False).to_numpy())
        except pa.ArrowInvalid:
            return None

    @cached_property
    def _mark_counts(self) -> tuple[int, int]:
        """Count the sampled cells that say present or absent, and those that are no marks."""
        if (numbers := self.numbers) is not None:
            n_marks = np.count_nonzero((numbers == 0) | (abs(numbers) == 1))
            return int(n_marks), int(np.count_nonzero(numbers == numbers) - n_marks)
        marks = [(parse_mark(text), count) for text, count in Counter(self.sample).items()]
        return sum(n for x, n in marks if x in (-1, 0, 1)), sum(n for x, n in marks if x is None)

    @cached_property
    def is_marks(self) -> bool:
        """Whether every cell reads as present, absent or not checked."""
        may_be = not (self.is_nested or self._mark_counts[1])
        return may_be and None not in map(parse_mark, self.distinct)

    @property
    def is_mostly_marks(self) -> bool:
        """Whether more cells say present or absent than anything else. The rest may be typos."""
        return self._mark_counts[0] > self._mark_counts[1]

    @property
    def is_blank(self) -> bool:
        return self._mark_counts == (0, 0)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most cells are meant as numbers. The rest are refused when they are read.

        A number counts even with a unit, a currency, brackets, grouped digits or a typeset minus.
        """
        if is_numeric_type(self.cells.type) or self.numbers is not None:
            return self.cells.type != pa.string() or not self.is_blank
        if pa.types.is_temporal(self.cells.type) or self.is_nested or self.number_lists:
            return False
        texts = [text for text in self.sample if text.lower() not in MISSING]
        numbers = (t for t in texts if t.count(".") < 2 or _GROUPED.fullmatch(t))
        return 2 * sum(bool(_NUMBER_LIKE.fullmatch(text)) for text in numbers) >= max(len(texts), 1)

    @property
    def is_boolean(self) -> bool:
        words = {text.lower() for text in self.sample} - {""}
        return bool(words) and words <= {"true", "false"}

    @cached_property
    def is_fractional(self) -> bool:
        if self.numbers is not None:
            return bool((np.nan_to_num(self.numbers, posinf=0, neginf=0) % 1).any())
        return self.is_numeric and any(re.search(r"[.,]\d*[1-9]", text) for text in self.sample)

    @cached_property
    def number_lists(self) -> list[list[str]]:
        """Some cells as lists of numbers, if the column holds those as text, and else nothing."""
        if self.numbers is not None or self.is_nested:
            return []
        texts = [text for text in self.sample if text.lower() not in MISSING][:30]
        lists = [re.split(VECTOR_SEPARATOR, re.sub(VECTOR_WRAPPING, "", text)) for text in texts]
        pairs = zip(lists, texts, strict=True)
        n_several = sum(len(row) > 1 and not _GROUPED.fullmatch(text) for row, text in pairs)
        items = (item for row in lists for item in row if item not in ("...", "nan", ""))
        return lists if 5 * n_several > len(lists) and all(map(is_number, items)) else []

    @cached_property
    def is_vectors(self) -> bool:
        """Whether the cells list measures, as an embedding's do, and not marks or class numbers."""
        items = [item for row in self.number_lists for item in row if parse_mark(item) is None]
        lengths = set(map(len, self.number_lists))
        is_long = len(lengths) == 1 and max(lengths) > 8
        return any(is_long or "." in item for item in items)

    @property
    def is_measure(self) -> bool:
        return self.is_numeric or self.is_vectors

    @property
    def is_nested(self) -> bool:
        return bool(pa.types.is_nested(self.cells.type))

    @property
    def is_text(self) -> bool:
        """Whether the cells are words or lists of them, and no numbers or marks."""
        return not (self.is_measure or self.is_mostly_marks or self.is_blank)

    @cached_property
    def is_lists(self) -> bool:
        """Whether cells list names: as lists, or with a separator between names that recur."""
        if not self.is_text or self.is_nested:
            return self.is_text and is_list(self.cells.type)
        if self.number_lists or any(re.match(r"\[(?!\[)", text) for text in self.sample):
            return True
        cells = [{x.strip() for x in re.split("[;|,]", text)} for text in set(self.sample) if text]
        counts = Counter(name for names in cells for name in names)
        n_recurring = sum(count > 1 for count in counts.values())
        return any(len(names) > 1 for names in cells) and 2 * n_recurring >= len(counts)

    @cached_property
    def factorized(self) -> tuple[np.ndarray, list[str]]:
        """Each row's code, and the column's distinct texts in order of appearance."""
        if self.is_nested:
            return factorize([as_text(value) for value in self.cells.to_pylist()])
        cells = self.cells
        try:
            if pa.types.is_dictionary(cells.type):
                cells = cells.cast(cells.type.value_type)
            encoded = pc.dictionary_encode(cells, null_encoding="encode").combine_chunks()
            values = encoded.dictionary.to_pylist()
        except (pa.ArrowException, OverflowError, ValueError) as error:
            message = f'{self.source}: column "{self.name}" cannot be read: {error}.'
            raise InputError(message) from error
        # Values that differ may have the same text.
        merged, texts = factorize([as_text(value) for value in values])
        codes = encoded.indices.to_numpy()
        return codes if len(texts) == len(values) else merged[codes], texts

    @property
    def codes(self) -> np.ndarray:
        return self.factorized[0]

    @property
    def distinct(self) -> list[str]:
        return self.factorized[1]

    def map(self, function: Callable[[str], Any], dtype: Any = None) -> np.ndarray:
        """Apply a function to each distinct text, and give its result for each row."""
        return np.asarray(np.array(list(map(function, self.distinct)), dtype)[self.codes])

    def is_named(self, *patterns: re.Pattern[str]) -> bool:
        return is_named(self.name, *patterns)

    @property
    def is_unique(self) -> bool:
        """Whether no two rows have the same cell."""
        return len(self.distinct) == len(self.cells)

    def is_constant_within(self, key: "Column | None") -> bool:
        """Tell whether all rows that share a cell of `key` have the same cell here."""
        if key is None or key.is_unique:
            return True
        one_per_key = np.empty(len(key.distinct), self.codes.dtype)
        one_per_key[key.codes] = self.codes
        return np.array_equal(one_per_key[key.codes], self.codes)

    def is_unique_within(self, key: "Column") -> bool:
        """Tell whether no two rows that share a cell of `key` have the same cell here."""
        return bool(n_distinct_per_code(self.codes, key.codes).sum() == len(self.cells))


def names_of(columns: Iterable[Column]) -> list[str]:
    return [column.name for column in columns]


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


@lru_cache
def is_numeric_type(data_type: pa.DataType) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(data_type) for test in tests)
