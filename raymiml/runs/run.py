"""What every task does around its own work: claim the folder, read, check and record."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import pyarrow as pa
from scipy.special import expit

from raymiml.cluster.connection import connect, worth_starting
from raymiml.cluster.resources import Resources
from raymiml.config.job import Job, JobFromFile, SplitSection, as_arguments, named_paths
from raymiml.core.errors import InputError, listing
from raymiml.core.executor import Executor, SerialExecutor
from raymiml.core.process import in_background
from raymiml.data.dataset import kind_of
from raymiml.data.label_lists import not_one_class
from raymiml.data.readers.shards.listing import shard_sizes
from raymiml.data.readers.shards.reader import reading_on
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import open_encoder
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.spec import MethodSpec, require_kind
from raymiml.evaluation import metrics
from raymiml.evaluation.metrics import Scorer
from raymiml.runs.baseline_check import baseline_scores
from raymiml.runs.duration import estimate_work, log_estimate, should_freeze
from raymiml.runs.inputs.data_splits import DataSplits, read_files, split_files
from raymiml.runs.outputs.directory import RunDirectory, result_names
from raymiml.runs.outputs.tracking import require_trackers, tracking
from raymiml.runs.prediction.prediction_tables import probability_columns
from raymiml.storage.documents import recording_documents
from raymiml.storage.location import Location, PathLike
from raymiml.storage.outputs import refuse_replacing
from raymiml.storage.tables import write_table

log = logging.getLogger(__name__)

# What it takes to check a shard, and to make a few passes over it.
_SECONDS_PER_SHARD_BYTE = 1e-7
_N_ADVISED_FOLDS = 5


class RunMetrics(NamedTuple):
    """A run's metrics by split: the model's, and those of always naming the commonest labels."""

    model: dict[str, metrics.Scores]
    baseline: dict[str, metrics.Scores]
    scorer: Scorer
    confusion: dict[str, dict[str, dict[str, int]]]

    @classmethod
    def read(cls, folder: Location) -> "RunMetrics":
        """Read those of a finished run, which may not have stored its baseline."""
        directory = RunDirectory(folder)
        model = {key.removeprefix("model."): value for key, value in directory.settings.items()}
        label_names = next(iter(directory.read_json("labels.json").values()), ())
        has_classes = "confusion.json" in directory.record.get("checksums", {})
        return cls(
            directory.read_json("metrics.json"),
            directory.record.get("baseline", {}),
            Scorer.of(model, list(label_names)),
            directory.read_json("confusion.json") if has_classes else {},
        )


def execute(job: Job, output: PathLike, resume: bool, work: Callable[["Run"], None]) -> RunMetrics:
    """Claim the folder, read the job's data, and do a task's `work` on it."""
    require_trackers(job)
    with RunDirectory(output).claim(resume) as directory, ExitStack() as stack:
        if directory.is_finished_by_another_version(job):
            log.info("This run has already finished, under another version. Its data is not read.")
            return RunMetrics.read(directory.location)
        if damaged := listing(directory.damaged):
            log.warning("This run had finished, but these are missing or damaged: %s.", damaged)
        if damaged and directory.is_outdated:
            log.warning(
                "They are made again only if the data reads as it did in the run's own version of "
                "raymiml. The changelog has the options for that."
            )
        executor: Executor = SerialExecutor()
        # Workers check the shards, so Ray is needed before the data's size is known.
        paths = filter(None, (job.data.train, job.data.validation, job.data.test))
        if n_bytes := sum(sum(shard_sizes(Location.of(path)).values()) for path in paths):
            gains = job.asks_for_ray or worth_starting(n_bytes * _SECONDS_PER_SHARD_BYTE)
            if job.ray != "off" and stack.enter_context(connect(job.ray, gains, quiet=True)):
                executor = FitContext(job.resources).executor
                stack.enter_context(reading_on(executor))
        work(Run.read(job, directory, executor))
        return RunMetrics.read(directory.location)


@dataclass
class Run:
    """A resolved job with its data and its directory.

    given_settings: the model settings that the user set, before defaults were filled in.
    documents: the files that the readers opened, among them those that they found themselves.
    context: what all of its fits share, such as the encoder. It has no workers until `connect`.
    """

    job: Job
    given_settings: Mapping[str, Any]
    splits: DataSplits
    directory: RunDirectory
    documents: Sequence[Location]
    context: FitContext

    @classmethod
    def read(cls, job: Job, directory: RunDirectory, executor: Executor) -> "Run":
        """Read and check the job's data. Nothing is written."""
        with recording_documents() as documents:
            files = read_files(job)
        whole = files.by_name["train"]
        resolved, context = job.resolve(whole.kind), FitContext()
        # Splitting loads all samples' files, so a wrong method or network is refused first.
        require_kind(resolved.spec, whole)
        is_new_fit = job.task != "tune" and not directory.record
        if is_new_fit and (encoder := open_encoder(resolved.spec, whole, context)):
            encoder.require_readable(whole, is_training=True)
        splits = split_files(job, files, executor, directory.stored_split)
        resolved.spec.check_data(splits.train)
        Y = splits.train.Y
        if "exclusive" not in job.model and Y.shape[1] > 1 and not len(not_one_class(Y)):
            log.info(
                "Every sample has exactly one label. If that is a rule, add --set "
                "model.exclusive=true: the model then predicts exactly one class."
            )
        return cls(resolved, job.model, splits, directory, documents, context)

    @property
    def scorer(self) -> Scorer:
        return Scorer.of(self.job.model, self.splits.train.label_names)

    def use_defaults_for_many_fits(self) -> None:
        """Apply the method's cheaper defaults, to the settings that the user has not set."""
        # Fine-tuning a backbone for each fit takes hours, and a frozen one minutes.
        spec = self.job.spec
        cheaper = {"freeze_backbone": True} if spec.trains_backbone(self.splits.train) else {}
        cheaper |= spec.ranking_settings if self.job.task == "audit" else {}
        changes = {key: value for key, value in cheaper.items() if key not in self.given_settings}
        self.job = replace(self.job, model=self.job.model | changes)

    def freeze_if_slow(self, n_fits: float = 1) -> None:
        """Freeze a slow backbone unless the job says otherwise. A resumed run keeps its choice."""
        key = "freeze_backbone"
        if key in self.given_settings or not self.job.spec.trains_backbone(self.splits.train):
            return
        if self.directory.record:
            is_frozen = self.directory.settings.get(f"model.{key}") is True
        else:
            is_frozen = should_freeze(self.job, self.splits.train, n_fits)
        self.job = replace(self.job, model=self.job.model | {key: is_frozen})

    def cross_validation_command(self) -> list[str]:
        """Give the command that scores the run's settings on every sample of its training file."""
        if self.job.data.is_in_memory:
            return []
        split = SplitSection(self.job.split.validation, n_folds=_N_ADVISED_FOLDS)
        job = replace(self.job, data=replace(self.job.data, test=None), split=split)
        rest = "--set", "compare.rivals=[frequency]", "-o", f"{self.directory.location.name}-cv"
        return ["raymiml", "compare", *as_arguments(job, job.spec.name), *rest]

    def is_done(self) -> bool:
        """Tell whether this job has finished here. Another job or other data is refused."""
        if self.directory.is_continued:
            self.directory.require_same_run(self.job, self.splits)
        if is_done := self.directory.has_finished and not self.directory.damaged:
            log.info("This run has already finished.")
        return is_done

    @contextmanager
    def connect(
        self, specs: Sequence[MethodSpec], seconds: float, start_up_factor: float = 1
    ) -> Iterator[FitContext]:
        """Connect to the Ray that the job asks for, and make the slow checks for these fits.

        seconds: the fits' estimate for one core, without encoding.
        start_up_factor: the `start_up` of `estimate_work`.
        """
        job, parts = self.job, list(self.splits.by_name().values())
        for spec in specs:
            open_encoder(spec, parts[0], self.context)
        spreads = job.task != "train" or not specs[0].has_epochs
        work = estimate_work(specs[0], parts, seconds, spreads, start_up_factor)
        if specs[0].can_use_gpu and job.asks_for_ray:
            # That takes about as long as Ray takes to start.
            in_background(partial(import_module, "torch"))
        with connect(job.ray, work.gains_from_ray or job.asks_for_ray) as on_ray:
            resources, scratch = job.resources if on_ray else None, self.directory.scratch
            # A check may start a node, which those that need all workers have to choose.
            for spec in sorted(specs, key=lambda spec: not spec.trains_backbone(parts[0])):
                spec.check_resources(parts, resources)
            if resources and job.task == "train" and specs[0].has_epochs:
                _require_shared_folder(scratch, resources)
            log_estimate(work, parts[0], resources)
            context = replace(self.context, digests=self.splits.digests)
            yield replace(context, resources=resources, checkpoint_dir=scratch)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Refuse to write over an input, and record the job, its split and the block's work."""
        job, directory, scratch = self.job, self.directory, self.directory.scratch
        names = "run.json", "job.yaml", "history.jsonl", *result_names(job.task)
        targets = [directory / name for name in names]
        targets += [scratch / name for name in scratch.names()]
        parts = self.splits.by_name().values()
        samples = (file for part in parts for file in kind_of(part).files(part.X))
        inputs: list[str | Location] = [*named_paths(asdict(job)), *self.documents, *samples]
        remedy = "Move it out of the run's folder."
        refuse_replacing(targets, inputs, "an input of the run", remedy)
        if isinstance(job, JobFromFile):
            # The run's own job.yaml is only replaced by the job that it describes.
            others = [target for target in targets if target.name != "job.yaml"]
            refuse_replacing(others, [job.source], "the job file", remedy)
        baseline = {
            name: baseline_scores(data, self.splits.train, self.scorer)
            for name, data in self.splits.held_out().items()
        }
        with directory.running(job, self.splits, baseline) as own, tracking(job, own, directory):
            directory.write_job("job.yaml", job)
            write_table(directory / "split.parquet", self.splits.to_table())
            # Those of the training file's votes, or else of a held-out file's.
            if annotators := next(filter(None, (part.origin.annotators for part in parts)), None):
                columns = {"annotator": annotators.names, "n_votes": annotators.n_votes}
                for name in ("sensitivity", "specificity"):
                    columns[name] = pa.array(getattr(annotators, name).round(4), from_pandas=True)
                write_table(directory / "annotators.csv", pa.table(columns))
            yield

    def write_metrics(self, by_split: Mapping[str, Evaluation]) -> None:
        """Write the results of parts that split.parquet lists."""
        table, ids, names = self.splits.to_table().to_pydict(), [], []
        for name, scored in by_split.items():
            start = table["split"].index("train" if name == "out_of_fold" else name)
            ids += table["id"][start : start + len(scored.data)]
            names += [name] * len(scored.data)
        self.directory.write_json("metrics.json", {name: e.overall for name, e in by_split.items()})
        self.write_predictions(by_split, ids, names)

    def write_predictions(
        self, by_split: Mapping[str, Evaluation], ids: Sequence[str], splits: Sequence[str]
    ) -> None:
        """Write the predictions, and their scores by label. `ids` and `splits` name each row."""
        self.directory.write_json("labels.json", {name: e.by_label for name, e in by_split.items()})
        if matrices := {name: e.confusion for name, e in by_split.items() if e.scorer.classes}:
            self.directory.write_json("confusion.json", matrices)
        if parts := [
            pa.table(probability_columns(expit(own.predictions.logits), own.data.label_names))
            for own in by_split.values()
        ]:
            table = pa.concat_tables(parts, promote_options="permissive")
            table = table.add_column(0, "id", [ids]).add_column(1, "split", [splits])
            write_table(self.directory / "predictions.parquet", table)


def _require_shared_folder(folder: Location, resources: Resources) -> None:
    from raymiml.cluster.shared_files import unshared_folder

    if problem := unshared_folder(folder, resources):
        raise InputError(
            f"{problem} Ray Train's workers save their checkpoints there, so give -o a URI such as "
            "s3://bucket/runs/first, or a folder that all nodes mount at the same path."
        )
