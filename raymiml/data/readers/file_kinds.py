"""The kinds of file that a list may name for a sample, told apart by their endings."""

import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple

from raymiml.data.kinds.texts import is_text_name
from raymiml.data.pictures import is_picture_name
from raymiml.data.recordings import is_recording_name
from raymiml.storage.uri import is_uri

_SLIDE_ENDING = re.compile(r"\.(svs|ndpi|mrxs|scn|vsi|bif|czi)\Z", re.IGNORECASE)
# CLAM writes these under a slide's name too. They hold no features.
_CLAM_BY_PRODUCTS = ("patches", "masks", "stitches")


def _path_of(name: str) -> str:
    return (name.partition("?")[0] if is_uri(name) else name).lower()


def is_array_name(name: str) -> bool:
    return _path_of(name).endswith((".npy", ".h5", ".hdf5", ".pt", ".pth"))


def is_bag_name(name: str) -> bool:
    return is_array_name(name) or _path_of(name).endswith((".csv", ".tsv", ".parquet"))


def is_sample_name(name: str) -> bool:
    """Tell whether a name can only be that of a sample's file. A table's may be anything."""
    return is_picture_name(name) or is_array_name(name)


def without_slide_ending(name: str) -> str:
    return _SLIDE_ENDING.sub("", name)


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


class FileKind(NamedTuple):
    """What some files are called in a message, and the test of a file's name."""

    plural: str
    has_name: Callable[[str], bool]

    @property
    def noun(self) -> str:
        return re.sub(r"s\b", "", self.plural, count=1)


PICTURES = FileKind("pictures", is_picture_name)
BAG_FILES = FileKind("files of features", is_bag_name)
RECORDINGS = FileKind("recordings", is_recording_name)
TEXT_FILES = FileKind("text files", is_text_name)
PICTURES_OR_ARRAYS = FileKind("files", is_sample_name)


def kind_of_files(names: list[str]) -> FileKind:
    """Tell from the endings what some listed files are. Without a known one they are pictures."""
    kinds = BAG_FILES, RECORDINGS, TEXT_FILES
    return next((kind for kind in kinds if any(map(kind.has_name, names))), PICTURES)
