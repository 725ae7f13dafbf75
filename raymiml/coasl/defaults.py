"""What "auto" means for each kind of input. Only the training data's kind and size decide."""

import math
from typing import Any

_BATCH_SIZE = 128
_LEAST_BATCHES = 8
_LEAST_STEPS = 500
_RAMP_EPOCHS = 10


def filled_in(chosen: dict[str, Any], n_samples: int, trains_backbone: bool) -> dict[str, Any]:
    settings = dict(chosen)

    def default(name: str, value: Any) -> Any:
        if settings[name] == "auto":
            settings[name] = value
        return settings[name]

    batch_size = default("batch_size", min(_BATCH_SIZE, max(16, n_samples // _LEAST_BATCHES)))
    if trains_backbone:
        n_epochs = default("n_epochs", 20 if chosen["pretrained"] else 80)
    else:
        n_batches = math.ceil(n_samples / batch_size)
        n_epochs = default("n_epochs", max(30, math.ceil(_LEAST_STEPS / n_batches)))
    default("ramp_epochs", min(_RAMP_EPOCHS, math.ceil(n_epochs / 3)))
    default("learning_rate", 1e-4 if trains_backbone and chosen["pretrained"] else 1e-3)
    default("dropout", 0.0 if trains_backbone else 0.5)
    return settings
