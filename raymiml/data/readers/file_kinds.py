"""The files that a list or a folder has for its samples: their kinds and their paths."""

import posixpath
import re
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import NamedTuple

from raymiml.data import kinds
from raymiml.data.align import Schema
from raymiml.data.label_lists import in_natural_order
from raymiml.storage.location import Location
from raymiml.storage.uri import has_ending, is_uri

# Hidden files, and the thumbnails and bins of Synology, QNAP, macOS, Windows and Linux.
_SYSTEM_FILE = re.compile(
    r"(?i)(\A|/)(\.[^/]+|@eaDir|#recycle|#snapshot|@Recycle|@Recently-Snapshot|__MACOSX|Icon\r"
    r"|\$RECYCLE\.BIN|System Volume Information|(eh)?Thumbs\.db|desktop\.ini|lost\+found)(/|\Z)"
)
# CLAM writes these under a slide's name too. They hold no features.
_CLAM_BY_PRODUCTS = ("patches", "masks", "stitches")


def is_array_name(name: str) -> bool:
    return has_ending(name, (".npy", ".h5", ".hdf5", ".pt", ".pth"))


def is_bag_name(name: str) -> bool:
    return is_array_name(name) or has_ending(name, (".csv", ".tsv", ".parquet"))


def is_sample_name(name: str) -> bool:
    """Tell whether a name can only be a sample's. A table or a text may hold anything."""
    return is_array_name(name) or any(k.is_file and k.has_name(name) for k in kinds.file_kinds())


def without_clam_copies(paths: list[str]) -> list[str]:
    """Keep one of the files that CLAM writes per slide.

    `h5_files/ID.h5` has the features of `pt_files/ID.pt`, and their coordinates too.
    """
    parts = [(*posixpath.split(posixpath.dirname(p)), posixpath.basename(p)) for p in paths]
    keys = [(above, folder, name.rpartition(".")[0]) for above, folder, name in parts]
    in_h5 = {(above, stem) for above, folder, stem in keys if folder == "h5_files"}
    has_features = any(folder in ("h5_files", "pt_files") for _, folder, _ in keys)
    return [
        path
        for path, (above, folder, stem) in zip(paths, keys, strict=True)
        if not (folder == "pt_files" and (above, stem) in in_h5)
        if not (folder in _CLAM_BY_PRODUCTS and has_features)
    ]


class FileType(NamedTuple):
    """What some files are called in a message, and the test of a file's name."""

    plural: str
    has_name: Callable[[str], bool]
    has_instances: bool = True

    @classmethod
    def of(cls, kind: kinds.SampleKind) -> "FileType":
        return cls(kind.name, kind.has_name, kind.has_instances)


PICTURES = FileType.of(kinds.KINDS["pictures"])
RECORDINGS = FileType.of(kinds.KINDS["recordings"])
TEXT_FILES = FileType.of(kinds.KINDS["texts"])
BAG_FILES = FileType("files of features", is_bag_name)
SAMPLE_FILES = FileType("files", is_sample_name)


def file_kinds(schema: Schema | None = None) -> list[FileType]:
    """List the kinds of file that a list may name, or the one that a model takes."""
    if not schema:
        return [BAG_FILES, *map(FileType.of, kinds.file_kinds())]
    if (own := schema.sample_kind).endings:
        return [FileType.of(own)]
    return [BAG_FILES] if own.has_instances else []


def kind_of_files(names: list[str]) -> FileType:
    """Tell from the endings what some listed files are. Without a known one they are pictures."""
    return next((kind for kind in file_kinds() if any(map(kind.has_name, names))), PICTURES)


def is_absolute(path: str) -> bool:
    return is_uri(path) or path.startswith("/") or bool(PureWindowsPath(path).drive)


def resolve_path(path: str, folder: Location) -> str:
    """Make a listed picture's path absolute. Lists written on Windows hold backslashes."""
    if is_absolute(path):
        return path
    return (folder / path.replace("\\", "/").removeprefix("./")).absolute


def is_system_file(path: str) -> bool:
    """Tell by its relative path whether a file or folder is the system's, and none of a user's."""
    return _SYSTEM_FILE.search(path) is not None


def file_sizes(folder: Location, recursive: bool = True) -> dict[str, int]:
    """Give the bytes of each file in and below a folder, by its relative path."""
    files = (info for info in folder.entries(recursive) if info.is_file)
    return {info.path[len(folder.path) :].lstrip("/"): info.size for info in files}


def list_files(folder: Location) -> list[str]:
    """List the relative paths of the files in and below a folder, apart from the system's."""
    return in_natural_order(name for name in file_sizes(folder) if not is_system_file(name))
