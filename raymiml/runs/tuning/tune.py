"""Search settings on the validation data, then refit the best and score it."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from itertools import product

from raymiml.cluster.connection import START_UP_SECONDS
from raymiml.cluster.resources import Resources
from raymiml.coasl.config import CHECKPOINT_NAMES
from raymiml.config.job import Job
from raymiml.config.search_section import SearchSection
from raymiml.core.errors import InputError, counted
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.votes.own_consensus import with_own_consensus
from raymiml.estimators.context import TRAIN_FOLDER, FitContext
from raymiml.estimators.encoding import encode_for_training
from raymiml.estimators.inputs import drop_unchecked
from raymiml.estimators.spec import MethodSpec
from raymiml.runs.report.write import sweep_sections
from raymiml.runs.run import Run, RunMetrics, execute
from raymiml.runs.train import fit_and_score
from raymiml.runs.tuning.sweep import Sweep, judge
from raymiml.runs.tuning.trial import TrialInputs, run_trial
from raymiml.storage.location import PathLike
from raymiml.storage.model_file import FILE_NAME

log = logging.getLogger(__name__)

_MIN_PARALLEL = _MIN_WAVES = 4
# Tune and its actors take longer to start than Ray itself, and trials in one process share more.
_START_UP_FACTOR = 3


def tune(job: Job, output: PathLike, resume: bool = False) -> RunMetrics:
    return execute(job.for_task("tune"), output, resume, _tune)


def _tune(run: Run) -> None:
    if "freeze_backbone" not in (planned := _resolve_search(run)).space:
        run.freeze_if_slow(1 if planned.seconds else planned.max_trials + 1)
    search, train = _resolve_search(run), run.splits.train
    run.job = replace(run.job, search=search)
    if run.is_done():
        return

    # The checks open a backbone that is searched. Without the default one, only trial 0 fails.
    names = _feature_settings(run.job.spec, train)
    features = {n: v[0] for n, v in search.space.items() if n in names and isinstance(v, list)}
    whole = run.job.spec.with_settings(features)
    spec = whole.with_settings(whole.ranking_settings)
    seconds = (search.max_trials + 1) * spec.estimate_seconds(train, True)
    seconds = min(seconds, search.seconds or math.inf) + whole.estimate_seconds(train, True)
    # The refit may have more samples than a trial, so it is the one to check.
    refit = replace(spec, may_train_on_validation=run.splits.has_split_validation)
    with run.connect([refit], seconds, _START_UP_FACTOR) as context:
        each = context.resources and _trial_resources(run, spec)
        search = replace(search, n_parallel=search.n_parallel or _n_parallel(each, search))
        run.job = replace(run.job, search=search)
        with run.running():
            keeps_model = _keep_refit(run)
            sweep = _run_sweep(run, search, context, each)
            best, verdict = sweep.winner(), judge(sweep)
            log.info("Trial %d is refitted.", best.number)
            if n_ties := sweep.count_ties(best):
                log.info("It ties with %s on the validation part.", counted(n_ties, "other trial"))
            settings = run.job.model | best.changes
            winner = replace(run.job, task="train", search=None, model=settings)
            run.directory.write_job("best.yaml", winner)
            is_quick = winner.spec.estimate_seconds(train, True) < START_UP_SECONDS
            if is_quick and each == replace(run.job.resources, n_workers=1, gpus_per_worker=0):
                # As the trial did, in one process, and sooner than new workers could start.
                context = replace(context, resources=None)
            spec = replace(winner.spec, may_train_on_validation=run.splits.has_split_validation)
            fit_and_score(run, spec, context, keeps_model, sweep_sections(sweep, verdict))
            log.info("%s %s\n%s", verdict.answer, verdict.evidence, sweep.describe_winner())


def _keep_refit(run: Run) -> bool:
    """Tell whether the winner's model stays. If its trials are gone, another may now win."""
    if (run.directory / "trials.parquet").is_file():
        return run.directory.is_intact(FILE_NAME)
    for name in run.directory.scratch.names():
        is_checkpoint = fnmatch(name, CHECKPOINT_NAMES) or fnmatch(name, "stage-*")
        if is_checkpoint and (file := run.directory.scratch / name).is_file():
            file.delete()
    (run.directory.scratch / TRAIN_FOLDER).delete_folder()
    return False


