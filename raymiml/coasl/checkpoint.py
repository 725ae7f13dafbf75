"""Serialize the training state between two epochs, and restore it."""

import io

import torch

from raymiml.coasl.config import EpochRecord, EpochWeights
from raymiml.coasl.train_state import TrainState
from raymiml.core.errors import InputError

# In deviations. Frozen features differ a little between devices.
_SCALING_TOLERANCE = 0.01


def dump_checkpoint(state: TrainState, history: list[EpochRecord], best: EpochWeights) -> bytes:
    """Serialize the training state, the history and the best epoch so far."""
    saved = {
        "learner": state.state_dict(),
        "history": history,
        "best_epoch": best.epoch,
        "best_weights": {name: torch.from_numpy(array) for name, array in best.weights.items()},
        "best_logits": None if best.logits is None else torch.from_numpy(best.logits),
    }
    buffer = io.BytesIO()
    torch.save(saved, buffer)
    return buffer.getvalue()


def load_checkpoint(
    state: TrainState, content: bytes
) -> tuple[list[EpochRecord], EpochWeights | None]:
    """Restore `state` in place, and return the history and the best epoch so far.

    A checkpoint is not used if its features had another mean or deviation, as when the version that
    wrote it compressed no outliers. Its weights would not suit these inputs.
    """
    try:
        saved = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        buffers = state.model.get_submodule("prepare").named_buffers("prepare")
        scaling = {name: buffer.cpu() for name, buffer in buffers}
        for name, buffer in scaling.items():
            change = (saved["learner"]["peers"][name] - buffer).abs() / scaling["prepare.scale"]
            if change.max() > _SCALING_TOLERANCE:
                return [], None
        state.load_state_dict(saved["learner"])
        weights = {name: tensor.numpy() for name, tensor in saved["best_weights"].items()}
        logits = None if saved["best_logits"] is None else saved["best_logits"].numpy()
        return saved["history"], EpochWeights(saved["best_epoch"], weights, logits)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # torch's reader fails in many ways on a damaged archive.
        raise InputError(
            "The run's checkpoint is damaged, or another version wrote it "
            f"({type(error).__name__}). Delete the run's ray folder to train from the start."
        ) from error
