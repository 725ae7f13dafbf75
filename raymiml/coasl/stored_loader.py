"""Stream a worker's batches of bags or vectors from the files in which they stay.

Shuffling all samples would have every batch open every shard. So an epoch lays the shards end to
end in a random order, each shuffled in itself, and cuts that into a few streams. Each stream fills
its own stretch of every global batch. A worker takes a stretch of the batch, and so reads only its
own streams, a shard of each at a time. The batches do not depend on the number of workers.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.networks import BagBatch, as_float_tensor
from raymiml.core import memory
from raymiml.data.passes import StoredSamples
from raymiml.storage.prefetch import map_on_threads

# Up to so many numbers, a worker keeps what it has read, and all samples are shuffled together.
MAX_KEPT_NUMBERS = 2**24
# The shards that all streams have open may hold about so many.
_MAX_OPEN_NUMBERS, _MAX_STREAMS = 2**28, 16
_N_READING_THREADS = 2
_KEPT_SHARE_OF_MEMORY = 0.2


def _is_kept(X: StoredSamples) -> bool:
    return int(X.sizes.sum()) * X.n_features <= MAX_KEPT_NUMBERS


def sample_order(X: Any, batch_size: int, rng: np.random.Generator | None = None) -> np.ndarray:
    """Give the order in which an epoch takes the samples: a random one, if there is an `rng`."""
    if not isinstance(X, StoredSamples) or _is_kept(X) or len(X.sources) == len(X):
        return rng.permutation(len(X)) if rng else np.arange(len(X))
    by_source = X.rows_by_source()
    if rng:
        by_source = [rng.permutation(by_source[n]) for n in rng.permutation(len(by_source))]
    largest = max(int(X.sizes[rows].sum()) for rows in by_source) * X.n_features
    n_streams = min(max(2, _MAX_OPEN_NUMBERS // largest), _MAX_STREAMS, batch_size)
    n_streams = 2 ** int(np.log2(n_streams))
    stream_of = (np.arange(len(X)) % batch_size * n_streams // batch_size).astype(np.int8)
    order = np.empty(len(X), dtype=int)
    order[np.argsort(stream_of, kind="stable")] = np.concatenate(by_source)
    return order


class StoredLoader:
    """Reads each file just before the first batch that needs it, and drops it after the last.

    Bags with a file each, as slides are, stay for the next epoch while there is room.
    """

    def __init__(self, X: StoredSamples, device: torch.device) -> None:
        self._X, self._device, self._by_source = X, device, X.rows_by_source()
        self._place = np.empty(len(X), dtype=np.int32)
        for rows in self._by_source:
            self._place[rows] = np.arange(len(rows))
        self._open: dict[int, Any] = {}
        room = memory.machine_bytes() / DataParallelGroup.current().world_size
        n_bytes = np.cumsum([4 * X.n_features * int(X.sizes[own].sum()) for own in self._by_source])
        n_fitting = np.searchsorted(n_bytes, _KEPT_SHARE_OF_MEMORY * room)
        self._n_kept = math.inf if _is_kept(X) else n_fitting if len(X.sources) == len(X) else 0

    def __call__(self, batches: list[np.ndarray], epoch: int | None) -> Iterator[Tensor | BagBatch]:
        source_of = self._X.entries["source"]
        last_use = {s: n for n, rows in enumerate(batches) for s in source_of[rows].tolist()}
        # A dict keeps the order of first use.
        missing = [source for source in last_use if source not in self._open]
        loaded = map_on_threads(
            lambda source: self._X[self._by_source[source]].load(), missing, _N_READING_THREADS
        )
        arriving = zip(missing, loaded, strict=True)
        for number, rows in enumerate(batches):
            sources = source_of[rows].tolist()
            while not self._open.keys() >= set(sources):
                self._open.update([next(arriving)])
            pairs = zip(sources, self._place[rows].tolist(), strict=True)
            samples = [self._open[source][place] for source, place in pairs]
            for source in set(sources):
                if last_use[source] == number and source >= self._n_kept:
                    del self._open[source]
            if self._X.has_instances:
                yield BagBatch.from_bags(samples).to(self._device)
            else:
                yield as_float_tensor(np.array(samples)).to(self._device)
