"""The registry of methods, and `load_model`. A new method is one module and one entry here."""

from raymiml.core.errors import InputError, MissingExtraError
from raymiml.estimators.base import Estimator, as_estimator
from raymiml.estimators.coasl import CoASLSpec
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.imimlc import IMIMLCSpec
from raymiml.estimators.spec import MethodSpec
from raymiml.storage.location import Location, PathLike
from raymiml.storage.model_file import FILE_NAME, read_model

METHODS: dict[str, type[MethodSpec]] = {spec.name: spec for spec in (IMIMLCSpec, CoASLSpec)}


def load_model(path: PathLike) -> Estimator:
    """Open a saved model. Nothing is unpickled or downloaded.

    Parameters
    ----------
    path : str or path
        A model file, or a run directory that holds one. Either may be at a URI.

    Returns
    -------
    IMIMLC or CoASL
        The fitted estimator.

    Examples
    --------
    >>> from raymiml import IMIMLC, load_model, read_dataset
    >>> IMIMLC("paper").fit(read_dataset("demo:bags")[:200]).save("digits.safetensors")
    >>> load_model("digits.safetensors").label_names_[:3]
    ['zero', 'one', 'two']
    """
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
        spec = METHODS[header["method"]]
        return as_estimator(FittedModel.from_file(header, arrays, spec.predictor), spec.estimator)
    except MissingExtraError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{source}: this raymiml cannot rebuild the model, which version "
            f"{header.get('raymiml_version')} wrote ({error!r}). Upgrade raymiml."
        ) from error
