"""Discard the partial work of a run without a `fit_version` that would come out otherwise now.

Such a run was begun by the first release. Since then:

- IMIMLC's auto recipe and its large-data path are fitted otherwise.
- A model's own splits keep repeated ids together, and keep the groups if a held-out file has none.
- Co-ASL's small-loss rules rank samples by their loss per checked entry.
- Metrics rank by calibrated scores, which no longer hold the thresholds or mark an empty bag.
- Both methods compress outliers and offsets before they scale the features.
- Co-ASL's default blends the peers with cross-entropy. The peers' own training is as it was.

Each function does nothing for a later run, and may be repeated.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from raymiml.core.messages import counted, listing
from raymiml.data.dataset import LabeledData, concatenate, is_nonempty, kind_of
from raymiml.data.outliers import OutlierCompressor
from raymiml.estimators.coasl import CoASLSpec
from raymiml.estimators.imimlc import IMIMLCSpec
from raymiml.estimators.inputs import drop_unchecked
from raymiml.estimators.spec import MethodSpec
from raymiml.evaluation.splits import split_groups
from raymiml.runs.cross_validation import Candidate, CVSplit, predictions_file
from raymiml.runs.run import Run
from raymiml.runs.tuning.trial import Trial
from raymiml.runs.tuning.trials_file import read_trials, write_trials
from raymiml.storage.model_file import FILE_NAME

log = logging.getLogger(__name__)

_POOLED_RANKING_METRICS = ("auc_micro", "one_error", "ranking_loss")
_REASON = "An earlier raymiml began this run, and"


def migrate_checkpoint(run: Run, spec: MethodSpec) -> None:
    """Discard a `train` run's checkpoint, if its epochs would be trained otherwise now."""
    splits, directory = run.splits, run.directory
    if not directory.is_outdated or not _fit_differs(spec, splits.train, splits.validation):
        return
    if directory.discard(directory.checkpoints) and FILE_NAME not in directory.intact:
        log.info("%s trained otherwise on this data, so training starts again.", _REASON)


def migrate_fits(run: Run, candidates: Sequence[Candidate], splits: Sequence[CVSplit]) -> None:
    """Discard the fits of a comparison or an audit that would predict otherwise now."""
    if not run.directory.is_outdated:
        return
    parts = list(run.splits.by_name().values())
    lost_groups = bool(run.splits.train.groups) and not all(part.groups for part in parts)
    data = concatenate(parts)

    def differs(spec: MethodSpec, split: CVSplit) -> bool:
        spec = replace(spec, may_train_on_validation=split.may_train_on_validation)
        train, test = run.splits.train[split.train], data[split.test]
        validation = data[split.validation] if len(split.validation) else None
        return (
            not is_nonempty(test).all()
            or (isinstance(spec, CoASLSpec) and spec.blends)
            or _fit_differs(spec, train, validation, lost_groups)
            or _is_compressed(spec, train, test)
        )

    n_discarded = run.directory.discard(
        predictions_file(run.directory.scratch, c, s)
        for c, candidate in enumerate(candidates)
        for s, split in enumerate(splits)
        if isinstance(candidate, MethodSpec) and differs(candidate, split)
    )
    if n_discarded:
        fits = counted(n_discarded, "stored fit")
        log.info("%s %s would differ now. That work is done again.", _REASON, fits)


def migrate_trials(run: Run, spec: MethodSpec) -> None:
    """Discard an unfinished sweep's trials from the first that would score otherwise now.

    Later ones go too, since the earlier scores may have chosen their settings and cutoffs.
    """
    directory, validation = run.directory, run.splits.validation
    if not directory.is_outdated or directory.has_finished:
        return
    assert run.job.search
    assert validation
    is_rescored = run.job.search.metric in _POOLED_RANKING_METRICS
    is_rescored |= not is_nonempty(validation).all()

    def is_valid(trial: Trial) -> bool:
        if trial.status == "failed":
            return True
        fitted = spec.with_settings(trial.settings)
        return not is_rescored and not _fit_differs(fitted, run.splits.train, validation)

    file = directory / "trials.parquet"
    trials = [trial for _, trial in sorted(read_trials(file).items())]
    kept = list(takewhile(is_valid, trials))
    if len(kept) < len(trials):
        directory.discard(directory.checkpoints if kept else [*directory.checkpoints, file])
        lost = counted(len(trials) - len(kept), "trial")
        log.info("%s %s may differ now. That work is done again.", _REASON, lost)
    if kept:
        blank = dict.fromkeys(_POOLED_RANKING_METRICS)
        write_trials(file, [replace(trial, scores=trial.scores | blank) for trial in kept])
        log.info("%s computed %s otherwise. Its trials now lack them.", _REASON, listing(blank))


def _fit_differs(
    spec: MethodSpec, train: LabeledData, validation: LabeledData | None, lost_groups: bool = False
) -> bool:
    """Tell whether the first release may have learned another model from `train`."""
    if _is_compressed(spec, train, train, validation):
        return True
    settings, splits_differ = spec.settings, lost_groups or split_groups(train) != train.groups
    if isinstance(spec, IMIMLCSpec):
        return settings["recipe"] == "auto" or bool(spec.size_and_rank(train)[1])
    # The samples that a fit holds out itself may have features beyond those of the rest.
    holds_out = not validation and settings["validation_fraction"] > 0
    if holds_out and (splits_differ or not kind_of(train).is_file):
        return True
    return settings["selection"] in ("sample", "coteaching_plus") and bool(np.isnan(train.Y).any())


def _is_compressed(spec: MethodSpec, train: LabeledData, *parts: LabeledData | None) -> bool:
    """Tell whether a model of `train` may change a feature of `parts` before it scales it."""
    if kind_of(train).is_file:
        # A frozen backbone's features are not known yet.
        return bool(spec.settings["freeze_backbone"])
    compressor = OutlierCompressor.fit(drop_unchecked(train).X)
    return any(compressor.transform(part.X) is not part.X for part in parts if part)
