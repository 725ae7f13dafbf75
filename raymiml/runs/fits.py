"""Many fits on subsets of one data set, each scored on samples that it did not see."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from raymiml.data.dataset import LabeledData
from raymiml.estimators.base import Estimator
from raymiml.mapping import TaskMap, map_here
from raymiml.progress import Stage, quietly
from raymiml.storage.location import Location


class Round(NamedTuple):
    """Row numbers to fit on and to score, and a name that no other round of the run has."""

    name: str
    train: np.ndarray
    held: np.ndarray


class Outputs(NamedTuple):
    """(n, L) each. A score is a logit less the label's cut."""

    scores: np.ndarray
    logits: np.ndarray
    predicted: np.ndarray


def fit_rounds(
    model: Estimator, data: LabeledData, rounds: Sequence[Round], folder: Location, progress: Stage
) -> list[Outputs]:
    """`folder` keeps each round's outputs, so that a resumed run does not fit it again."""
    task_map: TaskMap = map_here
    model, data = copy(model), model._simplified(data)
    if model.resources is not None and not model._needs_the_cluster(data):
        from raymiml.cluster.tasks import RayMap

        task_map = RayMap(replace(model.resources, gpus_per_worker=0))
        model.resources = None
    files = {each.name: folder / f"{each.name}.safetensors" for each in rounds}
    missing = [each for each in rounds if not files[each.name].is_file()]
    progress.advance(len(rounds) - len(missing))
    results = progress.counted(task_map(_fit_round, (model, data), missing))
    for each, outputs in zip(missing, results, strict=True):
        arrays = {name: np.ascontiguousarray(a) for name, a in outputs._asdict().items()}
        files[each.name].write(safetensors.numpy.save(arrays))
    return [Outputs(**safetensors.numpy.load(file.read_bytes())) for file in files.values()]


def _fit_round(shared: tuple[Estimator, LabeledData], each: Round) -> Outputs:
    model, data = copy(shared[0]), shared[1]
    with quietly() as context:
        context.run(model.fit, data[each.train])
        scores, predicted = context.run(model._outputs, data[each.held])
    return Outputs(scores, model._verdict.logits(scores), predicted)
