"""What run.json says of a run's job and data, and the checks that `--resume` makes against it."""

import hashlib
import platform
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import yaml

from raymiml.config.job import Job, load_job
from raymiml.core.credentials import values_without_credentials
from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.core.version import VERSION
from raymiml.data.dataset import kind_of
from raymiml.data.kinds.base import digest
from raymiml.runs.inputs.data_splits import DataSplits
from raymiml.runs.outputs.directory import RunDirectory
from raymiml.storage.documents import parse_yaml
from raymiml.storage.location import Location

_PACKAGES = ("numpy", "scipy", "scikit-learn", "pyarrow", "ray", "torch", "timm")
# A run chooses these by its data and its machine, if the job leaves them open.
_CHOSEN_MODEL_SETTINGS = ("freeze_backbone", "blend")
# An earlier release had other defaults for these.
_CHANGED_DEFAULTS = ("backbone", "image_size", "window")
_CHOSEN_SETTINGS = ("split.n_folds", "search.", "compare.")


def describe(job: Job, splits: DataSplits) -> dict[str, Any]:
    """Give the keys of run.json that tell one run from another."""
    versions = {"raymiml": VERSION, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    fingerprint = {**splits.fingerprints, "contents": _contents(splits)}
    return {"versions": versions, "data_fingerprint": fingerprint, "settings": _settings(job)}


def require_same_run(job: Job, splits: DataSplits, directory: RunDirectory) -> None:
    """Refuse to continue an attempt with other data or other settings."""
    recorded = directory.record["data_fingerprint"]
    if recorded.get("trusted") != splits.fingerprints.get("trusted"):
        raise _refusal(directory, "the trusted labels are not those that this run began with")
    files = {key: value for key, value in recorded.items() if key not in ("version", "contents")}
    if files != splits.fingerprints:
        problem = "the data has changed since this run began, or is now read otherwise"
        raise _refusal(directory, problem)
    _require_same_settings(job, directory)
    # The settings have picked the samples, so they are compared first.
    if "contents" in recorded and recorded["contents"] != _contents(splits):
        problem = f"{splits.train.kind} have changed under the same names since this run began"
        raise _refusal(directory, problem)
    if directory.damaged and directory.stored_split and not splits.stored:
        raise _refusal(directory, "the data no longer gives the parts that split.parquet lists")


def is_finished_by_another_version(job: Job, directory: RunDirectory) -> bool:
    """Tell, without the data, whether the folder holds this job's whole results from a release.

    Its files may now be read otherwise, or be refused. So the job only has to name the same ones
    as job.yaml, with the same options. Other settings are refused.
    """
    if not (directory.is_outdated and directory.has_finished) or directory.damaged:
        return False
    method = directory.settings.get("model.method")
    try:
        stored = load_job((directory / "job.yaml").shown).with_defaults(method)
    except (InputError, FileNotFoundError):
        return False
    resolved = job.with_defaults(method)
    if job.search and stored.search:
        resolved = replace(resolved, search=job.search.resolve(resolved.spec, stored.search.space))
    given = _settings(resolved)
    chosen = (key for key in directory.settings if key.startswith(_CHOSEN_SETTINGS))
    left_open = [key for key in chosen if given.get(key) is None]
    keys = *_CHOSEN_MODEL_SETTINGS, *_CHANGED_DEFAULTS
    left_open += [f"model.{key}" for key in keys if key not in job.model]
    _require_same_settings(resolved, directory, left_open)
    then, now = (values_without_credentials(asdict(each.data)) for each in (stored, resolved))
    return bool(then == now)


def _require_same_settings(
    job: Job, directory: RunDirectory, skipped: Collection[str] = ()
) -> None:
    before, now = map(values_without_credentials, (directory.settings, _settings(job)))
    for settings in (before, now):
        # No schema converts these, so Python's numbers come back from job.yaml as text.
        models = yaml.safe_dump(settings.get("compare.models"))
        settings["compare.models"] = parse_yaml(models, directory.location)
    if changed := [key for key in before if key not in skipped and before[key] != now.get(key)]:
        changes = listing(f"{key} was {before[key]} and is {now.get(key)}" for key in changed)
        raise _refusal(directory, f"the settings have changed ({changes})")


def _refusal(directory: RunDirectory, problem: str) -> InputError:
    return InputError(
        f"{directory.location}: {problem}, so the run cannot be resumed. Name a new folder, or "
        f"resume with --job {directory / 'job.yaml'} and the files as they were."
    )


def _settings(job: Job) -> dict[str, Any]:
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


def _contents(splits: DataSplits) -> str | None:
    """Digest what the samples' files hold. The other fingerprints know only their names."""
    if not kind_of(splits.train).is_file:
        return None
    references = (reference for data in splits.by_name().values() for reference in data.X)
    return digest([], [splits.digests[reference] for reference in references])
