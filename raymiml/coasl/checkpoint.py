"""Serialize the training state between two epochs, and restore it."""

import io

import torch

from raymiml.coasl.config import EpochRecord, EpochWeights
from raymiml.coasl.train_state import TrainState
from raymiml.core.errors import InputError


def dump_checkpoint(state: TrainState, history: list[EpochRecord], best: EpochWeights) -> bytes:
    """Serialize the training state, the history and the best epoch so far."""
    saved = {
        "train_state": state.state_dict(),
        "history": history,
        "best_epoch": best.epoch,
        "best_weights": {name: torch.from_numpy(array) for name, array in best.weights.items()},
        "best_logits": None if best.logits is None else torch.from_numpy(best.logits),
    }
    buffer = io.BytesIO()
    torch.save(saved, buffer)
    return buffer.getvalue()


def load_checkpoint(state: TrainState, content: bytes) -> tuple[list[EpochRecord], EpochWeights]:
    """Restore `state` in place, and return the history and the best epoch so far."""
    try:
        saved = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        state.load_state_dict(saved["train_state"])
        weights = {name: tensor.numpy() for name, tensor in saved["best_weights"].items()}
        logits = None if saved["best_logits"] is None else saved["best_logits"].numpy()
        return saved["history"], EpochWeights(saved["best_epoch"], weights, logits)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # torch's reader fails in many ways on a damaged archive.
        raise InputError(
            f"The run's checkpoint is damaged ({type(error).__name__}). Delete the run's ray "
            "folder to train from the start."
        ) from error
