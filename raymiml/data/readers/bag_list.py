"""Read the bags of a list that names a file for each, and name all files that are at fault."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raymiml.core import memory
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted, listing, quoted
from raymiml.core.progress import stage
from raymiml.data import checks
from raymiml.data.dataset import Origin
from raymiml.data.numbered_columns import places_among_unnamed
from raymiml.data.readers.bag_file import DecodedBag, decode_bag
from raymiml.data.readers.file_kinds import is_array_name
from raymiml.data.readers.options import ReadOptions
from raymiml.data.stored_samples import INDEX_TYPE, StoredSamples, content_keys
from raymiml.storage.documents import record_documents
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch

# More than this stays on storage, and each file is read again where it is needed.
MAX_BYTES_IN_MEMORY = 2**30


def load_bags(
    paths: Sequence[str], origin: Origin, label_names: Collection[str], options: ReadOptions
) -> tuple[dict[str, Any], Origin]:
    """Give the fields of `LabeledData` that the files hold, and an origin with the coordinates.

    label_names: a file's column with such a name is no feature.
    """
    labels = frozenset(name.lower() for name in (*label_names, *options.expected_labels))
    found, faults = _check_all(list(dict.fromkeys(paths)), labels, origin.source, options)
    record_documents(map(Location.of, found))
    filled = {path: own for path, own in found.items() if own.shape[0]}
    width = _commonest([own.shape[1] for own in filled.values()]) or 0
    named = [own.bag.feature_names for own in filled.values() if own.shape[1] == width]
    names = list(_commonest([tuple(own) for own in named if own]) or ())
    if not all(named):
        names = [names[column] for column in np.argsort(places_among_unnamed(names, origin.source))]
    for path, own in filled.items():
        if fault := _describe_difference(own, width, names) or own.fault:
            faults[path] = f"{path}: {fault}"
    _refuse(faults, paths, origin.source)
    if empty := [path for path in found if path not in filled]:
        warn_of_data(
            f"{origin.source}: {counted(len(empty), 'file')} without instances became empty bags: "
            f"{listing(empty, 5)}."
        )
    sizes = [found[path].shape[0] for path in paths]
    X: Any
    if all(len(own.bag.instances) for own in filled.values()):
        dtype = next((own.bag.instances.dtype for own in filled.values()), np.float32)
        nothing = np.empty((0, width), dtype)
        X = [_in_order(found[path].bag, names) if path in filled else nothing for path in paths]
    else:
        entries = np.zeros(len(paths), INDEX_TYPE)
        entries["source"], entries["size"] = range(len(paths)), sizes
        entries["key"] = [found[path].key for path in paths]
        references = {path: Location.of(path).absolute for path in found}
        sources = (_BagFile(references[p], found[p].digest, labels, names, width) for p in paths)
        X = StoredSamples(tuple(sources), entries, width, has_instances=True)
    fields = {
        "X": X,
        "instance_ids": [np.arange(1, size + 1) for size in sizes],
        "feature_names": names if names and all(named) else None,
        "_verified": None if options.accepts_gaps else X,
    }
    return fields, _with_coordinates(origin, [found[path].bag for path in paths], sizes)


@dataclass(frozen=True)
class _BagFile:
    """A bag that stays in its file, as a `SampleSource`."""

    reference: str
    digest: str
    lower_labels: frozenset[str]
    feature_names: list[str]
    n_features: int

    @property
    def files(self) -> list[str]:
        return [self.reference]

    def load(self, rows: np.ndarray) -> np.ndarray:
        content = Location.of(self.reference).read_bytes()
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise InputError(f"{self.reference}: this file has changed since it was first read.")
        bag = _without_columns(decode_bag(content, self.reference), self.lower_labels)
        if not len(bag.instances):
            return np.empty((0, self.n_features), np.float32)
        return np.concatenate([_in_order(bag, self.feature_names)] * len(rows))

    def describe(self, rows: np.ndarray) -> None:
        return None


class _CheckedFile(NamedTuple):
    """A decoded file, whose `bag` has lost its instances if it stays on storage.

    fault: where it is not finite, if anywhere.
    """

    bag: DecodedBag
    shape: tuple[int, ...]
    digest: str
    key: int
    fault: str


def _check_all(
    paths: list[str], labels: frozenset[str], source: str, options: ReadOptions
) -> tuple[dict[str, _CheckedFile], dict[str, str]]:
    """Decode each file, or else note why that fails. Mending gaps takes all of them in memory."""
    found, faults, n_bytes = {}, {}, 0
    if options.accepts_gaps:
        _require_memory(sum(map(_local_size, filter(is_array_name, paths))), source)
    with stage("Reading bags", total=len(paths)) as progress:
        for path, file in zip(paths, progress.track(prefetch(paths)), strict=True):
            try:
                bag = _without_columns(decode_bag(content := file.read_bytes(), path), labels)
            except (InputError, FileNotFoundError) as error:
                faults[path] = str(error)
                continue
            values, fault = bag.instances, _describe_values(bag, options)
            n_bytes += values.nbytes
            if options.accepts_gaps:
                _require_memory(n_bytes, source)
            elif n_bytes > MAX_BYTES_IN_MEMORY:
                bag = bag._replace(instances=np.empty((0, 0)))
            digest, [key] = hashlib.sha256(content).hexdigest(), content_keys([values])
            found[path] = _CheckedFile(bag, values.shape, digest, key, fault)
    return found, faults


def _local_size(path: str) -> int:
    with suppress(OSError, ValueError):
        return os.path.getsize(path)
    return 0


def _require_memory(n_bytes: int, source: str) -> None:
    if n_bytes > memory.machine_bytes():
        raise InputError(
            f"{source}: its bags take at least {memory.gigabytes(n_bytes)} of memory, and this "
            f"machine has {memory.gigabytes(memory.machine_bytes())}. Mend the gaps in the "
            "files and leave out --gaps: the bags can then stay on storage."
        )


def _commonest(values: list[Any]) -> Any:
    return Counter(values).most_common(1)[0][0] if values else None


def _without_columns(bag: DecodedBag, lower_names: frozenset[str]) -> DecodedBag:
    names = bag.feature_names or []
    kept = [place for place, name in enumerate(names) if name.lower() not in lower_names]
    if len(kept) in (0, len(names)):
        return bag
    unused = [*bag.unused, *(name for name in names if name.lower() in lower_names)]
    return DecodedBag(bag.instances[:, kept], bag.coordinates, [names[n] for n in kept], unused)


def _describe_difference(file: _CheckedFile, width: int, names: list[str]) -> str:
    """Say how a bag's features differ from those of most others, if they do."""
    own = file.bag.feature_names
    if file.shape[1] != width:
        return f"it has {counted(file.shape[1], 'feature')}, and most files have {width:,}."
    if own and (lacking := sorted(set(names).difference(own))):
        return f"it lacks the columns {quoted(lacking, 5)}, which most files have."
    return ""


