"""What every kind of run does before and around its own work."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raymiml.cluster.connection import connect
from raymiml.config.job import Job
from raymiml.estimators.base import Estimator
from raymiml.estimators.evaluation import Assessment
from raymiml.evaluation import metrics
from raymiml.runs.data_splits import DataSplits, load_splits
from raymiml.runs.directory import RunDirectory
from raymiml.storage.location import PathLike


class Outcome(NamedTuple):
    """Metrics by part: the model's, and those of always naming the commonest labels."""

    scores: dict[str, metrics.Scores]
    baseline: dict[str, metrics.Scores]


@dataclass
class Run:
    """A job that has been accepted, with its data. `given` holds the model settings as asked."""

    job: Job
    given: Mapping[str, Any]
    parts: DataSplits
    directory: RunDirectory
    model: Estimator

    @classmethod
    def open(
        cls,
        job: Job,
        output: PathLike,
        resume: bool,
        load: Callable[[Job], DataSplits] = load_splits,
    ) -> "Run":
        directory = RunDirectory(output)
        directory.check_free(resume)
        parts = load(job)
        resolved = job.resolved(parts.train.kind)
        model = resolved.estimator()
        model._reading = resolved.data.habits()
        model._check_trainable(parts.train)
        return cls(resolved, job.model, parts, directory, model)

    def prefer_frozen(self) -> None:
        """For a run of many fits: fine-tuning for each takes hours, a frozen backbone minutes."""
        if self.parts.train.kind == "pictures" and "freeze_backbone" not in self.given:
            self.job = replace(self.job, model=self.job.model | {"freeze_backbone": True})
            self.model.set_params(freeze_backbone=True)

    @contextmanager
    def connected(self, gains_from_ray: bool, models: Sequence[Estimator] = ()) -> Iterator[bool]:
        """The last checks, on the Ray that the job asks for. Nothing has been written yet.

        models: all that are to be fitted, if there are more than the job's own.
        """
        models = models or [self.model]
        parts, resources = list(self.parts.present().values()), self.job.resources
        for model in {tuple(getattr(m, key) for key in m._shared_by): m for m in models}.values():
            model._check_ready(parts)
        asks_for_ray = (resources.n_workers or 1) > 1 or resources.gpus_per_worker > 0
        with connect(self.job.ray, asks_for_ray or gains_from_ray) as on_ray:
            for model in models:
                if on_ray:
                    model.resources = resources
                    model._check_cluster(parts)
                model._check_memory(self.parts.train)
                model._is_ready = True
            yield on_ray

    def write_scores(self, by_part: Mapping[str, Assessment]) -> None:
        self.directory.write_json("labels.json", {name: a.by_label for name, a in by_part.items()})
        self.directory.write_json("metrics.json", {name: a.overall for name, a in by_part.items()})

    def outcome(self) -> Outcome:
        baseline = {
            name: metrics.frequency_baseline(self.parts.train.Y, data.Y)
            for name, data in self.parts.held_out().items()
        }
        return Outcome(self.directory.read_json("metrics.json"), baseline)
