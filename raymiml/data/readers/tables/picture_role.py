"""Find the column of a table that names pictures."""

import re
from collections import Counter

from raymiml.core.messages import quoted
from raymiml.data.pictures import is_picture_name
from raymiml.data.readers.ambiguity import Reading, ambiguity, warn_of_reading
from raymiml.data.readers.file_search import FEW_FOLDERS, MAX_FOLDERS, FileSearch
from raymiml.data.readers.labels.unread_samples import refuse_unread_samples
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.label_roles import is_metadata
from raymiml.data.readers.tables.table import Table


def find_picture_column(
    table: Table, options: ReadOptions, free: list[Column], features: list[str], id: str | None
) -> str | None:
    """Find the column of pictures, by their endings or because the files are there."""
    if (
        len(features) > 1
        or table.is_events
        or (options.schema and options.schema.kind != "pictures")
    ):
        return None
    given = [table[name] for name in features or table.known_as("path")]
    own = given or [*free, *([table[id]] if id else [])]
    numbers = [] if given else [column for column in free if is_measure(table, column)]
    search = FileSearch(table.folder, options, FEW_FOLDERS if numbers else MAX_FOLDERS)
    found = with_endings = _with_endings(own, numbers)
    if found and found[0].name == options.id and numbers and _count_fractional(free):
        return None
    is_settled = numbers and (is_vector(numbers) or options.id or not options.path)
    if not found and (options.root or not is_settled):
        keys = [c for c in own if c.is_text or given or is_id(c) or c.name == table.names[0]]
        keys = [c for c in keys if not (c.is_nested or c.is_marks or c.is_fractional)]
        keys = [c for c in keys if c.name.lower() not in usual.LABEL_NAMES]
        found = [c for c in keys if (c.is_unique or not numbers) and search.finds(c.sample)]
        numbers = [column for column in numbers if column not in found and not options.root]
        for key in keys if not (found or _count_fractional(numbers)) else ():
            refuse_unread_samples(table, key, search.similar_files(key.sample), numbers, options)
    if len(found) > 1 and len(found := [c for c in found if search.finds(c.sample)] or found) > 1:
        readings = [Reading(f'those in "{c.name}"', {"features": [c.name]}) for c in found]
        raise ambiguity(f"{table.source}: several columns name pictures.", readings, options)
    if not found or options.schema or not (_count_fractional(numbers) if with_endings else numbers):
        return found[0].name if found else None
    name, names = found[0].name, table.as_patterns(column.name for column in numbers)
    pictures = Reading(f'the pictures in "{name}"', {"features": [name]})
    vectors = Reading(f"the numbers in {quoted(names, 3)}", {"id": id or name, "features": names})
    problem = f"{table.source}: the samples could be {pictures[0]}, or {vectors[0]}."
    if with_endings and (is_vector(numbers) or not search.finds(found[0].sample)):
        raise ambiguity(problem, [pictures, vectors], options)
    has_measures = _count_fractional(numbers) and (len(numbers) > 1 or options.label_file)
    is_table = not with_endings and (has_measures or len(numbers) > 3)
    taken, other = (vectors, pictures) if is_table else (pictures, vectors)
    warn_of_reading(f"{problem} They are read as {taken.description}.", other, options)
    return None if is_table else name


def _with_endings(columns: list[Column], numbers: list[Column]) -> list[Column]:
    """List the columns with pictures' endings. One called "path" needs none, and comes alone."""
    texts = [column for column in columns if not (column.is_numeric or column.is_nested)]
    found = [column for column in texts if any(map(is_picture_name, column.sample))]
    for path in (column for column in texts if column.name.lower() == "path"):
        has_other_ending = any(re.search(r"\.\w{3,4}$", cell) for cell in path.sample)
        if path in found or not (has_other_ending or _count_fractional(numbers)):
            return [path]
    return found


def is_vector(numbers: list[Column]) -> bool:
    """Tell a feature vector from metadata: many columns, a numbered series, or a cell of many."""
    stems = Counter(column.name.rstrip("0123456789") for column in numbers)
    is_series = any(count > 2 for count in stems.values())
    return len(numbers) > 16 or is_series or any(column.is_vectors for column in numbers)


def _count_fractional(columns: list[Column]) -> int:
    return sum(column.is_fractional or column.is_vectors for column in columns[:100])


def is_measure(table: Table, column: Column) -> bool:
    is_other = is_metadata(table, column) or usual.is_usual_name(column.name)
    return (column.is_numeric or column.is_vectors) and not (is_other or column.is_mostly_marks)


def is_id(column: Column) -> bool:
    name = usual.normalize_name(column.name)
    return name in usual.ID_NAMES or name.endswith("_id")
