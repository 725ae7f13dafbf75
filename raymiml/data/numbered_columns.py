"""Recognise columns that are named by their numbers, and match them to columns without names."""

import re
from collections.abc import Sequence

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})(\.0|\D*)", re.DOTALL)


def _numbers(names: Sequence[str]) -> list[int]:
    """Give the names' numbers, or none if the names differ in anything else."""
    found = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(found) < len(names) or len({(match[1], match[3]) for match in found}) != 1:
        return []
    return [int(match[2]) for match in found]


def numbered_places(names: Sequence[str]) -> list[int] | None:
    """Give each column's place by its number, if the names only count the columns from 0 or 1.

    The numbers may stand beside one word, as in x0 and x1.
    """
    if not (numbers := _numbers(names)):
        return None
    first = min(1, *numbers)
    places = [number - first for number in numbers]
    return places if sorted(places) == list(range(len(names))) else None


def places_among_unnamed(names: Sequence[str], source: object) -> list[int]:
    """Give each column's place among columns without names: by its number, or else its position.

    A word with a number may be a real name, as those of an alphabetical table are, so neither is
    safe if the two differ.
    """
    if (places := numbered_places(names)) and names[0].removesuffix(".0").isdecimal():
        return places
    if (numbers := _numbers(names)) == sorted(numbers):
        return list(range(len(names)))
    moved = [n for n, own, due in zip(names, numbers, sorted(numbers), strict=True) if own != due]
    raise InputError(
        f"{source} has the numbered columns {quoted(moved, 5)} out of order, and training's had no "
        "names to match them by. Sort them by their numbers or, if this is the order of training, "
        "give them without names."
    )
