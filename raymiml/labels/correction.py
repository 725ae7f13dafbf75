"""Correct the given marks, from the trusted labels and from out-of-fold scores.

The scores are those of a kernel ridge regression, which suits any kind of sample. Its leave-one-out
scores have a closed form, so they cost far less than folds of a real fit would.

The cleaner is a logistic model of an entry's true label, fitted on the trusted entries, as in Veit
et al. (2017). Ours has weights that all labels share, and each label's own deviations from them, so
that a label with few trusted entries is corrected as the others are.
"""

import logging
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit
from scipy.stats import rankdata

from raymiml.core.errors import counted
from raymiml.core.executor import Executor, SerialExecutor, batch_slices
from raymiml.core.memory import require_memory
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, concatenate, is_nonempty
from raymiml.data.outliers import N_SAMPLED_INSTANCES, OutlierCompressor
from raymiml.data.passes import StoredSamples, map_to_rows, sample_instances
from raymiml.data.targets import Targets, presence_probabilities, with_probabilities
from raymiml.labels.calibration import fit_logistic, fit_platt

if TYPE_CHECKING:
    from sklearn.pipeline import Pipeline

log = logging.getLogger(__name__)

_MIN_SAMPLES = 20
_BYTES_PER_ENTRY = 200
# Entries unlike the trusted ones count as confirmed, by a random draw with this many given labels.
_N_ASSUMED_RIGHT = 50
_MAX_ASSUMED_ROWS = 500
# Trusted entries that confirm fewer of their given marks are a list of corrections.
_MIN_CONFIRMED_SHARE = 0.02
_MIN_ADDED_SAMPLES = 30
# In standard errors: how far the mean score of added samples may be from that of the others.
_MAX_DEVIATION = 4
# And by how much more or less often than it is true a label must be given, to be corrected by them.
_MIN_EXCESS = 3
# This many trusted entries of a mark cover half as much as very many do.
_N_AT_HALF_COVERAGE = 2
# An entry is fully covered if it was as likely to be checked as this share of the checked ones.
_TYPICAL_QUANTILE = 0.1
_MAX_UNCHECKED = 20_000
# Prior standard deviations, in logits: of a shared weight; of a label's own intercepts and slopes;
# and of what all of a sample's marks, its scores and its features add to a label.
_SHARED_PRIOR = 3
_OWN_PRIORS = (1, 1, 0.3, 0.3)
_MARKS_PRIOR, _SCORES_PRIOR, _FEATURES_PRIOR = 1.7, 0.7, 2
_SCORE_CLIP = 0.01
_N_LANDMARKS, _N_INSTANCE_LANDMARKS = 800, 300
# In units of the standardised features' total variance.
_GAMMA = 0.5
_PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0)
_ROWS_PER_BATCH = 4096
_N_SAMPLED_BAGS, _MAX_STORED_FEATURES = 5000, 10**8


class RidgeScores(NamedTuple):
    """Estimates of each entry's value, near the range from 0 to 1, and the labels' means."""

    scores: np.ndarray
    means: np.ndarray


def correct_labels(
    data: LabeledData,
    validation: LabeledData | None,
    encode: Callable[[LabeledData], LabeledData],
    seed: int,
    is_same_source: bool,
    executor: Executor | None = None,
) -> tuple[LabeledData, LabeledData | None]:
    """Write the best estimate of each true label into `Y` and `weights`.

    Only `data` teaches. The validation data is corrected too if it `is_same_source`, or if its
    marks are more like the given marks than like the corrected ones.

    encode: turns samples that are files into vectors or bags.
    """
    parts = [data, validation] if validation else [data]
    has_trusted = any(p.trusted is not None and Targets.of(p).is_trusted.any() for p in parts)
    if not has_trusted and all(part.weights is None for part in parts):
        return data, validation
    whole, n_train = concatenate(parts), len(data)
    targets = Targets.of(whole)
    estimates = given = presence_probabilities(whole.Y, whole.weights)
    has_doubts = targets.is_trusted[:n_train].any() or (targets.weights[:n_train] < 1).any()
    if has_doubts and n_train >= _MIN_SAMPLES:
        remedy = "Correcting labels takes that. Train on a part of the data with data.subsample."
        require_memory(_BYTES_PER_ENTRY * whole.Y.size, remedy)
        with stage("Correcting labels"):
            encoded = concatenate([encode(part) for part in parts])
            features = kernel_features(encoded.X, n_train, seed, executor)
            estimates = _estimate_probabilities(
                features, given, targets, n_train, is_same_source, seed
            )
        # No method can learn from a bag without instances, nor can its features say anything.
        estimates = np.where(is_nonempty(whole)[:, None], estimates, given)
    estimates = np.where(targets.is_trusted, targets.marks, estimates)
    corrected = with_probabilities(data, estimates[:n_train])
    return corrected, validation and with_probabilities(validation, estimates[n_train:])


