"""A fit's settings with every "auto" filled in, and all its randomness drawn."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raymiml.imimlc import coding

_COMPONENTS = (1, 2, 4, 8, 16)
_DEFAULT_COMPONENTS = (4,)
_SUBTASKS_PER_LABEL = {"auto": 2, "paper": 4}
_THRESHOLD_COST = {"auto": 3.0, "paper": 1.0}


def resolve_settings(chosen: dict[str, Any], n_labels: int) -> dict[str, Any]:
    """With k and d capped. `n_components` is left as it is."""
    usual: dict[str, Any] = {
        "n_subtasks": _SUBTASKS_PER_LABEL[chosen["recipe"]] * n_labels,
        "threshold_cost": _THRESHOLD_COST[chosen["recipe"]],
    }
    settings = chosen | {name: value for name, value in usual.items() if chosen[name] == "auto"}
    k, d = coding.feasible_size(n_labels, settings["subset_size"], settings["n_subtasks"])
    return settings | {"subset_size": k, "n_subtasks": d}


def mixture_sizes(chosen: dict[str, Any], has_validation: bool) -> tuple[int, ...]:
    """The sizes to try. Only `recipe="paper"` gains from a choice."""
    if chosen["n_components"] != "auto":
        return (chosen["n_components"],)
    return _COMPONENTS if has_validation and chosen["recipe"] == "paper" else _DEFAULT_COMPONENTS


@dataclass(frozen=True)
class IMIMLCConfig:
    seed: int
    subtasks: np.ndarray
    sizes: tuple[int, ...]
    kernel_gamma: float
    base_cost: float
    threshold_cost: float
    # The number of landmarks on the large-data path.
    rank: int | None = None

    @classmethod
    def of(
        cls, chosen: dict[str, Any], n_labels: int, has_validation: bool, seed: int
    ) -> "IMIMLCConfig":
        settings = resolve_settings(chosen, n_labels)
        k, d = settings["subset_size"], settings["n_subtasks"]
        return cls(
            seed,
            coding.draw_subtasks(n_labels, k, d, np.random.default_rng(seed)),
            mixture_sizes(chosen, has_validation),
            *(settings[name] for name in ("kernel_gamma", "base_cost", "threshold_cost")),
        )
