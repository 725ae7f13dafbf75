"""Refuse a list whose samples are files of a kind that raymiml does not read."""

from raymiml.core.errors import InputError
from raymiml.core.messages import listing, quoted
from raymiml.data.pictures import is_picture_name
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.file_kinds import is_array_name
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.table import Table
from raymiml.data.recordings import is_recording_name


def refuse_unread_samples(
    table: Table, key: Column, files: list[str], numbers: list[Column], options: ReadOptions
) -> None:
    """Raise if `files`, which one cell of the column `key` names, are such a sample.

    numbers: the columns that could be learned from instead.
    """
    if sum(map(is_picture_name, files)) > 1:
        kind, mend = "a picture per channel", "Join each sample's channels into one picture"
    elif not numbers and any(map(is_array_name, files)):
        kind, mend = "files of features with a suffix", "List them by their whole names"
    elif not numbers and any(map(is_recording_name, files)) and not _are_whole(key):
        kind, mend = "recordings with a suffix", "List them by their whole names"
    else:
        return
    problem = (
        f"{table.source}: each sample has {kind} ({listing(files, 4)}), which raymiml does not "
        f"read. {mend}."
    )
    if not numbers:
        raise InputError(problem)
    names = [column.name for column in numbers]
    reading = Reading(f"only the numbers {quoted(names, 3)}", {"id": key.name, "features": names})
    raise ambiguity(problem, [reading], options)


def _are_whole(key: Column) -> bool:
    return any(map(is_recording_name, key.sample))
