"""The state between two epochs, as bytes."""

import io
from typing import Any

import torch

from raymiml.coasl.config import EpochRecord, EpochWeights
from raymiml.coasl.train_state import TrainState
from raymiml.core.errors import InputError


def dump(learner: TrainState, history: list[EpochRecord], best: EpochWeights) -> bytes:
    state = {
        "learner": learner.state_dict(),
        "history": history,
        "best_epoch": best.epoch,
        "best_weights": {name: torch.from_numpy(array) for name, array in best.weights.items()},
        "best_logits": None if best.logits is None else torch.from_numpy(best.logits),
    }
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def restore(learner: TrainState, content: bytes) -> tuple[list[EpochRecord], EpochWeights]:
    """Bring `learner` to the saved state, and return the history and the best epoch so far."""
    try:
        state: dict[str, Any] = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        learner.load_state_dict(state["learner"])
        weights = {name: tensor.numpy() for name, tensor in state["best_weights"].items()}
        logits = None if state["best_logits"] is None else state["best_logits"].numpy()
        return state["history"], EpochWeights(state["best_epoch"], weights, logits)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # torch's reader fails in many ways on a damaged archive.
        raise InputError(
            "The run's checkpoint is damaged, or another version wrote it "
            f"({type(error).__name__}). Delete the run's ray folder to train from the start."
        ) from error
