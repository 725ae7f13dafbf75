"""Score every entry out of fold, by a kernel ridge regression that suits any kind of sample.

Its leave-one-out scores have a closed form, so they cost far less than folds of a real fit would.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raymiml.core.executor import Executor, SerialExecutor, batch_slices
from raymiml.data.outliers import N_SAMPLED_INSTANCES, OutlierCompressor
from raymiml.data.passes import map_to_rows, sample_instances
from raymiml.data.stored_samples import StoredSamples

if TYPE_CHECKING:
    from sklearn.pipeline import Pipeline

_N_LANDMARKS, _N_INSTANCE_LANDMARKS = 800, 300
# In units of the standardised features' total variance.
_GAMMA = 0.5
_PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0)
_ROWS_PER_BATCH = 4096
_N_SAMPLED_BAGS, _MAX_STORED_FEATURES = 5000, 10**8


def kernel_features(
    X: Any, n_train: int, seed: int, executor: Executor | None = None
) -> np.ndarray:
    """Map vectors or bags to Nystroem features, which are fitted on the first `n_train`.

    Among those samples the features have mean 0 and are uncorrelated. A bag is first summed up by
    the mean and the maximum of its instances' features.
    """
    if isinstance(X, StoredSamples):
        features = _features_of_stored(X, n_train, seed, executor or SerialExecutor())
    else:
        X = OutlierCompressor.fit(X[:n_train]).transform(X)
        if not isinstance(X, np.ndarray):
            X = _pool(_fit_nystroem(np.concatenate(X[:n_train]), _N_INSTANCE_LANDMARKS, seed), X)
        features = _transform((None, _fit_nystroem(X[:n_train], _N_LANDMARKS, seed)), X)
    features -= features[:n_train].mean(axis=0)
    gram = features[:n_train].T @ features[:n_train]
    return np.asarray(features @ np.linalg.eigh(gram.astype(np.float64))[1].astype(np.float32))


def _fit_nystroem(X: np.ndarray, n_landmarks: int, seed: int) -> "Pipeline":
    from sklearn.kernel_approximation import Nystroem
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, StandardScaler

    n_varying = max(1, int(np.count_nonzero(np.ptp(X, axis=0))))
    n_components = min(n_landmarks, len(X))
    nystroem = Nystroem(gamma=_GAMMA / n_varying, n_components=n_components, random_state=seed)
    # In float32 the kernel's small eigenvalues would be rounding errors.
    as_float64 = FunctionTransformer(np.asarray, kw_args={"dtype": np.float64})
    return make_pipeline(as_float64, StandardScaler(), nystroem).fit(X)


def _features_of_stored(X: StoredSamples, n_train: int, seed: int, executor: Executor) -> Any:
    """Fit the maps on samples, and apply them in a pass. Very many samples get fewer features."""
    instances = sample_instances(X[:n_train], N_SAMPLED_INSTANCES, seed, executor)
    compressor = OutlierCompressor.of_sample(instances, X[:n_train])
    X, vectors, pooling = compressor.transform(X), compressor.transform(instances), None
    if X.has_instances:
        pooling = _fit_nystroem(vectors, _N_INSTANCE_LANDMARKS, seed)
        rows = np.random.default_rng(seed).permutation(n_train)[:_N_SAMPLED_BAGS]
        vectors = map_to_rows("Pooling", _pool, pooling, X[np.sort(rows)], executor)
    n_landmarks = int(np.clip(_MAX_STORED_FEATURES // len(X), _N_LANDMARKS // 8, _N_LANDMARKS))
    maps = pooling, _fit_nystroem(vectors, n_landmarks, seed)
    return map_to_rows("Kernel features", _transform, maps, X, executor)


def _transform(maps: tuple["Pipeline | None", "Pipeline"], X: Any) -> np.ndarray:
    X = _pool(maps[0], X) if maps[0] else X
    batches = batch_slices(len(X), _ROWS_PER_BATCH)
    return np.concatenate([maps[1].transform(X[rows]).astype(np.float32) for rows in batches])


def _pool(transformer: "Pipeline", bags: Sequence[np.ndarray]) -> np.ndarray:
    sizes = np.array([len(bag) for bag in bags])
    pooled = np.zeros((len(bags), 2 * transformer[-1].n_components), dtype=np.float32)
    rows = np.flatnonzero(sizes)
    batch_of = np.cumsum(sizes[rows]) // _ROWS_PER_BATCH
    for batch in np.split(rows, np.flatnonzero(np.diff(batch_of)) + 1) if len(rows) else ():
        features = transformer.transform(np.concatenate([bags[row] for row in batch]))
        starts = np.cumsum(sizes[batch]) - sizes[batch]
        means = np.add.reduceat(features, starts) / sizes[batch, None]
        pooled[batch] = np.hstack([means, np.maximum.reduceat(features, starts)])
    return pooled


class RidgeScores(NamedTuple):
    """Estimates of each entry's value, near the range from 0 to 1, and the labels' means."""

    scores: np.ndarray
    means: np.ndarray


def out_of_fold_scores(features: np.ndarray, Y: np.ndarray) -> RidgeScores:
    """Predict `Y`, which covers the first samples of `kernel_features`, for all of the samples.

    Those first samples get leave-one-out scores. An unchecked entry counts as its label's mean.
    """
    train, is_checked = features[: len(Y)], ~np.isnan(Y)
    means = np.nansum(Y, axis=0) / np.maximum(is_checked.sum(axis=0), 1)
    centred = np.where(is_checked, Y - means, 0).astype(np.float32)
    variances, moments = np.einsum("nf,nf->f", train, train), train.T @ centred

    def solve(penalty: float) -> tuple[float, np.ndarray]:
        inverse = 1 / (variances + penalty)
        scores = features @ (moments * inverse[:, None])
        leverages = np.einsum("nf,nf,f->n", train, train, inverse)
        residuals = (centred - scores[: len(Y)]) / (1 - leverages[:, None])
        scores[: len(Y)] = centred - residuals
        return float((residuals[is_checked] ** 2).sum()), scores

    _, scores = min(map(solve, _PENALTIES), key=itemgetter(0))
    return RidgeScores(scores + means, means)
