"""The schema of a job, its loading with its paths, and its form as a command's arguments.

A section's signature defines its keys and defaults.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from raymiml.cluster.resources import Resources
from raymiml.config.data_section import DataSection
from raymiml.config.search_section import SearchSection
from raymiml.core.errors import InputError, did_you_mean
from raymiml.data.groups import SPLIT_NAMES
from raymiml.data.kinds import KINDS
from raymiml.data.readers.digits import DEMO_PREFIX
from raymiml.data.readers.in_memory import MEMORY_PREFIX
from raymiml.data.readers.options import is_label_file
from raymiml.encoders.names import is_onnx
from raymiml.estimators.coasl import CoASL
from raymiml.estimators.registry import METHODS
from raymiml.estimators.settings import (
    SHORT_NAMES,
    Count,
    Share,
    Whole,
    check_settings,
    default_settings,
    refuse_unknown,
)
from raymiml.estimators.spec import MethodSpec
from raymiml.labels.noise_rates import NoiseKind
from raymiml.storage.documents import parse_yaml, read_text, require_shallow
from raymiml.storage.location import Location, PathLike, is_uri

log = logging.getLogger(__name__)

Task = Literal["train", "tune", "compare", "audit"]
_TOP_KEYS = ("task", "seed", "ray", "report_details")
# The keys that have a flag of the same name.
_DATA_FLAGS = ("validation", "test", "id", "group", "root", "annotator")
_FLAGS = (*(f"data.{key}" for key in _DATA_FLAGS), "model.method", "ray")
_PLAIN = re.compile(r"(?!null$)[\w./][\w./:-]*")

_PATH_KEYS = (*SPLIT_NAMES, "root", "trusted")
_NETWORK_KEYS = ("encoder", "backbone")


@dataclass(frozen=True)
class SplitSection:
    """The shares of the training file that are held out, or the number of folds."""

    validation: Share = 0.2
    test: Share = 0.2
    n_folds: Annotated[int, Field(ge=2)] | None = None


@dataclass(frozen=True)
class NoiseSection:
    """Label noise to inject, for experiments."""

    kind: NoiseKind = "weak"
    rate: Annotated[float, Field(ge=0, le=1)] = 0.0


@dataclass(frozen=True)
class CompareSection:
    """The baselines and variants of a comparison, and how often it splits the data."""

    rivals: list[str] | None = None
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    n_repeats: Count | None = None


@dataclass(frozen=True)
class MLflowSection:
    """Where in MLflow a run is logged."""

    tracking_uri: str | None = None
    experiment_name: str = "raymiml"
    run_name: str | None = None


@dataclass(frozen=True)
class WandbSection:
    """Where in Weights & Biases a run is logged."""

    project: str = "raymiml"
    entity: str | None = None
    name: str | None = None
    mode: Literal["online", "offline"] | None = None


@dataclass(frozen=True)
class TrackingSection:
    """The trackers that a run logs to."""

    mlflow: MLflowSection | None = None
    wandb: WandbSection | None = None


@dataclass(frozen=True)
class Job:
    """A job file's checked content."""

    task: Task | None = None
    seed: Whole = 0
    ray: str = "auto"
    report_details: bool = False
    data: DataSection = field(default_factory=DataSection)
    split: SplitSection = SplitSection()
    noise: NoiseSection = NoiseSection()
    model: dict[str, Any] = field(default_factory=dict)
    resources: Resources = field(default_factory=lambda: Resources(None))
    search: SearchSection | None = None
    compare: CompareSection | None = None
    tracking: TrackingSection | None = None

    @property
    def asks_for_ray(self) -> bool:
        return (self.resources.n_workers or 1) > 1 or self.resources.gpus_per_worker > 0

    def for_task(self, task: Task) -> "Job":
        """Set the task, and drop the sections that only other tasks read."""
        unused: dict[str, Any] = {}
        for name, verb in (("search", "tune"), ("compare", "compare")):
            if getattr(self, name) and task != verb:
                log.info("The job's %s section is not used. `raymiml %s` would use it.", name, verb)
                unused[name] = None
        if self.split.n_folds and task in ("train", "tune"):
            log.info("split.n_folds is not used. `raymiml compare` would cross-validate.")
        return replace(self, task=task, **unused)

    def resolve(self, kind: str) -> "Job":
        """Fill in the method that suits the kind of sample, its settings, and absolute paths."""
        return self.with_defaults(KINDS[kind].default_method)

    def with_defaults(self, method: object) -> "Job":
        """Fill in this method if the job names none, the method's settings, and absolute paths."""
        given = _check_model({"method": method} | self.model)
        model = {"method": ""} | default_settings(METHODS[given["method"]].estimator) | given
        content = with_absolute_paths(asdict(self) | {"model": model})
        compare = self.compare and CompareSection(**content["compare"])
        data = DataSection(**content["data"])
        return replace(self, model=content["model"], data=data, compare=compare)

    @property
    def spec(self) -> MethodSpec:
        """The method of a resolved job, with its settings and the job's seed."""
        settings = {key: value for key, value in self.model.items() if key != "method"}
        return METHODS[self.model["method"]].create(self.seed, **settings)


