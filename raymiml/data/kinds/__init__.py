"""The registry of the kinds of sample. A new kind is one module here and one entry in `KINDS`."""

from typing import Any

from raymiml.data.kinds.arrays import Bags, Vectors
from raymiml.data.kinds.base import SampleKind
from raymiml.data.kinds.pictures import Pictures, PicturesInMemory
from raymiml.data.kinds.recordings import Recordings
from raymiml.data.kinds.texts import TextKind

# From the least particular to the most: a caller's samples are offered to the last kind first.
KINDS: dict[str, SampleKind] = {
    kind.name: kind for kind in (Vectors(), Bags(), Pictures(), Recordings(), TextKind())
}


def check_samples(X: Any, ids: list[str]) -> tuple[Any, SampleKind]:
    """Convert a caller's samples to the form of the first kind that accepts them."""
    kinds = PicturesInMemory(), *reversed(KINDS.values())
    return next((found, kind) for kind in kinds if (found := kind.check(X, ids)) is not None)


def file_kinds() -> list[SampleKind]:
    """List the kinds whose samples can be given as files, the most particular first."""
    return [kind for kind in reversed(KINDS.values()) if kind.endings]
