"""Let a job name data that is in memory by a placeholder, which passes wherever a path does."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from raymiml.core.errors import InputError
from raymiml.core.process import set_within
from raymiml.data.dataset import IN_MEMORY, LabeledData
from raymiml.data.groups import as_independent
from raymiml.data.readers.options import ReadOptions, UnknownNameError

MEMORY_PREFIX = "in-memory:"

_held: ContextVar[Mapping[str, Any] | None] = ContextVar("held", default=None)


def holding(by_placeholder: Mapping[str, Any]) -> AbstractContextManager[object]:
    """Have the placeholders stand for these objects within the block."""
    return set_within(_held, by_placeholder)


def held(path: str) -> Any:
    """Give the object that a placeholder stands for, or None for a path."""
    if not path.startswith(MEMORY_PREFIX):
        return None
    if (found := (_held.get() or {}).get(path)) is None:
        key = f"data.{path.removeprefix(MEMORY_PREFIX).partition('-')[0]}"
        raise InputError(
            f'{key} is "{path}": that data was in memory, and the run has not stored it. Give it '
            f"to raymiml.run again, or set {key} to a file."
        )
    return found


def own_copy(data: LabeledData, name: str, options: ReadOptions) -> LabeledData:
    """Copy a caller's data for a run, without its samples. Of the keywords, only `group` counts."""
    origin = data.origin
    if origin.source == IN_MEMORY:
        # Its groups then keep training and held-out data apart, as a file's column does.
        columns = {"group": "group"} if data.groups else {}
        origin = replace(origin, source=name, columns=columns | origin.columns)
    if options.group and not data.groups:
        problem = f'{name}: data.group is "{options.group}", but a LabeledData has no columns.'
        raise UnknownNameError(f"{problem} Give it its `groups`.", options.group)
    data = replace(data, origin=origin)
    return data if options.has_groups else as_independent(data)
