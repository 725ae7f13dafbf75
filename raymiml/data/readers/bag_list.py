"""Read the bags of a list that names a file for each, and name all files that are at fault."""

import hashlib
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raymiml.core import memory
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted, listing
from raymiml.core.progress import stage
from raymiml.data import checks
from raymiml.data.dataset import Checked, LabeledData, Origin
from raymiml.data.numbered_columns import places_among_unnamed
from raymiml.data.readers.ambiguity import AmbiguityError, Reading, ambiguity
from raymiml.data.readers.bag_file import DecodedBag, decode_bag
from raymiml.data.readers.file_kinds import is_array_name
from raymiml.data.readers.options import ReadOptions, UnknownNameError
from raymiml.data.readers.stored_files import SampleFile, StoredFile, in_order, odd_ones
from raymiml.data.readers.tables.samples import Samples
from raymiml.data.stored_samples import INDEX_TYPE, StoredSamples, sample_checksums, split_rows
from raymiml.storage.documents import record_documents
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch

# More than this stays on storage, and each file is read again where it is needed.
MAX_BYTES_IN_MEMORY = 2**30

Decode = Callable[[bytes, str], DecodedBag]


class _CheckedFile(NamedTuple):
    """A decoded file, whose `bag` has lost its instances if it stays on storage."""

    bag: DecodedBag
    shape: tuple[int, ...]
    digest: str
    key: int
    is_finite: bool


def load_bags(
    listed: Samples, label_names: Collection[str], array: str | None, options: ReadOptions
) -> Samples:
    """Replace the paths of files with their bags. A column named as a label is no feature.

    array: what the features are called within each file, if an option says so.
    """
    files_of = [[own] if isinstance(own, str) else own for own in listed.X]
    paths, source = [path for own in files_of for path in own], listed.origin.source
    labels = frozenset(name.lower() for name in (*label_names, *options.expected_labels))
    decode = partial(_decode, lower_labels=labels, array=array)
    found, faults = _check_all(list(dict.fromkeys(paths)), decode, source, options)
    record_documents(map(Location.of, found))
    if empty := [path for path, own in found.items() if not own.shape[0]]:
        n_files = counted(len(empty), "file")
        warn_of_data(
            f"{source}: {n_files} without instances became empty bags: {listing(empty, 5)}."
        )
    unread = _CheckedFile(DecodedBag(np.empty((0, 0)), None, None, []), (0, 0), "", 0, True)
    found |= dict.fromkeys(faults, unread)
    problems = [next((faults[path] for path in own if path in faults), "") for own in files_of]
    filled = [own for own in found.values() if own.shape[0]]
    width, named = filled[0].shape[1] if filled else 0, [own.bag.feature_names for own in filled]
    names = list(mode([tuple(own) for own in named if own] or [()]))
    if not all(named):
        names = [names[column] for column in np.argsort(places_among_unnamed(names, source))]
    parts_of = [[found[path] for path in own] for own in files_of]
    sizes = [sum(part.shape[0] for part in parts) for parts in parts_of]
    X: Any
    if all(len(own.bag.instances) for own in filled):
        X = [
            _joined([in_order(p.bag.instances, p.bag.feature_names, names, width) for p in parts])
            for parts in parts_of
        ]
    else:
        entries = np.zeros(len(sizes), INDEX_TYPE)
        entries["source"], entries["size"] = range(len(sizes)), sizes
        entries["key"] = [sum(int(part.key) for part in parts) % 2**64 for parts in parts_of]
        files = {p: SampleFile(Location.of(p).absolute, p, found[p].digest) for p in found}
        read = partial(_read_again, decode)
        sources = (StoredFile([files[p] for p in own], read, 1, names, width) for own in files_of)
        X = StoredSamples(tuple(sources), entries, width, has_instances=True)
    return replace(
        listed,
        X=X,
        feature_names=names if names and all(named) else None,
        instance_ids=[_joined([np.arange(p.shape[0]) + 1 for p in parts]) for parts in parts_of],
        origin=replace(
            _with_places(listed.origin, paths, found, sizes), problems=problems if faults else None
        ),
        is_finite=all(own.is_finite for own in filled),
    )


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


def _read_again(decode: Decode, file: SampleFile) -> LabeledData:
    bag = decode(file.fetch()[0].read_bytes(), file.reference)
    return LabeledData(Checked([bag.instances]), feature_names=bag.feature_names)


def _decode(
    content: bytes, path: str, lower_labels: frozenset[str], array: str | None
) -> DecodedBag:
    """Decode a file without its columns of labels."""
    bag = decode_bag(content, path, array)
    names = bag.feature_names or []
    kept = [place for place, name in enumerate(names) if name.lower() not in lower_labels]
    if len(kept) in (0, len(names)):
        return bag
    unused = [*bag.unused, *(name for name in names if name.lower() in lower_labels)]
    return DecodedBag(bag.instances[:, kept], bag.coordinates, [names[n] for n in kept], unused)