def _estimate_probabilities(
    features: np.ndarray,
    given: np.ndarray,
    targets: Targets,
    n_train: int,
    is_same_source: bool,
    seed: int,
) -> np.ndarray:
    """Estimate the probability that each entry with a given mark is present."""
    ridge = out_of_fold_scores(features, given[:n_train])
    truth = np.where(targets.is_trusted, targets.marks, np.nan)[:n_train]
    voted = _add_score_to_votes(given, ridge, n_train)
    shifted = _correct_by_added_samples(voted, truth, ridge, features)
    corrected = _correct_by_cleaner(shifted, truth, ridge, features, seed)
    if not is_same_source and n_train < len(given):
        of_corrected = out_of_fold_scores(features, corrected[:n_train]).scores
        errors = [np.nansum((given - s)[n_train:] ** 2) for s in (ridge.scores, of_corrected)]
        if errors[1] < errors[0]:
            log.info("The validation labels look like true ones, and are taken as they are.")
            corrected[n_train:] = given[n_train:]
    if not np.isnan(truth).all():
        _log_changes(given[:n_train], corrected[:n_train], truth)
    return corrected


def _add_score_to_votes(given: np.ndarray, ridge: RidgeScores, n_train: int) -> np.ndarray:
    """Update a consensus by the out-of-fold score, which takes the place of the prevalence.

    Marks that are certain stay as they are.
    """
    if not ((given > 0) & (given < 1)).any():
        return given
    scores = _score_logits(ridge)
    evidence = scores - logit(ridge.means.clip(1e-5, 1 - 1e-5))
    slope, _ = fit_platt(scores[:n_train], given[:n_train])
    return np.asarray(expit(logit(given) + min(slope, 1) * evidence))


def _correct_by_added_samples(
    given: np.ndarray, truth: np.ndarray, ridge: RidgeScores, features: np.ndarray
) -> np.ndarray:
    """Learn from trusted samples that have no given mark, and so cannot show which marks err.

    They do show where a label is given more or less often than it is true. There, its ones or
    its zeros are doubted by as much as makes up the difference. Samples that were picked for their
    labels, as further examples of a rare one are, would mislead, and are only trained on.
    """
    n_train = len(truth)
    is_added = ~np.isnan(truth) & np.isnan(given[:n_train]).all(axis=1, keepdims=True)
    n_added, scores = is_added.sum(axis=0), ridge.scores[:n_train]
    means = (scores * is_added).sum(axis=0) / np.maximum(n_added, 1)
    deviations = abs(means - scores.mean(axis=0)) * np.sqrt(n_added) / (scores.std(axis=0) + 1e-6)
    has_both = ((truth == 0) & is_added).any(axis=0) & ((truth == 1) & is_added).any(axis=0)
    is_given_both = (given[:n_train] < 0.5).any(axis=0) & (given[:n_train] > 0.5).any(axis=0)
    has_enough = (n_added >= _MIN_ADDED_SAMPLES) & has_both & is_given_both
    if not has_enough.any() or deviations.max() > _MAX_DEVIATION:
        return given
    inputs = CleanerInputs.of_scores(ridge, features, n_train)
    true = _fit_cleaner(inputs, truth, is_added * 1.0)
    # The same model for the given marks, so that its own faults cancel.
    is_known = ~np.isnan(given[:n_train])
    share = min(1.0, is_added.sum() / max(1, is_known.sum()))
    expected = _fit_cleaner(inputs, given[:n_train], is_known * share).clip(1e-6, 1 - 1e-6)
    excess = np.where(is_added, expected[:n_train] - truth, 0).sum(axis=0)
    excess /= np.sqrt(1 + ((expected * (1 - expected))[:n_train] * is_added).sum(axis=0))
    false = (1 - true / expected).clip(0) * (has_enough & (excess > _MIN_EXCESS))
    missing = (1 - (1 - true) / (1 - expected)).clip(0) * (has_enough & (excess < -_MIN_EXCESS))
    return np.asarray(given * (1 - false) + (1 - given) * missing)


