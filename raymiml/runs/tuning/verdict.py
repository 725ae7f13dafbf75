"""Say whether a sweep's best trial beat the defaults by more than the validation samples' luck."""

from typing import NamedTuple

import numpy as np

from raymiml.core.messages import counted
from raymiml.evaluation.uncertainty import StandardError, difference_margin
from raymiml.runs.tuning.sweep import Sweep
from raymiml.runs.tuning.trial import Trial


class Verdict(NamedTuple):
    """The answer, the figures behind it, and the `margin` of a lead that noise explains."""

    answer: str
    evidence: str
    margin: float | None = None


def judge(sweep: Sweep) -> Verdict:
    """Compare the best searched trial with trial 0, on the same validation samples.

    The best of many is likely to have been lucky. So the interval is Bonferroni's, which holds for
    all of them at once. A trial that was stopped early had its chance too.
    """
    tried = [t for t in sweep.trials.values() if t.number and t.status in ("done", "stopped")]
    defaults, ranked = sweep.trials.get(0), sweep.ranked(tried)
    if not defaults or (reference := sweep.score(defaults)) is None:
        cause = defaults and defaults.error
        return Verdict("The defaults have no score to judge the tuning by.", cause or "")
    if not ranked:
        return Verdict("Tuning did not beat the defaults.", "No other settings gave a score.")
    best, score = ranked[0], sweep.score(ranked[0]) or 0
    difference = score - reference
    margin = difference_margin(difference, _paired_error(best, defaults), len(tried))
    evidence = (
        f"On the validation part, the best of {counted(len(tried), 'trial')} with other settings "
        f"has {sweep.metric} {score:.3f}, and the defaults have {reference:.3f}."
    )
    if margin is not None:
        evidence += (
            f" The difference is {difference:+.3f} (95% interval {difference - margin:+.3f} to "
            f"{difference + margin:+.3f}, which allows for the number of trials)."
        )
    if sweep.ranked([defaults, best])[0] is defaults:
        answer = "Tuning did not beat the defaults."
    elif margin is None:
        answer = "The validation part is too small to tell whether tuning beat the defaults."
    elif abs(difference) <= margin:
        answer = "Tuning did not beat the defaults by more than noise."
    else:
        answer = "Tuning beat the defaults by more than noise."
    return Verdict(answer, evidence, margin)


def _paired_error(trial: Trial, defaults: Trial) -> StandardError | None:
    """Estimate the standard error of the difference between two trials' scores by the jackknife."""
    differences = np.array(trial.jackknife, float) - np.array(defaults.jackknife, float)
    if (dof := differences.size - 1) < 1 or np.isnan(differences).any():
        return None
    return StandardError(float(np.sqrt(dof * differences.var())), dof)
