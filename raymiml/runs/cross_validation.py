"""Many fits on subsets of one data set, each scored on samples that it did not see."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from raymiml.cluster.resources import Resources
from raymiml.core.executor import Executor, SerialExecutor
from raymiml.core.progress import silenced, stage
from raymiml.data.dataset import LabeledData
from raymiml.estimators.base import Estimator
from raymiml.estimators.baselines import Rival
from raymiml.runs.scoring import Outputs
from raymiml.storage.location import Location

Learner = Estimator | Rival


class CVSplit(NamedTuple):
    """Row numbers to fit on, to make choices on and to score, and the model's seed."""

    train: np.ndarray
    validation: np.ndarray
    held: np.ndarray
    seed: int


class Fits:
    """Every model in every round. `folder` keeps the outputs, so a resumed run goes on."""

    def __init__(
        self, models: Sequence[Learner], rounds: Sequence[CVSplit], folder: Location
    ) -> None:
        self._models, self._rounds, self._folder = models, rounds, folder

    def run(self, data: LabeledData, resources: Resources | None, title: str) -> None:
        """On Ray, light fits run side by side. One that trains a backbone gets all the workers."""
        prepared = list(_prepared(self._models, data, resources))
        pairs = [(m, r) for r in range(len(self._rounds)) for m in range(len(self._models))]
        missing = [pair for pair in pairs if not self._file(*pair).is_file()]
        heavy = [pair for pair in missing if getattr(prepared[pair[0]][0], "resources", None)]
        light = [pair for pair in missing if pair not in heavy]
        with stage(title, total=len(pairs)) as progress:
            progress.advance(len(pairs) - len(missing))
            for executor, todo in ((_side_by_side(resources), light), (SerialExecutor(), heavy)):
                items = [(model, self._rounds[number]) for model, number in todo]
                results = progress.track(executor.map(_fit, prepared, items)) if todo else ()
                for pair, outputs in zip(todo, results, strict=True):
                    arrays = {k: np.ascontiguousarray(a) for k, a in outputs._asdict().items()}
                    self._file(*pair).write(safetensors.numpy.save(arrays))

    def outputs(self, model: int = 0) -> Iterator[Outputs]:
        for number in range(len(self._rounds)):
            yield Outputs(**safetensors.numpy.load(self._file(model, number).read_bytes()))

    def _file(self, model: int, number: int) -> Location:
        return self._folder / f"model{model}-round{number}.safetensors"


def _side_by_side(resources: Resources | None) -> Executor:
    if resources is None:
        return SerialExecutor()
    from raymiml.cluster.executor import RayExecutor

    return RayExecutor(replace(resources, gpus_per_worker=0))


def _prepared(
    models: Sequence[Learner], data: LabeledData, resources: Resources | None
) -> Iterator[tuple[Learner, LabeledData]]:
    """Each model with the data as it takes it. Models on one frozen backbone share its features."""
    simplified: dict[object, LabeledData] = {}
    for model in map(copy, models):
        if isinstance(model, Rival):
            yield model, data
            continue
        model.resources = resources
        key = tuple(getattr(model, name) for name in model._shared_by)
        if key not in simplified:
            simplified[key] = model._simplified(data)
        if not model._needs_the_cluster(simplified[key]):
            model.resources = None
        yield model, simplified[key]


def _fit(prepared: list[tuple[Learner, LabeledData]], item: tuple[int, CVSplit]) -> Outputs:
    (model, data), each = prepared[item[0]], item[1]
    model = copy(model)
    model.random_state = each.seed
    validation = data[each.validation] if len(each.validation) else None
    with silenced() as context:
        context.run(model.fit, data[each.train], validation=validation)
        return context.run(Outputs.of, model, data[each.held])
