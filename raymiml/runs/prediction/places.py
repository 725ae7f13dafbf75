"""Where instances lie in their sample, by the columns that they carry: in time, or on a slide."""

import re

import numpy as np
from scipy.spatial import KDTree

from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData, is_nonempty
from raymiml.data.readers.tables.feature_cells import number_columns
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import SPAN, is_named
from raymiml.storage.location import Location

_CORNER = tuple(re.compile(rf"((coords?|patch|tile)_)?{axis}") for axis in "xy")
_BOX = tuple(map(re.compile, ("left", "top", "right", "bottom")))
# The side of a patch that has no neighbour to tell it.
_USUAL_SIDE = 256


def find_spans(bags: LabeledData) -> list[np.ndarray] | None:
    """Give each bag's (n_i, 2) starts and ends, if all instances have them."""
    return _carried_numbers(bags, SPAN)


def instance_spans(bags: LabeledData) -> list[np.ndarray]:
    """Do as `find_spans` does, but refuse bags without them."""
    if (spans := find_spans(bags)) is None:
        raise InputError(
            f'{bags.origin.source}: events need a number in "start" and in "end" for each '
            "instance. Without those, --instances gives the scores."
        )
    return spans


def instance_boxes(bags: LabeledData) -> list[np.ndarray] | None:
    """Give each bag's (n_i, 4) left, top, right and bottom edges, if all instances have a place.

    `x` and `y` are a patch's top left corner. Its side is the usual step to the nearest patch.
    """
    if (corners := _carried_numbers(bags, _CORNER)) is None:
        return _carried_numbers(bags, _BOX)
    return [np.hstack([own, own + _usual_step(own)]) for own in corners]


def _usual_step(corners: np.ndarray) -> float:
    if len(distinct := np.unique(corners, axis=0)) < 2:
        return _USUAL_SIDE
    return float(np.median(KDTree(distinct).query(distinct, k=2, p=np.inf)[0][:, 1]))


def _carried_numbers(
    bags: LabeledData, patterns: tuple[re.Pattern[str], ...]
) -> list[np.ndarray] | None:
    """Give each bag's values of a column for each pattern, if those hold a number in every row."""
    if not is_nonempty(bags).any():
        return [np.empty((0, len(patterns)))] * len(bags)
    carried = bags.origin.carried
    names = [] if carried is None else carried.column_names
    found = [next((name for name in names if is_named(name, own)), None) for own in patterns]
    if not all(found):
        return None
    table = Table.of(carried.select(found), bags.origin.source, Location.of("."))
    if not all(column.is_numeric for column in table.columns.values()):
        return None
    values = np.column_stack(number_columns(table, table.names))
    by_bag = [values[rows - 1] for rows in bags.origin.rows]
    return None if any(np.isnan(own).any() for own in by_bag) else by_bag
