"""Search settings on the validation part, then refit the winner and score it."""

import logging
import math
from copy import copy
from dataclasses import replace
from itertools import product

from raymiml.cluster.connection import START_UP_SECONDS, worth_starting
from raymiml.cluster.resources import Resources
from raymiml.config.job import Job
from raymiml.config.search_section import SearchSection, parse_space
from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.core.progress import stage
from raymiml.runs.report import model_selection
from raymiml.runs.run import Outcome, Run
from raymiml.runs.train import fit_and_score
from raymiml.runs.tuning.sweep import Sweep
from raymiml.runs.tuning.trial import TrialInputs, run_trial
from raymiml.storage.location import PathLike

log = logging.getLogger(__name__)

_MIN_PARALLEL = _WAVES = 4
# Tune and its actors take longer to start than Ray itself, and trials in one process share more.
_START_UPS = 3


def tune(job: Job, output: PathLike, resume: bool = False) -> Outcome:
    run = Run.open(job.for_task("tune"), output, resume)
    search = _resolved_search(run)
    run.job = replace(run.job, search=search)
    if run.directory.is_done(run.job, run.parts):
        return run.outcome()

    # The checks should open a backbone that is searched, and not fetch the default one.
    searched = {name: values for name, values in search.space.items() if isinstance(values, list)}
    run.model.set_params(**{n: v[0] for n, v in searched.items() if n in run.model._shared_by})
    n_trials = _n_trials(search)
    seconds = min(
        n_trials * run.model._fit_seconds(run.parts.train, True), search.seconds or math.inf
    )
    with run.connected(worth_starting(seconds / _START_UPS)) as on_ray:
        each = _trial_resources(run) if on_ray else None
        search = replace(search, n_parallel=search.n_parallel or _n_parallel(each, n_trials))
        run.job = replace(run.job, search=search)
        with run.directory.running(run.job, run.parts):
            sweep = _search(run, search, each)
            best = sweep.best()
            shown = listing(f"{name} {value}" for name, value in best.settings.items())
            log.info("Trial %d is the best, and is refitted: %s.", best.number, shown)
            chosen = run.job.model | best.settings
            run.directory.write_job(
                "best.yaml", replace(run.job, task="train", search=None, model=chosen)
            )
            run.model.set_params(**best.settings)
            is_quick = run.model._fit_seconds(run.parts.train, True) < START_UP_SECONDS
            if is_quick and each == replace(run.job.resources, n_workers=1, gpus_per_worker=0):
                # As the trial did, in one process, and sooner than new workers could start.
                run.model.resources = None
            fit_and_score(run, [model_selection.sweep(search, sweep.trials, best)])
    return run.outcome()


def _resolved_search(run: Run) -> SearchSection:
    if run.parts.validation is None:
        raise InputError(
            "A sweep chooses on validation data, and there is none. Set split.validation above 0, "
            "or give --validation."
        )
    usual = run.model._search_space(run.parts.train)
    search = (run.job.search or SearchSection()).resolved(
        run.model, {name: values for name, values in usual.items() if name not in run.given}
    )
    began_with = (run.directory.record() or {}).get("settings", {}).get("search.n_parallel")
    return replace(search, n_parallel=search.n_parallel or began_with)


def _n_trials(search: SearchSection) -> float:
    n_points = (
        math.prod(map(len, search.space.values())) if search.algorithm == "grid" else math.inf
    )
    return min(n_points, search.n_trials or math.inf)


def _trial_resources(run: Run) -> Resources:
    from raymiml.cluster import capacity

    each = run.model._worker_resources(run.parts.train)
    capacity.refuse_excess(each)
    return replace(each, n_workers=run.job.resources.n_workers or 1)


def _n_parallel(each: Resources | None, n_trials: float) -> int:
    if each is None:
        return _MIN_PARALLEL
    from raymiml.cluster import capacity

    n_fitting = capacity.max_workers(each) // (each.n_workers or 1)
    # Trials that run together cannot learn from each other, so there have to be several waves.
    return int(max(_MIN_PARALLEL, min(n_fitting, n_trials / _WAVES)))


def _search(run: Run, search: SearchSection, each: Resources | None) -> Sweep:
    train, validation = run.parts.train, run.parts.validation
    assert validation is not None
    _share_work(run, search)
    model = copy(run.model)
    model.resources = each if each and each.n_workers != 1 else None
    bench = TrialInputs(model, train, validation)
    sweep = Sweep(search, bench, run.job.seed, run.directory / "trials.parquet")
    n_trials = _n_trials(search)
    with stage("Sweep", total=int(n_trials) if math.isfinite(n_trials) else None) as progress:
        sweep.on_finish = progress.advance
        if each:
            from raymiml.cluster.tune import run_on_tune

            run_on_tune(run_trial, bench, sweep, each, sweep.most_at_once)
        else:
            while trial := sweep.next():
                sweep.finish(run_trial(bench, trial))
    return sweep


def _share_work(run: Run, search: SearchSection) -> None:
    """Do once what trials have in common, for each value that the settings behind it can take."""
    space = parse_space(search.space, type(run.model))
    behind = {name: values for name, values in space.items() if name in run.model._shared_by}
    lists = [values for values in behind.values() if isinstance(values, list)]
    run.model._shared = {}
    if len(lists) == len(behind):
        for values in product(*lists):
            model = copy(run.model).set_params(**dict(zip(behind, values, strict=True)))
            try:
                model._share(run.parts.train, run.parts.validation, searched=set(space))
            except InputError:
                continue  # The trials with these settings meet it too, and record it.
