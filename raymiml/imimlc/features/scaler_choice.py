"""Rank the scalers by how well a ridge regression learns the labels after each."""

from functools import partial

import numpy as np

from raymiml.core.executor import Executor, single_threaded
from raymiml.core.progress import stage
from raymiml.imimlc.features.instance_model import fit_nystroem
from raymiml.imimlc.features.scalers import SCALERS, Scaler, fit_scaler
from raymiml.imimlc.ragged import RaggedBags

_N_BAGS, _N_LANDMARKS = 2000, 300
_GAMMA_SCALES = (1, 3)
_RIDGE = 0.3
_N_FOLDS = 5


def choose_scalers(
    instances: np.ndarray,
    bags: RaggedBags,
    Y: np.ndarray,
    folds: np.ndarray,
    rng: np.random.Generator,
    executor: Executor,
) -> list[Scaler]:
    """Fit the scalers on a sample of `instances`, and give the best two.

    If only one suits the data, it is given twice. Bags in no fold are dealt to folds in turn.
    """
    with stage("Scaling", total=len(SCALERS)) as progress:
        subset = rng.permutation(len(Y)) < _N_BAGS
        folds = np.where(folds >= 0, folds, np.arange(len(Y)) % _N_FOLDS)
        score = partial(score_scaler, instances, bags[subset], Y[subset], folds[subset])
        scored = progress.track(executor.map(single_threaded, score, SCALERS))
        ranked = sorted(zip(scored, SCALERS, strict=True), key=lambda pair: pair[0][0])
        best = ([(scaler, name) for (_, scaler), name in ranked if scaler] * 2)[:2]
        progress.details["views"] = " and ".join(name for _, name in best)
    return [scaler for scaler, _ in best]


def score_scaler(
    instances: np.ndarray, bags: RaggedBags, Y: np.ndarray, folds: np.ndarray, name: str
) -> tuple[float, Scaler | None]:
    """Fit a scaler, and measure the out-of-fold error of ridge regression on mean embeddings.

    Returns the squared error at the best gamma, and the scaler, or None if it does not suit
    the data.
    """
    scaler = fit_scaler(name, instances)
    if scaler is None:
        return np.inf, None
    errors, scaled, scaled_bags = [], scaler(instances), bags.with_values(scaler(bags.values))
    for gamma_scale in _GAMMA_SCALES:
        nystroem = fit_nystroem(scaler, scaled, scaled[:_N_LANDMARKS], gamma_scale)
        parts = (part for _, part in scaled_bags.batches())
        means = [nystroem.scaled_similarities(part, np.float32).means() for part in parts]
        X = np.concatenate(means, dtype=np.float64) @ nystroem.basis
        X -= X.mean(axis=0)
        X /= np.sqrt(X.var(axis=0).sum()) or 1
        errors.append(_ridge_cv_error(X, Y, folds))
    return min(errors), scaler


def _ridge_cv_error(X: np.ndarray, Y: np.ndarray, folds: np.ndarray) -> float:
    """Sum a ridge regression's out-of-fold squared errors on the centred, checked entries."""
    checked = ~np.isnan(Y)
    targets = np.where(checked, Y - (Y == 1).sum(axis=0) / np.maximum(checked.sum(axis=0), 1), 0)
    gram, moments = X.T @ X + _RIDGE * np.eye(X.shape[1]), X.T @ targets
    error = 0.0
    for fold in np.unique(folds):
        held_out = folds == fold
        X_fold, Y_fold = X[held_out], targets[held_out]
        weights = np.linalg.solve(gram - X_fold.T @ X_fold, moments - X_fold.T @ Y_fold)
        error += float(((X_fold @ weights - Y_fold) ** 2)[checked[held_out]].sum())
    return error
