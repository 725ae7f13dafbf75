"""`recipe="auto"`: the paper's three stages, each with more to work with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from raymiml.core.executor import Executor, batch_slices
from raymiml.core.progress import stage
from raymiml.imimlc import coding, kernels
from raymiml.imimlc.featurizer import BagFeatures, BagFeaturizer
from raymiml.imimlc.fisher import Mixture
from raymiml.imimlc.kernels import Blend
from raymiml.imimlc.ragged import RaggedBags, spans
from raymiml.imimlc.stacking import (
    MetaClassifier,
    ThresholdSVMs,
    fit_meta_classifier,
    fit_threshold_svms,
)
from raymiml.imimlc.svm import Duals, SVMProblem, fit_svms, signed_targets
from raymiml.storage.model_file import Arrays, add_prefix, numbered_sections, strip_prefix

EVIDENCE = ("own", "agreement", "one_vs_rest", "best_match", "instances_1", "instances_2", "chance")
# The logit of each label for a bag without instances.
NOTHING_THERE = -30.0


@dataclass(frozen=True)
class BaseLearners:
    """Stages 1 and 2. `coded` holds the k*d columns and then a one-vs-rest column per label on the
    first kernel, and `matched` a one-vs-rest column per label on the second."""

    observer: BagFeaturizer
    support: list[np.ndarray]
    blend: Blend
    subtasks: np.ndarray
    coded: Duals
    matched: Duals

    @cached_property
    def _support64(self) -> list[np.ndarray]:
        return [vectors.astype(np.float64) for vectors in self.support]

    def evidence(self, bags: RaggedBags) -> np.ndarray:
        described, logits = self.observer.observe(bags)
        first, second = self.blend.kernels(kernels.pairwise(described, self._support64))
        return self.weighed(self.coded.margins(first), self.matched.margins(second), logits)

    def weighed(self, coded: np.ndarray, matched: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """(n, L, F) in the order of `EVIDENCE`, from margins. Agreement is the paper's soft label;
        `own` is the mean margin of the columns in which the label is +1."""
        code = coding.code_matrix(self.subtasks, logits.shape[1])
        columns, one_vs_rest = np.split(coded, [code.shape[1]], axis=1)
        own = ((code > 0) @ columns.T).T / (code > 0).sum(axis=1)
        agreement, chance = coding.soft_labels(columns, code), expit(logits).mean(axis=2)
        return np.dstack([own, agreement, one_vs_rest, matched, np.minimum(logits, 20), chance])


def fit_base_learners(
    groundwork: BagFeatures,
    blended: tuple[Blend, np.ndarray],
    Y: np.ndarray,
    folds: np.ndarray,
    subtasks: np.ndarray,
    cost: float,
    executor: Executor,
) -> tuple[BaseLearners, np.ndarray]:
    """The witnesses, and their evidence on the training bags from SVMs that did not see them."""
    blend, (first, second) = blended
    one_vs_rest = signed_targets(Y)
    coded = np.vstack([coding.column_targets(Y, subtasks), one_vs_rest])
    held = [folds == fold for fold in np.unique(folds[folds >= 0])]
    n_fits = (len(held) + 1) * (len(coded) + len(one_vs_rest))

    with stage("Base SVMs", total=n_fits) as progress:

        def fit(kernel: np.ndarray, targets: np.ndarray) -> tuple[Duals, np.ndarray]:
            by_fold = np.vstack([targets, *(targets * ~rows for rows in held)])
            duals = fit_svms(SVMProblem(kernel, by_fold, cost), executor, progress)
            whole, *rest = (
                duals.of_columns(block) for block in batch_slices(len(by_fold), len(targets))
            )
            margins = np.zeros((len(Y), len(targets))) if rest else whole.margins(kernel)
            for rows, part in zip(held, rest, strict=True):
                margins[rows] = part.margins(kernel[rows])
            return whole, margins

        fits = fit(first, coded), fit(second, one_vs_rest)
    duals, margins = [fit[0] for fit in fits], [fit[1] for fit in fits]
    witnesses = BaseLearners(groundwork.observer, groundwork.described, blend, subtasks, *duals)
    return witnesses, witnesses.weighed(margins[0], margins[1], groundwork.logits)


@dataclass(frozen=True)
class AutoModel:
    witnesses: BaseLearners
    pooled: MetaClassifier
    corrector: ThresholdSVMs

    @property
    def mixture(self) -> Mixture:
        return self.witnesses.observer.mixture

    @property
    def subtasks(self) -> np.ndarray:
        return self.witnesses.subtasks

    def scores(self, bags: Sequence[np.ndarray]) -> np.ndarray:
        """(n, C) calibrated logits."""
        scores = np.full((len(bags), len(self.pooled.prior)), NOTHING_THERE)
        for rows, stacked in _filled_blocks(bags):
            scores[rows] = self.corrector(*self.pooled(self.witnesses.evidence(stacked)))
        return scores

    def explain(self, bags: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Per bag, the (n_i, C) probability that each instance shows each label. For a label that
        the instance models lack, an instance is scored as a bag of one."""
        observer = self.witnesses.observer
        explained = [np.empty((0, len(self.pooled.prior)))] * len(bags)
        for rows, stacked in _filled_blocks(bags):
            shares = np.empty((len(stacked.values), len(observer.modelled)))
            if not observer.modelled.all():
                shares = expit(self.scores(list(stacked.values[:, None])))
            both = [part.values for part in observer.instance_shares(stacked)]
            shares[:, observer.modelled] = np.mean(both, axis=0)
            for row, own in zip(rows, stacked.holding(shares).bags(), strict=True):
                explained[row] = own
        return explained

    def to_arrays(self) -> Arrays:
        witnesses = self.witnesses
        return {
            **witnesses.observer.to_arrays(),
            **{f"support.{n}.vectors": vectors for n, vectors in enumerate(witnesses.support)},
            **add_prefix("blend", witnesses.blend.to_arrays()),
            "subtasks": witnesses.subtasks,
            **add_prefix("coded", witnesses.coded.to_arrays()),
            **add_prefix("matched", witnesses.matched.to_arrays()),
            **add_prefix("pooled", self.pooled.to_arrays()),
            **add_prefix("threshold", self.corrector.to_arrays()),
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "AutoModel":
        support = [part["vectors"] for part in numbered_sections(strip_prefix("support", arrays))]
        duals = (
            Duals.from_arrays(strip_prefix(n, arrays), len(support[0]))
            for n in ("coded", "matched")
        )
        blend = Blend.from_arrays(strip_prefix("blend", arrays))
        return cls(
            BaseLearners(
                BagFeaturizer.from_arrays(arrays), support, blend, arrays["subtasks"], *duals
            ),
            MetaClassifier.from_arrays(strip_prefix("pooled", arrays)),
            ThresholdSVMs.from_arrays(strip_prefix("threshold", arrays)),
        )


def fit_last_stage(
    witnesses: BaseLearners,
    evidence: np.ndarray,
    Y: np.ndarray,
    folds: np.ndarray,
    cost: float,
    executor: Executor,
    landmarks: np.ndarray | None = None,
) -> tuple[AutoModel, np.ndarray]:
    """The model, and its out-of-fold logits for the training bags."""
    pooled = fit_meta_classifier(evidence, Y)
    corrector, logits = fit_threshold_svms(*pooled(evidence), Y, folds, cost, executor, landmarks)
    return AutoModel(witnesses, pooled, corrector), logits


def _filled_blocks(bags: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, RaggedBags]]:
    filled = np.flatnonzero([len(bag) for bag in bags])
    for block in spans([bag for bag in bags if len(bag)]):
        yield filled[block], RaggedBags.of([bags[row] for row in filled[block]])