def _describe_values(bag: DecodedBag, options: ReadOptions) -> str:
    """Say where a bag is not finite, if anywhere."""
    own, values = bag.feature_names, bag.instances
    if checks.in_range(values):
        return ""
    is_odd = np.abs(values) > checks.MAX_MAGNITUDE
    is_odd |= np.isnan(values) & (not options.accepts_gaps)
    if not is_odd.any():
        return ""
    row, column = np.unravel_index(is_odd.argmax(), is_odd.shape)
    value, feature = values[row, column], f'"{own[column]}"' if own else column + 1
    hint = " --gaps drop leaves out such instances." if np.isnan(value) else ""
    return f"feature {feature} of instance {row + 1} is {value:g}.{hint}"


def _refuse(faults: dict[str, str], paths: Sequence[str], source: str) -> None:
    distinct = dict.fromkeys(paths)
    if not (lines := [faults[path] for path in distinct if path in faults]):
        return
    if len(lines) == len(distinct) and all(line.endswith("no such file.") for line in lines):
        raise InputError(
            f"{source}: none of its files of features is in or below its folder. Name theirs "
            f"with --root. The first is {lines[0]}"
        )
    raise InputError(
        f"{source}: {len(lines):,} of {counted(len(distinct), 'file')} cannot be used. Replace "
        "them, or take them off the list:\n  " + "\n  ".join(lines)
    )


def _in_order(bag: DecodedBag, names: list[str]) -> np.ndarray:
    if not bag.feature_names or bag.feature_names == names:
        return bag.instances
    place = {name: column for column, name in enumerate(bag.feature_names)}
    return bag.instances[:, [place[name] for name in names]]


def _with_coordinates(origin: Origin, bags: list[DecodedBag], sizes: list[int]) -> Origin:
    """Carry the coordinates as a table with a row per instance, with null where a file has none."""
    columns = dict(origin.columns)
    if unused := list(dict.fromkeys(name for bag in bags for name in bag.unused)):
        columns["files' unused"] = unused
    if all(bag.coordinates is None for bag in bags):
        return replace(origin, columns=columns)
    places = np.concatenate(
        [
            np.zeros((size, 2), np.int64) if bag.coordinates is None else bag.coordinates
            for bag, size in zip(bags, sizes, strict=True)
        ]
    )
    is_null = np.repeat([bag.coordinates is None for bag in bags], sizes)
    carried = pa.table({name: pa.array(places[:, n], mask=is_null) for n, name in enumerate("xy")})
    rows = np.split(np.arange(1, len(places) + 1), np.cumsum(sizes)[:-1])
    columns["coordinates"] = carried.column_names
    return replace(origin, columns=columns, carried=carried, rows=rows)
