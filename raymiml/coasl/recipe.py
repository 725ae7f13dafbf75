"""All the trainings of one fit, in their order. Every worker runs them, as one process does."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raymiml.coasl import loop
from raymiml.coasl.blend import Blend, BlendPart, fit_blend, score_fold
from raymiml.coasl.config import EpochRecord, Recipe, TrainingInputs, TrainingResult, Update
from raymiml.coasl.loaders import WorkerDevice

FIRST_TRAINING = "Training"


class Trained(NamedTuple):
    """A fit's networks, and their scores of samples that they did not learn from.

    epoch, history: the peers' kept epoch, and the records of all theirs.
    """

    blend: Blend
    epoch: int
    history: list[EpochRecord]
    validation_scores: np.ndarray
    fold_scores: Sequence[np.ndarray]


def train_recipe(
    recipe: Recipe,
    device: WorkerDevice,
    callback: Callable[[Update], None],
    read_checkpoint: Callable[[str], bytes | None] | None,
) -> Trained:
    """Train the peers, blend them, and score the folds.

    read_checkpoint: gives the latest with that file name, if there is one. Without it none is made.
    """

    def train(inputs: TrainingInputs, name: str) -> TrainingResult:
        config = inputs.config
        plan = name, config.n_steps(len(inputs.train.Y)), config.n_epochs
        saved = read_checkpoint and read_checkpoint(checkpoint_name(name))
        return loop.train(
            inputs, device, lambda own: callback(Update(*plan, *own)), saved, bool(read_checkpoint)
        )

    result, has_validation = train(recipe.inputs, FIRST_TRAINING), bool(recipe.inputs.validation)
    peers = BlendPart("the peers", recipe.inputs, getattr(result, recipe.keep), 1.0)
    blend, parts = Blend(peers.network), [peers]
    if has_validation and recipe.blends:
        forget_rate = result.history[-1]["forget_rate"]
        blend, parts = fit_blend(peers, forget_rate, recipe.keep, recipe.refits, train)
    scores = np.sum([part.share * part.kept.scores for part in parts if has_validation], axis=0)
    on_gpu = device.device.type == "cuda"
    folds = [score_fold(parts, recipe.refits, train, on_gpu, *fold) for fold in recipe.folds]
    return Trained(blend, peers.kept.epoch, result.history, scores, folds)


def checkpoint_name(training: str) -> str:
    suffix = "" if training == FIRST_TRAINING else f"-{training.lower().replace(' ', '-')}"
    return f"checkpoint{suffix}.pt"
