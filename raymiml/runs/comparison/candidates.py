"""The models of a comparison: the job's own, its variants, and the built-in rivals."""

import logging
from collections.abc import Mapping
from typing import Any

from raymiml.config.job import CompareSection, load_job
from raymiml.core.errors import InputError
from raymiml.core.memory import require_memory
from raymiml.core.messages import did_you_mean, listing
from raymiml.data.dataset import as_bags
from raymiml.estimators import baselines
from raymiml.estimators.base import Estimator
from raymiml.runs.cross_validation import Learner
from raymiml.runs.run import Run

log = logging.getLogger(__name__)

_CLASSICS: dict[str, type[baselines.Rival]] = {
    "frequency": baselines.Frequency,
    "mean_svm": baselines.MeanSVM,
    "mimlsvm": baselines.MIMLSVM,
    "mimlnn": baselines.MIMLNN,
}
_RECIPES: dict[str, dict[str, Any]] = {
    "imimlc_paper": {"method": "imimlc", "recipe": "paper"},
    "bce": {"method": "coasl", "selection": "none", "gamma_pos": 0, "gamma_neg": 0, "margin": 0},
    "asl": {"method": "coasl", "selection": "none"},
    "coasl_paper": {"method": "coasl", "selection": "sample"},
}
RIVALS = (*_CLASSICS, *_RECIPES)
# The classics compare all pairs of bags, or of instances. Beyond these they run only if named.
_MAX_BAGS, _MAX_INSTANCES = 10_000, 100_000
_BYTES_PER_PAIR = 24


def usual_rivals(run: Run) -> list[str]:
    data, method = run.parts.train, run.job.model["method"]
    names = ["frequency"]
    if data.kind == "bags" or method == "imimlc":
        classics = list(_CLASSICS)[1 : 4 if data.kind == "bags" else 2]
        if len(data) <= _MAX_BAGS and sum(map(len, as_bags(data))) <= _MAX_INSTANCES:
            names += classics
        else:
            log.info("Left out, as slow at this size: %s. See compare.rivals.", listing(classics))
        names.append("imimlc_paper")
    if data.kind != "bags" or method == "coasl":
        names += ["bce", "asl", "coasl_paper"]
    own = run.model._effective_settings(data)
    return [
        name
        for name in names
        if name in _CLASSICS or _variant(run, _RECIPES[name])._effective_settings(data) != own
    ]


def contestants(run: Run, section: CompareSection) -> dict[str, Learner]:
    """By name, with the job's own model first. It is called by its method."""
    models: dict[str, Learner] = {run.model._method: run.model}
    data = run.parts.train
    for name, changes in section.models.items():
        if name in (*models, *RIVALS):
            raise InputError(f'compare.models has "{name}", a name that is taken. Choose another.')
        try:
            models[name] = variant = _variant(run, changes)
        except InputError as error:
            raise InputError(f"compare.models.{name}: {error}") from None
        if variant._effective_settings(data) == run.model._effective_settings(data):
            log.info("On this data, compare.models.%s has the settings of the job's model.", name)
    for name in section.rivals or ():
        if name not in RIVALS:
            raise InputError(f'compare.rivals has "{name}". {did_you_mean(name, RIVALS)}')
        models[name] = _variant(run, _RECIPES[name]) if name in _RECIPES else _classic(run, name)
    if len(models) < 2:
        raise InputError("There is nothing to compare with. Fill compare.rivals or compare.models.")
    return models


def _classic(run: Run, name: str) -> baselines.Rival:
    model, data = _CLASSICS[name](), run.parts.train
    if data.kind not in model._kinds:
        raise InputError(f'The rival "{name}" cannot learn from {data.kind}. Leave it out.')
    if isinstance(model, baselines.OnVectors):
        require_memory(_BYTES_PER_PAIR * len(data) ** 2, f'Leave "{name}" out of compare.rivals.')
    return model


def _variant(run: Run, changes: Mapping[str, Any]) -> Estimator:
    """A model of the job's method starts from the job's settings, and another from its defaults."""
    method = str(changes.get("method", run.model._method)).lower()
    base = run.job.model if method == run.model._method else {}
    job = load_job({"seed": run.job.seed, "model": base}, [{"model": changes}])
    model = job.resolved(run.parts.train.kind).estimator()
    model._check_trainable(run.parts.train)
    return model
