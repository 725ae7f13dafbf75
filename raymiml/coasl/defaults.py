"""The values that "auto" settings take for each kind of sample."""

import math
from typing import Any

_MAX_BATCH_SIZE = 128
_MAX_BAGS_PER_BATCH = 32
_MIN_BATCHES = 8
_MIN_STEPS = 500
_MAX_RAMP_EPOCHS = 10


def resolve_settings(requested: dict[str, Any], kind: str, n_samples: int) -> dict[str, Any]:
    """Replace each "auto" but the forget rate's, from the training data's kind and size alone.

    Bags get a higher learning rate and less dropout, since instances are raw measurements more
    often than vectors are, and take more learning.
    """
    settings = dict(requested)

    def resolve(name: str, value: Any) -> Any:
        if settings[name] == "auto":
            settings[name] = value
        return settings[name]

    max_batch_size = _MAX_BAGS_PER_BATCH if kind == "bags" else _MAX_BATCH_SIZE
    batch_size = resolve("batch_size", min(max_batch_size, max(16, n_samples // _MIN_BATCHES)))
    if kind == "pictures" and not requested["freeze_backbone"]:
        n_epochs, lr, dropout = (20, 1e-4, 0.0) if requested["pretrained"] else (80, 1e-3, 0.0)
    else:
        n_epochs = max(30, math.ceil(_MIN_STEPS / math.ceil(n_samples / batch_size)))
        lr, dropout = (5e-3, 0.1) if kind == "bags" else (1e-3, 0.5)
    resolve("ramp_epochs", min(_MAX_RAMP_EPOCHS, math.ceil(resolve("n_epochs", n_epochs) / 3)))
    resolve("learning_rate", lr)
    resolve("dropout", dropout)
    resolve("hidden_size", 128 if kind == "bags" else 512)
    return settings
