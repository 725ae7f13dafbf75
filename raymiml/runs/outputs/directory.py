"""The run directory, its run.json, and what `--resume` may keep of an earlier attempt."""

import hashlib
import json
import logging
import platform
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NoReturn, Self

import pyarrow as pa
import yaml

from raymiml.cluster.connection import refuse_temporary
from raymiml.config.job import Job, flatten, load_job
from raymiml.core.credentials import values_without_credentials
from raymiml.core.errors import InputError, RunError, listing
from raymiml.core.version import VERSION
from raymiml.data.dataset import kind_of
from raymiml.data.kinds.base import digest
from raymiml.runs.auditing.findings import is_reviewed
from raymiml.runs.inputs.data_splits import DataSplits
from raymiml.runs.outputs.lock import LOCK_NAME, Confirm, FolderInUseError, hold_folder
from raymiml.storage.documents import parquet_table, parse_json, parse_yaml, read_text
from raymiml.storage.location import Location, PathLike
from raymiml.storage.model_file import FILE_NAME, read_model

log = logging.getLogger(__name__)

LAYOUT_VERSION = 1
# It rises when the same job and files may be read, split or fitted otherwise.
FIT_VERSION = 5

_COMMON = ("split.parquet", "metrics.json", "labels.json")
_REQUIRED = {
    "train": (*_COMMON, FILE_NAME),
    "tune": (*_COMMON, FILE_NAME, "trials.parquet", "best.yaml"),
    "compare": (*_COMMON, "comparison.csv", "scores.parquet"),
    "audit": (*_COMMON, "suspects.csv", "noise.json"),
}
_OPTIONAL = ("report.html", "draws.parquet")
# Runs without checksums never wrote these, so a file of such a name there is the user's own.
_ONLY_WITH_CHECKSUMS = ("annotators.csv", "predictions.parquet", "confusion.json", "to_check.csv")

_RECORD_TYPES = {"status": str, "data_fingerprint": dict, "settings": dict}
_OPTIONAL_RECORD_TYPES = {"fit_version": int, "checksums": dict, "baseline": dict}
_PACKAGES = ("numpy", "scipy", "scikit-learn", "pyarrow", "ray", "torch", "timm")
# A run chooses the first two by its data and its machine. The others had other defaults once.
_OPEN_MODEL_SETTINGS = ("freeze_backbone", "blend", "backbone", "image_size", "window")
_CHOSEN_SETTINGS = ("split.n_folds", "search.", "compare.")


def result_names(task: object) -> list[str]:
    """Name the results that a run of `task` may write."""
    return [*_REQUIRED.get(str(task), ()), *_OPTIONAL, *_ONLY_WITH_CHECKSUMS]


