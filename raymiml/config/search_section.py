"""A job's `search` section, and the values that it lets each setting take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from raymiml.core.errors import InputError, did_you_mean, quoted
from raymiml.estimators.settings import (
    Count,
    Positive,
    check_settings,
    default_settings,
    refuse_unknown,
)
from raymiml.estimators.spec import MethodSpec
from raymiml.evaluation.metrics import METRICS

_DEFAULT_TRIALS = 24


@dataclass(frozen=True)
class Range:
    """An interval of numbers to search, of whole ones if its ends are whole."""

    low: float
    high: float
    log: bool = False

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int)

    def sample(self, rng: np.random.Generator) -> float:
        low, high = self.low, self.high + self.is_whole
        share = float(rng.random())
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        return min(self.high, math.floor(value)) if self.is_whole else self.round(value)

    def round(self, value: float) -> float:
        """Round to three digits, so that a trial's settings can be read and typed."""
        return value if self.is_whole else min(self.high, max(self.low, float(f"{value:.3g}")))


Space = dict[str, list[Any] | Range]


@dataclass(frozen=True)
class SearchSection:
    """What a sweep searches, by which algorithm and metric, and for how long."""

    metric: str | None = None
    algorithm: Literal["auto", "grid", "random", "optuna"] = "auto"
    n_trials: Count | None = None
    seconds: Positive | None = None
    n_parallel: Count | None = None
    early_stopping: bool = True
    space: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.metric is not None and self.metric not in METRICS:
            raise InputError(
                f'search.metric is "{self.metric}". {did_you_mean(self.metric, METRICS)}'
            )

    @property
    def max_trials(self) -> float:
        """The most trials that a resolved search can have, which may be infinite."""
        n_points = math.prod(map(len, self.space.values()))
        return min(n_points if self.algorithm == "grid" else math.inf, self.n_trials or math.inf)

    def resolve(self, spec: MethodSpec, default_space: Mapping[str, Any]) -> "SearchSection":
        """Fill in all but `n_parallel`. `default_space` serves if this has none."""
        given = self.space or {
            name: values
            for name, values in default_space.items()
            if self.algorithm != "grid" or isinstance(values, list)
        }
        space = parse_space(given, spec.estimator)
        if not space:
            raise InputError("There is nothing to search. Name some settings in search.space.")
        ranges = [name for name, values in space.items() if isinstance(values, Range)]
        n_points = math.prod(len(v) if isinstance(v, list) else math.inf for v in space.values())
        algorithm, is_small = self.algorithm, not ranges and n_points <= (self.n_trials or n_points)
        if algorithm == "auto":
            algorithm = "grid" if is_small else "optuna"
        if algorithm == "grid" and ranges:
            raise InputError(f"A grid needs a list of values for {quoted(ranges)}, not a range.")
        is_endless = algorithm != "grid" and not self.seconds
        return replace(
            self,
            metric=self.metric or spec.search_metric,
            algorithm=algorithm,
            n_trials=self.n_trials or (_DEFAULT_TRIALS if is_endless else None),
            space={name: vars(v) if isinstance(v, Range) else v for name, v in space.items()},
        )


def parse_space(given: Mapping[str, Any], owner: type) -> Space:
    """Check a `space` section against the settings of the estimator class `owner`."""
    refuse_unknown(given, default_settings(owner), "search.space.")
    return {name: _parse_values(name, values, owner) for name, values in given.items()}


def _parse_values(name: str, given: Any, owner: type) -> list[Any] | Range:
    def check(value: Any) -> Any:
        return check_settings(owner, {name: value}, "search.space.")[name]

    place = f"search.space.{name}"
    is_list = isinstance(given, list) and given
    if not is_list and not (isinstance(given, Mapping) and {"low", "high"} <= given.keys()):
        raise InputError(
            f"{place} is {given!r:.60}. Give a list such as [2, 3, 4], or a range such as "
            "{low: 0.1, high: 10, log: true}."
        )
    if is_list:
        values = [check(value) for value in given]
        return [value for place, value in enumerate(values) if value not in values[:place]]
    rest = {key: value for key, value in given.items() if key not in ("low", "high")}
    ends = [check(given[end]) for end in ("low", "high")]
    span = Range(*ends, **check_settings(Range, rest, f"{place}."))
    if any(type(end) not in (int, float) for end in ends) or span.low >= span.high:
        raise InputError(f"{place} goes from {span.low} to {span.high}. Give rising numbers.")
    if span.log and span.low <= 0:
        raise InputError(f"{place} starts at {span.low}, and a log range must start above 0.")
    return span
