"""Decode ARFF's rows as one matrix, and take columns of text or a block of features from it."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from raymiml.core import limits
from raymiml.core.errors import GapError, InputError
from raymiml.core.messages import quoted
from raymiml.data.checks import MAX_MAGNITUDE
from raymiml.data.readers.arff.syntax import ArffAttribute, split_row

_BOOLEANS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0}


class ArffValues:
    """Rows as Weka holds them: a number as it is, a text as its code, and a missing value as NaN.

    What a sparse row leaves out is 0 either way. The attributes in `as_text` are coded as the
    nominal ones are, and all others have to be numbers.
    """

    def __init__(
        self, rows: list[tuple[str, str]], attributes: list[ArffAttribute], as_text: Collection[str]
    ) -> None:
        self.places, self._attributes = [place for place, _ in rows], attributes
        self._position = {attribute.name: n for n, attribute in enumerate(attributes)}
        self._codes = {
            n: {text: code for code, text in enumerate(dict.fromkeys(a.values or [a.default]))}
            for n, a in enumerate(attributes)
            if a.values or a.name in as_text
        }
        self._matrix = np.zeros((len(rows), len(attributes)))
        for (place, line), row in zip(rows, self._matrix, strict=True):
            for n, value in split_row(line, attributes, place).items():
                if value is None:
                    row[n] = np.nan
                elif (codes := self._codes.get(n)) is not None:
                    row[n] = codes.setdefault(value, len(codes))
                else:
                    row[n] = _parse_number(value, attributes[n].name, place)

    def column(self, name: str, missing: str = "") -> pa.Array:
        """Give an attribute's values. Among texts, `missing` stands for ARFF's question mark."""
        n = self._position[name]
        values = pa.array(self._matrix[:, n], from_pandas=True)
        if n not in self._codes:
            return values
        texts = pa.array(list(self._codes[n]), pa.large_string())
        return texts.take(values.cast("int64")).fill_null(missing)

    def features(
        self, names: Sequence[str], accepts_gaps: bool, source: object, n_file_bytes: int
    ) -> tuple[np.ndarray, list[str]]:
        """Encode these attributes as a matrix, and name its columns."""
        attributes = [self._attributes[self._position[name]] for name in names]
        values = self._matrix.take([self._position[name] for name in names], axis=1)
        for row, column in () if accepts_gaps else np.argwhere(np.isnan(values))[:1]:
            raise GapError(f'{self.places[row]}: attribute "{names[column]}" holds "?".')
        encoded = [f for attribute in attributes for f in _feature_names(attribute)]
        limits.require_numbers(len(values) * len(encoded), source, n_file_bytes)
        if not self._codes.keys() & map(self._position.get, names):
            return values, encoded
        blocks = map(self._encode, attributes, values.T)
        return np.column_stack(list(blocks)), encoded

    def _encode(self, attribute: ArffAttribute, values: np.ndarray) -> np.ndarray:
        """Look up the features of each row's code. The last row of the lookup is that of a gap."""
        if (codes := self._codes.get(self._position[attribute.name])) is None:
            return values
        declared = list(dict.fromkeys(attribute.values))
        rows = np.nan_to_num(values, nan=-1).astype(int)
        for row in np.flatnonzero(rows >= len(declared))[:1]:
            raise InputError(
                f'{self.places[row]}: attribute "{attribute.name}" holds '
                f'"{list(codes)[rows[row]]!s:.40}", and not one of {quoted(declared)}.'
            )
        if not is_one_hot(attribute):
            return np.array([*(_BOOLEANS[str(text).lower()] for text in declared), np.nan])[rows]
        return np.where(rows[:, None] < 0, np.nan, rows[:, None] == np.arange(len(declared)))


def is_one_hot(attribute: ArffAttribute) -> bool:
    """Tell whether an attribute becomes a 0/1 feature for each of its values."""
    lowered = sorted(str(value).lower() for value in set(attribute.values))
    return lowered not in ([], ["0", "1"], ["false", "true"])


def _feature_names(attribute: ArffAttribute) -> list[str]:
    values = dict.fromkeys(attribute.values)
    return [f"{attribute.name}={v}" for v in values] if is_one_hot(attribute) else [attribute.name]


def _parse_number(value: str, name: str, place: str) -> float:
    with suppress(ValueError):
        # Python would read 1_0 as ten.
        if abs(number := float(value.replace("_", " "))) <= MAX_MAGNITUDE:
            return number
    raise InputError(
        f'{place}: attribute "{name}" holds "{value[:40]}", which is not a finite number. Fill it '
        "in, or choose the other attributes with --features."
    )