class RunDirectory:
    """The folder or URI of one run. Its properties describe the attempt that was found there.

    confirm: raises if another run has taken the folder over. Call it before writing a result.
    """

    def __init__(self, path: PathLike | Location) -> None:
        self.location = Location.of(path)
        self.scratch = self / "ray"
        self.confirm: Confirm = lambda: None

    def __truediv__(self, name: str) -> Location:
        return self.location / name

    @cached_property
    def record(self) -> dict[str, Any]:
        """The content of run.json, which is empty if there is none."""
        if not (file := self / "run.json").is_file():
            return {}
        record = self.read_json("run.json")
        if not isinstance(record.get("layout_version"), int):
            raise InputError(f"{file}: this file was not written by raymiml.")
        if record["layout_version"] > LAYOUT_VERSION:
            raise InputError(
                f"{self.location}: the run has layout version {record['layout_version']}, and "
                f"raymiml {VERSION} reads up to version {LAYOUT_VERSION}. Upgrade raymiml."
            )
        types = _RECORD_TYPES | {k: t for k, t in _OPTIONAL_RECORD_TYPES.items() if k in record}
        wrong = [key for key, kind in types.items() if type(record.get(key)) is not kind]
        if not wrong and not isinstance(record["settings"].get("search.n_parallel") or 1, int):
            wrong = ["settings"]
        if wrong:
            raise InputError(
                f'{file}: this file is damaged: "{wrong[0]}" is {record.get(wrong[0])!r:.60}. '
                "Restore it from a copy, or name another folder."
            )
        return record

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.record.get("settings", {}))

    @property
    def has_finished(self) -> bool:
        return self.record.get("status") == "done"

    @property
    def is_outdated(self) -> bool:
        """Whether a raymiml of another `FIT_VERSION` made the attempt."""
        return bool(self.record) and self.record.get("fit_version") != FIT_VERSION

    @property
    def is_continued(self) -> bool:
        """Whether there is an attempt to build on. An outdated one has to have finished."""
        return self.has_finished if self.is_outdated else bool(self.record)

    @cached_property
    def _is_whole(self) -> dict[str, bool]:
        """Check each result that the attempt is known to have written."""
        task = str(self.settings.get("task"))
        if self.has_finished and "checksums" not in self.record:
            names = [*_REQUIRED.get(task, ()), *(n for n in _OPTIONAL if (self / n).is_file())]
            return {name: _is_well_formed(self / name) for name in names}
        expected = self.record.get("checksums", {}) if self.is_continued else {}
        found = self._checksums(names := [name for name in result_names(task) if name in expected])
        return {n: found.get(n) == expected[n] or is_reviewed(self / n) for n in names}

    @property
    def damaged(self) -> list[str]:
        """The results of a finished run that are missing or have changed."""
        return [name for name, whole in self._is_whole.items() if self.has_finished and not whole]

    def is_intact(self, name: str) -> bool:
        return self._is_whole.get(name, False)

    @cached_property
    def stored_split(self) -> pa.Table | None:
        return parquet_table(self / "split.parquet") if self.is_intact("split.parquet") else None

    @contextmanager
    def claim(self, resume: bool) -> Iterator[Self]:
        """Check that the folder is free, and keep other runs out of it until the block ends."""
        self._check_free(resume)
        with ExitStack() as stack:
            try:
                self.confirm = stack.enter_context(hold_folder(self.location))
            except (OSError, InputError) as error:
                # A finished run prints its scores from storage that is read-only, too.
                if isinstance(error, FolderInUseError) or not self.has_finished:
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

    def require_same_run(self, job: Job, splits: DataSplits) -> None:
        """Refuse to continue an attempt with other data or other settings."""
        recorded = self.record["data_fingerprint"]
        files = {key: own for key, own in recorded.items() if key not in ("version", "contents")}
        if files.get("trusted") != splits.fingerprints.get("trusted"):
            self._refuse("the trusted labels are not those that this run began with")
        if files != splits.fingerprints:
            self._refuse("the data has changed since this run began, or is now read otherwise")
        # The settings have picked the samples, so they are compared first.
        self._require_same_settings(job)
        if "contents" in recorded and recorded["contents"] != _contents(splits):
            kind = splits.train.kind
            self._refuse(f"{kind} have changed under the same names since this run began")
        if self.damaged and self.stored_split and not splits.stored:
            self._refuse("the data no longer gives the parts that split.parquet lists")

    def is_finished_by_another_version(self, job: Job) -> bool:
        """Tell, without the data, whether the folder holds this job's whole results from a release.

        Its files may now be read otherwise, or be refused. So the job only has to name the same
        ones as job.yaml, with the same options. Other settings are refused.
        """
        if not (self.is_outdated and self.has_finished) or self.damaged:
            return False
        method = self.settings.get("model.method")
        try:
            stored = load_job((self / "job.yaml").shown).with_defaults(method)
        except (InputError, FileNotFoundError):
            return False
        left_open = [f"model.{key}" for key in _OPEN_MODEL_SETTINGS if key not in job.model]
        job = job.with_defaults(method)
        if job.search and stored.search:
            job = replace(job, search=job.search.resolve(job.spec, stored.search.space))
        unset = self.settings.keys() - {k for k, v in _settings(job).items() if v is not None}
        left_open += [key for key in unset if key.startswith(_CHOSEN_SETTINGS)]
        self._require_same_settings(job, left_open)
        then, now = (values_without_credentials(asdict(each.data)) for each in (stored, job))
        return bool(then == now)

    def _require_same_settings(self, job: Job, skipped: Collection[str] = ()) -> None:
        before, now = map(values_without_credentials, (self.settings, _settings(job)))
        for settings in (before, now):
            # No schema converts these, so Python's numbers come back from job.yaml as text.
            models = yaml.safe_dump(settings.get("compare.models"))
            settings["compare.models"] = parse_yaml(models, self.location)
        if changed := [key for key in before if key not in skipped and before[key] != now.get(key)]:
            changes = listing(f"{key} was {before[key]} and is {now.get(key)}" for key in changed)
            self._refuse(f"the settings have changed ({changes})")

    def _refuse(self, problem: str) -> NoReturn:
        raise InputError(
            f"{self.location}: {problem}, so the run cannot be resumed. Name a new folder, or "
            f"resume with --job {self / 'job.yaml'} and the files as they were."
        )

    @contextmanager
    def running(self, job: Job, splits: DataSplits, baseline: object) -> Iterator[dict[str, Any]]:
        """Make room for the results, yield the settings, and keep run.json true meanwhile."""
        self.confirm()
        names, settings = result_names(job.task), _settings(job)
        kept = [name for name in names if self.is_intact(name) or is_reviewed(self / name)]
        if self.is_outdated:
            kept = self._set_outdated_work_aside(names, kept)
        else:
            self._set_changed_aside([name for name in names if name not in kept])
        versions = {"raymiml": VERSION, "python": platform.python_version()}
        for package in _PACKAGES:
            with suppress(PackageNotFoundError):
                versions[package] = version(package)
        record: dict[str, Any] = {"layout_version": LAYOUT_VERSION, "fit_version": FIT_VERSION}
        record |= {"status": "running", "versions": versions}
        record["data_fingerprint"] = splits.fingerprints | {"contents": _contents(splits)}
        record |= {"settings": settings, "baseline": baseline, "checksums": self._checksums(kept)}
        self.write_json("run.json", record)
        try:
            yield settings
        except BaseException as error:
            failure = {"status": "failed", "error": str(error)}
            ending = failure if isinstance(error, Exception) else {"status": "interrupted"}
            with suppress(OSError, InputError, RunError):
                self.write_json("run.json", record | ending)
            raise
        record |= {"status": "done", "checksums": self._checksums(names)}
        self.write_json("run.json", record)

    def _set_changed_aside(self, names: list[str]) -> None:
        """Rename the results that no checksum vouches for, since one may be somebody's own file."""
        # An attempt writes these long before its end, and so before their checksums.
        early = () if self.has_finished else ("split.parquet", "trials.parquet", "annotators.csv")
        for name, checksum in self._checksums(n for n in names if n not in early).items():
            self._move(name, copy := f"old-{checksum[:8]}-{name}")
            log.info("The %s that was found is kept as %s.", name, copy)

    def _set_outdated_work_aside(self, names: list[str], intact: list[str]) -> list[str]:
        """Move what another `FIT_VERSION` has written to a folder of its own, and list the rest.

        A finished run keeps its model, trials and reviewed suspects, if it has kept its split.
        """
        lasting = (FILE_NAME, "trials.parquet", "split.parquet") if self.stored_split else ()
        kept = [name for name in intact if name in lasting or is_reviewed(self / name)]
        moved = [name for name in names if name not in kept]
        moved += [] if FILE_NAME in kept else ["history.jsonl"]
        work = [entry for name in ("ray", "tensorboard") for entry in (self / name).entries(True)]
        moved += [posixpath.relpath(entry.path, self.location.path) for entry in work]
        folder = f"old-fit-{self.record.get('fit_version', 1)}"
        log.info(
            "Another version of raymiml %s this run. Its work is set aside in %s, and done again.",
            "made" if self.has_finished else "began",
            folder,
        )
        # These stay in place too, where this or a later attempt may write over them.
        for name in ("job.yaml", "run.json", *kept):
            if (self / name).is_file():
                (self / folder / name).write((self / name).read_bytes())
        for name in filter(lambda name: (self / name).is_file(), moved):
            self._move(name, f"{folder}/{name}")
        self._is_whole = dict.fromkeys(kept, True)
        return kept

    def _move(self, name: str, new_name: str) -> None:
        (self / new_name).write((self / name).read_bytes())
        (self / name).delete()

    def _checksums(self, names: Iterable[str]) -> dict[str, str]:
        """Compute the SHA-256 of each of these files that is in the folder."""
        files = filter(Location.is_file, (self / name for name in names))
        return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}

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


