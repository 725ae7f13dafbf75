"""Find the Parquet shards of a folder or a pattern, and notice those that are missing."""

import logging
import re
from collections import defaultdict
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import unquote

from raymiml.core.errors import InputError, counted, listing
from raymiml.data.label_lists import in_natural_order
from raymiml.data.readers.file_search import (
    BAG_FILES,
    file_kinds,
    file_sizes,
    is_sample_name,
    is_system_file,
)
from raymiml.data.readers.labels.label_file import is_in_label_file
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.stored_files import SampleFile
from raymiml.data.readers.tables.cells import Column
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import BAG_NAMES, ID_NAMES, normalize_name
from raymiml.storage.documents import open_parquet, record_documents
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_ENDING = ".parquet"
# As Hugging Face and Beam name their shards.
_ONE_OF = re.compile(r"(.*?)(\d+)(-of-(\d{1,6})\D.*)")
_NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")
_OF_SPARK = re.compile(r"(.*part-)(\d{1,6})(-.*[-.]c000\..*)")
_SHARD_NAME = re.compile(r"(.*[/_.-])?(part|shard|chunk)[_.-]?\d.*|.*\d-of-\d.*")
_SPLIT_NAME = re.compile(
    r"(?:^|[/=_.-])(train(ing)?|val(id(ation)?)?|dev|eval(uation)?|test(ing)?|hold_?out)(?=[/_.\d-])"
)
_CHECKSUM = re.compile(r"(.*/)?\.(part-[^/]*\.parquet)\.crc")
_TABLE_LOGS = frozenset({"_delta_log", ".hoodie"})


def is_pattern(source: Location) -> bool:
    return "*" in source.name and source.name.lower().endswith(_ENDING) and not source.is_file()


def shard_sizes(source: Location) -> dict[str, int]:
    """Give the bytes of each Parquet file in and below a folder, or of those that fit a pattern.

    Names are relative to the folder. One that starts with a dot or an underscore is a writer's own,
    and a run's folder is passed over. A folder that also has files of samples holds no shards.
    """
    folder, pattern = (source.parent, source.name) if is_pattern(source) else (source, None)
    sizes = file_sizes(folder, not pattern or "**" in pattern) if folder.is_dir() else {}
    runs = tuple(name.removesuffix("run.json") for name in sizes if name.endswith("/run.json"))
    names = [name for name in sizes if not (re.search(r"(^|/)[._]", name) or name.startswith(runs))]
    names = [name for name in names if not is_system_file(name)]
    if not pattern and any(map(is_sample_name, names)):
        return {}
    names = [n for n in names if n.lower().endswith(_ENDING) and fnmatchcase(n, pattern or "*")]
    return {name: sizes[name] for name in in_natural_order(names)}


def parquet_files(source: Location) -> list[Location]:
    """List the shards of a folder or a pattern, or the one Parquet file that `source` is."""
    if source.is_file():
        return [source] if source.name.lower().endswith(_ENDING) else []
    folder = source.parent if is_pattern(source) else source
    return [folder / name for name in shard_sizes(source)]


def list_shards(source: Location, options: ReadOptions) -> list[SampleFile]:
    """List the shards that fit a pattern, or those of a folder if it is one whole set of shards."""
    names, folder, labels = list(shard_sizes(source)), source, options.label_file
    if is_pattern(source):
        if not names:
            raise InputError(f"{source}: no file fits this pattern.")
        if missing := _missing(names):
            log.info("%s: these shards are not among its files: %s.", source, listing(missing))
        folder = source.parent
    else:
        names = [name for name in names if not (labels and labels.is_same(folder / name))]
        if not (names and _are_shards(folder, names, options)):
            return []
        _require_one_set(folder, names)
        _require_all(folder, names)
    record_documents(folder / name for name in names)
    return [_shard_file(folder, name) for name in names]


def _shard_file(folder: Location, name: str) -> SampleFile:
    pairs = (unquote(part).partition("=")[::2] for part in name.split("/")[:-1] if "=" in part)
    return SampleFile((folder / name).absolute, str(folder / name), partitions=tuple(pairs))


