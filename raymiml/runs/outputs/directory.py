"""The run directory: its files, and which of an earlier attempt's are still whole."""

import hashlib
import json
import logging
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import pyarrow as pa
import yaml

from raymiml.cluster.connection import refuse_temporary
from raymiml.config.job import Job
from raymiml.core.errors import InputError, RunError
from raymiml.core.version import VERSION
from raymiml.runs.auditing.suspects_file import is_reviewed
from raymiml.runs.outputs.lock import LOCK_NAME, Confirm, FolderInUseError, hold_folder
from raymiml.storage.documents import parse_json, parse_yaml, read_text
from raymiml.storage.location import Location, PathLike
from raymiml.storage.model_file import FILE_NAME, read_model
from raymiml.storage.parquet import parquet_table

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


def result_names(task: object) -> list[str]:
    """Name the results that a run of `task` may write."""
    return [*_REQUIRED.get(str(task), ()), *_OPTIONAL, *_ONLY_WITH_CHECKSUMS]


class RunDirectory:
    """The folder or URI of one run. Its properties describe the attempt that was found there.

    confirm: raises if another run has taken the folder over. Call it before writing a result.
    """

    def __init__(self, path: PathLike | Location) -> None:
        self.location = Location.of(path)
        self.confirm: Confirm = lambda: None

    def __truediv__(self, name: str) -> Location:
        return self.location / name

    @property
    def scratch(self) -> Location:
        return self / "ray"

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

    @contextmanager
    def running(self, task: object, facts: Mapping[str, Any]) -> Iterator[None]:
        """Make room for the results, and keep run.json true while the block writes them.

        facts: what run.json says of the job and its data.
        """
        self.confirm()
        names = result_names(task)
        kept = [name for name in names if self.is_intact(name) or is_reviewed(self / name)]
        if self.is_outdated:
            kept = self._set_outdated_work_aside(names, kept)
        else:
            self._set_changed_aside([name for name in names if name not in kept])
        record = {"layout_version": LAYOUT_VERSION, "fit_version": FIT_VERSION, "status": "running"}
        record |= {**facts, "checksums": self._checksums(kept)}
        self.write_json("run.json", record)
        try:
            yield
        except BaseException as error:
            failure = {"status": "failed", "error": str(error)}
            ending = failure if isinstance(error, Exception) else {"status": "interrupted"}
            with suppress(OSError, InputError, RunError):
                self.write_json("run.json", record | ending)
            raise
        self.write_json(
            "run.json", record | {"status": "done", "checksums": self._checksums(names)}
        )

    def _set_changed_aside(self, names: list[str]) -> None:
        """Rename the results that no checksum vouches for, since one may be somebody's own file."""
        # An attempt writes these long before its end, and so before their checksums.
        early = () if self.has_finished else ("split.parquet", "trials.parquet", "annotators.csv")
        for name, digest in self._checksums(n for n in names if n not in early).items():
            self._move(name, copy := f"old-{digest[:8]}-{name}")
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
