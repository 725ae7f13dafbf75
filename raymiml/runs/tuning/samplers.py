"""Settings for a trial: from a grid, at random, or from Optuna's TPE. Each is a pure function."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raymiml.config.search_section import Range, Space

Point = dict[str, Any]

# TPE needs some results to model. Until it has these, trials are drawn at random.
RANDOM_TRIALS = 6


def grid_point(space: Space, number: int) -> Point | None:
    """The last setting changes fastest. None past the grid's end."""
    lists = {name: values for name, values in space.items() if isinstance(values, list)}
    shape = [len(values) for values in lists.values()]
    if number >= math.prod(shape):
        return None
    places = np.unravel_index(number, shape)
    return {name: values[i] for (name, values), i in zip(lists.items(), places, strict=True)}


def random_point(space: Space, rng: np.random.Generator) -> Point:
    return {
        name: values.draw(rng) if isinstance(values, Range) else values[rng.integers(len(values))]
        for name, values in space.items()
    }


def optuna_point(
    space: Space, results: Sequence[tuple[Point, float]], rng: np.random.Generator
) -> Point:
    """`results` are earlier points with their merit, of which more is better."""
    import optuna
    from optuna import distributions

    def distribution(values: list[Any] | Range) -> distributions.BaseDistribution:
        if isinstance(values, list):
            return distributions.CategoricalDistribution(range(len(values)))
        if values.is_whole:
            return distributions.IntDistribution(int(values.low), int(values.high), values.log)
        return distributions.FloatDistribution(values.low, values.high, values.log)

    described = {name: distribution(values) for name, values in space.items()}
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=int(rng.integers(2**31)))
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    for point, merit in results:
        # Optuna takes only scalars for choices, and a threshold's aim may be a mapping.
        coded = {
            n: v.index(point[n]) if isinstance(v, list) else point[n] for n, v in space.items()
        }
        study.add_trial(
            optuna.trial.create_trial(params=coded, distributions=described, value=merit)
        )
    asked = study.ask(described).params
    return {
        n: v.rounded(asked[n]) if isinstance(v, Range) else v[asked[n]] for n, v in space.items()
    }
