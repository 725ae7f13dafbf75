"""Run a recipe's steps on the exact or on the large-data path, and keep their results.

The exact path takes what a sweep has done once for all its trials. The large-data path stores each
finished step, so that a killed run goes on after the last. The steps themselves know of neither.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast, get_type_hints

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.executor import Executor
from raymiml.data.dataset import LabeledData, as_bags, is_nonempty
from raymiml.data.passes import load_if_stored, map_to_rows
from raymiml.data.targets import Targets
from raymiml.imimlc import auto, coding, low_rank, paper, sampling
from raymiml.imimlc.auto import BagKernels, fit_kernels
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.features.featurizer import BagFeatures, featurize
from raymiml.imimlc.features.instance_selection import fit_selectors
from raymiml.imimlc.svm import NystroemKernel, SVMSolution
from raymiml.storage.location import Location
from raymiml.storage.model_file import from_arrays, read_model, to_arrays, write_model

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Solutions = dict[bytes, SVMSolution]
# `recipe="paper"` with the mixture size that was asked for, and its validation scores.
PaperFit = tuple[int, paper.PaperModel, np.ndarray]


class StackingSet(NamedTuple):
    """The bags that stage 3 of `recipe="auto"` learns from, with their out-of-fold meta-features.

    landmarks: the rows on which the large-data path builds the threshold SVMs' Nystroem features.
    """

    data: LabeledData
    folds: np.ndarray
    is_validation: np.ndarray
    meta_features: np.ndarray
    landmarks: np.ndarray | None = None


@dataclass
class Precomputed:
    """The work that trials share if they differ only in k, d, gamma and the costs.

    Mixture sizes and gammas are the keys. `solved` has each mixture size's base SVMs, for the gamma
    and the cost of the latest trial: a larger d only adds to them.
    """

    embeddings: dict[int, paper.FisherEmbedding] = field(default_factory=dict)
    fisher_kernels: dict[tuple[int, float], NystroemKernel] = field(default_factory=dict)
    solved: dict[int, tuple[tuple[float, float], Solutions]] = field(default_factory=dict)
    features: BagFeatures | None = None
    bag_kernels: dict[float, BagKernels] = field(default_factory=dict)

    def solved_svms(self, size: int, gamma: float, cost: float) -> Solutions | None:
        if size not in self.embeddings:
            return None
        if size not in self.solved or self.solved[size][0] != (gamma, cost):
            self.solved[size] = (gamma, cost), {}
        return self.solved[size][1]


@dataclass(frozen=True)
class ExactPath:
    """Fits on whole kernel matrices. `shared` must be of the same data and seed."""

    config: IMIMLCConfig
    executor: Executor
    shared: Precomputed = field(default_factory=Precomputed)

    def precompute_paper(self, data: LabeledData, validation: LabeledData, kernels: bool) -> None:
        """Add each mixture size's Fisher vectors to `shared`, with their kernel if asked."""
        bags, held_out = (load_if_stored(as_bags(part)) for part in (data, validation))
        for size in self.config.mixture_sizes:
            embedding = paper.embed_bags(bags, data.Y, held_out, size, self.config.seed)
            self.shared.embeddings[size], gamma = embedding, self.config.kernel_gamma
            if kernels:
                self.shared.fisher_kernels[size, gamma] = embedding.kernel(gamma)

    def precompute_auto(self, data: LabeledData, kernels: bool) -> None:
        """Add the bags' features to `shared`, with their kernels if asked."""
        features = self._features(*sampling.assign_folds(data, self.config.seed))
        self.shared.features, gamma = features, self.config.kernel_gamma
        if kernels:
            self.shared.bag_kernels[gamma] = fit_kernels(features, gamma)

    def fit_paper(self, data: LabeledData, validation: LabeledData | None) -> Iterator[PaperFit]:
        """Fit the paper's three stages with each mixture size in turn."""
        bags = load_if_stored(as_bags(data))
        held_out = load_if_stored(as_bags(validation)) if validation else []
        config, shared, marks = self.config, self.shared, Targets.of(data).sure_marks

        def fit(size: int) -> PaperFit:
            embedding, gamma = shared.embeddings.get(size), config.kernel_gamma
            embedding = embedding or paper.embed_bags(bags, data.Y, held_out, size, config.seed)
            kernel = shared.fisher_kernels.get((size, gamma)) or embedding.kernel(gamma)
            solved = shared.solved_svms(size, gamma, config.base_cost)
            model = paper.fit_paper(embedding, kernel, marks, config, self.executor, solved)
            return size, model, model.score_vectors(embedding.validation_vectors, held_out)

        return map(fit, config.mixture_sizes)

    def fit_base_learners(
        self, data: LabeledData, is_validation: np.ndarray
    ) -> tuple[auto.BaseLearners, StackingSet]:
        """Fit stages 1 and 2 of `recipe="auto"`. Stage 3 learns from all bags with instances."""
        config, gamma = self.config, self.config.kernel_gamma
        train, folds = sampling.assign_folds(data, config.seed, is_validation)
        features = self.shared.features or self._features(train, folds)
        kernels = self.shared.bag_kernels.get(gamma) or fit_kernels(features, gamma)
        learners, meta_features = auto.fit_base_learners(
            features, kernels, Targets.of(train).sure_marks, folds, config, self.executor
        )
        return learners, StackingSet(train, folds, is_validation[is_nonempty(data)], meta_features)

    def _features(self, train: LabeledData, folds: np.ndarray) -> BagFeatures:
        marks = Targets.of(train).sure_marks
        return featurize(as_bags(train), marks, folds, self.config, self.executor)