def _resolve_search(run: Run) -> SearchSection:
    """Fill in the job's search section. A resumed run keeps the `n_parallel` that it began with."""
    if run.splits.validation is None:
        raise InputError(
            "A sweep chooses on validation data, and there is none. Set split.validation above 0, "
            "or give --validation."
        )
    space = run.job.spec.search_space(run.splits.train)
    space = {name: values for name, values in space.items() if name not in run.given_settings}
    search = (run.job.search or SearchSection()).resolve(run.job.spec, space)
    began_with = run.directory.settings.get("search.n_parallel")
    return replace(search, n_parallel=search.n_parallel or began_with)


def _trial_resources(run: Run, spec: MethodSpec) -> Resources:
    from raymiml.cluster import capacity

    each = spec.worker_resources(run.splits.train, run.job.resources)
    capacity.refuse_excess(each)
    return replace(each, n_workers=run.job.resources.n_workers or 1)


def _n_parallel(each: Resources | None, search: SearchSection) -> int:
    """Choose how many trials may run at once, from how many fit on the cluster."""
    if each is None:
        return _MIN_PARALLEL
    from raymiml.cluster import capacity

    n_fitting = capacity.max_workers(each) // (each.n_workers or 1)
    # Trials that run together cannot learn from each other, so there have to be several waves.
    return int(max(_MIN_PARALLEL, min(n_fitting, search.max_trials / _MIN_WAVES)))


def _run_sweep(
    run: Run, search: SearchSection, context: FitContext, each: Resources | None
) -> Sweep:
    """Run all trials: on Ray Tune with the resources `each`, or else one after another."""
    # Trials are ranked by the validation labels, which the test samples' votes must not shape.
    train, validation = with_own_consensus(run.splits.train, run.splits.validation)
    assert validation
    resources = each if each and each.n_workers != 1 else None
    trial_context = replace(context, resources=resources, checkpoint_dir=None)
    spec = run.job.spec.with_settings(run.job.spec.ranking_settings)
    inputs = TrialInputs(spec, train, validation, trial_context, str(search.metric))
    _precompute(inputs, search, context)
    total = int(search.max_trials) + 1 if math.isfinite(search.max_trials) else None
    with stage("Sweep", total=total) as progress:
        sweep = Sweep(search, inputs, run.directory / "trials.parquet", progress)
        if each:
            from raymiml.cluster.tune import run_on_tune

            run_on_tune(run_trial, inputs, sweep, each, sweep.max_concurrent)
        else:
            while trial := sweep.next():
                sweep.finish(run_trial(inputs, trial))
    return sweep


def _feature_settings(spec: MethodSpec, train: LabeledData) -> tuple[str, ...]:
    return *spec.feature_settings, *kind_of(train).encoder_settings


def _precompute(inputs: TrialInputs, search: SearchSection, context: FitContext) -> None:
    """Do once what trials have in common, for each value that the settings behind it can take."""
    names = _feature_settings(inputs.spec, inputs.train)
    space = {name: values for name, values in search.space.items() if name in names}
    if all(isinstance(values, list) for values in space.values()):
        for values in product(*space.values()):
            spec = inputs.spec.with_settings(dict(zip(space, values, strict=True)))
            # The trials with these settings meet such an error too, and record it.
            with suppress(InputError):
                train, validation, _ = encode_for_training(
                    spec, inputs.train, inputs.validation, context
                )
                assert validation
                spec.with_corrected_labels(train, validation, context, keep=True)
                parts = spec.with_backgrounds(drop_unchecked(train)), drop_unchecked(validation)
                spec.precompute(*parts, set(search.space), context)
