"""Find the Parquet shards of a folder or a pattern, and notice those that are missing."""

import posixpath
import re
from collections import defaultdict
from contextlib import suppress
from fnmatch import fnmatchcase

from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted, listing
from raymiml.data.label_lists import in_natural_order
from raymiml.data.readers import native
from raymiml.data.readers.file_kinds import is_sample_name
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import BAG_NAMES
from raymiml.storage import parquet
from raymiml.storage.location import Location

_ENDING = ".parquet"
# As Hugging Face and Beam name their shards.
_ONE_OF = re.compile(r"(.*?)(\d+)(-of-(\d{1,6})\D.*)")
_NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")
# Spark writes no file for an empty partition, so a gap in its numbers proves nothing.
_OF_SPARK = re.compile(r"(.*part-)(\d+)(-.*-c\d+\..*)")
_SHARD_NAME = re.compile(r"(.*[/_.-])?(part|shard|chunk)[_.-]?\d.*|.*\d-of-\d.*")
_SPLIT_NAME = re.compile(r"(?:^|[/=_.-])(train|val|valid|validation|dev|test)(?=[/_.-])")
_ROWS_TO_TELL = 4096


def is_pattern(source: Location) -> bool:
    return "*" in source.name and source.name.lower().endswith(_ENDING) and not source.is_file()


def shard_sizes(source: Location) -> dict[str, int]:
    """Give the bytes of each Parquet file in and below a folder, or of those that fit a pattern.

    Names are relative to the folder. One that starts with a dot or an underscore is a writer's own,
    and a run's folder is passed over. A folder that also has pictures or arrays holds no shards.
    """
    folder, pattern = (source.parent, source.name) if is_pattern(source) else (source, None)
    found = folder.entries(recursive=not pattern) if folder.is_dir() else []
    sizes = {info.path[len(folder.path) :].lstrip("/"): info.size for info in found if info.is_file}
    runs = tuple(name.removesuffix("run.json") for name in sizes if name.endswith("/run.json"))
    names = [name for name in sizes if not (re.search(r"(^|/)[._]", name) or name.startswith(runs))]
    if not pattern and any(map(is_sample_name, names)):
        return {}
    names = [n for n in names if n.lower().endswith(_ENDING) and fnmatchcase(n, pattern or "*")]
    return {name: sizes[name] for name in in_natural_order(names)}


def holds_shards(folder: Location, names: list[str], options: ReadOptions) -> bool:
    """Tell shards from a file per bag, which a model of bags or a label file may ask for."""
    takes_bag_files = options.schema.kind == "bags" if options.schema else bool(options.label_file)
    if not takes_bag_files or all(map(_SHARD_NAME.fullmatch, names)):
        return True
    with suppress(InputError, StopIteration), parquet.opened(folder / names[0]) as file:
        if native.is_native(file.schema_arrow, options) and "instances" in file.schema_arrow.names:
            return True
        batch = next(file.iter_batches(_ROWS_TO_TELL))
        table = Table.of(parquet.as_table(batch), names[0], folder)
        if key := table.find(*filter(None, [options.id]), *BAG_NAMES):
            return len(table[key].distinct) > 1
        return bool((key := table.find("id")) and 1 < len(table[key].distinct) < len(batch))
    return False


def require_complete(folder: Location, names: list[str]) -> None:
    """Refuse a folder whose names show that it mixes splits, or that a shard is missing."""
    first_of = {m[1]: name for name in reversed(names) if (m := _SPLIT_NAME.search(name.lower()))}
    if len(first_of) > 1:
        word = "train" if "train" in first_of else min(first_of)
        end = _SPLIT_NAME.search(first_of[word].lower()).end()  # type: ignore[union-attr]
        own = first_of[word][:end] + ("" if first_of[word][end] == "/" else f"*{_ENDING}")
        raise InputError(
            f"{folder}: its files belong to several splits: {listing(sorted(first_of.values()))}. "
            f'Name one split, as in "{folder / own}".'
        )
    missing, doubtful = _find_gaps(names)
    if missing:
        pattern = folder / posixpath.join(posixpath.dirname(missing[0]), f"*{_ENDING}")
        raise InputError(
            f"{folder}: by the numbers of the others, {counted(len(missing), 'shard')} should be "
            f'there too: {listing(missing)}. To read those that are, name "{pattern}".'
        )
    if doubtful:
        warn_of_data(f"{folder} lacks {listing(doubtful)}. Spark leaves out only empty parts.")


def _find_gaps(names: list[str]) -> tuple[list[str], list[str]]:
    """Name the files that a series of numbered names lacks, and apart those that Spark's lacks."""
    series: dict[tuple[str, str, int], dict[int, int]] = defaultdict(dict)
    for name in names:
        if found := _ONE_OF.fullmatch(name):
            total = int(found[4])
            series[found[1], f"-of-{found[4]}{_ENDING}", total][int(found[2])] = len(found[2])
        elif _SHARD_NAME.fullmatch(name) and (
            found := _OF_SPARK.fullmatch(name) or _NUMBERED.fullmatch(name)
        ):
            series[found[1], found[3], 0][int(found[2])] = len(found[2])
    missing, doubtful = list[str](), list[str]()
    for (before, after, total), digits in series.items():
        first = int(total in digits) if total else min(digits)
        last = first + total - 1 if total else max(digits)
        # Numbers that are mostly gaps count something else, such as a file's first row.
        if total or last - first < 2 * len(digits):
            width = min(digits.values())
            gaps = [
                f"{before}{n:0{width}}{after}" for n in range(first, last + 1) if n not in digits
            ]
            (doubtful if _OF_SPARK.fullmatch(f"{before}0{after}") else missing).extend(gaps)
    return missing, doubtful
