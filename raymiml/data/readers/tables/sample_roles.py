"""Decide what a table's samples are: the files that a column names, its texts, or its numbers."""

from statistics import median

from raymiml.core.errors import InputError
from raymiml.core.messages import listing, quoted
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.file_kinds import (
    BAG_FILES,
    PICTURES,
    SAMPLE_FILES,
    FileType,
    file_kinds,
    kind_of_files,
)
from raymiml.data.readers.file_search import FEW_FOLDERS, MAX_FOLDERS, FileSearch
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.table import Table

# More numbers than these are a vector of features, and not a few facts about a file or a text.
_MAX_FACTS = 8
_MIN_WORDS = 4


def find_file_column(
    table: Table, options: ReadOptions, columns: list[Column], numbers: list[Column]
) -> tuple[str, FileType] | None:
    """Find the one of `columns` that names each sample's file, and the kind of those files.

    numbers: the columns that could be learned from instead.
    """
    numbers = [] if options.root else numbers
    max_folders = FEW_FOLDERS if numbers else MAX_FOLDERS
    search = FileSearch(table.folder, options, max_folders, lookups=table.lookups)
    kinds = file_kinds(options.schema)
    columns = [c for c in columns if not (c.is_nested or c.is_mostly_marks or c.is_fractional)]
    found = with_endings = _by_endings(columns, kinds, search)
    if not found and kinds and not is_vector(numbers):
        found = _by_search(table, options, columns, numbers, search)
    if len(found) > 1:
        readings = [_as_files(column, kind) for column, kind in found.items()]
        plural = " or ".join(dict.fromkeys(kind.plural for kind in found.values()))
        raise ambiguity(f"{table.source}: several columns name {plural}.", readings, options)
    if not found:
        return None
    [(column, kind)] = found.items()
    if with_endings and not options.schema and _names_slides(column, kind, search):
        kind = BAG_FILES
    if options.header is None and table.has_header and search.share_found([column.name], kind):
        problem = (
            f'{table.source}: "{column.name}" in the first row names one of the {kind.plural}.'
        )
        readings = [Reading("data", {"header": False}), Reading("a header", {"header": True})]
        raise ambiguity(problem, readings, options)
    if not (numbers := [other for other in numbers if other is not column]):
        return column.name, kind
    are_there = search.share_found(column.sample, kind) > 0
    are_instances = kind.has_instances and not (column.is_unique or options.annotator)
    is_id = column.name == options.id and any(other.is_fractional for other in numbers)
    if are_instances or is_id or options.schema or (is_vector(numbers) and not are_there):
        return None
    if with_endings and are_there and _are_few_and_whole(numbers):
        return column.name, kind
    raise _or_numbers(table, options, _as_files(column, kind), numbers, options.id or column.name)


def _by_endings(
    columns: list[Column], kinds: list[FileType], search: FileSearch
) -> dict[Column, FileType]:
    """Find the columns whose cells end as files do. Of several, those whose files are there."""
    found = {
        column: kind
        for column in columns
        if column.is_text
        for kind in kinds[::-1]
        if 2 * sum(map(kind.has_name, column.sample)) >= max(1, sum(map(bool, column.sample)))
    }
    if len(found) < 2:
        return found
    paths = {column: kind for column, kind in found.items() if column.name.lower() == "path"}
    return paths or {c: k for c, k in found.items() if search.share_found(c.sample, k)} or found


def _names_slides(column: Column, kind: FileType, search: FileSearch) -> bool:
    """Tell whether files such as "a.tif" are not there, but their features such as "a.h5" are."""
    is_lost = not search.share_found(column.sample, kind)
    return is_lost and search.share_found(column.sample, BAG_FILES) > 0


