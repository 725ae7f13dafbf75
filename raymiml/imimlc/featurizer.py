"""The part of `recipe="auto"` that k, d, the kernel's width and the costs do not change."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from threadpoolctl import threadpool_limits

from raymiml.core.executor import Executor, single_threaded
from raymiml.core.progress import stage
from raymiml.imimlc import instance_model, kernels, nystroem
from raymiml.imimlc.fisher import Mixture, fit_mixture
from raymiml.imimlc.nystroem import Lens
from raymiml.imimlc.ragged import RaggedBags
from raymiml.imimlc.scalers import VIEWS
from raymiml.storage.model_file import Arrays, add_prefix, numbered_sections, strip_prefix

_N_LANDMARKS = 600
# For the best view and the second best: the kernel's width, and the instance model's L2 penalty.
_LENSES = ((3, 0.08), (2, 0.04))
_SAMPLE_INSTANCES = 4000
_AUDITION_BAGS = 2000
# The instance models' cost grows with the labels, and the rarest teach them least.
MAX_MODELLED = 200
_NOT_MODELLED = -6.0


@dataclass(frozen=True)
class BagFeaturizer:
    """Describes bags. `heads`: per lens, (M + 1, K) weights and a bias of the instance model.
    `modelled`: (L,) true for its K labels."""

    lenses: list[Lens]
    heads: list[np.ndarray]
    mixture: Mixture
    modelled: np.ndarray

    def instance_shares(self, bags: RaggedBags) -> list[RaggedBags]:
        return [self._shares(n, self._likeness(n, bags)) for n in range(len(self.lenses))]

    def observe(self, bags: RaggedBags) -> tuple[list[np.ndarray], np.ndarray]:
        """The bags' descriptions, and the instance models' (n, L, lenses) bag logits."""
        described = [kernels.through_mixture(self.mixture, self.lenses[0], bags)]
        logits = np.full((len(bags.sizes), len(self.modelled), len(self.lenses)), _NOT_MODELLED)
        for number, lens in enumerate(self.lenses):
            likeness = self._likeness(number, bags)
            described += kernels.through_lens(lens, likeness)
            logits[:, self.modelled, number] = instance_model.bag_logits(
                self._shares(number, likeness)
            )
        return described, logits

    def _likeness(self, number: int, bags: RaggedBags) -> RaggedBags:
        return bags.holding(self.lenses[number].likeness(bags.values))

    def _shares(self, number: int, likeness: RaggedBags) -> RaggedBags:
        head = self.heads[number]
        return likeness.holding(instance_model.shares(likeness.values @ head[:-1] + head[-1]))

    def to_arrays(self) -> Arrays:
        arrays = {"modelled": self.modelled, **add_prefix("mixture", self.mixture.to_arrays())}
        for number, (lens, head) in enumerate(zip(self.lenses, self.heads, strict=True)):
            arrays |= add_prefix(f"lens.{number}", lens.to_arrays() | {"head": head})
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "BagFeaturizer":
        parts = numbered_sections(strip_prefix("lens", arrays))
        rest = Mixture.from_arrays(strip_prefix("mixture", arrays)), arrays["modelled"]
        return cls([Lens.from_arrays(p) for p in parts], [p["head"] for p in parts], *rest)


@dataclass(frozen=True)
class BagFeatures:
    """`described`: the training bags. `logits`: the instance models' for them, out of fold."""

    observer: BagFeaturizer
    described: list[np.ndarray]
    logits: np.ndarray


def _fit_pair(
    problems: list[instance_model.InstanceProblem], lens_and_fold: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    number, fold = lens_and_fold
    return instance_model.fit_instances(problems[number], fold)


def fit_bag_features(
    bags: RaggedBags,
    Y: np.ndarray,
    folds: np.ndarray,
    n_components: int,
    seed: int,
    executor: Executor,
    views: Sequence[str] = VIEWS,
    by_fold: bool = True,
) -> BagFeatures:
    """Without `by_fold`, the instance models are fitted once, and give no logits."""
    rng = np.random.default_rng(seed)
    samples = [bags.values[rng.permutation(len(bags.values))[:_SAMPLE_INSTANCES]] for _ in _LENSES]
    with stage("Scaling", total=len(views)) as progress:
        some = rng.permutation(len(Y)) < _AUDITION_BAGS
        trial = nystroem.Audition(samples[0], bags[some], Y[some], folds[some])
        tried = progress.track(executor.map(single_threaded, (nystroem.audition, trial), views))
        ranked = sorted(zip(tried, views, strict=True), key=lambda pair: pair[0][0])
        best = [(view, name) for (_, view), name in ranked if view] * 2
        progress.details["views"] = " and ".join(name for _, name in best[:2])
        with threadpool_limits(1):
            chosen = [
                nystroem.fit_lens(view, sample, _N_LANDMARKS, width)
                for (view, _), sample, (width, _) in zip(best, samples, _LENSES, strict=False)
            ]

    with stage("Fisher vectors"), threadpool_limits(1):
        mixture = fit_mixture([chosen[0].view(samples[0])], n_components, seed)
        described = [kernels.through_mixture(mixture, chosen[0], bags)]

    modelled = np.argsort(np.argsort(-(Y == 1).sum(axis=0), kind="stable")) < MAX_MODELLED
    all_folds = [*np.unique(folds[(folds >= 0) & by_fold]).tolist(), len(Y)]
    pairs = list(product(range(len(chosen)), all_folds))
    problems, backs, heads, logits = [], [], [], np.full((*Y.shape, len(chosen)), _NOT_MODELLED)
    with stage("Instance models", total=len(pairs)) as progress:
        for lens, (_, penalty) in zip(chosen, _LENSES, strict=True):
            likeness = bags.holding(lens.likeness(bags.values))
            described += kernels.through_lens(lens, likeness)
            features, penalties, back = instance_model.conditioned(
                likeness.values @ lens.basis, penalty
            )
            del likeness
            seen = bags.holding(features)
            problems.append(instance_model.InstanceProblem(seen, penalties, Y[:, modelled], folds))
            backs.append(back)
        fits = progress.track(executor.map(single_threaded, (_fit_pair, problems), pairs))
        for (number, fold), (weights, held_logits) in zip(pairs, fits, strict=True):
            logits[..., number][np.ix_(folds == fold, modelled)] = held_logits
            if fold == all_folds[-1]:
                plain = backs[number] @ weights
                heads.append(np.vstack([chosen[number].basis @ plain[:-1], plain[-1]]))
    return BagFeatures(BagFeaturizer(chosen, heads, mixture, modelled), described, logits)
