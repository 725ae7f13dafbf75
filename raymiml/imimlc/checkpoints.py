"""Keep each finished stage of a large fit, so that a killed run goes on after the last."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from raymiml.core.errors import InputError
from raymiml.storage.location import Location
from raymiml.storage.model_file import Arrays, read_model, write_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageCheckpoints:
    """A file per stage in `folder`, if there is one. `key` tells this fit's from another's."""

    folder: Location | None = None
    key: str = ""

    def restore_or_run(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """Give a stage's stored result. If it is missing or damaged, compute and store it."""
        if self.folder is None:
            return _as_stored(compute())
        file = self.folder / f"stage-{name.replace(' ', '-')}.safetensors"
        with suppress(FileNotFoundError, InputError):
            header, arrays = read_model(file)
            if header.get("fit") == self.key:
                log.info("Going on after the %s, which had finished.", name)
                return arrays
        write_model(file, {"fit": self.key}, arrays := _as_stored(compute()))
        return arrays


def _as_stored(arrays: Arrays) -> Arrays:
    """Lay arrays out as they come back from a file. Products with them then round alike."""
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}