def _by_search(
    table: Table,
    options: ReadOptions,
    columns: list[Column],
    numbers: list[Column],
    search: FileSearch,
) -> dict[Column, FileType]:
    """Find the columns of ids that are the names of files without their endings."""
    keys = [c for c in columns if len(columns) == 1 or _may_be_ids(table, c)]
    keys = [c for c in keys if c.is_unique or not numbers]
    has_other_samples = bool(numbers) or any(map(is_prose, columns))
    # A table that is named as a sample may hold its labels, so it counts only without other files.
    for sought in file_kinds(options.schema) if options.schema else (SAMPLE_FILES, BAG_FILES):
        shares = {column: search.share_found(column.sample, sought) for column in keys}
        found = [column for column in keys if shares[column] > 0.5]
        if sought is SAMPLE_FILES and not has_other_samples:
            found = found or [column for column in keys if shares[column]]
        if found:
            files = {
                c: search.resolve(c.sample, table.source, sought, is_quiet=True) for c in found
            }
            return {column: kind_of_files(own) for column, own in files.items()}
    for key in keys if _are_few_and_whole(numbers) else ():
        if parts := search.files_with_suffix(key.sample):
            raise _several_files(table, options, key, parts, numbers)
    paths = [c for c in columns if "path" in (c.name.lower(), table.known.get(c.name))]
    kind = file_kinds(options.schema)[0] if options.schema else PICTURES
    return dict.fromkeys(paths, kind) if _are_few_and_whole(numbers) else {}


def _may_be_ids(table: Table, column: Column) -> bool:
    if usual.is_named(column.name, usual.LABEL_WORD) or is_prose(column):
        return False
    is_first = column.name == table.names[0]
    return is_first or usual.is_id_name(column.name) or (column.is_text and column.is_unique)


def find_text_column(
    table: Table, options: ReadOptions, columns: list[Column], numbers: list[Column]
) -> str | None:
    """Find the one of `columns` whose cells are the samples, as `find_file_column` does files."""
    if is_vector(numbers) or (options.schema and numbers):
        return None
    columns = [c for c in columns if not (numbers and usual.is_named(c.name, usual.NOTES))]
    texts = [column for column in columns if is_prose(column)]
    readings = [Reading(f'the texts in "{c.name}"', {"text": c.name}) for c in texts]
    if len(texts) > 1:
        raise ambiguity(f"{table.source}: several columns hold texts.", readings, options)
    if texts and numbers:
        raise _or_numbers(table, options, readings[0], numbers, options.id)
    return texts[0].name if texts else None


def is_prose(column: Column) -> bool:
    """Tell whether a column is called "text", or holds sentences of which over a fifth differ."""
    if not column.is_text or column.is_nested or usual.is_named(column.name, usual.LABEL_WORD):
        return False
    if usual.normalize_name(column.name) == "text":
        return True
    is_long = median(len(cell.split(None, _MIN_WORDS)) for cell in column.sample) >= _MIN_WORDS
    return is_long and 5 * len(set(column.sample)) > len(column.sample) and not column.is_lists


def is_vector(numbers: list[Column]) -> bool:
    """Tell a vector of features from a few facts: many columns, a series, or a cell of many."""
    names = [column.name for column in numbers]
    is_long = len(numbers) > _MAX_FACTS or len(usual.in_series(names)) > 2
    return is_long or any(column.is_vectors for column in numbers)


def _are_few_and_whole(numbers: list[Column]) -> bool:
    return not (is_vector(numbers) or any(column.is_fractional for column in numbers))


def _as_files(column: Column, kind: FileType) -> Reading:
    return Reading(f'the {kind.plural} in "{column.name}"', {"features": [column.name]})


def _as_numbers(table: Table, numbers: list[Column], id: str | None) -> Reading:
    names = table.as_patterns(column.name for column in numbers)
    keywords = {"features": names} | ({"id": id} if id else {})
    return Reading(f"the numbers in {quoted(names, 3)}", keywords)


def _or_numbers(
    table: Table, options: ReadOptions, first: Reading, numbers: list[Column], id: str | None
) -> InputError:
    second = _as_numbers(table, numbers, id)
    problem = f"the samples could be {first.description}, or {second.description}."
    return ambiguity(f"{table.source}: {problem}", [first, second], options)


def _several_files(
    table: Table, options: ReadOptions, key: Column, files: list[str], numbers: list[Column]
) -> InputError:
    problem = (
        f'{table.source}: the names in "{key.name}" are only the start of files\' names '
        f"({listing(files, 4)}). A sample is one file, so list it by its whole name. If it has a "
        "picture per channel, join those into one picture."
    )
    return ambiguity(problem, [_as_numbers(table, numbers, key.name)] if numbers else [], options)
