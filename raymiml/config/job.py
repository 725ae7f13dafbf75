"""A job: its sections and keys, checked, with every default filled in."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from raymiml.cluster.resources import Resources
from raymiml.config.data_section import DataSection
from raymiml.config.job_file import merged, plain, read_job_file
from raymiml.config.job_paths import with_absolute_paths, with_paths_beside
from raymiml.config.search_section import SearchSection
from raymiml.core.errors import InputError
from raymiml.core.messages import did_you_mean
from raymiml.estimators import settings
from raymiml.estimators.base import NOT_SETTINGS, Estimator
from raymiml.estimators.registry import METHODS
from raymiml.labels.noise_injection import NoiseKind
from raymiml.storage.location import Location, PathLike

log = logging.getLogger(__name__)

Task = Literal["train", "tune", "compare", "audit"]
_TOP_KEYS = ("task", "seed", "ray")

_SHORT_NAMES = {short: name for cls in METHODS.values() for short, name in cls._short_names.items()}


@dataclass(frozen=True)
class SplitSection:
    validation: settings.Share = 0.2
    test: settings.Share = 0.2
    n_folds: Annotated[int, Field(ge=2)] | None = None


@dataclass(frozen=True)
class NoiseSection:
    kind: NoiseKind = "weak"
    rate: Annotated[float, Field(ge=0, le=1)] = 0.0


@dataclass(frozen=True)
class CompareSection:
    rivals: list[str] | None = None
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    n_repeats: settings.Count | None = None


@dataclass(frozen=True)
class Job:
    task: Task | None = None
    seed: settings.Whole = 0
    ray: str = "auto"
    data: DataSection = field(default_factory=DataSection)
    split: SplitSection = SplitSection()
    noise: NoiseSection = NoiseSection()
    model: dict[str, Any] = field(default_factory=dict)
    resources: Resources = field(default_factory=lambda: Resources(None))
    search: SearchSection | None = None
    compare: CompareSection | None = None

    def for_task(self, task: Task) -> "Job":
        """Without the sections that other tasks read."""
        unused: dict[str, Any] = {}
        for name, reader in (("search", "tune"), ("compare", "compare")):
            if getattr(self, name) and task != reader:
                log.info(
                    "The job's %s section is not used. `raymiml %s` would use it.", name, reader
                )
                unused[name] = None
        if self.split.n_folds and task in ("train", "tune"):
            log.info("split.n_folds is not used. `raymiml compare` would cross-validate.")
        return replace(self, task=task, **unused)

    def resolved(self, kind: str) -> "Job":
        """With the method that suits the data, all of its settings, and absolute paths."""
        given = _model_section({"method": default_method(kind)} | self.model)
        defaults = settings.defaults(METHODS[given["method"]])
        model = (
            {"method": ""} | {k: v for k, v in defaults.items() if k not in NOT_SETTINGS} | given
        )
        content = with_absolute_paths(asdict(self) | {"model": model})
        compare = self.compare and CompareSection(**content["compare"])
        data = DataSection(**content["data"])
        return replace(self, model=content["model"], data=data, compare=compare)

    def estimator(self) -> Estimator:
        """The unfitted model of a resolved job."""
        chosen = {key: value for key, value in self.model.items() if key != "method"}
        return METHODS[self.model["method"]](**chosen, random_state=self.seed)


def default_method(kind: str) -> str:
    return "imimlc" if kind == "bags" else "coasl"


def load_job(
    source: PathLike | Mapping[str, Any], overrides: Iterable[Mapping[str, Any]] = ()
) -> Job:
    """A job file or mapping, with later overrides winning. A file's paths start at its folder."""
    if isinstance(source, Mapping):
        content = plain(source)
    else:
        file = Location.of(source)
        content = with_paths_beside(read_job_file(file), file)
    content = _long_names(content)
    for override in overrides:
        content = merged(content, _long_names(override))
    return _checked_job(content)


def _checked_job(content: Mapping[str, Any]) -> Job:
    for key in content:
        if key in _SHORT_NAMES or key in _model_keys(METHODS.values()):
            raise InputError(f'There is no setting "{key}". Did you mean "model.{key}"?')
    settings.refuse_unknown(content, Job.__annotations__, "")

    def section(name: str) -> dict[str, Any]:
        given = content.get(name)
        if given is not None and not isinstance(given, Mapping):
            raise InputError(f'"{name}" is {given!r:.60}, but it is a section of keys and values.')
        return dict(given or {})

    def built(name: str, owner: type, **fallback: Any) -> Any:
        return owner(**fallback | settings.checked(owner, section(name), f"{name}."))

    if "kind" in section("noise") and "rate" not in section("noise"):
        raise InputError("noise.kind is set, but noise.rate is not. Give a rate from 0 to 1.")
    return Job(
        **settings.checked(Job, {key: content[key] for key in _TOP_KEYS if key in content}),
        data=built("data", DataSection),
        split=built("split", SplitSection),
        noise=built("noise", NoiseSection),
        model=_model_section(section("model")),
        resources=built("resources", Resources, n_workers=None),
        search=None if content.get("search") is None else built("search", SearchSection),
        compare=None if content.get("compare") is None else built("compare", CompareSection),
    )


def _model_section(given: dict[str, Any]) -> dict[str, Any]:
    """Checked in full if it names its method. Until then, only its keys can be."""
    chosen = {key: value for key, value in given.items() if key != "method"}
    if "random_state" in chosen:
        raise InputError('There is no setting "model.random_state". Use "seed".')
    method = given.get("method")
    if method is None:
        settings.refuse_unknown(chosen, _model_keys(METHODS.values()), "model.")
        return chosen
    if str(method).lower() not in METHODS:
        raise InputError(f'model.method is "{method}". {did_you_mean(str(method), METHODS)}')
    owner = METHODS[method.lower()]
    settings.refuse_unknown(chosen, _model_keys([owner]), "model.")
    return {"method": owner._method} | settings.checked(owner, chosen, "model.")


def _model_keys(owners: Iterable[type[Estimator]]) -> list[str]:
    keys = [key for owner in owners for key in settings.defaults(owner)]
    return ["method", *(key for key in dict.fromkeys(keys) if key not in NOT_SETTINGS)]


def _long_names(content: Mapping[str, Any]) -> dict[str, Any]:
    """With the papers' letters spelled out, in `model` and in `search.space`."""

    def spelled(given: Any, place: str) -> Any:
        if not isinstance(given, Mapping):
            return given
        for short, name in _SHORT_NAMES.items():
            if short in given and name in given:
                raise InputError(f"{place}.{short} and {place}.{name} are one setting. Give one.")
        return {_SHORT_NAMES.get(key, key): value for key, value in given.items()}

    result = dict(content)
    if "model" in result:
        result["model"] = spelled(result["model"], "model")
    if isinstance(search := result.get("search"), Mapping) and "space" in search:
        result["search"] = {**search, "space": spelled(search["space"], "search.space")}
    return result