def _check_all(
    paths: list[str], decode: Decode, source: str, options: ReadOptions
) -> tuple[dict[str, _CheckedFile], dict[str, str]]:
    """Decode each file, and name all that are at fault. Only a prediction goes on without those.

    Mending gaps takes all of the files in memory.
    """
    found, faults, n_bytes = dict[str, _CheckedFile](), {}, 0
    if options.accepts_gaps:
        _require_memory(sum(map(_local_size, filter(is_array_name, paths))), source)
    with stage("Reading bags", total=len(paths)) as progress:
        for path, file in zip(paths, progress.track(prefetch(paths)), strict=True):
            try:
                bag = decode(content := file.read_bytes(), path)
                if not (is_finite := checks.in_range(values := bag.instances)):
                    _refuse_values(bag, path, options)
            except (InputError, FileNotFoundError) as error:
                if isinstance(error, AmbiguityError) and not found:
                    given = list(options.features or ())
                    readings = [
                        Reading(description, {"features": given + own["features"]})
                        for description, own in error.readings
                    ]
                    raise ambiguity(error.problem, readings, options) from None
                if isinstance(error, UnknownNameError) and not found:
                    raise
                faults[path] = str(error)
                continue
            n_bytes += values.nbytes
            if options.accepts_gaps:
                _require_memory(n_bytes, source)
            elif n_bytes > MAX_BYTES_IN_MEMORY:
                bag = bag._replace(instances=np.empty((0, 0)))
            digest, [key] = hashlib.sha256(content).hexdigest(), sample_checksums([values])
            found[path] = _CheckedFile(bag, values.shape, digest, key, is_finite)
    traits = {
        path: {"features": own.shape[1], "columns": frozenset(own.bag.feature_names or ()) or None}
        for path, own in found.items()
        if own.shape[0]
    }
    faults |= {path: f"{path}: {fault}" for path, fault in odd_ones(traits, "most files").items()}
    lines = [faults[path] for path in paths if path in faults]
    if not lines or (options.samples_only and len(lines) < len(paths)):
        return found, faults
    if not found and all(line.endswith("no such file.") for line in lines):
        raise InputError(
            f"{source}: none of its files of features is in or below its folder. Name theirs "
            f"with --root. The first is {lines[0]}"
        )
    raise InputError(
        f"{source}: {len(lines):,} of {counted(len(paths), 'file')} cannot be used. Replace "
        "them, or take them off the list:\n  " + "\n  ".join(lines)
    )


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


def _refuse_values(bag: DecodedBag, path: str, options: ReadOptions) -> None:
    """Say where a bag is not finite, unless those are all gaps that the options accept."""
    own, values = bag.feature_names, bag.instances
    is_odd = np.abs(values) > checks.MAX_MAGNITUDE
    is_odd |= np.isnan(values) & (not options.accepts_gaps)
    if is_odd.any():
        row, column = np.unravel_index(is_odd.argmax(), is_odd.shape)
        value, feature = values[row, column], f'"{own[column]}"' if own else column + 1
        hint = " --gaps drop leaves out such instances." if np.isnan(value) else ""
        raise InputError(f"{path}: feature {feature} of instance {row + 1} is {value:g}.{hint}")


def _with_places(
    origin: Origin, paths: list[str], found: dict[str, _CheckedFile], sizes: list[int]
) -> Origin:
    """Carry each instance's coordinates, which may be null, and its file if a bag has several."""
    columns, carried = dict(origin.columns), {}
    bags, counts = [found[path].bag for path in paths], [found[path].shape[0] for path in paths]
    if unused := list(dict.fromkeys(name for bag in bags for name in bag.unused)):
        columns["files' unused"] = unused
    if len(paths) > len(sizes):
        names = pa.array([Location.of(path).name for path in paths])
        carried["file"] = names.take(np.repeat(range(len(paths)), counts))
    if any(bag.coordinates is not None for bag in bags):
        places = np.concatenate(
            [
                np.zeros((count, 2), np.int64) if bag.coordinates is None else bag.coordinates
                for bag, count in zip(bags, counts, strict=True)
            ]
        )
        is_null = np.repeat([bag.coordinates is None for bag in bags], counts)
        carried |= {name: pa.array(places[:, n], mask=is_null) for n, name in enumerate("xy")}
        columns["coordinates"] = ["x", "y"]
    if not carried:
        return replace(origin, columns=columns)
    rows = split_rows(np.arange(sum(sizes)) + 1, np.array(sizes))
    return replace(origin, columns=columns, carried=pa.table(carried), rows=rows)
