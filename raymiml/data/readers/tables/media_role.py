"""Find the column of a table that names recordings or text files."""

from raymiml.core.messages import quoted
from raymiml.data.readers.ambiguity import Reading, ambiguity, warn_of_reading
from raymiml.data.readers.file_kinds import PICTURES, RECORDINGS, TEXT_FILES, FileKind
from raymiml.data.readers.file_search import FEW_FOLDERS, MAX_FOLDERS, FileSearch
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.bag_file_role import marks_beside_labels, may_name, own_features
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.picture_role import is_vector
from raymiml.data.readers.tables.table import Table

_KINDS = {"recordings": RECORDINGS, "texts": TEXT_FILES}


def find_media_column(
    table: Table, options: ReadOptions, free: list[Column], features: list[str], id: str | None
) -> tuple[str, FileKind] | None:
    """Find the column by its endings or, for recordings, because the files are there.

    A table with numbers of its own is learned from as it is, unless a keyword or a model asks for
    the files: a row per call often names its recording.
    """
    schema = options.schema
    if len(features) > 1 or table.is_events or (schema and schema.kind not in _KINDS):
        return None
    given = [table[name] for name in features or table.known_as("path")]
    keys = given or [c for c in [*free, *([table[id]] if id else [])] if may_name(table, c)]
    keys = [c for c in keys if not (c.is_nested or c.is_marks or c.is_fractional)]
    numbers = (
        []
        if given or schema or options.root
        else own_features(table, free, marks_beside_labels(free, options), options)
    )
    if is_vector(numbers) or (numbers and not options.path):
        return None
    search = FileSearch(table.folder, options, FEW_FOLDERS if numbers else MAX_FOLDERS)
    for kind in [_KINDS[schema.kind]] if schema else _KINDS.values():
        found = [
            c for c in keys if c.is_text and 2 * sum(map(kind.has_name, c.sample)) > len(c.sample)
        ]
        if not found and (schema or kind == RECORDINGS):
            found = [c for c in keys if search.share_found(c.sample, kind) > 0.5]
            # A picture of a recording's spectrogram, beside it, is read as it always was.
            found = (
                found
                if schema
                else [c for c in found if not search.share_found(c.sample, PICTURES)]
            )
        readings = [
            Reading(f'the {kind.plural} in "{c.name}"', {"features": [c.name]}) for c in found
        ]
        if found and numbers:
            if found[0].is_unique and search.share_found(found[0].sample, kind):
                names = quoted((column.name for column in numbers), 3)
                warn_of_reading(
                    f"{table.source}: the samples are read as the numbers in {names}.",
                    readings[0],
                    options,
                )
            return None
        if len(found) > 1:
            raise ambiguity(
                f"{table.source}: several columns name {kind.plural}.", readings, options
            )
        if found:
            return found[0].name, kind
    return None
