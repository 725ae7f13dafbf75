"""Multi-label learning from poor labels, on Ray.

The names in `__all__` are the public API. Each is imported on first use, so that the command
line starts quickly and nothing loads Ray or torch before it needs them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raymiml.core.version import VERSION

if TYPE_CHECKING:
    from raymiml.cluster.resources import Resources
    from raymiml.data.dataset import LabeledData
    from raymiml.data.readers.dispatch import read_dataset
    from raymiml.estimators.coasl import CoASL
    from raymiml.estimators.evaluation import evaluate
    from raymiml.estimators.imimlc import IMIMLC
    from raymiml.estimators.registry import load_model
    from raymiml.runs.dispatch import run

__version__ = VERSION
__all__ = [
    "IMIMLC",
    "CoASL",
    "LabeledData",
    "Resources",
    "evaluate",
    "load_model",
    "read_dataset",
    "run",
]

_HOMES = {
    "CoASL": "estimators.coasl",
    "IMIMLC": "estimators.imimlc",
    "LabeledData": "data.dataset",
    "Resources": "cluster.resources",
    "evaluate": "estimators.evaluation",
    "load_model": "estimators.registry",
    "read_dataset": "data.readers.dispatch",
    "run": "runs.dispatch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raymiml' has no attribute {name!r}")
    return getattr(import_module(f"raymiml.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
