"""`load_model`, and the estimator class of each method."""

from raymiml.core.errors import InputError
from raymiml.estimators.base import Estimator
from raymiml.estimators.coasl import CoASL
from raymiml.estimators.imimlc import IMIMLC
from raymiml.storage.location import Location, PathLike
from raymiml.storage.model_file import FILE_NAME, read_model

METHODS: dict[str, type[Estimator]] = {"imimlc": IMIMLC, "coasl": CoASL}


def load_model(path: PathLike) -> Estimator:
    """Open a model file, or the one in a run directory. Nothing is unpickled or downloaded."""
    source = Location.of(path)
    if source.is_dir():
        if not (source / FILE_NAME).is_file():
            raise FileNotFoundError(
                f"{source}: this folder has no {FILE_NAME}. `train` and `tune` write one, and "
                "`compare` and `audit` do not. If its run did not finish, add --resume to that."
            )
        source /= FILE_NAME
    header, arrays = read_model(source)
    try:
        return METHODS[header["method"]]._from_file(header, arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{source}: this raymiml cannot rebuild the model, which version "
            f"{header.get('raymiml_version')} wrote ({error!r}). Upgrade raymiml."
        ) from error
