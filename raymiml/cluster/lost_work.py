"""Count the workers that die with an item, and give up on one that keeps killing them.

Ray's own count does not serve: it repeats a task for ever if its memory monitor ended the worker,
whatever `max_retries` above 0 says, and its errors name no item.
"""

from typing import Any

import ray

from raymiml.core.credentials import without_credentials
from raymiml.core.errors import RunError
from raymiml.core.messages import counted, first_and_last, quoted
from raymiml.data.dataset import LabeledData
from raymiml.data.stored_samples import StoredSamples
from raymiml.storage.location import Location

MAX_TRIES = 5
_MAX_NAMES, _MAX_NAME_LENGTH = 32, 200


def is_loss(error: BaseException) -> bool:
    """Tell the loss of a worker, or of its node, from an error that the work itself raised."""
    return isinstance(error, ray.exceptions.RayError) and not isinstance(
        error, ray.exceptions.RayTaskError
    )


def death_error(number: int, item: Any, error: BaseException) -> RunError:
    return RunError(
        f"A Ray worker died {MAX_TRIES} times while on {_describe(item) or f'part {number + 1:,}'} "
        f"({type(error).__name__}). That may need more memory than a node has, or a damaged file "
        "may crash its decoder. Leave it out, lower resources.n_workers, or use larger nodes."
    )


def _describe(item: Any) -> str | None:
    """Name the samples or the files that an item stands for, if it has any."""
    if isinstance(item, tuple) and item:
        item = getattr(item, "samples", item[0])
    if isinstance(item, LabeledData):
        ids = first_and_last(item.ids, _MAX_NAMES)
        return f"the chunk of {item.origin.source} with {counted(len(item), 'sample')}, {ids}"
    names = item.files if isinstance(item, StoredSamples) else item
    names = names if isinstance(names, list) else [names]
    if names and all(isinstance(name, str | Location) for name in names):
        shown = (without_credentials(str(name))[:_MAX_NAME_LENGTH] for name in names)
        return f"the chunk of {quoted(shown, _MAX_NAMES)}"
    return None