def _correct_by_cleaner(
    given: np.ndarray, truth: np.ndarray, ridge: RidgeScores, features: np.ndarray, seed: int
) -> np.ndarray:
    """Correct the marks of each label that has trusted entries with a given mark."""
    n_train = len(truth)
    marks = np.where(np.isnan(given), np.nan, given >= 0.5)[:n_train]
    teaches, covered = np.zeros(truth.shape, dtype=bool), np.zeros(truth.shape)
    scores = _score_logits(ridge)[:n_train]
    for mark in (0, 1):
        is_trusted = (marks == mark) & ~np.isnan(truth)
        if (truth[is_trusted] == mark).sum() > _MIN_CONFIRMED_SHARE * is_trusted.sum():
            teaches |= is_trusted
    is_cleaned = teaches.any(axis=0)
    if not is_cleaned.any():
        return given.copy()
    for mark in (0, 1):
        entries = (marks == mark) & is_cleaned
        covered[entries] = coverage(scores[entries], teaches[entries])
    is_drawn = np.random.default_rng(seed).permutation(n_train) < _MAX_ASSUMED_ROWS
    is_assumed = is_drawn[:, None] & is_cleaned & ~np.isnan(marks) & np.isnan(truth)
    weight = min(1, _N_ASSUMED_RIGHT / max(1, (marks[is_assumed] == 1).sum()))
    sample_weights = np.where(teaches, 1, is_assumed * weight * (1 - covered))
    inputs = CleanerInputs.of_marks(given, ridge, features, n_train)
    cleaned = _fit_cleaner(inputs, np.where(teaches, truth, given[:n_train]), sample_weights)
    return np.where(is_cleaned & ~np.isnan(given), cleaned, given)


def _log_changes(given: np.ndarray, corrected: np.ndarray, truth: np.ndarray) -> None:
    is_open = np.isnan(truth) & ~np.isnan(given)
    ones, zeros = (corrected[is_open & is_mark] for is_mark in (given >= 0.5, given < 0.5))
    if np.array_equal(given[is_open], corrected[is_open]):
        if is_open.any():
            log.info(
                "The trusted labels are learned from as they are. To correct the unchecked labels "
                "too, check some of those and record the ones that were right."
            )
        return
    log.info(
        "Learned from the trusted labels: of the other %s given, about %d are false, and about "
        "%d more are missing.",
        counted(len(ones), "label"),
        round(float((1 - ones).sum())),
        round(float(zeros.sum())),
    )


def coverage(scores: np.ndarray, is_trusted: np.ndarray) -> np.ndarray:
    """Give each of some entries a value from 0 to 1: whether entries like it have been checked.

    The entries have the same given mark. Their chance to be checked is modelled from the rank of
    their score. After a random draw all get nearly 1, and after a review only the suspects do.
    Their marks are at odds with their scores, so a cleaner that knew only them would take every
    mark for wrong.
    """
    n_trusted = int(is_trusted.sum())
    if n_trusted in (0, len(scores)):
        return is_trusted.astype(float)
    ranks = (rankdata(scores) - 0.5) / len(scores)
    features = 1 + np.log(np.column_stack([ranks, 1 - ranks]))
    # Taking every so many of the unchecked ones only shifts the intercept.
    step = 1 + len(scores) // _MAX_UNCHECKED
    is_used = is_trusted | (np.arange(len(scores)) % step == 0)
    start = [0, 0, np.log(n_trusted / (is_used.sum() - n_trusted + 1))]
    weights = fit_logistic(features[is_used, None], is_trusted[is_used, None] * 1.0, start)
    chances = expit(features @ weights[:-1] + weights[-1] - np.log(step))
    typical = np.quantile(chances[is_trusted], _TYPICAL_QUANTILE)
    return np.asarray(np.minimum(chances / typical, 1) / (1 + _N_AT_HALF_COVERAGE / n_trusted))


