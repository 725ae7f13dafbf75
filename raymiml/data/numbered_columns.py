"""Recognise columns that are named by their numbers, and match them to columns without names."""

import re
from collections.abc import Sequence

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})(\]?)", re.DOTALL)


def numbered_places(names: Sequence[str]) -> list[int] | None:
    """Give each column's place by its number, if the names only count the columns from 0 or 1.

    The numbers may follow one word, as in x0 and x1.
    """
    found = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(found) < len(names) or len({match[1] for match in found}) != 1:
        return None
    numbers = [int(match[2]) for match in found]
    first = min(1, *numbers)
    places = [number - first for number in numbers]
    return places if sorted(places) == list(range(len(names))) else None


def places_among_unnamed(names: Sequence[str], source: object) -> list[int]:
    """Give each column's place among columns without names: by its number, or else its position.

    A word with a number may be a real name, as those of an alphabetical table are, so neither is
    safe if the two differ.
    """
    positions = list(range(len(names)))
    if (places := numbered_places(names) or positions) == positions or names[0].isdecimal():
        return places
    moved = [name for position, name in enumerate(names) if places[position] != position]
    raise InputError(
        f"{source} has the numbered columns {quoted(moved, 5)} out of order, and training's had no "
        "names to match them by. Sort them by their numbers or, if this is the order of training, "
        "give them without names."
    )
