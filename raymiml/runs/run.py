"""What every kind of run does before and around its own work."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from raymiml import metrics
from raymiml.cluster.connection import connect
from raymiml.estimators.base import Estimator
from raymiml.runs.directory import RunDirectory
from raymiml.runs.job import Job
from raymiml.runs.parts import Parts, load_parts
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
    parts: Parts
    directory: RunDirectory
    model: Estimator

    @classmethod
    def open(cls, job: Job, output: PathLike, resume: bool) -> "Run":
        directory = RunDirectory(output)
        directory.check_free(resume)
        parts = load_parts(job)
        resolved = job.resolved(parts.train.kind)
        model = resolved.estimator()
        model._reading = resolved.data.habits()
        model._check_trainable(parts.train)
        return cls(resolved, job.model, parts, directory, model)

    @contextmanager
    def connected(self, gains_from_ray: bool) -> Iterator[bool]:
        """The last checks, on the Ray that the job asks for. Nothing has been written yet."""
        parts, resources = list(self.parts.present().values()), self.job.resources
        self.model._check_ready(parts)
        asks_for_ray = (resources.n_workers or 1) > 1 or resources.gpus_per_worker > 0
        with connect(self.job.ray, asks_for_ray or gains_from_ray) as on_ray:
            if on_ray:
                self.model.resources = resources
                self.model._check_cluster(parts)
            self.model._check_memory(self.parts.train)
            self.model._is_ready = True
            yield on_ray

    def outcome(self) -> Outcome:
        baseline = {
            name: metrics.frequency_baseline(self.parts.train.Y, data.Y)
            for name, data in self.parts.held_out().items()
        }
        return Outcome(self.directory.read_json("metrics.json"), baseline)
