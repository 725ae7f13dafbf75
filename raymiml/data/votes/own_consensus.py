"""Find the consensus again from a fit's own samples, so that held-out votes teach it nothing."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from raymiml.data.dataset import LabeledData
from raymiml.data.kinds.base import digest
from raymiml.data.label_lists import spelling_key
from raymiml.data.votes.consensus import FileVotes, consensus


def with_own_consensus(
    train: LabeledData, validation: LabeledData | None
) -> tuple[LabeledData, LabeledData | None]:
    """Label `train` by its own votes alone, and `validation` by the votes on both.

    Labels that did not come from votes stay, and so do marks that have changed since they were
    read, as injected noise changes them. The results keep no votes, so a second call does nothing.
    """
    return _relabelled(train, []), validation and _relabelled(validation, [train])


def _relabelled(data: LabeledData, others: list[LabeledData]) -> LabeledData:
    if not data.origin.votes or data.weights is None:
        return data
    Y, weights = data.Y.copy(), data.weights.copy()
    for file, samples, rows in _by_file(data):
        of_others = (r for part in others for f, _, r in _by_file(part) if _key(f) == _key(file))
        counted = np.unique(np.concatenate([rows, *of_others]))
        if len(counted) == len(file.consensus.Y):
            continue
        found = consensus(file.votes.take(counted))
        labels, columns = _shared_labels(data.label_names, file.label_names)
        here, in_file = np.ix_(samples, labels), np.ix_(rows, columns)
        in_found = np.ix_(np.searchsorted(counted, rows), columns)
        for own, as_read, anew in zip((Y, weights), file.consensus[:2], found[:2], strict=True):
            own[here] = np.where(own[here] == as_read[in_file], anew[in_found], own[here])
    origin = replace(data.origin, votes=None)
    return replace(data, Y=Y, weights=weights, origin=origin)


def _by_file(data: LabeledData) -> list[tuple[FileVotes, np.ndarray, np.ndarray]]:
    """List each file of votes, with the samples of `data` that it has and their rows in it."""
    files, places = {}, defaultdict(list)
    for sample, own in enumerate(data.origin.votes or ()):
        if own:
            files[id(own.file)] = own.file
            places[id(own.file)].append((sample, own.row))
    pairs = {key: np.array(own) for key, own in places.items()}
    return [(files[key], own[:, 0], own[:, 1]) for key, own in pairs.items()]


def _key(file: FileVotes) -> str:
    """Digest a file's votes. One file is read again for each data file that it labels."""
    present, cast, names = file.votes
    arrays = [array for votes in (present, cast) for array in (votes.indptr, votes.indices)]
    return digest([*arrays, present.data], [names, file.label_names])


def _shared_labels(names: list[str], voted: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Pair the data's labels with those of the votes: by name or, if all were renamed, by place."""
    column_of = {key_of(name): n for key_of in (spelling_key, str) for n, name in enumerate(voted)}
    columns = [column_of.get(name, column_of.get(spelling_key(name))) for name in names]
    shared = {label: column for label, column in enumerate(columns) if column is not None}
    if not shared and len(names) == len(voted):
        shared = dict(enumerate(range(len(names))))
    return np.fromiter(shared, int), np.fromiter(shared.values(), int)
