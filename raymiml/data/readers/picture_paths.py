"""Resolve the path of a listed picture, and list the pictures of a folder."""

from pathlib import PureWindowsPath

from raymiml.core.errors import InputError
from raymiml.data.label_lists import in_natural_order
from raymiml.data.readers.file_kinds import PICTURES
from raymiml.storage.location import Location
from raymiml.storage.uri import is_uri


def is_absolute(path: str) -> bool:
    return is_uri(path) or path.startswith("/") or bool(PureWindowsPath(path).drive)


def resolve_path(path: str, folder: Location) -> str:
    """Make a listed picture's path absolute. Lists written on Windows hold backslashes."""
    if is_absolute(path):
        return path
    return (folder / path.replace("\\", "/").removeprefix("./")).absolute


def list_files(folder: Location) -> list[str]:
    """List the relative paths of the files in and below a folder, apart from hidden ones."""
    found = folder.entries(recursive=True)
    relative = (info.path[len(folder.path) :].lstrip("/") for info in found if info.is_file)
    return in_natural_order(name for name in relative if "/." not in f"/{name}")


def list_pictures(folder: Location) -> list[str]:
    """List a folder's pictures as `list_files` does, refusing a folder that has none."""
    if not (names := list(filter(PICTURES.has_name, list_files(folder)))):
        raise InputError(f"{folder}: this folder holds no pictures. Name a file.")
    return names
