"""The models of a comparison: the job's own, its variants, and the built-in baselines."""

import logging
from collections.abc import Mapping
from typing import Any

from raymiml.config.job import CompareSection, Job, load_job
from raymiml.core.errors import InputError, did_you_mean, listing
from raymiml.core.memory import require_memory
from raymiml.data.dataset import LabeledData, bag_sizes, kind_of
from raymiml.estimators import baselines
from raymiml.estimators.spec import MethodSpec
from raymiml.runs.cross_validation import Candidate

log = logging.getLogger(__name__)

_BASELINE_CLASSES: dict[str, type[baselines.Baseline]] = {
    "frequency": baselines.FrequencyBaseline,
    "mean_svm": baselines.MeanSVM,
    "mimlsvm": baselines.MIMLSVM,
    "mimlnn": baselines.MIMLNN,
}
_BASELINE_SETTINGS: dict[str, dict[str, Any]] = {
    "imimlc_paper": {"method": "imimlc", "recipe": "paper"},
    "bce": {"method": "coasl", "selection": "none", "gamma_pos": 0, "gamma_neg": 0, "margin": 0},
    "asl": {"method": "coasl", "selection": "none"},
    "coasl_paper": {"method": "coasl", "selection": "sample"},
}
# The names that a job's compare.rivals takes.
BASELINES = (*_BASELINE_CLASSES, *_BASELINE_SETTINGS)
# The kernel baselines compare all pairs of bags or instances. Beyond these they run only if named.
_MAX_BAGS, _MAX_INSTANCES = 10_000, 100_000
_BYTES_PER_PAIR = 24


def default_baselines(job: Job, data: LabeledData) -> list[str]:
    """Name the baselines that suit the data and the method, and differ from the job's model."""
    names, are_bags = ["frequency"], kind_of(data).has_instances
    if are_bags or job.spec.name == "imimlc":
        quadratic = ["mean_svm", "mimlsvm", "mimlnn"] if are_bags else ["mean_svm"]
        if len(data) <= _MAX_BAGS and bag_sizes(data).sum() <= _MAX_INSTANCES:
            names += quadratic
        else:
            log.info("Left out, as slow at this size: %s. See compare.rivals.", listing(quadratic))
        names.append("imimlc_paper")
    if not are_bags or job.spec.name == "coasl":
        names += ["bce", "asl", "coasl_paper"]
    own = job.spec.effective_settings(data)
    return [
        name
        for name in names
        if name in _BASELINE_CLASSES
        or _make_variant(job, data, _BASELINE_SETTINGS[name]).effective_settings(data) != own
    ]


def make_candidates(job: Job, data: LabeledData, section: CompareSection) -> dict[str, Candidate]:
    """Make the models by name. The job's own comes first, and is called by its method."""
    candidates: dict[str, Candidate] = {job.spec.name: job.spec}
    for name, changes in section.models.items():
        if name in (*candidates, *BASELINES):
            raise InputError(f'compare.models has "{name}", a name that is taken. Choose another.')
        try:
            candidates[name] = variant = _make_variant(job, data, changes)
        except InputError as error:
            raise InputError(f"compare.models.{name}: {error}") from None
        if variant.effective_settings(data) == job.spec.effective_settings(data):
            log.info("On this data, compare.models.%s has the settings of the job's model.", name)
    for name in section.rivals or ():
        if name not in BASELINES:
            raise InputError(f'compare.rivals has "{name}". {did_you_mean(name, BASELINES)}')
        candidates[name] = _make_baseline(job, data, name)
    if len(candidates) < 2:
        raise InputError("There is nothing to compare with. Fill compare.rivals or compare.models.")
    return candidates


def _make_baseline(job: Job, data: LabeledData, name: str) -> Candidate:
    if name in _BASELINE_SETTINGS:
        return _make_variant(job, data, _BASELINE_SETTINGS[name])
    if isinstance(baseline := _BASELINE_CLASSES[name](), baselines.BagVectorBaseline):
        if kind_of(data).encoder and not kind_of(data).has_instances:
            raise InputError(f'The rival "{name}" cannot learn from {data.kind}. Leave it out.')
        n_bytes = _BYTES_PER_PAIR * (len(data) ** 2 + int(bag_sizes(data).sum()) * data.n_features)
        require_memory(n_bytes, f'Leave "{name}" out of compare.rivals.')
    return baseline


def _make_variant(job: Job, data: LabeledData, changes: Mapping[str, Any]) -> MethodSpec:
    """Apply `changes` to the job's settings or, if they name another method, to its defaults."""
    is_same_method = str(changes.get("method", job.spec.name)).lower() == job.spec.name
    shared = job.spec.encoder_settings(data)
    shared |= {"exclusive": True} if job.model.get("exclusive") else {}
    base = {"seed": job.seed, "model": job.model if is_same_method else shared}
    spec = load_job(base, [{"model": changes}]).resolve(data.kind).spec
    spec.check_data(data)
    return spec
