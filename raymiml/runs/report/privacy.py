"""What a report leaves out unless its job sets `report_details`: folders and unrelated columns."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict

from raymiml.config.job import Job, named_paths
from raymiml.data.readers.file_search import is_absolute
from raymiml.data.readers.tables.usual_names import END_TIMES, START_TIMES, is_named

_COORDINATES = re.compile("[xy]")


def shown_columns(names: Iterable[str], with_details: bool) -> list[str]:
    """Choose among metadata columns. Those that say where an instance lies are always shown."""
    return [n for n in names if with_details or is_named(n, START_TIMES, END_TIMES, _COORDINATES)]


def _shared_folder(ids: Iterable[str]) -> str:
    """Give the folder that holds all those ids that are absolute paths, or an empty text."""
    # commonpath would spoil a URI.
    start = os.path.commonprefix([name for name in ids if is_absolute(name)])  # noqa: RUF071
    return start[: max(0, start.rfind("/"), start.rfind("\\"))]


def without_shared_folder(ids: list[str]) -> list[str]:
    """Write "..." for the folder that absolute ids share. A trusted file may name them so."""
    folder = _shared_folder(ids)
    return [f"...{n.removeprefix(folder)}" if folder and is_absolute(n) else n for n in ids]


def folder_remover(job: Job, ids: Iterable[str]) -> Callable[[str], str]:
    """Make a function that writes "." for the data's folder in a text, and "..." for the others.

    Those are the folders of the files that a resolved job names, and that of the samples' ids.
    """
    paths = [path for path in named_paths(asdict(job)) if os.path.isabs(path)]
    own, *others = (posixpath.dirname(path.rstrip("/")) for path in [str(job.data.train), *paths])
    marks = {own: "."} if os.path.isabs(own) else {}
    for folder in sorted([*others, _shared_folder(ids)], key=len, reverse=True):
        marks.setdefault(folder, "...")
    # A command on Windows may spell a folder with either kind of slash.
    marks |= {folder.replace("/", os.sep): mark for folder, mark in marks.items()}
    # A value of --set may be JSON.
    marks |= {json.dumps(folder)[1:-1]: mark for folder, mark in marks.items()}
    if not (folders := [re.escape(folder) for folder in marks if folder.strip("/")]):
        return str
    pattern = re.compile(rf'(?<![\w./+-])({"|".join(folders)})(?=[/\\"]|$)')
    return lambda text: pattern.sub(lambda found: marks[found[0]], text)
