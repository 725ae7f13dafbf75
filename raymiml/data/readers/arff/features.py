"""Encode ARFF values as features: numbers as they are, and nominal values one-hot."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from raymiml.core.errors import GapError, InputError
from raymiml.core.messages import quoted
from raymiml.data.checks import MAX_MAGNITUDE
from raymiml.data.readers.arff.syntax import ArffAttribute, Values

_BOOLEANS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0}


class AttributeEncoder:
    """An encoder of the attributes at `positions` as a row of numeric features.

    A nominal attribute is one-hot encoded, unless it is {0,1} or {false,true}.
    `names` are the features' names, and `nominal` the one-hot attributes. `_encodings` holds each
    attribute's first column, and what `_add_attribute` returned for it.
    """

    def __init__(
        self, attributes: list[ArffAttribute], positions: Sequence[int], accepts_gaps: bool
    ) -> None:
        self._attributes, self._accepts_gaps = attributes, accepts_gaps
        self.names: list[str] = []
        self.nominal: set[str] = set()
        self._encodings: dict[int, tuple[int, dict[str | None, list[float]] | None]] = {}
        for position in positions:
            self._encodings[position] = len(self.names), self._add_attribute(attributes[position])
        self._default_row = np.zeros(len(self.names))
        defaults = {p: attributes[p].default for p in positions if attributes[p].kind == "nominal"}
        self.fill(self._default_row, defaults, "the header")

    def _add_attribute(self, attribute: ArffAttribute) -> dict[str | None, list[float]] | None:
        """Append an attribute's feature names, and map each nominal value to [offset, number]."""
        values = list(dict.fromkeys(attribute.values))
        lowered = sorted(str(value).lower() for value in values)
        if attribute.kind != "nominal" or lowered in (["0", "1"], ["false", "true"]):
            self.names.append(attribute.name)
            return {value: [0, _BOOLEANS[str(value).lower()]] for value in values} or None
        self.nominal.add(attribute.name)
        self.names += [f"{attribute.name}={value}" for value in values]
        return {value: [offset, 1] for offset, value in enumerate(values)}

    def fill(self, row: np.ndarray, values: Values, place: str) -> None:
        """Write one ARFF row's features into `row`. `place` names it in messages."""
        row[:] = self._default_row
        for position, value in values.items():
            if position not in self._encodings:
                continue
            column, codes = self._encodings[position]
            if value is None and self._accepts_gaps:
                width = len(codes or ()) if self._attributes[position].name in self.nominal else 1
                row[column : column + width] = np.nan
            elif codes is None:
                row[column] = self._parse_number(value, position, place)
            elif value is None or value not in codes:
                raise self._error(value, position, place, f"and not one of {quoted(codes)}.")
            else:
                row[column] = 0
                row[column + int(codes[value][0])] = codes[value][1]

    def _parse_number(self, value: str | None, position: int, place: str) -> float:
        with suppress(ValueError):
            # Python would read 1_0 as ten.
            if abs(number := float((value or "").replace("_", " "))) <= MAX_MAGNITUDE:
                return number
        advice = "Fill it in, or choose the other attributes with --features."
        raise self._error(value, position, place, f"which is not a finite number. {advice}")

    def _error(self, value: str | None, position: int, place: str, problem: str) -> InputError:
        name, shown = self._attributes[position].name, "?" if value is None else value[:40]
        kind = GapError if value is None else InputError
        return kind(f'{place}: attribute "{name}" holds "{shown}", {problem}')