@dataclass(frozen=True)
class JobFromFile(Job):
    """A job that knows its file, so that a run does not write over that."""

    source: str = ""


def load_job(
    source: PathLike | Mapping[str, Any], overrides: Iterable[Mapping[str, Any]] = ()
) -> Job:
    """Load a job file or mapping. Later overrides win, and a file's paths start at its folder."""
    if isinstance(source, Mapping):
        require_shallow(dict(source), "The job")
        content = _to_plain_values(source)
    else:
        file = Location.of(source)
        if not isinstance(content := parse_yaml(read_text(file), file) or {}, dict):
            raise InputError(f"{file}: a job file holds sections such as `data:` and `model:`.")
        content = with_paths_beside(content, file)
    content = _expand_short_names(content)
    for override in overrides:
        content = _merge(content, _expand_short_names(override))
    job = _check_job(content)
    return job if isinstance(source, Mapping) else JobFromFile(**vars(job), source=file.absolute)


def parse_override(text: str) -> dict[str, Any]:
    """Parse `model.k=4` into {"model": {"k": "4"}}."""
    path, equals, value = text.partition("=")
    if not equals or not path.strip():
        raise InputError(f'--set takes KEY=VALUE, such as model.k=4, and got "{text}".')
    is_yaml = value.strip() in ("", "null") or value.lstrip()[0] in "[{'\""
    nested: Any = parse_yaml(value, f"--set {path}") if is_yaml else value.strip()
    for key in reversed(path.split(".")):
        nested = {key.strip(): nested}
    require_shallow(nested, f"--set {path:.60}")
    return dict(nested)


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply nested `changes` to `base`, key by key."""
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        # A threshold has one aim, so a new one replaces the old.
        result[key] = _merge(result[key], value) if both and key != "threshold" else value
    return result


def _to_plain_values(value: Any) -> Any:
    """Convert a caller's paths to text and tuples to lists, as a job file would give them."""
    if isinstance(value, Mapping):
        return {key: _to_plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_values(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_job(content: Mapping[str, Any]) -> Job:
    for key in content:
        if key in SHORT_NAMES or key in _model_keys():
            raise InputError(f'There is no setting "{key}". Did you mean "model.{key}"?')
    refuse_unknown(content, Job.__annotations__, "")

    def section(name: str) -> dict[str, Any]:
        outer, _, key = name.rpartition(".")
        given = (section(outer) if outer else content).get(key)
        if given is not None and not isinstance(given, Mapping):
            raise InputError(f'"{name}" is {given!r:.60}, but it is a section of keys and values.')
        return dict(given or {})

    def build(name: str, owner: type, **fallback: Any) -> Any:
        return owner(**fallback | check_settings(owner, section(name), f"{name}."))

    if "kind" in section("noise") and "rate" not in section("noise"):
        raise InputError("noise.kind is set, but noise.rate is not. Give a rate from 0 to 1.")
    refuse_unknown(section("tracking"), TrackingSection.__annotations__, "tracking.")
    trackers = {
        name: build(f"tracking.{name}", owner)
        for name, owner in (("mlflow", MLflowSection), ("wandb", WandbSection))
        if section("tracking").get(name) is not None
    }
    return Job(
        **check_settings(Job, {key: content[key] for key in _TOP_KEYS if key in content}),
        data=build("data", DataSection),
        split=build("split", SplitSection),
        noise=build("noise", NoiseSection),
        model=_check_model(section("model")),
        resources=build("resources", Resources, n_workers=None),
        search=None if content.get("search") is None else build("search", SearchSection),
        compare=None if content.get("compare") is None else build("compare", CompareSection),
        tracking=TrackingSection(**trackers) if trackers else None,
    )


def _model_keys() -> list[str]:
    return ["method", *(key for own in METHODS.values() for key in default_settings(own.estimator))]


def _check_model(given: dict[str, Any]) -> dict[str, Any]:
    """Check the `model` section: in full if it names its method, and otherwise only its keys."""
    settings = {key: value for key, value in given.items() if key != "method"}
    if "random_state" in settings:
        raise InputError('There is no setting "model.random_state". Use "seed".')
    if (method := given.get("method")) is None:
        refuse_unknown(settings, _model_keys(), "model.")
        return settings
    if not (spec := METHODS.get(str(method).lower())):
        raise InputError(f'model.method is "{method}". {did_you_mean(str(method), METHODS)}')
    refuse_unknown(given, ["method", *default_settings(spec.estimator)], "model.")
    return {"method": spec.name} | check_settings(spec.estimator, settings, "model.")


def _expand_short_names(content: Mapping[str, Any]) -> dict[str, Any]:
    """Spell out the papers' letters, in `model` and in `search.space`."""

    def expand(given: Any, place: str) -> Any:
        if not isinstance(given, Mapping):
            return given
        for short, name in SHORT_NAMES.items():
            if short in given and name in given:
                raise InputError(f"{place}.{short} and {place}.{name} are one setting. Give one.")
        return {SHORT_NAMES.get(key, key): value for key, value in given.items()}

    result = dict(content)
    if "model" in result:
        result["model"] = expand(result["model"], "model")
    if isinstance(search := result.get("search"), Mapping) and "space" in search:
        result["search"] = {**search, "space": expand(search["space"], "search.space")}
    return result


def as_arguments(job: Job, method: str) -> list[str]:
    """List the data and the flags for what `job` does not leave at its default.

    method: the one that the job runs, whose defaults its `model` section is compared with.
    """
    keys = "data", "split", "noise", "model", "resources", "seed", "ray", "report_details"
    given = flatten(with_absolute_paths(asdict(job)), keys)
    defaults = flatten(asdict(Job(model=default_settings(METHODS[method].estimator))), keys)
    arguments, trusted = [given.pop("data.train")], DataSection(trusted=given.pop("data.trusted"))
    for key, value in ((key, own) for key, own in given.items() if own != defaults.get(key)):
        if key in _FLAGS:
            arguments += [f"--{key.rpartition('.')[2]}", value]
        else:
            is_plain = isinstance(value, str) and _PLAIN.fullmatch(value)
            arguments += ["--set", f"{key}={value if is_plain else json.dumps(value)}"]
    return arguments + [word for path in trusted.trusted_paths for word in ("--trusted", path)]


def flatten(content: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Give these sections and values of a job by their keys in `--set`."""
    flat: dict[str, Any] = {}
    for name in names:
        own = content[name]
        flat |= {f"{name}.{k}": v for k, v in own.items()} if isinstance(own, dict) else {name: own}
    return flat


def with_absolute_paths(content: Mapping[str, Any]) -> dict[str, Any]:
    return _map_paths(content, lambda path: Location.of(path).absolute)


def with_paths_beside(content: Mapping[str, Any], file: Location) -> dict[str, Any]:
    """Start each relative path at the folder of the job file."""

    def beside(path: str) -> str:
        return path if is_uri(path) or path.startswith(("/", "~")) else (file.parent / path).shown

    return _map_paths(content, beside)


def named_paths(content: Mapping[str, Any]) -> list[str]:
    """List the job's values that name files."""
    paths: list[str] = []

    def collect(path: str) -> str:
        paths.append(path)
        return path

    _map_paths(content, collect)
    return paths


def _map_paths(content: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Apply `change` to each of a job's values that names a file."""

    def is_path(key: str, value: Any) -> bool:
        if not isinstance(value, str) or value.startswith((DEMO_PREFIX, MEMORY_PREFIX)):
            return False
        if key in _NETWORK_KEYS:
            # A name on the hub has a slash too.
            return value.startswith((".", "~")) or os.path.isabs(value) or is_onnx(value)
        if key == "pretrained":
            return isinstance(check_settings(CoASL, {key: value})[key], str)
        return "/" in value or is_label_file(value) if key == "labels" else key in _PATH_KEYS

    def visit(key: str, value: Any) -> Any:
        if key == "space" and isinstance(value, Mapping):
            return {name: visit(name, values) for name, values in value.items()}
        if key == "models" and isinstance(value, Mapping):
            return {name: visit("space", model) for name, model in value.items()}
        if key in ("pretrained", "trusted", *_NETWORK_KEYS) and isinstance(value, list):
            return [visit(key, item) for item in value]
        if not is_path(key, value):
            return value
        changed = change(value)
        if key != "labels" or is_label_file(changed):
            return changed
        # A column's name may hold a slash too.
        return changed + "/" if value.endswith("/") else value

    return dict(content) | {
        name: {key: visit(key, value) for key, value in content[name].items()}
        for name in ("data", "model", "search", "compare")
        if isinstance(content.get(name), Mapping)
    }
