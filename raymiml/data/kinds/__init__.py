"""The registry of the kinds of sample. A new kind is one module here and one entry in `KINDS`."""

from typing import Any

from raymiml.data.kinds.bags import Bags
from raymiml.data.kinds.base import SampleKind
from raymiml.data.kinds.pictures import Pictures
from raymiml.data.kinds.pictures_in_memory import PicturesInMemory
from raymiml.data.kinds.recordings import Recordings
from raymiml.data.kinds.stored_features import StoredBags, StoredVectors
from raymiml.data.kinds.texts import TextKind
from raymiml.data.kinds.vectors import Vectors

# A caller's samples are offered to the kinds in this order.
KINDS: tuple[SampleKind, ...] = (
    StoredBags(),
    StoredVectors(),
    TextKind(),
    Recordings(),
    Pictures(),
    PicturesInMemory(),
    Bags(),
    Vectors(),
)


def check_samples(X: Any, ids: list[str]) -> Any:
    """Convert a caller's samples to the form of the first kind that accepts them."""
    return next(found for kind in KINDS if (found := kind.check(X, ids)) is not None)
