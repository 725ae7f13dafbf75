"""Read the mark -1 as the keywords say."""

import numpy as np

from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.options import MARK_OF, ReadOptions


def without_minus_one(Y: np.ndarray, source: object, options: ReadOptions) -> np.ndarray:
    """Replace -1 with what it means. It is absent, unless 0 says that."""
    if np.fmin.reduce(Y, axis=None, initial=0) >= 0:
        return Y
    if options.minus_one is None and (Y == 0).any():
        readings = [Reading(f"-1 as {meaning}", {"minus_one": meaning}) for meaning in MARK_OF]
        problem = f"{source}: the labels hold both 0 and -1, so -1 may mean not checked."
        raise ambiguity(problem, readings[::-1], options)
    return np.where(Y == -1, np.float32(MARK_OF[options.minus_one or "absent"]), Y)
