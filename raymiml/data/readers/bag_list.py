"""Load the bags of a list that names a file for each, and name all files that are at fault."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from raymiml.core import memory
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted, listing, quoted
from raymiml.core.progress import stage
from raymiml.data import checks
from raymiml.data.dataset import Origin
from raymiml.data.readers.bag_file import DecodedBag, decode_bag
from raymiml.data.readers.file_kinds import is_array_name
from raymiml.data.readers.options import ReadOptions
from raymiml.storage.documents import record_documents
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch


def load_bags(
    paths: Sequence[str], origin: Origin, label_names: Collection[str], options: ReadOptions
) -> tuple[dict[str, Any], Origin]:
    """Give the fields of `LabeledData` that the files hold, and an origin with the coordinates.

    label_names: a file's column with such a name is no feature.
    """
    bags, faults = _decode_all(list(dict.fromkeys(paths)), origin.source)
    record_documents(map(Location.of, bags))
    labels = {name.lower() for name in (*label_names, *options.expected_labels)}
    bags = {path: _without_columns(bag, labels) for path, bag in bags.items()}
    filled = {path: bag for path, bag in bags.items() if len(bag.instances)}
    width = _commonest([bag.instances.shape[1] for bag in filled.values()]) or 0
    named = [bag.feature_names for bag in filled.values() if bag.instances.shape[1] == width]
    names = list(_commonest([tuple(own) for own in named if own]) or ())
    for path, bag in filled.items():
        if fault := _describe_fault(bag, width, names, options):
            faults[path] = f"{path}: {fault}"
    _refuse(faults, paths, origin.source)
    if empty := [path for path in bags if path not in filled]:
        warn_of_data(
            f"{origin.source}: {counted(len(empty), 'file')} without instances became empty bags: "
            f"{listing(empty, 5)}."
        )
    nothing = np.empty((0, width), next((b.instances.dtype for b in filled.values()), np.float32))
    X = [_in_order(bags[path], names) if path in filled else nothing for path in paths]
    numbers = [np.arange(1, len(bag) + 1) for bag in X]
    fields = {
        "X": X,
        "instance_ids": numbers,
        "feature_names": names if names and all(named) else None,
        "_verified": None if options.accepts_gaps else X,
    }
    return fields, _with_coordinates(origin, [bags[path] for path in paths])


def _decode_all(paths: list[str], source: str) -> tuple[dict[str, DecodedBag], dict[str, str]]:
    """Decode each file, or else note why that fails."""
    _require_memory(sum(map(_local_size, filter(is_array_name, paths))), source)
    bags, faults, n_bytes = {}, {}, 0
    with stage("Reading bags", total=len(paths)) as progress:
        for path, file in zip(paths, progress.track(prefetch(paths)), strict=True):
            try:
                bags[path] = decode_bag(file.read_bytes(), path)
            except (InputError, FileNotFoundError) as error:
                faults[path] = str(error)
            else:
                _require_memory(n_bytes := n_bytes + bags[path].instances.nbytes, source)
    return bags, faults


def _local_size(path: str) -> int:
    with suppress(OSError, ValueError):
        return os.path.getsize(path)
    return 0


def _require_memory(n_bytes: int, source: str) -> None:
    if n_bytes > memory.machine_bytes():
        raise InputError(
            f"{source}: its bags take at least {memory.gigabytes(n_bytes)} of memory, and this "
            f"machine has {memory.gigabytes(memory.machine_bytes())}. List fewer at a time, or "
            "keep fewer instances of each."
        )


def _commonest(values: list[Any]) -> Any:
    return Counter(values).most_common(1)[0][0] if values else None


def _without_columns(bag: DecodedBag, lower_names: set[str]) -> DecodedBag:
    names = bag.feature_names or []
    kept = [place for place, name in enumerate(names) if name.lower() not in lower_names]
    if len(kept) in (0, len(names)):
        return bag
    unused = [*bag.unused, *(name for name in names if name.lower() in lower_names)]
    return DecodedBag(bag.instances[:, kept], bag.coordinates, [names[n] for n in kept], unused)


def _describe_fault(bag: DecodedBag, width: int, names: list[str], options: ReadOptions) -> str:
    """Say how a bag differs from most others, or where it is not finite."""
    own, values = bag.feature_names, bag.instances
    if values.shape[1] != width:
        return f"it has {counted(values.shape[1], 'feature')}, and most files have {width:,}."
    if own and (lacking := sorted(set(names).difference(own))):
        return f"it lacks the columns {quoted(lacking, 5)}, which most files have."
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


def _with_coordinates(origin: Origin, bags: list[DecodedBag]) -> Origin:
    """Carry the coordinates as a table with a row per instance, with null where a file has none."""
    columns = dict(origin.columns)
    if unused := list(dict.fromkeys(name for bag in bags for name in bag.unused)):
        columns["files' unused"] = unused
    if all(bag.coordinates is None for bag in bags):
        return replace(origin, columns=columns)
    sizes = [len(bag.instances) for bag in bags]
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
