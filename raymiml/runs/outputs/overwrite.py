"""Refuse an output that would replace an input of the command."""

import os
from collections.abc import Iterable
from contextlib import suppress

from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.storage.location import Location, PathLike


def sample_files(data: object) -> list[str]:
    """List the files that a data set's samples are, or in which they stay."""
    return kind_of(data).files(data.X) if isinstance(data, LabeledData) else []


def refuse_replacing(
    targets: Iterable[Location], inputs: Iterable[PathLike | Location], what: str, remedy: str
) -> None:
    """Raise if one of `targets` is among `inputs`, directly or through links."""
    existing = {_identity(target): target for target in targets if target.is_file()}
    for source in map(Location.of, inputs) if existing else ():
        if target := existing.get(_identity(source)):
            alias = "" if str(source) == str(target) else f" ({source})"
            raise InputError(f"{target}: this is {what}{alias}, and would be replaced. {remedy}")


def _identity(file: Location) -> tuple[object, object]:
    """Make a key that all names of one file share.

    A local file's inode is the same through links, bind mounts and, where a file system ignores
    case, capitals. An object's path is the same whatever options its URI has.
    """
    if file.is_local:
        with suppress(OSError):
            status = os.stat(file.path)
            # Some mounted file systems number no files.
            if status.st_ino:
                return status.st_dev, status.st_ino
        return "local", os.path.realpath(file.path)
    return file.filesystem.type_name, file.path
