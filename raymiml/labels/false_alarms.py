"""Count false alarms: the labels that a model gives to samples that have none."""

from typing import NamedTuple

import numpy as np

from raymiml.core.messages import counted
from raymiml.data.dataset import LabeledData
from raymiml.data.targets import Targets

NO_EMPTY_RECORDINGS = (
    "Every training recording has a label, so the model may take the other animals, voices and "
    "machines of your sites for one. Add a dozen recordings without any label: they cut such "
    "false alarms, and let raymiml count them."
)
# The logits at which `UnlabelledScores` counts.
_GRID = np.arange(-12, 12.1, 0.25)


class FalseAlarms(NamedTuple):
    """So many labels on so many samples, which have so many seconds if they are sound."""

    n_alarms: int
    n_samples: int
    seconds: float

    def describe(self, noun: str) -> str:
        """Give a sentence. `noun` is such as "test recording"."""
        samples = f"{counted(self.n_samples, noun)} without labels"
        if not self.seconds:
            return f"False alarms: {self.n_alarms:,} on {samples}."
        hours = self.seconds / 3600
        # With no event in a time, the rate is below three in that time, at a level of 95%.
        rate = f"about {_rounded(self.n_alarms / hours)}" if self.n_alarms else ""
        rate = rate or f"under {_rounded(3 / hours)}"
        return (
            f"False alarms: {self.n_alarms:,} on {samples} ({self.seconds:,.0f} s), "
            f"which is {rate} per hour."
        )


class UnlabelledScores(NamedTuple):
    """What a model keeps of its held-out samples without labels, to judge any threshold by.

    n_above: (len(_GRID), L) how many of them have a logit above each of `_GRID`.
    """

    n_above: np.ndarray
    n_samples: int
    seconds: float

    @classmethod
    def of(cls, logits: np.ndarray, data: LabeledData) -> "UnlabelledScores | None":
        """Count the (n, L) logits of those samples that have no label and were not generated."""
        is_counted, seconds = has_no_label(data), data.origin.seconds
        is_counted &= True if seconds is None else seconds > 0
        if not is_counted.any():
            return None
        logits = logits[is_counted]
        n_above = np.array([(logits >= cut).sum(axis=0) for cut in _GRID], np.int32)
        return cls(n_above, len(logits), 0 if seconds is None else float(seconds[is_counted].sum()))

    def false_alarms(self, threshold_logits: np.ndarray) -> FalseAlarms:
        pairs = zip(threshold_logits, self.n_above.T, strict=True)
        n_alarms = sum(float(np.interp(cut, _GRID, counts)) for cut, counts in pairs)
        return FalseAlarms(round(n_alarms), self.n_samples, self.seconds)


def has_no_label(data: LabeledData) -> np.ndarray:
    """Mark the samples in which every label was checked, and is absent."""
    return np.asarray((Targets.of(data).marks == 0).all(axis=1))


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.2g}'):,g}"
