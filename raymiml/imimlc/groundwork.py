"""The part of `recipe="auto"` that k, d, the kernel's width and the costs do not change."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from raymiml.imimlc import instances, kernels, lenses
from raymiml.imimlc.fisher import Mixture, fisher_vectors, fit_mixture
from raymiml.imimlc.lenses import Lens
from raymiml.imimlc.stacked import Stacked
from raymiml.imimlc.views import VIEWS
from raymiml.mapping import TaskMap
from raymiml.progress import stage
from raymiml.storage.model_file import Arrays, nested, numbered, section

_N_LANDMARKS = 600
# For the best view and the second best: the kernel's width, and the instance model's L2 penalty.
_LENSES = ((3, 0.08), (2, 0.04))
_SAMPLE_INSTANCES = 4000
_AUDITION_BAGS = 2000


@dataclass(frozen=True)
class Observer:
    """Describes bags. `heads`: per lens, (M + 1, L) weights and a bias of the instance model."""

    lenses: list[Lens]
    heads: list[np.ndarray]
    mixtures: list[Mixture]

    def instance_shares(self, bags: Stacked) -> list[Stacked]:
        return [self._shares(n, self._likeness(n, bags)) for n in range(len(self.lenses))]

    def observe(self, bags: Stacked) -> tuple[list[np.ndarray], np.ndarray]:
        """The bags' descriptions, and the instance models' (n, L, lenses) bag logits."""
        described, logits = kernels.through_mixtures(self.mixtures, self.lenses[0], bags), []
        for number, lens in enumerate(self.lenses):
            likeness = self._likeness(number, bags)
            described += kernels.through_lens(lens, likeness)
            logits.append(instances.bag_logits(self._shares(number, likeness)))
        return described, np.stack(logits, axis=2)

    def _likeness(self, number: int, bags: Stacked) -> Stacked:
        return bags.holding(self.lenses[number].likeness(bags.values))

    def _shares(self, number: int, likeness: Stacked) -> Stacked:
        head = self.heads[number]
        return likeness.holding(instances.shares(likeness.values @ head[:-1] + head[-1]))

    def to_arrays(self) -> Arrays:
        arrays: Arrays = {}
        for number, (lens, head) in enumerate(zip(self.lenses, self.heads, strict=True)):
            arrays |= nested(f"lens.{number}", lens.to_arrays() | {"head": head})
        for number, mixture in enumerate(self.mixtures):
            arrays |= nested(f"mixture.{number}", asdict(mixture))
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Observer":
        parts = numbered(section("lens", arrays))
        mixtures = [Mixture(**part) for part in numbered(section("mixture", arrays))]
        return cls([Lens.from_arrays(p) for p in parts], [p["head"] for p in parts], mixtures)


@dataclass(frozen=True)
class Groundwork:
    """`described`: the training bags. `logits`: the instance models' for them, out of fold."""

    observer: Observer
    described: list[np.ndarray]
    logits: np.ndarray


def lay_groundwork(
    bags: Stacked,
    Y: np.ndarray,
    folds: np.ndarray,
    sizes: Sequence[int],
    seed: int,
    task_map: TaskMap,
    views: Sequence[str] = VIEWS,
) -> Groundwork:
    rng = np.random.default_rng(seed)
    samples = [bags.values[rng.permutation(len(bags.values))[:_SAMPLE_INSTANCES]] for _ in _LENSES]
    with stage("Scaling", total=len(views)) as progress:
        some = rng.permutation(len(Y)) < _AUDITION_BAGS
        trial = lenses.Audition(samples[0], bags[some], Y[some], folds[some])
        tried = progress.counted(task_map(_steadily, (lenses.audition, trial), views))
        ranked = sorted(zip(tried, views, strict=True), key=lambda pair: pair[0][0])
        best = [(view, name) for (_, view), name in ranked if view] * 2
        progress.facts["views"] = " and ".join(name for _, name in best[:2])
        with threadpool_limits(1):
            chosen = [
                lenses.fit_lens(view, sample, _N_LANDMARKS, width)
                for (view, _), sample, (width, _) in zip(best, samples, _LENSES, strict=False)
            ]

    with stage("Fisher vectors", total=len(sizes)) as progress:
        view = chosen[0].view
        shared = (view(samples[0]), bags.holding(view(bags.values)), seed)
        embedded = list(progress.counted(task_map(_steadily, (_embed, shared), sizes)))
    described = [vectors for _, vectors in embedded]

    heads, logits = [], np.zeros((*Y.shape, len(chosen)))
    all_folds = [*np.unique(folds[folds >= 0]).tolist(), len(Y)]
    with stage("Instance models", total=len(chosen) * len(all_folds)) as progress:
        for number, (lens, (_, penalty)) in enumerate(zip(chosen, _LENSES, strict=True)):
            likeness = bags.holding(lens.likeness(bags.values))
            described += kernels.through_lens(lens, likeness)
            features, penalties, back = instances.conditioned(likeness.values @ lens.basis, penalty)
            problem = instances.InstanceProblem(bags.holding(features), penalties, Y, folds)
            fits = task_map(_steadily, (instances.fit_instances, problem), all_folds)
            for fold, (weights, held_logits) in zip(all_folds, progress.counted(fits), strict=True):
                logits[folds == fold, :, number] = held_logits
                plain = back @ weights
            heads.append(np.vstack([lens.basis @ plain[:-1], plain[-1]]))
    return Groundwork(Observer(chosen, heads, [m for m, _ in embedded]), described, logits)


def _steadily(shared: tuple[Any, Any], item: Any) -> Any:
    """On one thread, since iterative fits would magnify the rounding that more threads change."""
    with threadpool_limits(1):
        return shared[0](shared[1], item)


def _embed(shared: tuple[np.ndarray, Stacked, int], size: int) -> tuple[Mixture, np.ndarray]:
    sample, bags, seed = shared
    mixture = fit_mixture([sample], size, seed)
    return mixture, kernels.compact(fisher_vectors(mixture, bags.bags()))
