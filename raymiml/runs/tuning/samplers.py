"""Sample a trial's settings: at random or by Optuna's TPE, each a pure function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raymiml.config.search_section import Range, Space

Point = dict[str, Any]


def random_point(space: Space, rng: np.random.Generator) -> Point:
    return {
        name: values.sample(rng) if isinstance(values, Range) else values[rng.integers(len(values))]
        for name, values in space.items()
    }


def optuna_point(
    space: Space, results: Sequence[tuple[Point, float]], rng: np.random.Generator
) -> Point:
    """Ask TPE for a point, given earlier points with their objective, of which more is better."""
    import optuna
    from optuna import distributions

    def distribution(values: list[Any] | Range) -> distributions.BaseDistribution:
        if isinstance(values, list):
            return distributions.CategoricalDistribution(range(len(values)))
        if values.is_whole:
            return distributions.IntDistribution(int(values.low), int(values.high), values.log)
        return distributions.FloatDistribution(values.low, values.high, values.log)

    parameters = {name: distribution(values) for name, values in space.items()}
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=int(rng.integers(2**31)))
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    for point, objective in results:
        # Optuna takes only scalars for choices, and a threshold's aim may be a mapping.
        coded = {
            n: v.index(point[n]) if isinstance(v, list) else point[n] for n, v in space.items()
        }
        trial = optuna.trial.create_trial(params=coded, distributions=parameters, value=objective)
        study.add_trial(trial)
    asked = study.ask(parameters).params
    return {n: v.round(asked[n]) if isinstance(v, Range) else v[asked[n]] for n, v in space.items()}
