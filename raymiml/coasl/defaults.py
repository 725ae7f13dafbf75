"""What "auto" means for each kind of input. Only the training data's kind and size decide."""

import math
from typing import Any

_BATCH_SIZE = 128
_BAGS_PER_BATCH = 32
_MIN_BATCHES = 8
_MIN_STEPS = 500
_RAMP_EPOCHS = 10


def resolve_settings(chosen: dict[str, Any], kind: str, n_samples: int) -> dict[str, Any]:
    settings = dict(chosen)

    def default(name: str, value: Any) -> Any:
        if settings[name] == "auto":
            settings[name] = value
        return settings[name]

    most = _BAGS_PER_BATCH if kind == "bags" else _BATCH_SIZE
    batch_size = default("batch_size", min(most, max(16, n_samples // _MIN_BATCHES)))
    if kind == "pictures" and not chosen["freeze_backbone"]:
        n_epochs, rate, dropout = (20, 1e-4, 0.0) if chosen["pretrained"] else (80, 1e-3, 0.0)
    else:
        n_epochs = max(30, math.ceil(_MIN_STEPS / math.ceil(n_samples / batch_size)))
        # Instances are raw measurements more often than vectors are, and take more learning.
        rate, dropout = (5e-3, 0.1) if kind == "bags" else (1e-3, 0.5)
    default("ramp_epochs", min(_RAMP_EPOCHS, math.ceil(default("n_epochs", n_epochs) / 3)))
    default("learning_rate", rate)
    default("dropout", dropout)
    default("hidden_size", 128 if kind == "bags" else 512)
    return settings
