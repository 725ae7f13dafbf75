"""The run directory: its files, and the checks before a run writes to it or resumes."""

import hashlib
import json
import logging
import platform
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from fnmatch import fnmatch
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Self

import pyarrow as pa
import yaml

from raymiml.cluster.connection import refuse_temporary
from raymiml.config.job import Job
from raymiml.core import progress
from raymiml.core.credentials import values_without_credentials
from raymiml.core.errors import InputError, RunError
from raymiml.core.messages import listing
from raymiml.core.version import VERSION
from raymiml.runs.auditing.suspects_file import is_reviewed
from raymiml.runs.inputs.data_splits import DataSplits
from raymiml.runs.outputs import data_fingerprint, result_files, tensorboard
from raymiml.runs.outputs.annotators import annotators_table
from raymiml.runs.outputs.lock import LOCK_NAME, Confirm, FolderInUseError, hold_folder
from raymiml.storage.documents import parse_json, parse_yaml, read_text
from raymiml.storage.location import Location, PathLike
from raymiml.storage.model_file import FILE_NAME
from raymiml.storage.parquet import parquet_table
from raymiml.storage.tables import write_table

log = logging.getLogger(__name__)

LAYOUT_VERSION = 1
# It rises when stored partial work may come out otherwise. `--resume` then does that work again.
FIT_VERSION = 3

# The keys of run.json that are read. The first release did not write `_LATER_KEYS`.
_LATER_KEYS = {"fit_version": int, "checksums": dict}
_RECORD_TYPES = {"status": str, "data_fingerprint": dict, "settings": dict} | _LATER_KEYS
_PACKAGES = ("numpy", "scipy", "scikit-learn", "pyarrow", "ray", "torch", "timm")