def _is_well_formed(file: Location) -> bool:
    """Tell whether a result can be read to its end. It stands in where a run has no checksums."""
    try:
        match file.name.rpartition(".")[2]:
            case "safetensors":
                return bool(read_model(file))
            case "parquet":
                return bool(parquet_table(file))
            case "json":
                content = parse_json(read_text(file), file)
                return isinstance(content, dict) and all(type(v) is dict for v in content.values())
            case "yaml":
                job = parse_yaml(text := read_text(file), file)
                return isinstance(job, dict) and "resources" in job and text.endswith("\n")
            case "html":
                return read_text(file).rstrip().endswith("</html>")
            case _:
                return is_reviewed(file) or read_text(file).endswith("\n")
    except (InputError, FileNotFoundError):
        return False


def _settings(job: Job) -> dict[str, Any]:
    """Flatten the keys that decide the result. Where data lies and where work runs do not."""
    content = asdict(job)
    content["data"] = {key: content["data"][key] for key in ("min_labels", "subsample")}
    sections = filter(content.get, ("data", "split", "noise", "model", "search", "compare"))
    flat = flatten(content, ["task", "seed", *sections])
    if job.search:
        flat["search.order"] = list(job.search.space)
    if job.compare:
        flat["compare.order"] = list(job.compare.models)
    if isinstance(weights := flat.get("model.pretrained"), str) and Location.of(weights).is_file():
        flat["model.pretrained"] = hashlib.sha256(Location.of(weights).read_bytes()).hexdigest()
    return flat


def _contents(splits: DataSplits) -> str | None:
    """Digest what the samples' files hold. The other fingerprints know only their names."""
    if not kind_of(splits.train).is_file:
        return None
    references = (reference for data in splits.by_name().values() for reference in data.X)
    return digest([], [splits.digests[reference] for reference in references])
