"""The model of `recipe="paper"`: Fisher vectors, the coded ensemble and the threshold SVMs.

These are stages 1 to 3, and sections 3.1 to 3.3 of the paper.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import expit

from raymiml.core.executor import Executor, SerialExecutor, batch_slices
from raymiml.core.progress import stage
from raymiml.data.passes import sample_instances
from raymiml.imimlc import coding, svm
from raymiml.imimlc.codebook import N_SAMPLED_INSTANCES, Codebook, choose_support_bags, fit_codebook
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.fisher import DiagonalGMM, fisher_vectors, fit_mixture
from raymiml.imimlc.ragged import Bags
from raymiml.imimlc.svm import KernelSVMs, NystroemKernel, SVMProblem, rbf_kernel

# The calibration slope without validation data: a score on the SVM's margin reads as 0.88.
DEFAULT_SLOPE = 2.0


@dataclass(frozen=True)
class CodedEnsemble:
    """Stage 2: a base SVM for each of the k*d columns of the code matrix."""

    subtasks: np.ndarray
    svms: KernelSVMs

    @cached_property
    def code(self) -> sparse.csr_array:
        """The code matrix Z. Every label is in some subtask, so the highest gives their number."""
        return coding.code_matrix(self.subtasks, int(self.subtasks.max()) + 1)

    def soft_labels(self, vectors: np.ndarray) -> np.ndarray:
        """Classify Fisher vectors, and decode them to (n, L) soft labels by equations 2 and 3."""
        return coding.soft_labels(self.svms.margins(vectors), self.code)


@dataclass(frozen=True)
class PaperModel:
    """A fitted `recipe="paper"`, with one field for each of the three stages."""

    mixture: DiagonalGMM
    ensemble: CodedEnsemble
    threshold_svms: KernelSVMs

    @property
    def subtasks(self) -> np.ndarray:
        return self.ensemble.subtasks

    def scores(self, bags: Bags) -> np.ndarray:
        """Compute the threshold SVMs' (n, L) decision values, as in section 3.4."""
        batches = (bags[rows] for rows in batch_slices(len(bags), 1024))
        return np.vstack([self.score_vectors(fisher_vectors(self.mixture, b), b) for b in batches])

    def score_vectors(self, vectors: np.ndarray, bags: Bags) -> np.ndarray:
        """Compute `scores` from the bags' Fisher vectors. A bag without instances scores -1."""
        scores = self.threshold_svms.margins(self.ensemble.soft_labels(vectors))
        scores[[len(bag) == 0 for bag in bags]] = -1
        return scores

    def explain(self, bags: Bags) -> list[np.ndarray]:
        """Compute, per bag, the (n_i, L) probability that each instance has each label.

        The paper has no model of instances, so each is scored as a bag of one.
        """
        singletons = [instance[None] for bag in bags for instance in bag]
        scores = self.scores(singletons or bags[:1])[: len(singletons)]
        return np.split(expit(DEFAULT_SLOPE * scores), np.cumsum([len(bag) for bag in bags])[:-1])

    instance_shares = explain


@dataclass(frozen=True)
class FisherEmbedding:
    """Stage 1's mixture and Fisher vectors, which k, d and the costs do not change.

    support: the Fisher vectors of the bags that stand in for the training bags in the model.
    """

    mixture: DiagonalGMM
    vectors: np.ndarray
    validation_vectors: np.ndarray
    support: np.ndarray

    def kernel(self, gamma: float) -> NystroemKernel:
        """Compute the training bags' RBF kernel, as far as the stand-ins can express it."""
        with stage("Kernels"):
            exact = (rbf_kernel(own, self.support, gamma) for own in (self.vectors, self.support))
            return NystroemKernel.of(*exact)


def embed_bags(
    bags: Bags, Y: np.ndarray, validation: Bags, n_components: int, seed: int
) -> FisherEmbedding:
    """Fit the mixture, and compute both sets' Fisher vectors (equation 1)."""
    sample = sample_instances(bags, N_SAMPLED_INSTANCES, seed, SerialExecutor())
    with stage("Fisher vectors", n_components=n_components):
        mixture, rng = fit_mixture(bags, n_components, seed), np.random.default_rng([seed, 3])
        codebook = fit_codebook(sample, mixture.standardize, rng)
        support = embed_stand_ins(mixture, codebook, choose_support_bags(bags, Y, rng), rng)
        vectors = fisher_vectors(mixture, bags), fisher_vectors(mixture, validation)
        return FisherEmbedding(mixture, *vectors, support)


def embed_stand_ins(
    mixture: DiagonalGMM, codebook: Codebook, bags: Bags, rng: np.random.Generator
) -> np.ndarray:
    """Compute the Fisher vector of a stand-in for each bag."""
    return np.vstack([fisher_vectors(mixture, batch) for batch in codebook.stand_ins(bags, rng)])


def fit_paper(
    embedding: FisherEmbedding,
    kernel: NystroemKernel,
    Y: np.ndarray,
    config: IMIMLCConfig,
    executor: Executor,
    solved: dict[bytes, svm.SVMSolution] | None = None,
) -> PaperModel:
    """Fit the coded ensemble on the embedded bags, and the threshold SVMs on its soft labels.

    solved: base SVMs that need not be fitted again, as `svm.fit_svms` takes them.
    """
    gamma, cost, subtasks = config.kernel_gamma, config.base_cost, config.subtasks
    with stage("Base SVMs", total=subtasks.size) as progress:
        problem = SVMProblem(kernel.matrix, coding.column_targets(Y, subtasks), cost)
        duals = svm.fit_svms(problem, executor, progress, solved)
        svms = KernelSVMs(embedding.support, gamma, kernel.over_support(duals))
        ensemble = CodedEnsemble(subtasks, svms)
        margins = (duals.margins(kernel.matrix[rows]) for rows in batch_slices(len(Y), 1024))
        soft_labels = np.concatenate([coding.soft_labels(m, ensemble.code) for m in margins])
    threshold_svms = fit_threshold_svms(soft_labels, Y, config.threshold_cost, executor)
    return PaperModel(embedding.mixture, ensemble, threshold_svms)


def fit_threshold_svms(X: np.ndarray, Y: np.ndarray, cost: float, executor: Executor) -> KernelSVMs:
    """Fit an SVM per label on all soft labels `X`, in place of a fixed threshold: equation 4.

    `cost` is the paper's lambda, and phi is the feature map of an RBF kernel. `svm.solve_dual`
    solves the problem as equations 5 and 6, and the margins are those of equation 7. The SVM's
    intercept stands for the garbled equation 8.
    """
    with stage("Threshold SVMs", total=Y.shape[1]) as progress:
        gamma = svm.scale_gamma(X)
        problem = SVMProblem(rbf_kernel(X, X, gamma), svm.signed_targets(Y), cost)
        return KernelSVMs.of(X, gamma, svm.fit_svms(problem, executor, progress))
