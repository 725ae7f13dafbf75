"""Take the blocks of a Ray Dataset for shards. They stay in Ray's object store."""

import sys
from typing import Any

import numpy as np
import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.data.readers.stored_files import SampleFile

SOURCE = "the Ray Dataset"


def is_ray_dataset(given: Any) -> bool:
    # Whoever has one has imported its package.
    return isinstance(given, getattr(sys.modules.get("ray.data"), "Dataset", ()))


def block_files(dataset: Any) -> list[SampleFile]:
    """Run a Dataset, with its rows in their order, so that a seed gives one model."""
    options = dataset.context.execution_options
    kept_order, options.preserve_order = options.preserve_order, True
    try:
        blocks = dataset.to_arrow_refs()
    finally:
        options.preserve_order = kept_order
    if not blocks:
        raise InputError(f"There are no samples in {SOURCE}.")
    return [SampleFile("", f"block {n} of {SOURCE}", block=own) for n, own in enumerate(blocks, 1)]


def read_block(file: SampleFile) -> pa.Table:
    return with_plain_lists(file.block.future().result())


def with_plain_lists(block: pa.Table) -> pa.Table:
    """Turn the tensor columns that Ray makes of NumPy arrays into lists, or lists of lists."""
    for number, field in enumerate(block.schema):
        if "tensor" in getattr(field.type, "extension_name", ""):
            arrays = [array for chunk in block[number].chunks for array in _arrays(chunk)]
            block = block.set_column(number, field.name, _as_lists(arrays))
    return block


def _arrays(chunk: Any) -> Any:
    is_arrows_own = isinstance(chunk, pa.FixedShapeTensorArray)
    return chunk.to_numpy_ndarray() if is_arrows_own else chunk.to_numpy(zero_copy_only=False)


def _as_lists(arrays: list[Any]) -> pa.Array:
    if not arrays or np.ndim(arrays[0]) == 0:
        return pa.array(arrays)
    offsets = np.cumsum([0, *map(len, arrays)])
    rows = np.concatenate(arrays) if arrays[0].ndim == 1 else [row for own in arrays for row in own]
    values = pa.array(rows) if isinstance(rows, np.ndarray) else _as_lists(rows)
    return pa.LargeListArray.from_arrays(offsets, values)