def _are_shards(folder: Location, names: list[str], options: ReadOptions) -> bool:
    """Tell shards from a file per bag, which a model of bags or a label file may ask for.

    The files of bags have no ids, one id each, or ids that only number their instances.
    """
    takes_bags = BAG_FILES in file_kinds(options.schema) if options.schema else options.label_file
    if not takes_bags or all(map(_SHARD_NAME.fullmatch, names)):
        return True
    ids = []
    with suppress(InputError):
        for name in names[:2]:
            with open_parquet(folder / name) as file:
                if "instances" in file.schema_arrow.names:
                    return True
                header = Table(name, folder, file.schema_arrow.empty_table(), str)
                if not (key := header.find(*filter(None, [options.id]), *ID_NAMES)):
                    return False
                ids.append(Column(key, file.read([key])[key], name))
    if any(1 < len(own.distinct) < len(own.cells) for own in ids):
        return True
    if several := [own for own in ids if len(own.distinct) > 1]:
        is_named = several[0].name == options.id or normalize_name(several[0].name) in BAG_NAMES
        return is_named or is_in_label_file(several[0], options)
    return len(ids) == 2 and ids[0].distinct == ids[1].distinct


def _require_one_set(folder: Location, names: list[str]) -> None:
    """Refuse a folder whose files are not simply the parts of one data set."""
    if logs := _TABLE_LOGS.intersection(folder.names()):
        raise InputError(
            f"{folder}: this is a table with a log ({min(logs)}), whose files may include rows "
            "that were deleted. Export it as plain Parquet."
        )
    found = {name: _SPLIT_NAME.search(name.lower()) for name in reversed(names)}
    first_of = {split[1] if split else "": name for name, split in found.items()}
    if len(first_of) < 2:
        return
    name = first_of[min(first_of, key=lambda word: (not word.startswith("train"), word))]
    start = name[: split.end()] if (split := found[name]) else re.split(r"[\d/]|\.parq", name)[0]
    own = start if name[len(start)] == "/" else f"{start}*{_ENDING}"
    raise InputError(
        f"{folder}: its files belong to several splits: {listing(sorted(first_of.values()))}. "
        f'Name one split, as in "{folder / own}".'
    )


def _require_all(folder: Location, names: list[str]) -> None:
    # Spark writes a hidden checksum beside each file, which shows even the last to be missing.
    checksums = filter(None, map(_CHECKSUM.fullmatch, file_sizes(folder)))
    if missing := _missing(names) or sorted({"".join(c.groups("")) for c in checksums} - {*names}):
        pattern = folder / f"{'**' if any('/' in name for name in names) else '*'}{_ENDING}"
        raise InputError(
            f"{folder}: by the names of its files, {counted(len(missing), 'shard')} should be "
            f"there too: {listing(missing)}. If none is lost, as when Spark writes no file for an "
            f'empty part, read those that are there by naming "{pattern}".'
        )


def _missing(names: list[str]) -> list[str]:
    """Name the files that a series of numbered names lacks.

    Writers number the files below folders such as site=north together, and a folder has only some.
    """
    series: dict[tuple[str, str, int], dict[int, int]] = defaultdict(dict)
    for name in (re.sub(r"[^/]*=[^/]*/", "", name) for name in names):
        numbered = _OF_SPARK.fullmatch(name) or _NUMBERED.fullmatch(name)
        if found := _ONE_OF.fullmatch(name):
            total = int(found[4])
            series[found[1], f"-of-{found[4]}{_ENDING}", total][int(found[2])] = len(found[2])
        elif _SHARD_NAME.fullmatch(name) and (found := numbered):
            series[found[1], found[3], 0][int(found[2])] = len(found[2])
    missing = []
    for (before, after, total), digits in series.items():
        is_spark = _OF_SPARK.fullmatch(f"{before}0{after}")
        first = int(total in digits) if total else min(digits)
        last = first + total - 1 if total else max(digits)
        # Other numbers that are mostly gaps count something else, such as a file's first row.
        if total or is_spark or last - first < 2 * len(digits):
            width = min(digits.values())
            numbers = range(0 if is_spark else first, last + 1)
            missing += [f"{before}{n:0{width}}{after}" for n in numbers if n not in digits]
    return missing
