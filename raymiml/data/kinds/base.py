"""The interface of a kind of sample, with defaults for samples that are arrays in memory."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raymiml.core.executor import batch_slices
from raymiml.data.stored_samples import content_keys

_THUMBNAIL_SIDE, _THUMBNAIL_BYTES = 240, 50_000
_ROWS_PER_UPDATE = 4096


class LoadCheck(NamedTuple):
    """What loading every stored sample has found.

    digests: the SHA-256 of each file's content, by its reference.
    errors: a message for each file that cannot be loaded.
    """

    digests: dict[str, str]
    errors: list[str]


class SampleKind(ABC):
    """Checks, takes, fingerprints and loads the samples of one kind. It holds none itself.

    name, noun: what `LabeledData.kind` gives, and its singular.
    default_method: the method that a job uses if it names none.
    has_instances: whether a sample is a bag, of any number of instances.
    is_file: whether each sample is a file, which an encoder loads where the work runs.
    is_encoded_as_bags: whether a `BagEncoder` turns it into the bag that a method learns from.
    """

    name: ClassVar[str]
    noun: ClassVar[str]
    default_method: ClassVar[str] = "coasl"
    has_instances: ClassVar[bool] = False
    is_file: ClassVar[bool] = False
    is_encoded_as_bags: ClassVar[bool] = False

    @abstractmethod
    def check(self, X: Any, ids: list[str]) -> Any:
        """Convert a caller's array or list to this kind's form, or give None for another kind."""

    @abstractmethod
    def matches(self, X: Any) -> bool:
        """Tell whether checked samples are of this kind."""

    def matrices(self, X: Any) -> list[np.ndarray]:
        """List the (rows, features) arrays that hold the samples' numbers, if they have any."""
        return []

    def n_features(self, X: Any) -> int:
        """Give the width of an instance or a vector, or 0 if the samples are no numbers."""
        return next((int(matrix.shape[1]) for matrix in self.matrices(X)), 0)

    def as_bags(self, X: Any) -> Any:
        """View each sample as an (instances, features) array."""
        return X

    def take(self, X: Any, rows: np.ndarray) -> Any:
        return [X[row] for row in rows]

    def bag_sizes(self, X: Any) -> np.ndarray:
        """Count each sample's instances."""
        return np.ones(len(X), dtype=int)

    def fingerprint(self, X: Any) -> str:
        """Digest all samples, so that a resumed run can tell that they have changed."""
        return digest(self.matrices(X), None)

    def duplicate_keys(self, X: Any) -> Sequence[Hashable | None]:
        """Give each sample a key that only its duplicates share, or None if it is empty."""
        return [key or None for key in content_keys(X).tolist()]

    def files(self, X: Any) -> list[str]:
        """List the absolute paths or URIs that are opened where the samples are loaded."""
        return []

    def for_workers(self, X: Any) -> Any:
        """Give the samples in a form that a process with another working directory can load."""
        return X

    def check_loading(self, X: Any) -> LoadCheck:
        """Load every sample that stays on storage, once."""
        return LoadCheck({}, [])

    def load_thumbnail(self, sample: Any) -> bytes | None:
        """Load a sample as a small JPEG for the report, if it can be shown."""
        return self.load_thumbnails([sample], _THUMBNAIL_SIDE, _THUMBNAIL_BYTES)[0]

    def load_thumbnails(self, X: Any, side: int, max_bytes: int) -> Sequence[bytes | None]:
        """Load each sample as a JPEG within these limits, if it can be shown."""
        return [None] * len(X)


def digest(arrays: Sequence[np.ndarray], names: object) -> str:
    """Hash arrays by their shapes and values, along with anything that JSON can hold."""
    hashed = hashlib.sha256(json.dumps(names).encode())
    for array in arrays:
        hashed.update(str(array.shape).encode())
        for rows in batch_slices(len(array), _ROWS_PER_UPDATE):
            hashed.update(np.ascontiguousarray(array[rows], dtype=np.float64).tobytes())
    return hashed.hexdigest()