@dataclass(frozen=True)
class Checkpoints:
    """A file per step in `folder`, if there is one. `key` tells this fit's from another's."""

    folder: Location | None = None
    key: str = ""

    def run(self, name: str, step: Callable[..., Result], *arguments: Any) -> Result:
        """Give a step's stored result. If it is missing or damaged, run the step and store that.

        A new result goes through its arrays too. It then lies in memory as a stored one does, and
        products with it round alike.
        """
        file = self.folder and self.folder / f"stage-{name.replace(' ', '-')}.safetensors"
        header: dict[str, Any] = {}
        with suppress(FileNotFoundError, InputError):
            header, arrays = read_model(file) if file else ({}, {})
        if header.get("key") == self.key:
            log.info("Going on after the %s, which had finished.", name)
        else:
            arrays = to_arrays(step(*arguments), "result")
            if file:
                write_model(file, {"key": self.key}, arrays)
        return cast(Result, from_arrays(get_type_hints(step)["return"], arrays, "result"))


@dataclass(frozen=True)
class LowRankPath:
    """Fits in passes over the bags, with `config.rank` landmarks. See `low_rank`."""

    config: IMIMLCConfig
    executor: Executor
    checkpoints: Checkpoints = field(default_factory=Checkpoints)

    def fit_paper(self, data: LabeledData, validation: LabeledData | None) -> Iterator[PaperFit]:
        """Fit the paper's three stages with each mixture size in turn."""
        config, executor, run = self.config, self.executor, self.checkpoints.run
        bags, Y = as_bags(data), Targets.of(data).sure_marks

        def fit(size: int) -> PaperFit:
            rng, name = np.random.default_rng([config.seed, 1]), f"mixture of {size}"
            rows = sampling.shuffle_rare_first(Y, rng)[: config.rank]
            folds = np.where(low_rank.draw_kept(Y, rng), 0, -1)
            fisher_map = run(name, low_rank.fit_fisher_map, bags, rows, size, config, executor)
            step = f"kernel features of the {name}"
            sums = run(step, low_rank.sum_over_bags, fisher_map, bags, Y, folds, executor)
            model = low_rank.fit_paper(fisher_map, sums, Y[folds == 0], config, rng, executor)
            return size, model, score_bags(model, validation, executor) if validation else Y[:0]

        return map(fit, config.mixture_sizes)

    def fit_base_learners(
        self, data: LabeledData, is_validation: np.ndarray
    ) -> tuple[auto.BaseLearners, StackingSet]:
        """Fit stages 1 and 2 of `recipe="auto"`. Of many bags, stage 3 learns from one fold."""
        config, executor, run = self.config, self.executor, self.checkpoints.run
        n_held_out = sampling.n_held_out(int(is_nonempty(data).sum()))
        train, folds = sampling.assign_folds(data, config.seed, is_validation, n_held_out)
        if not (is_kept := folds >= 0).any():
            # A lone bag makes no fold.
            return ExactPath(config, executor).fit_base_learners(data, is_validation)
        bags, Y, fit_map = as_bags(train), Targets.of(train).sure_marks, low_rank.fit_kernel_map
        selectors = run("selection", fit_selectors, bags, Y, folds, config.seed, executor)
        kernel_map = run("instance models", fit_map, bags, Y, folds, selectors, config, executor)
        sums = run("kernel features", low_rank.sum_over_bags, kernel_map, bags, Y, folds, executor)
        Y, folds = Y[is_kept], folds[is_kept]
        weights = run("base SVMs", kernel_map.fit_svms, sums, Y, folds, config.base_cost, executor)
        decoder = coding.Decoder.of(config.subtasks, Y.shape[1])
        meta_features = low_rank.meta_features(sums, weights, folds, decoder, executor)

        if n_held_out:
            train, folds = sampling.assign_folds(train[is_kept], config.seed)
        order = sampling.shuffle_rare_first(train.Y, np.random.default_rng(config.seed))
        is_validation = is_validation[is_nonempty(data)][is_kept]
        landmarks = order[: 1 + cast(int, config.rank) // 4]
        stacked = StackingSet(train, folds, is_validation, meta_features, landmarks)
        return kernel_map.with_svms(weights), stacked


FitPath = ExactPath | LowRankPath


def score_bags(model: paper.PaperModel, data: LabeledData, executor: Executor) -> np.ndarray:
    """Score bags in a pass, wherever they are."""
    return map_to_rows("Predicting", paper.PaperModel.scores, model, as_bags(data), executor)
