"""The `data_fingerprint` of run.json, by which `--resume` tells that the data has changed.

Version 1 has no `version` key, and knows stored samples only by their names. Version 2 adds
`contents`, a digest of what their files hold. A run is compared in the version that it has.
"""

from collections.abc import Mapping
from typing import Any

from raymiml.core.errors import InputError
from raymiml.data.dataset import kind_of
from raymiml.data.kinds.base import digest
from raymiml.runs.inputs.data_splits import DataSplits

VERSION = 2


def to_record(splits: DataSplits) -> dict[str, Any]:
    return {"version": VERSION, **splits.fingerprints, "contents": _contents(splits)}


def has_same_files(recorded: Mapping[str, Any], fingerprints: Mapping[str, str]) -> bool:
    """Compare what was read from the job's own files, which loads no stored sample."""
    files = {key: value for key, value in recorded.items() if key not in ("version", "contents")}
    return files == fingerprints


def require_same_contents(recorded: Mapping[str, Any], splits: DataSplits, run: object) -> None:
    """Refuse stored samples that have changed. Compare the settings first: they pick the splits."""
    version = recorded.get("version", 1)
    if version not in (1, VERSION):
        raise InputError(
            f"{run}: the run's data fingerprint has version {version!r:.20}, and this raymiml "
            f"reads up to version {VERSION}. Upgrade raymiml."
        )
    if version > 1 and recorded.get("contents") != _contents(splits):
        raise InputError(
            f"{run}: {splits.train.kind} have changed under the same names since this run began, "
            "so it cannot be resumed. Restore them, or name a new folder."
        )


def _contents(splits: DataSplits) -> str | None:
    if not kind_of(splits.train).is_file:
        return None
    references = (reference for data in splits.by_name().values() for reference in data.X)
    return digest([], [splits.digests[reference] for reference in references])
