"""Multi-label learning from poor labels, on Ray.

The names in `__all__` are the public API. Each is imported on first use, so that the command
line starts quickly and nothing loads Ray or torch before it needs them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raymiml.core.credentials import keep_out_of_logs
from raymiml.core.version import VERSION

if TYPE_CHECKING:
    from raymiml.cluster.resources import Resources as Resources
    from raymiml.config.reading import read_dataset as read_dataset
    from raymiml.data.dataset import LabeledData as LabeledData
    from raymiml.data.kinds.texts import Texts as Texts
    from raymiml.estimators.coasl import CoASL as CoASL
    from raymiml.estimators.evaluation import evaluate as evaluate
    from raymiml.estimators.imimlc import IMIMLC as IMIMLC
    from raymiml.estimators.registry import load_model as load_model
    from raymiml.runs.dispatch import run as run

__version__ = VERSION

keep_out_of_logs()

_MODULE_OF = {
    "CoASL": "estimators.coasl",
    "IMIMLC": "estimators.imimlc",
    "LabeledData": "data.dataset",
    "Resources": "cluster.resources",
    "Texts": "data.kinds.texts",
    "evaluate": "estimators.evaluation",
    "load_model": "estimators.registry",
    "read_dataset": "config.reading",
    "run": "runs.dispatch",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'raymiml' has no attribute {name!r}")
    return getattr(import_module(f"raymiml.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
