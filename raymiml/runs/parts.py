"""A job's data as its training, validation and test parts."""

import hashlib
import logging
import warnings
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raymiml.data.align import Schema, align
from raymiml.data.dataset import LabeledData, fingerprint
from raymiml.data.splits import stratified_parts
from raymiml.errors import DataWarning, InputError, counted, listing, quoted
from raymiml.estimators.base import require_labels
from raymiml.runs.job import PARTS, Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    """`fingerprints` has a digest for each file that was read, under its key in `data`."""

    train: LabeledData
    validation: LabeledData | None
    test: LabeledData | None
    fingerprints: dict[str, str]

    def present(self) -> dict[str, LabeledData]:
        return {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}

    def table(self) -> pa.Table:
        """The content of split.parquet."""
        parts = self.present()
        return pa.table(
            {
                "id": [name for data in parts.values() for name in data.ids],
                "split": [part for part, data in parts.items() for _ in data.ids],
            }
        )


def load_parts(job: Job) -> Parts:
    """Read the job's files, and split from the training file the parts that it has no file for."""
    if job.data.train is None:
        raise InputError("There is no data to train on. Name a file, or set data.train in the job.")
    whole = job.data.read(job.data.train)
    require_labels(whole)
    given = {name: _read_held_out(job, name) for name in PARTS[1:] if getattr(job.data, name)}
    fingerprints = {name: fingerprint(data) for name, data in {"train": whole, **given}.items()}

    shares = [0 if name in given else getattr(job.split, name) for name in PARTS[1:]]
    if sum(shares) >= 1:
        raise InputError(
            f"split.validation and split.test add up to {sum(shares):g}, which leaves nothing to "
            "train on. Keep their sum below 1."
        )
    rng = np.random.default_rng(job.seed)
    part_of = stratified_parts(whole.Y, [1 - sum(shares), *shares], rng, whole.groups)
    parts = {name: whole[part_of == i] for i, name in enumerate(PARTS) if (part_of == i).any()}
    for name, data in given.items():
        parts[name] = align(data, Schema.of(whole))
        _warn_of_overlap(whole, parts[name])

    result = Parts(parts["train"], parts.get("validation"), parts.get("test"), fingerprints)
    sizes = listing(f"{len(data):,} {name}" for name, data in result.present().items())
    log.info("Read %s with %s: %s.", whole.kind, counted(whole.Y.shape[1], "label"), sizes)
    return result


def _read_held_out(job: Job, name: str) -> LabeledData:
    path = getattr(job.data, name)
    try:
        return job.data.read(path)
    except InputError:
        # A file that is not split has no need of the group column.
        if job.data.group is None:
            raise
        return job.data.read(path, with_groups=False)


def _warn_of_overlap(train: LabeledData, held_out: LabeledData) -> None:
    if shared := sorted(set(train.groups or ()) & set(held_out.groups or ())):
        overlap = f"the groups {quoted(shared)}"
    elif n_copies := len(_samples(train) & _samples(held_out)):
        overlap = counted(n_copies, "identical sample")
    else:
        return
    warnings.warn(
        f"{held_out._source} shares {overlap} with {train._source}, so its scores may flatter "
        "the model.",
        DataWarning,
        stacklevel=2,
    )


def _samples(data: LabeledData) -> set[object]:
    if data.kind == "pictures":
        return set(data.X)
    return {hashlib.sha256(sample.tobytes()).digest() for sample in data.X if sample.size}
