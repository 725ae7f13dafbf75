"""`Run`: what every task does before and around its own work."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from raymiml.cluster.connection import connect, worth_starting
from raymiml.config.job import Job, JobFromFile
from raymiml.config.job_paths import named_paths
from raymiml.config.reading import reading_with
from raymiml.core.errors import InputError
from raymiml.core.executor import Executor, SerialExecutor
from raymiml.data.classes import not_one_class
from raymiml.data.dataset import kind_of
from raymiml.data.readers.shards.listing import shard_sizes
from raymiml.estimators.context import FitContext
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.spec import MethodSpec
from raymiml.evaluation import metrics
from raymiml.evaluation.scorer import Scorer
from raymiml.runs.baseline_check import baseline_scores
from raymiml.runs.duration import log_estimate, should_freeze
from raymiml.runs.inputs.data_files import read_files
from raymiml.runs.inputs.data_splits import DataSplits, split_files
from raymiml.runs.outputs.directory import RunDirectory
from raymiml.runs.outputs.held_out_files import Confusion, read_confusion, write_held_out
from raymiml.runs.outputs.overwrite import refuse_replacing, sample_files
from raymiml.runs.outputs.result_files import LATER_RESULTS, file_names
from raymiml.storage.documents import recording_documents
from raymiml.storage.location import Location, PathLike

log = logging.getLogger(__name__)

# What it takes to check a shard, and to make a few passes over it.
_SECONDS_PER_SHARD_BYTE = 1e-7


class RunMetrics(NamedTuple):
    """A run's metrics by split: the model's, and those of always naming the commonest labels."""

    model: dict[str, metrics.Scores]
    baseline: dict[str, metrics.Scores]
    scorer: Scorer
    confusion: dict[str, Confusion]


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
            executor = None
            # Workers check the shards, so Ray is needed before the data's size is known.
            if n_bytes := _shard_bytes(job):
                gains = job.asks_for_ray or worth_starting(n_bytes * _SECONDS_PER_SHARD_BYTE)
                if job.ray != "off" and stack.enter_context(connect(job.ray, gains, quiet=True)):
                    stack.enter_context(reading_with(job.resources))
                    executor = FitContext(job.resources).executor
            yield cls.read(job, directory, executor)

    @classmethod
    def read(cls, job: Job, directory: RunDirectory, executor: Executor | None = None) -> "Run":
        """Read and check the job's data. Nothing is written."""
        infers_groups = directory.infers_groups
        with recording_documents() as documents:
            files = read_files(job, infers_groups)
        whole = files.by_name["train"]
        resolved = job.resolve(whole.kind)
        # Splitting loads all samples' files, so a wrong method or network is refused first.
        resolved.spec.check_kind(whole)
        if kind_of(whole).is_file and job.task != "tune" and not directory.read_record():
            resolved.spec.check_files([whole])
        splits = split_files(job, files, executor or SerialExecutor(), directory.read_split())
        run = cls(resolved, job.model, splits, directory, documents)
        run.job.spec.check_data(splits.train)
        Y = splits.train.Y
        if "exclusive" not in job.model and Y.shape[1] > 1 and not len(not_one_class(Y)):
            log.info(
                "Every sample has exactly one label. If that is a rule, add --set "
                "model.exclusive=true: the model then predicts exactly one class."
            )
        return run

    @property
    def scorer(self) -> Scorer:
        return Scorer.of(self.job.model, self.splits.train.label_names)

    def use_defaults_for_many_fits(self) -> None:
        """Apply the method's cheaper defaults, to the settings that the user has not set."""
        cheaper = self.job.spec.for_many_fits(self.splits.train)
        if self.job.task == "audit":
            cheaper |= self.job.spec.ranking_settings
        changes = {key: value for key, value in cheaper.items() if key not in self.given_settings}
        self.job = replace(self.job, model=self.job.model | changes)

    def freeze_if_slow(self, n_fits: float = 1) -> None:
        """Freeze a slow backbone unless the job says otherwise. A resumed run keeps its choice."""
        key = "freeze_backbone"
        if key in self.given_settings or not self.job.spec.trains_backbone(self.splits.train):
            return
        if record := self.directory.read_record():
            is_frozen = record["settings"].get(f"model.{key}") is True
        else:
            is_frozen = should_freeze(self.job, self.splits.train, n_fits)
        self.job = replace(self.job, model=self.job.model | {key: is_frozen})

    def is_done(self) -> bool:
        record, trusted = self.directory.read_record(), self.splits.fingerprints.get("trusted")
        is_continued = record and not self.directory.must_start_again(record)
        if record and is_continued and record["data_fingerprint"].get("trusted") != trusted:
            raise InputError(
                f"{self.directory.location}: the trusted labels are not those that this run began "
                "with, so it cannot be resumed. Name a new folder for the next round."
            )
        return self.directory.is_done(self.job, self.splits)

    @contextmanager
    def connect(
        self, specs: Sequence[MethodSpec], seconds: float, gains_from_ray: bool
    ) -> Iterator[FitContext]:
        """Connect to the Ray that the job asks for, and make the slow checks for these fits.

        seconds: the fits' estimate for one core, without encoding.
        """
        parts, resources = list(self.splits.by_name().values()), self.job.resources
        for spec in {spec.feature_key: spec for spec in specs}.values():
            spec.check_files(parts)
        scratch, digests = self.directory.scratch, self.splits.digests
        gains_from_ray |= self.job.asks_for_ray or specs[0].encoding_gains_from_ray(parts[0])
        with connect(self.job.ray, gains_from_ray) as on_ray:
            context = FitContext(resources if on_ray else None, scratch, digests=digests)
            # A check may start a node, which those that need all workers have to choose.
            for spec in sorted(specs, key=lambda spec: not spec.needs_all_workers(parts[0])):
                spec.check_resources(parts, context.resources)
            seconds += sum(map(specs[0].encoding_seconds, parts))
            spreads = self.job.task != "train" or not specs[0].has_epochs
            log_estimate(seconds, specs[0], parts[0], context, spreads)
            yield context

    @contextmanager
    def running(self) -> Iterator[None]:
        """Refuse to write over an input, and then enter `RunDirectory.running`."""
        job, scratch = self.job, self.directory.scratch
        targets = [self.directory / name for name in (*file_names(job.task), *LATER_RESULTS)]
        targets += [scratch / name for name in scratch.names()]
        samples = (file for part in self.splits.by_name().values() for file in sample_files(part))
        inputs: list[str | Location] = [*named_paths(asdict(job)), *self.documents, *samples]
        remedy = "Move it out of the run's folder."
        refuse_replacing(targets, inputs, "an input of the run", remedy)
        if isinstance(job, JobFromFile):
            # The run's own job.yaml is only replaced by the job that it describes.
            others = [target for target in targets if target.name != "job.yaml"]
            refuse_replacing(others, [job.source], "the job file", remedy)
        with self.directory.running(job, self.splits):
            yield

    def write_metrics(self, by_split: Mapping[str, Evaluation]) -> None:
        self.directory.write_json("labels.json", {name: e.by_label for name, e in by_split.items()})
        self.directory.write_json("metrics.json", {name: e.overall for name, e in by_split.items()})
        table, ids, names = self.splits.to_table().to_pydict(), [], []
        for name, scored in by_split.items():
            start = table["split"].index("train" if name == "out_of_fold" else name)
            ids += table["id"][start : start + len(scored.data)]
            names += [name] * len(scored.data)
        write_held_out(self.directory, by_split, ids, names)

    def read_metrics(self) -> RunMetrics:
        baseline = {
            name: baseline_scores(data, self.splits.train, self.scorer)
            for name, data in self.splits.held_out().items()
        }
        scores = self.directory.read_json("metrics.json")
        return RunMetrics(scores, baseline, self.scorer, read_confusion(self.directory))


def _shard_bytes(job: Job) -> int:
    paths = filter(None, (job.data.train, job.data.validation, job.data.test))
    return sum(size for path in paths for size in shard_sizes(Location.of(path)).values())
