"""`Run`: what every task does before and around its own work."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from raymiml.cluster.connection import connect, worth_starting
from raymiml.config.job import Job, JobFromFile
from raymiml.config.job_paths import named_paths
from raymiml.config.reading import reading_with
from raymiml.core.errors import InputError
from raymiml.data.readers.shards.listing import shard_sizes
from raymiml.estimators.context import FitContext
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.spec import MethodSpec
from raymiml.evaluation import metrics
from raymiml.runs.baseline_check import baseline_scores
from raymiml.runs.data_splits import DataSplits, load_splits
from raymiml.runs.directory import RunDirectory
from raymiml.runs.overwrite import refuse_replacing, sample_files
from raymiml.runs.result_files import file_names
from raymiml.storage.documents import recording_documents
from raymiml.storage.location import Location, PathLike

# What it takes to check a shard, and to make a few passes over it.
_SECONDS_PER_SHARD_BYTE = 1e-7


class RunMetrics(NamedTuple):
    """A run's metrics by split: the model's, and those of always naming the commonest labels."""

    model: dict[str, metrics.Scores]
    baseline: dict[str, metrics.Scores]


@dataclass
class Run:
    """A resolved job with its data and its directory.

    given_settings: the model settings that the user set, before defaults were filled in.
    documents: the files that the readers opened, among them those that they found themselves.
    """

    job: Job
    given_settings: Mapping[str, Any]
    splits: DataSplits
    directory: RunDirectory
    documents: Sequence[Location]

    @classmethod
    @contextmanager
    def open(cls, job: Job, output: PathLike, resume: bool) -> Iterator["Run"]:
        """Claim the folder until the block ends, and read the job's data."""
        with RunDirectory(output).claim(resume) as directory, ExitStack() as stack:
            # Workers check the shards, so Ray is needed before the data's size is known.
            if n_bytes := _shard_bytes(job):
                gains = job.asks_for_ray or worth_starting(n_bytes * _SECONDS_PER_SHARD_BYTE)
                if job.ray != "off" and stack.enter_context(connect(job.ray, gains, quiet=True)):
                    stack.enter_context(reading_with(job.resources))
            yield cls.read(job, directory)

    @classmethod
    def read(cls, job: Job, directory: RunDirectory) -> "Run":
        """Read the job's data and make the quick checks. Nothing is written."""
        with recording_documents() as documents:
            splits = load_splits(job)
        run = cls(job.resolve(splits.train.kind), job.model, splits, directory, documents)
        run.job.spec.check_data(splits.train)
        return run

    def use_defaults_for_many_fits(self) -> None:
        """Apply the method's cheaper defaults, to the settings that the user has not set."""
        cheaper = self.job.spec.for_many_fits(self.splits.train)
        if self.job.task == "audit":
            cheaper |= self.job.spec.ranking_settings
        changes = {key: value for key, value in cheaper.items() if key not in self.given_settings}
        self.job = replace(self.job, model=self.job.model | changes)

    def is_done(self) -> bool:
        record, trusted = self.directory.read_record(), self.splits.fingerprints.get("trusted")
        if record and record["data_fingerprint"].get("trusted") != trusted:
            raise InputError(
                f"{self.directory.location}: the trusted labels are not those that this run began "
                "with, so it cannot be resumed. Name a new folder for the next round."
            )
        return self.directory.is_done(self.job, self.splits)

    @contextmanager
    def connect(self, specs: Sequence[MethodSpec], gains_from_ray: bool) -> Iterator[FitContext]:
        """Connect to the Ray that the job asks for, and make the slow checks for these fits."""
        parts, resources = list(self.splits.by_name().values()), self.job.resources
        for spec in {spec.feature_key: spec for spec in specs}.values():
            spec.check_files(parts)
        scratch, digests = self.directory.scratch, self.splits.digests
        with connect(self.job.ray, self.job.asks_for_ray or gains_from_ray) as on_ray:
            context = FitContext(resources if on_ray else None, scratch, digests=digests)
            # A check may start a node, which those that need all workers have to choose.
            for spec in sorted(specs, key=lambda spec: not spec.needs_all_workers(parts[0])):
                spec.check_resources(parts, context.resources)
            yield context

    @contextmanager
    def running(self, prepare: Callable[[], None]) -> Iterator[None]:
        """Refuse to write over an input, and then enter `RunDirectory.running`."""
        job, scratch = self.job, self.directory.scratch
        targets = [self.directory / name for name in file_names(job.task)]
        targets += [scratch / name for name in scratch.names()]
        samples = (file for part in self.splits.by_name().values() for file in sample_files(part))
        inputs: list[str | Location] = [*named_paths(asdict(job)), *self.documents, *samples]
        remedy = "Move it out of the run's folder."
        refuse_replacing(targets, inputs, "an input of the run", remedy)
        if isinstance(job, JobFromFile):
            # The run's own job.yaml is only replaced by the job that it describes.
            others = [target for target in targets if target.name != "job.yaml"]
            refuse_replacing(others, [job.source], "the job file", remedy)
        with self.directory.running(job, self.splits, prepare):
            yield

    def write_metrics(self, by_split: Mapping[str, Evaluation]) -> None:
        self.directory.write_json("labels.json", {name: e.by_label for name, e in by_split.items()})
        self.directory.write_json("metrics.json", {name: e.overall for name, e in by_split.items()})

    def read_metrics(self) -> RunMetrics:
        baseline = {
            name: baseline_scores(data, self.splits.train)
            for name, data in self.splits.held_out().items()
        }
        return RunMetrics(self.directory.read_json("metrics.json"), baseline)


def _shard_bytes(job: Job) -> int:
    paths = filter(None, (job.data.train, job.data.validation, job.data.test))
    return sum(size for path in paths for size in shard_sizes(Location.of(path)).values())
