"""Check settings against type annotations, so that a signature is their only definition."""

import inspect
import os
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import PydanticCustomError

from raymiml.core.errors import InputError, counted, did_you_mean
from raymiml.core.limits import MAX_IMAGE_SIZE, MAX_SAMPLE_RATE

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
ImageSize = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)]
SampleRate = Annotated[int, Field(ge=1, le=MAX_SAMPLE_RATE)]
Share = Annotated[float, Field(ge=0, lt=1)]
_FROM_PATH = BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
# Left to right, so that the text "false" of a job file is not taken for a file's name.
BoolOrPath = Annotated[bool | str, Field(union_mode="left_to_right"), _FROM_PATH]
NameOrPath = Annotated[str, _FROM_PATH]
# A list, since a job file and a model's header have no tuples.
Band = Annotated[list[NonNegative], Field(min_length=2, max_length=2)]


def _require_rising(pair: list[float]) -> list[float]:
    if pair[0] >= pair[1]:
        raise PydanticCustomError("rising", "a low value and then a higher one")
    return pair


Span = Annotated[list[float], Field(min_length=2, max_length=2), AfterValidator(_require_rising)]
SpansByDepth = dict[Literal["integer", "float"], Annotated[list[Span], Field(min_length=1)]]

# The parameters that say how a fit runs. A job file sets them outside its `model` section.
RUN_PARAMETERS = ("random_state", "resources")
# The papers' letters for settings.
SHORT_NAMES = {"k": "subset_size", "d": "n_subtasks", "m": "margin"}

Settings = dict[str, Any]
_CONFIG = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


@cache
def _annotations(owner: type) -> dict[str, Any]:
    hints = get_type_hints(owner.__init__, include_extras=True)  # type: ignore[misc]
    return {name: hints[name] for name in inspect.signature(owner).parameters}


@cache
def _adapter(owner: type, name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_annotations(owner)[name], config=_CONFIG)


def default_settings(estimator: type) -> Settings:
    """Read an estimator's settings and their defaults from its signature."""
    parameters = inspect.signature(estimator).parameters.values()
    return {p.name: p.default for p in parameters if p.name not in (*RUN_PARAMETERS, *SHORT_NAMES)}


def settings_of(estimator: Any) -> Settings:
    """Give an estimator's checked settings, with those that it has under a letter."""
    given, defaults = estimator.get_params(deep=False), default_settings(type(estimator))
    settings = {name: given[name] for name in defaults}
    for letter, name in SHORT_NAMES.items():
        if (value := given.get(letter)) is not None:
            if settings[name] not in (value, defaults[name]):
                raise InputError(f"{letter} is another name for {name}. Give one of the two.")
            settings[name] = value
    return check_settings(type(estimator), settings)


def refuse_unknown(keys: Any, known: Any, prefix: str) -> None:
    """Refuse the first key that is not known, and suggest the nearest that is."""
    for key in keys:
        if key not in known:
            raise InputError(
                f'There is no setting "{prefix}{key}". {did_you_mean(str(key), known)}'
            )


def check_settings(owner: type, values: Mapping[str, Any], prefix: str = "") -> Settings:
    """Convert `values` to the types that the class `owner` takes, so "1e-4" becomes a number."""
    refuse_unknown(values, _annotations(owner), prefix)
    converted = {}
    for name, value in values.items():
        try:
            converted[name] = _adapter(owner, name).validate_python(value)
        except ValidationError as error:
            requirements = dict.fromkeys(map(_requirement, error.errors()))
            raise InputError(
                f"{prefix}{name} is {value!r:.80}. It must be {' or '.join(requirements)}."
            ) from None
    return converted


def _requirement(problem: Mapping[str, Any]) -> str:
    """Say what one of pydantic's errors asks for, to follow "It must be"."""
    if problem["type"] in ("too_long", "too_short"):
        limits = problem["ctx"]
        length = limits.get("min_length", limits.get("max_length"))
        if limits["field_type"] == "Dictionary":
            return f"a mapping with {counted(length, 'key')}"
        return f"a list of {counted(length, 'value')}"
    return str(problem["msg"].removeprefix("Input should be ").partition(", unable")[0])
