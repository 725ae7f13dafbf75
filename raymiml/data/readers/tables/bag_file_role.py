"""Find the column of a table that names a file of features for each bag."""

from raymiml.core.messages import quoted
from raymiml.data.pictures import is_picture_name
from raymiml.data.readers.ambiguity import Reading, ambiguity, warn_of_reading
from raymiml.data.readers.file_kinds import (
    BAG_FILES,
    PICTURES,
    PICTURES_OR_ARRAYS,
    is_array_name,
    is_bag_name,
)
from raymiml.data.readers.file_search import FEW_FOLDERS, MAX_FOLDERS, FileSearch
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.picture_role import is_id, is_measure, is_vector
from raymiml.data.readers.tables.table import Table
from raymiml.storage.uri import is_uri


def find_bag_file_column(
    table: Table, options: ReadOptions, free: list[Column], features: list[str], id: str | None
) -> str | None:
    """Find the column by its endings, or because the files are there.

    A table with numbers of its own is learned from as it is, unless a keyword asks for the files.
    """
    schema = options.schema
    if len(features) > 1 or table.is_events or (schema and schema.kind != "bags"):
        return None
    given = [table[name] for name in features or table.known_as("path")]
    own = given or [*free, *([table[id]] if id else [])]
    keys = [c for c in own if not (c.is_nested or c.is_marks or c.is_fractional)]
    if not schema and any(is_picture_name(c) for key in keys if key.is_text for c in key.sample):
        return None
    marks = [] if given else marks_beside_labels(free, options)
    numbers = [] if given else own_features(table, free, marks, options)
    if numbers and not options.root and (schema or is_vector(numbers) or not options.path):
        return None
    keys = [c for c in keys if (c.is_unique or not numbers) and (given or may_name(table, c))]
    search = FileSearch(table.folder, options, FEW_FOLDERS if numbers else MAX_FOLDERS)
    if numbers and not options.root:
        for key in keys:
            if any(map(is_array_name, search.sample_files(key.sample, BAG_FILES))):
                names = quoted((column.name for column in numbers), 3)
                problem = f"{table.source}: the samples are read as the numbers in {names}."
                warn_of_reading(problem, _reading(key), options)
        return None
    found = _columns_with_files(table, keys, search, options)
    if marks and not options.root:
        found = [column for column in found if search.share_found(column.sample, BAG_FILES)]
    if len(found) > 1:
        problem = f"{table.source}: several columns name files of features."
        raise ambiguity(problem, list(map(_reading, found)), options)
    return found[0].name if found else None


def _reading(column: Column) -> Reading:
    return Reading(f'the files of features named in "{column.name}"', {"features": [column.name]})


def marks_beside_labels(free: list[Column], options: ReadOptions) -> list[Column]:
    """List the 0/1 columns that may be features, since the labels stand elsewhere."""
    has_names = any(column.name.lower() in usual.LABEL_NAMES for column in free)
    has_labels = has_names or options.labels or options.label_file
    return [column for column in free if column.is_marks] if has_labels else []


def own_features(
    table: Table, free: list[Column], marks: list[Column], options: ReadOptions
) -> list[Column]:
    """List the columns that the table could be learned from without any file."""
    numbers = [column for column in free if is_measure(table, column)]
    numbers += marks if is_vector(marks) else []
    is_too_few = options.schema and len(numbers) < options.schema.n_features
    return [] if is_too_few and not any(column.is_vectors for column in numbers) else numbers


def may_name(table: Table, column: Column) -> bool:
    """Tell ids from a column such as "split", whose words may be names of other files."""
    if column.name.lower() in usual.LABEL_NAMES or column.name.lower() in ("split", "fold"):
        return False
    if is_id(column) or column.name == table.names[0]:
        return True
    return column.is_text and (column.is_unique or any(map(is_bag_name, column.sample)))


def _has_endings(column: Column) -> bool:
    """Tell whether the names alone show bags. A table's name needs to be a URI or a "path"."""
    is_path = column.name.lower() == "path"
    return any(
        is_array_name(n) or (is_bag_name(n) and (is_path or is_uri(n))) for n in column.sample
    )


def _columns_with_files(
    table: Table, keys: list[Column], search: FileSearch, options: ReadOptions
) -> list[Column]:
    """List the columns with telling endings, or else those with the most files that are there."""
    with_endings = [c for c in keys if c.is_text and _has_endings(c)]
    if len(with_endings) == 1:
        return with_endings
    shares = {}
    for column in with_endings or keys:
        files = search.sample_files(column.sample, BAG_FILES)
        has_arrays = any(map(is_array_name, files))
        share = search.share_found(column.sample, BAG_FILES)
        if has_arrays and not options.schema:
            # A name that fits both a picture and an array is refused.
            either = search.resolve(column.sample, table.source, PICTURES_OR_ARRAYS, is_quiet=True)
            share *= any(map(is_array_name, either))
        elif not has_arrays and share:
            # A table beside a picture holds its labels, and a few tables prove nothing.
            has_pictures = not options.schema and search.share_found(column.sample, PICTURES)
            share *= not has_pictures and (share > 0.5 or any(map(is_bag_name, column.sample)))
        shares[column] = share
    most = [column for column, share in shares.items() if share > 0.5]
    return most or [column for column, share in shares.items() if share] or with_endings
