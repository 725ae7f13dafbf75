"""Resolve an estimator's settings into the config of one fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raymiml.imimlc import coding

_CANDIDATE_SIZES = (1, 2, 4, 8, 16)
_DEFAULT_SIZES = (4,)


def resolve_settings(settings: dict[str, Any], n_labels: int) -> dict[str, Any]:
    """Fill in the "auto" values, and bring k and d to what the labels allow.

    `n_components` is left as it is.
    """
    n_subtasks, cost = (4 * n_labels, 1.0) if settings["recipe"] == "paper" else (n_labels, 3.0)
    defaults: dict[str, Any] = {"n_subtasks": n_subtasks, "threshold_cost": cost}
    resolved = settings | {name: defaults[name] for name in defaults if settings[name] == "auto"}
    k, d = coding.feasible_size(n_labels, resolved["subset_size"], resolved["n_subtasks"])
    return resolved | {"subset_size": k, "n_subtasks": d}


def mixture_sizes(settings: dict[str, Any], has_validation: bool) -> tuple[int, ...]:
    """List the numbers of mixture components to try. Only `recipe="paper"` gains from a choice."""
    if settings["n_components"] != "auto":
        return (settings["n_components"],)
    return _CANDIDATE_SIZES if has_validation and settings["recipe"] == "paper" else _DEFAULT_SIZES


@dataclass(frozen=True)
class IMIMLCConfig:
    """One fit's settings, with every "auto" filled in and the random subtasks drawn.

    rank: the number of landmarks on the large-data path, or None for the exact path.
    """

    seed: int
    subtasks: np.ndarray
    mixture_sizes: tuple[int, ...]
    kernel_gamma: float
    base_cost: float
    threshold_cost: float
    rank: int | None = None

    @classmethod
    def of(
        cls, settings: dict[str, Any], n_labels: int, has_validation: bool, seed: int
    ) -> "IMIMLCConfig":
        """Resolve the settings, and draw the subtasks from `seed`."""
        settings = resolve_settings(settings, n_labels)
        k, d = settings["subset_size"], settings["n_subtasks"]
        subtasks = coding.draw_subtasks(n_labels, k, d, np.random.default_rng(seed))
        of_svms = {name: settings[name] for name in ("kernel_gamma", "base_cost", "threshold_cost")}
        return cls(seed, subtasks, mixture_sizes(settings, has_validation), **of_svms)
