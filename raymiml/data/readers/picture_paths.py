"""Resolve the paths of listed pictures, and read a folder of pictures without labels."""

from pathlib import PureWindowsPath

from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData, Origin, in_natural_order
from raymiml.data.pictures import is_picture_name
from raymiml.data.readers.options import ReadOptions
from raymiml.storage.location import Location
from raymiml.storage.uri import is_uri


def resolve_path(path: str, folder: Location) -> str:
    """Make a listed picture's path absolute. Lists written on Windows hold backslashes."""
    if is_uri(path) or path.startswith("/") or PureWindowsPath(path).drive:
        return path
    return (folder / path.replace("\\", "/").removeprefix("./")).absolute


def list_pictures(folder: Location) -> list[str]:
    """List the relative paths of the pictures in and below a folder, apart from hidden ones."""
    found = folder.entries(recursive=True)
    relative = (info.path[len(folder.path) :].lstrip("/") for info in found if info.is_file)
    names = in_natural_order(n for n in relative if is_picture_name(n) and "/." not in f"/{n}")
    if not names:
        raise InputError(f"{folder}: this folder holds no pictures. Name a file.")
    return names


def read_picture_folder(folder: Location, options: ReadOptions) -> LabeledData:
    """Read all pictures in and below a folder as samples without labels."""
    options.refuse_all(folder, "a folder of pictures")
    names = list_pictures(folder)
    paths = [(folder / name).absolute for name in names]
    return LabeledData(paths, ids=names, origin=Origin(str(folder)))
