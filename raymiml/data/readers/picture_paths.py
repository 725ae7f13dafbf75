"""Where listed pictures lie, and a folder of pictures without labels."""

from pathlib import PureWindowsPath

from pyarrow import fs

from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData, Origin, in_natural_order
from raymiml.data.pictures import is_picture_name
from raymiml.data.readers.options import ReadOptions
from raymiml.storage.location import Location, is_uri


def resolve(path: str, folder: Location) -> str:
    """A listed picture's absolute path. Lists that were written on Windows hold backslashes."""
    if is_uri(path) or path.startswith("/") or PureWindowsPath(path).drive:
        return path
    return (folder / path.replace("\\", "/").removeprefix("./")).absolute


def pictures_in(folder: Location) -> list[str]:
    """The names of all pictures in and below it, apart from hidden ones."""
    found = folder.filesystem.get_file_info(fs.FileSelector(folder.path, recursive=True))
    inner = (info.path[len(folder.path) :].lstrip("/") for info in found if info.is_file)
    names = in_natural_order(n for n in inner if is_picture_name(n) and "/." not in f"/{n}")
    if not names:
        raise InputError(f"{folder}: this folder holds no pictures. Name a file.")
    return names


def read_picture_folder(folder: Location, options: ReadOptions) -> LabeledData:
    options.refuse_all(folder, "a folder of pictures")
    names = pictures_in(folder)
    paths = [(folder / name).absolute for name in names]
    return LabeledData(paths, ids=names, origin=Origin(str(folder)))
