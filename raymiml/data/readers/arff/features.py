"""ARFF values as features: a number as it is, and a nominal value as one 1 among zeros."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.checks import MAX_MAGNITUDE
from raymiml.data.readers.arff.syntax import Attribute, Values

_SWITCHES = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0}


class Encoder:
    """For the `picked` positions among `attributes`. One that is {0,1} stays one feature."""

    def __init__(self, attributes: list[Attribute], picked: Sequence[int]) -> None:
        self._attributes = attributes
        self.names: list[str] = []
        self.nominal: set[str] = set()
        self._places: dict[int, tuple[int, dict[str | None, list[float]] | None]] = {}
        for position in picked:
            self._places[position] = len(self.names), self._add(attributes[position])
        self._blank = np.zeros(len(self.names))
        left_out = {p: attributes[p].left_out for p in picked if attributes[p].kind == "nominal"}
        self.fill(self._blank, left_out, "the header")

    def _add(self, attribute: Attribute) -> dict[str | None, list[float]] | None:
        values = list(dict.fromkeys(attribute.values))
        lowered = sorted(str(value).lower() for value in values)
        if attribute.kind != "nominal" or lowered in (["0", "1"], ["false", "true"]):
            self.names.append(attribute.name)
            return {value: [0, _SWITCHES[str(value).lower()]] for value in values} or None
        self.nominal.add(attribute.name)
        self.names += [f"{attribute.name}={value}" for value in values]
        return {value: [offset, 1] for offset, value in enumerate(values)}

    def fill(self, row: np.ndarray, values: Values, place: str) -> None:
        row[:] = self._blank
        for position, value in values.items():
            if position not in self._places:
                continue
            column, codes = self._places[position]
            if codes is None:
                row[column] = self._number(value, position, place)
            elif value is None or value not in codes:
                raise self._error(value, position, place, f"and not one of {quoted(codes)}.")
            else:
                row[column] = 0
                row[column + int(codes[value][0])] = codes[value][1]

    def _number(self, value: str | None, position: int, place: str) -> float:
        with suppress(ValueError):
            # Python would read 1_0 as ten.
            if abs(number := float((value or "").replace("_", " "))) <= MAX_MAGNITUDE:
                return number
        advice = "Fill it in, or choose the other attributes with --features."
        raise self._error(value, position, place, f"which is not a finite number. {advice}")

    def _error(self, value: str | None, position: int, place: str, problem: str) -> InputError:
        name, shown = self._attributes[position].name, "?" if value is None else value[:40]
        return InputError(f'{place}: attribute "{name}" holds "{shown}", {problem}')