class CleanerInputs(NamedTuple):
    """What the cleaner knows of each entry.

    offsets: (n, L) logits that the weights are added to.
    shared, own: (n, L, F) features whose weights all labels share, and those with a weight a label.
    per_sample: (n, D) features of the whole sample, with a weight a label.

    All are centred and scaled by the first `n_train` samples, so that the others teach nothing.
    """

    offsets: np.ndarray
    shared: np.ndarray
    own: np.ndarray
    per_sample: np.ndarray

    @classmethod
    def of_marks(
        cls, given: np.ndarray, ridge: RidgeScores, X: np.ndarray, n_train: int
    ) -> "CleanerInputs":
        """Describe entries by their `given` probabilities, their scores and kernel features `X`.

        Each feature of an entry stands twice: for a mark of present, and for one of absent.
        """
        given = np.where(np.isnan(given), ridge.scores.clip(0, 1), given)
        scores = _standardised(_score_logits(ridge), n_train)
        prevalence = logit(ridge.means.clip(_SCORE_CLIP / 5, 1 - _SCORE_CLIP))
        n_others = np.log1p(given.sum(axis=1, keepdims=True) - given)
        terms = 1, scores, prevalence - prevalence.mean(), n_others - n_others[:n_train].mean()
        shared = np.dstack([term * mark for term in terms for mark in (given, 1 - given)])
        own = shared[..., : len(_OWN_PRIORS)] * np.array(_OWN_PRIORS, np.float32)
        marks = _MARKS_PRIOR * _unit_variance(given, n_train)
        per_sample = np.hstack([marks, _sample_features(ridge, X, n_train)])
        return cls(np.zeros_like(given), _SHARED_PRIOR * shared, own, per_sample)

    @classmethod
    def of_scores(cls, ridge: RidgeScores, X: np.ndarray, n_train: int) -> "CleanerInputs":
        """Describe entries without their marks. With no weights the result is the scores."""
        offsets = _score_logits(ridge)
        scores = _standardised(offsets, n_train)
        shared = np.dstack([np.ones_like(scores), scores])
        own = shared * np.array(_OWN_PRIORS[::2], np.float32)
        return cls(offsets, shared, own, _sample_features(ridge, X, n_train))

    def logits(self, weights: np.ndarray) -> np.ndarray:
        n_shared, n_labels = self.shared.shape[2], self.shared.shape[1]
        shared, own, per_sample = np.split(weights, [n_shared, n_shared + self.own[0].size])
        logits = self.offsets + self.shared @ shared
        logits += np.einsum("nlf,lf->nl", self.own, own.reshape(n_labels, -1))
        return np.asarray(logits + self.per_sample @ per_sample.reshape(-1, n_labels))

    def gradient(self, errors: np.ndarray) -> np.ndarray:
        """Turn a loss's (n, L) derivatives by the logits into those by the weights."""
        shared = np.einsum("nl,nlf->f", errors, self.shared)
        own = np.einsum("nl,nlf->lf", errors, self.own)
        return np.concatenate([shared, own.ravel(), (self.per_sample.T @ errors).ravel()])


def _score_logits(ridge: RidgeScores) -> np.ndarray:
    """Turn ridge scores into logits. A rare label's floor is a share of its prevalence."""
    floor = np.clip(ridge.means / 5, 1e-5, _SCORE_CLIP)
    return np.asarray(logit(ridge.scores.clip(floor, 1 - _SCORE_CLIP)))


def _sample_features(ridge: RidgeScores, X: np.ndarray, n_train: int) -> np.ndarray:
    scores = _SCORES_PRIOR * _unit_variance(ridge.scores, n_train)
    return np.hstack([scores, _FEATURES_PRIOR * _unit_variance(X, n_train)])


def _standardised(values: np.ndarray, n_train: int) -> np.ndarray:
    """Centre and scale all entries alike."""
    return _unit_variance(values.reshape(-1, 1), values[:n_train].size).reshape(values.shape)


def _unit_variance(values: np.ndarray, n_train: int) -> np.ndarray:
    """Centre the columns, and scale them together to a total variance of 1."""
    train = values[:n_train]
    return np.asarray((values - train.mean(axis=0)) / (np.sqrt(train.var(axis=0).sum()) + 1e-6))


def _fit_cleaner(inputs: CleanerInputs, Y: np.ndarray, sample_weights: np.ndarray) -> np.ndarray:
    """Fit the cleaner to `Y`, and give every entry's probability of being present.

    `Y` and `sample_weights` have a value an entry, and cover the first samples of `inputs`.
    """
    rows = np.flatnonzero(sample_weights.any(axis=1))
    train = CleanerInputs(*(array[rows].astype(np.float64) for array in inputs))
    targets, entry_weights = np.nan_to_num(Y[rows]), sample_weights[rows]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = train.logits(weights)
        total = (entry_weights * (np.logaddexp(0, logits) - targets * logits)).sum()
        gradient = train.gradient(entry_weights * (expit(logits) - targets))
        return float(total + weights @ weights / 2), gradient + weights

    start = np.zeros_like(train.gradient(targets))
    weights = minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-7}).x
    return np.asarray(expit(inputs.logits(weights.astype(np.float32))))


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
