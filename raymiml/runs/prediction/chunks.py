"""Work through the samples of a file a chunk at a time, and go past those that cannot be read."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, MissingExtraError, counted
from raymiml.core.progress import Stage, run_within, stage
from raymiml.data.align import align_features
from raymiml.data.dataset import LabeledData, is_on_storage, kind_of
from raymiml.data.passes import batch_rows
from raymiml.data.readers.dispatch import drop_unused_rows
from raymiml.estimators.context import FitContext, check_own_gpu
from raymiml.estimators.fitted import FittedModel

Samples = LabeledData | Iterator[LabeledData]
Work = Callable[[FittedModel, LabeledData, FitContext], Any]


class Outcome(NamedTuple):
    """What has become of a chunk.

    result: that of the work on its readable samples, or None if it had none.
    problems: for each sample, why it could not be read, or an empty text.
    amount: how much the chunk counts as progress.
    """

    key: Any
    ids: list[str]
    result: Any
    problems: list[str]
    amount: int


class _Chunk(NamedTuple):
    key: Any
    samples: LabeledData
    amount: int


def map_chunks(
    work: Work,
    model: FittedModel,
    data: Samples,
    on_ray: bool,
    key_if_due: Callable[[LabeledData], Any] = len,
) -> Generator[Outcome, None, None]:
    """Do the work on each chunk, here or on Ray.

    key_if_due: gives the key of a chunk's outcome, or None if the chunk is to be left out.
    """
    resources, total, unit = Resources(None), None, ""
    if isinstance(data, LabeledData):
        if on_ray:
            resources = _checked_resources(model, data)
        elif kind_of(data).is_file:
            check_own_gpu()
        amounts = kind_of(data).amounts(data.X)
        total, unit = int(amounts.sum()), kind_of(data).unit
        sized = ((data[rows], int(amounts[rows].sum())) for rows in _chunk_rows(data, amounts))
    else:
        sized = ((chunk, len(chunk)) for chunk in data)
    n_done = 0

    def due_chunks() -> Iterator[_Chunk]:
        nonlocal n_done
        for samples, amount in sized:
            model.warn_if_unlike_training(aligned := align_features(samples, model.schema))
            if (key := key_if_due(aligned)) is None:
                n_done += amount
                progress.advance(amount)
            else:
                yield _Chunk(key, drop_unused_rows(aligned), amount)

    with stage("Predictions", total, unit) as progress:
        shared = work, model, FitContext()
        results = (_run_chunk(shared, chunk, progress) for chunk in due_chunks())
        if on_ray:
            results = FitContext(resources).torch_executor.map(_run_chunk, shared, due_chunks())
        with closing(results):
            for outcome in results:
                n_done += outcome.amount
                progress.advance(n_done - progress.done)
                yield outcome


def require_any_readable(n_samples: int, problems: list[str]) -> None:
    lead = (
        f"None of the {counted(n_samples, 'sample')} can be read. If a list names files that are "
        "not in or below its own folder, name theirs with --root. The first is "
    )
    if len(problems) == n_samples:
        raise InputError(problems[0] if n_samples == 1 else lead + problems[0])


def _chunk_rows(data: LabeledData, amounts: np.ndarray) -> list[np.ndarray]:
    """Divide the samples. Parts of one file stay together, since each chunk checks whole files."""
    if is_on_storage(data):
        return batch_rows(data.X)
    kind, files = kind_of(data), kind_of(data).groups(data.X)
    starts = [own.start for own in kind.batches(amounts, kind.batch_size)]
    starts = [row for row in starts if not (row and files and files[row] == files[row - 1])]
    return [np.arange(*ends) for ends in pairwise([*starts, len(data)])]


def _checked_resources(model: FittedModel, data: LabeledData) -> Resources:
    from raymiml.cluster import capacity, shared_files

    kind, resources = kind_of(data), Resources(None)
    if kind.encoder and model.gains_from_gpu:
        resources = capacity.with_gpu(resources)
    if paths := kind.files(data.X):
        shared_files.require_shared(paths, resources)
    return resources


def _run_chunk(
    shared: tuple[Work, FittedModel, FitContext], chunk: _Chunk, progress: Stage | None = None
) -> Outcome:
    result, problems = run_within(progress or Stage(""), _on_readable, *shared, chunk.samples)
    return Outcome(chunk.key, chunk.samples.ids, result, problems, chunk.amount)


def _on_readable(
    work: Work, model: FittedModel, context: FitContext, samples: LabeledData
) -> tuple[Any, list[str]]:
    kind, problems = kind_of(samples), list(samples.origin.problems or [""] * len(samples))
    check = kind.check_loading(samples.X)
    problems = [check.problems.get(file, "") for file in samples.X] if kind.is_file else problems
    # The context would otherwise come to hold the features of all chunks.
    context = replace(context, digests=check.digests, encoded={})

    def attempt() -> Any:
        rows = [row for row, problem in enumerate(problems) if not problem]
        readable = samples if len(rows) == len(samples) or not rows else samples[rows]
        return work(model, readable, context) if rows else None

    try:
        return attempt(), problems
    except InputError as error:
        if not kind.is_file or isinstance(error, MissingExtraError):
            raise
    # A file can be whole and still not suit the model, as one with too many channels does.
    for row in (row for row, problem in enumerate(problems) if not problem):
        try:
            model.predict(samples[row], context)
        except InputError as error:
            problems[row] = str(error)
    return attempt(), problems