class RunDirectory:
    """The folder or URI of one run.

    confirm: raises if another run has taken the folder over. Call it before writing a result.

    `is_done` fills in what it finds of an earlier attempt:

    earlier_version: its `FIT_VERSION`.
    has_finished: it ran to the end.
    intact: the checksum of each of its results that is whole.
    """

    def __init__(self, path: PathLike | Location) -> None:
        self.location = Location.of(path)
        self.confirm: Confirm = lambda: None
        self.earlier_version, self.has_finished = FIT_VERSION, False
        self.intact: dict[str, str] = {}

    def __truediv__(self, name: str) -> Location:
        return self.location / name

    @property
    def is_outdated(self) -> bool:
        return self.earlier_version != FIT_VERSION

    @property
    def scratch(self) -> Location:
        return self / "ray"

    @property
    def checkpoints(self) -> list[Location]:
        """Co-ASL's checkpoints, and the finished stages of IMIMLC's large-data path."""
        names = self.scratch.names()
        return [
            self.scratch / n for n in names if fnmatch(n, "checkpoint*.pt") or fnmatch(n, "stage-*")
        ]

    def read_record(self) -> dict[str, Any] | None:
        """Read run.json, if this is a run directory."""
        if not (self / "run.json").is_file():
            return None
        record = self.read_json("run.json")
        if not isinstance(record.get("layout_version"), int):
            raise InputError(f"{self / 'run.json'}: this file was not written by raymiml.")
        if record["layout_version"] > LAYOUT_VERSION:
            raise InputError(
                f"{self.location}: the run has layout version {record['layout_version']}, and "
                f"raymiml {VERSION} reads up to version {LAYOUT_VERSION}. Upgrade raymiml."
            )
        wrong = [key for key, kind in _RECORD_TYPES.items() if type(record.get(key)) is not kind]
        wrong = [key for key in wrong if key in record or key not in _LATER_KEYS]
        if not wrong and not isinstance(record["settings"].get("search.n_parallel") or 1, int):
            wrong = ["settings"]
        if wrong:
            raise InputError(
                f'{self / "run.json"}: this file is damaged: "{wrong[0]}" is '
                f"{record.get(wrong[0])!r:.60}. Restore it from a copy, or name another folder."
            )
        return record

    @contextmanager
    def claim(self, resume: bool) -> Iterator[Self]:
        """Check that the folder is free, and keep other runs out of it until the block ends."""
        self._check_free(resume)
        with ExitStack() as stack:
            try:
                self.confirm = stack.enter_context(hold_folder(self.location))
            except FolderInUseError:
                raise
            except (OSError, InputError):
                # A finished run prints its scores from storage that is read-only, too.
                if (self.read_record() or {}).get("status") != "done":
                    raise
            # Another run may have come and gone since the first check.
            self._check_free(resume)
            yield self

    def _check_free(self, resume: bool) -> None:
        """Refuse to write over anything but an earlier attempt that is to be resumed."""
        refuse_temporary(self.location)
        if self.location.is_file():
            raise InputError(f"{self.location}: this is a file. Name a new folder for the run.")
        if set(self.location.names()) <= {LOCK_NAME}:
            return
        if not (self / "run.json").is_file():
            raise InputError(f"{self.location}: this folder is not empty. Name a new one.")
        if not resume:
            raise InputError(
                f"{self.location}: this folder is not empty: it holds a run. Name a new one, or "
                "add --resume to continue it."
            )

    def must_start_again(self, record: Mapping[str, Any]) -> bool:
        """Tell whether this run is unfinished, and its partial work of another `FIT_VERSION`."""
        return bool(record["status"] != "done" and record.get("fit_version", 1) != FIT_VERSION)

    @property
    def infers_groups(self) -> bool:
        """Whether people and sites are this run's groups. Those of earlier releases had none."""
        record = self.read_record()
        if not record or self.must_start_again(record):
            return True
        return bool(record.get("infers_groups"))

    def _has_other_files(self, record: Mapping[str, Any], fingerprints: Mapping[str, str]) -> bool:
        if not record.get("infers_groups") and (self / result_files.ANNOTATORS).is_file():
            # An earlier release has digested a consensus that may now come out otherwise.
            return bool(record["data_fingerprint"].get("samples") != fingerprints["samples"])
        return not data_fingerprint.has_same_files(record["data_fingerprint"], fingerprints)

    def read_split(self) -> pa.Table | None:
        """Read split.parquet if it is whole, and a finished attempt has written it."""
        record, name = self.read_record(), "split.parquet"
        if not record or self.must_start_again(record):
            return None
        if "checksums" not in record:
            is_whole = (self / name).is_file() and result_files.is_well_formed(self / name)
        else:
            found = result_files.checksums(self.location, [name])
            is_whole = name in found and found[name] == record["checksums"].get(name)
        return parquet_table(self / name) if is_whole else None

    def is_done(self, job: Job, splits: DataSplits) -> bool:
        """Tell whether this job has finished here. Another job or other data is refused."""
        record = self.read_record()
        if record is None:
            return False
        self.earlier_version = record.get("fit_version", 1)
        if self.must_start_again(record):
            return False
        if self._has_other_files(record, splits.fingerprints):
            raise InputError(
                f"{self.location}: the data has changed since this run began, or is read with "
                "other --labels, --features, --id, --group or --annotator, so it cannot be "
                f"resumed. Name a new folder, or resume with --job {self / 'job.yaml'}."
            )
        before, now = map(values_without_credentials, (record["settings"], _result_settings(job)))
        for settings in (before, now):
            # No schema converts these, so Python's numbers come back from job.yaml as text.
            settings["compare.models"] = parse_yaml(
                yaml.safe_dump(settings.get("compare.models")), self.location
            )
        if changed := [key for key in before if before[key] != now.get(key)]:
            changes = listing(f"{key} was {before[key]} and is {now.get(key)}" for key in changed)
            raise InputError(
                f"{self.location}: the settings have changed, so the run cannot be resumed: "
                f"{changes}. Name a new folder, or resume with --job {self / 'job.yaml'}."
            )
        data_fingerprint.require_same_contents(record["data_fingerprint"], splits, self.location)
        names = _result_names(job, splits)
        self.has_finished = record["status"] == "done"
        if not self.has_finished:
            # An attempt that was making damaged results again has listed the others.
            self._find_intact(names, record.get("checksums", {}))
            return False
        if "checksums" in record:
            expected = record["checksums"]
        else:
            expected = self._checksums_if_well_formed(job, splits)
        if damaged := self._find_intact(names, expected):
            log.warning("This run had finished, but these are missing or damaged: %s.", damaged)
        else:
            log.info("This run has already finished.")
        return not damaged

    def _find_intact(self, results: Iterable[str], expected: Mapping[str, str | None]) -> str:
        """Note which results have their expected checksums, and name those that do not."""
        names = [name for name in results if name in expected]
        found = result_files.checksums(self.location, names)
        self.intact = {
            name: digest
            for name, digest in found.items()
            if digest == expected[name] or is_reviewed(self / name)
        }
        return listing(name for name in names if name not in self.intact)

    def _checksums_if_well_formed(self, job: Job, splits: DataSplits) -> dict[str, str | None]:
        """Stand in for checksums that a run lacks. A result that is missing or broken gets None."""
        names = [n for n in _result_names(job, splits) if n not in result_files.LATER_RESULTS]
        found = result_files.checksums(self.location, names)
        optional = {"report.html"} if splits.test else {"report.html", "draws.parquet"}
        whole = {name: found[name] for name in found if result_files.is_well_formed(self / name)}
        return {name: whole.get(name) for name in names if name in found or name not in optional}

    def _set_changed_aside(self, job: Job, splits: DataSplits) -> None:
        """Rename the results that no checksum vouches for, since one may be somebody's own file."""
        in_progress = (
            ()
            if self.has_finished
            else ("split.parquet", "trials.parquet", result_files.ANNOTATORS)
        )
        kept = {*self.intact, *in_progress}
        self.set_aside(name for name in _result_names(job, splits) if name not in kept)
        if self.has_finished:
            log.info("Making the results again, from what the run has stored.")

    def _set_outdated_work_aside(self, job: Job, splits: DataSplits) -> None:
        """Move what another `FIT_VERSION` has written to a folder of its own.

        A finished run keeps its model, trials and reviewed suspects, if it has kept its split.
        """
        kept = [FILE_NAME, "trials.parquet", "split.parquet"] if splits.stored else []
        self.intact = {n: d for n, d in self.intact.items() if n in kept or is_reviewed(self / n)}
        names = [name for name in _result_names(job, splits) if name not in self.intact]
        names += ["job.yaml", "run.json", *([] if FILE_NAME in self.intact else ["history.jsonl"])]
        work = [e for n in ("ray", tensorboard.FOLDER_NAME) for e in (self / n).entries(True)]
        names += [posixpath.relpath(e.path, self.location.path) for e in work if e.is_file]
        folder = f"old-fit-{self.earlier_version}"
        log.info(
            "Another version of raymiml %s this run. Its work is set aside in %s, and done again.",
            "made" if self.has_finished else "began",
            folder,
        )
        for name in filter(lambda name: (self / name).is_file(), names):
            (self / folder / name).write((self / name).read_bytes())
        self.discard(self / name for name in names if name not in ("job.yaml", "run.json"))

    def set_aside(self, names: Iterable[str]) -> None:
        """Rename these files after their checksums, and say so."""
        for name, digest in result_files.checksums(self.location, names).items():
            (copy := self / f"old-{digest[:8]}-{name}").write((self / name).read_bytes())
            self.discard([self / name])
            log.info("The %s that was found is kept as %s.", name, copy.name)

    def discard(self, files: Iterable[Location]) -> int:
        """Delete those of the files that exist, and count them."""
        existing = [file for file in files if file.is_file()]
        for file in existing:
            file.filesystem.delete_file(file.path)
        return len(existing)

    @contextmanager
    def running(self, job: Job, splits: DataSplits) -> Iterator[None]:
        """Keep run.json and history.jsonl true while the block does the work."""
        self.confirm()
        if self.is_outdated:
            self._set_outdated_work_aside(job, splits)
        else:
            self._set_changed_aside(job, splits)
        record = {
            "layout_version": LAYOUT_VERSION,
            "fit_version": FIT_VERSION,
            "infers_groups": self.infers_groups,
            "status": "running",
            "versions": _versions(),
            "data_fingerprint": data_fingerprint.to_record(splits),
            "settings": _result_settings(job),
            "checksums": self.intact,
        }
        self.write_json("run.json", record)
        lines: list[str] = []
        has_warned = False

        def add_history(stage: progress.Stage) -> None:
            nonlocal has_warned
            # A model that is kept also keeps the history of its training.
            if stage.seconds is None or FILE_NAME in self.intact:
                return
            entry = {"stage": stage.name, **stage.details, "seconds": round(stage.seconds, 3)}
            lines.append(json.dumps(entry) + "\n")
            try:
                self.confirm()
                (self / "history.jsonl").write("".join(lines))
            except (OSError, InputError) as error:
                if not has_warned:
                    log.warning("history.jsonl could not be written. The run goes on. %s", error)
                has_warned = True

        try:
            self.write_job("job.yaml", job)
            write_table(self / "split.parquet", splits.to_table())
            if annotators := annotators_table(splits):
                write_table(self / result_files.ANNOTATORS, annotators)
            events = tensorboard.EventWriter(self / tensorboard.FOLDER_NAME)
            with progress.listening(add_history), events.recording(FILE_NAME in self.intact):
                yield
                events.add_scores(self.read_json("metrics.json"))
        except BaseException as error:
            status = "failed" if isinstance(error, Exception) else "interrupted"
            with suppress(OSError, InputError, RunError):
                cause = {"error": str(error)} if status == "failed" else {}
                self.write_json("run.json", record | {"status": status} | cause)
            raise
        checksums = result_files.checksums(self.location, _result_names(job, splits))
        self.write_json("run.json", record | {"status": "done", "checksums": checksums})

    def read_epochs(self) -> list[dict[str, Any]]:
        """Read the epochs' records from history.jsonl, or none if it is missing or damaged."""
        with suppress(FileNotFoundError, InputError, KeyError, TypeError):
            file = self / "history.jsonl"
            entries = [parse_json(line, file) for line in read_text(file).splitlines()]
            return [entry for entry in entries if entry["stage"] == "Epoch"]
        return []

    def write_job(self, name: str, job: Job) -> None:
        content = {key: value for key, value in asdict(job).items() if value is not None}
        content.pop("source", None)
        self.confirm()
        (self / name).write(yaml.safe_dump(content, sort_keys=False, allow_unicode=True))

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self.confirm()
        (self / name).write(json.dumps(content, indent=2, ensure_ascii=False) + "\n")

    def read_json(self, name: str) -> dict[str, Any]:
        content = parse_json(read_text(self / name), self / name)
        if not isinstance(content, dict):
            raise InputError(f"{self / name}: this file is damaged: it holds no JSON object.")
        return content


def _result_names(job: Job, splits: DataSplits) -> list[str]:
    of_votes = [result_files.ANNOTATORS] if annotators_table(splits) else []
    return [*result_files.RESULTS[str(job.task)], *of_votes, *result_files.LATER_RESULTS]


def _result_settings(job: Job) -> dict[str, Any]:
    """Flatten the keys that decide the result. Where data lies and where work runs do not."""
    content = asdict(job)
    flat: dict[str, Any] = {"task": job.task, "seed": job.seed}
    flat |= {f"data.{key}": content["data"][key] for key in ("min_labels", "subsample")}
    for section in ("split", "noise", "model", "search", "compare"):
        flat |= {f"{section}.{key}": value for key, value in (content[section] or {}).items()}
    if job.search:
        flat["search.order"] = list(job.search.space)
    if job.compare:
        flat["compare.order"] = list(job.compare.models)
    if isinstance(weights := flat.get("model.pretrained"), str) and Location.of(weights).is_file():
        flat["model.pretrained"] = hashlib.sha256(Location.of(weights).read_bytes()).hexdigest()
    return flat


def _versions() -> dict[str, str]:
    versions = {"raymiml": VERSION, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
