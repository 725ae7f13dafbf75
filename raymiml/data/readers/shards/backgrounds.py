"""The generated backgrounds that lie beside shards of recordings, which have no encoder."""

from collections.abc import Sequence

import numpy as np

from raymiml.data.encoding import Encoding, describe_difference
from raymiml.data.readers.tables.table import Samples
from raymiml.data.stored_samples import split_rows
from raymiml.storage.location import Location
from raymiml.storage.model_file import read_model, write_model

# Readers of Parquet folders pass over a name that starts so.
FILE_NAME = "_backgrounds.safetensors"


def write_backgrounds(folder: Location, bags: Sequence[np.ndarray], encoding: Encoding) -> None:
    arrays = {"instances": np.concatenate(bags), "sizes": np.array([len(bag) for bag in bags])}
    write_model(folder / FILE_NAME, {"encoding": encoding}, arrays)


def with_backgrounds_of(folder: Location, samples: Samples) -> Samples:
    """Give shards of recordings their seconds, and the backgrounds that were embedded like them."""
    if not (encoding := samples.origin.encoding) or "hop" not in encoding:
        return samples
    sizes, bags = samples.X.sizes, []
    # The last window ends with the recording, and so adds half a hop on average.
    seconds = np.where(sizes, encoding["window"] + encoding["hop"] * (sizes - 1.5).clip(0), 0)
    if (file := folder / FILE_NAME).is_file():
        header, arrays = read_model(file)
        if not describe_difference(header["encoding"], encoding):
            bags = split_rows(arrays["instances"], arrays["sizes"])
    return samples.with_origin(seconds=seconds, backgrounds=bags)
