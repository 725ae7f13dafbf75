"""Find the files that a list or a folder has for its samples, and tell their kind."""

import logging
import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from raymiml.core.errors import InputError, listing
from raymiml.data import kinds
from raymiml.data.align import Schema
from raymiml.data.label_lists import in_natural_order
from raymiml.data.readers.options import Reading, ReadOptions, ambiguity
from raymiml.storage.location import Location, has_ending, is_uri

log = logging.getLogger(__name__)

# Hidden files, and the thumbnails and bins of Synology, QNAP, macOS, Windows and Linux.
_SYSTEM_FILE = re.compile(
    r"(?i)(\A|/)(\.[^/]+|@eaDir|#recycle|#snapshot|@Recycle|@Recently-Snapshot|__MACOSX|Icon\r"
    r"|\$RECYCLE\.BIN|System Volume Information|(eh)?Thumbs\.db|desktop\.ini|lost\+found)(/|\Z)"
)
# CLAM writes these under a slide's name too. They hold no features.
_CLAM_BY_PRODUCTS = ("patches", "masks", "stitches")

# A table that can be read without any other file is worth only a brief search.
_MAX_FOLDERS, _FEW_FOLDERS, _MAX_DEPTH = 2000, 50, 3
_N_PROBES = 12
_SLIDE_ENDING = re.compile(r"(?i)\.(svs|ndpi|mrxs|scn|vsi|bif|czi|sdpc|dcm|(ome\.|qp)?tiff?)\Z")
# Label Studio keeps an uploaded file in a folder of its own, with a random start to its name.
_UPLOAD_PREFIX = re.compile(r"\A(.*/)?upload/(\d+/)?[0-9a-zA-Z]{8}-")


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


_Sought = tuple[list[str], FileType]


@dataclass
class Lookups:
    """What searches below one folder have asked of storage, so that a later one need not again."""

    is_file: dict[str, bool] = field(default_factory=dict)
    listings: dict[str, tuple[list[str], list[str]]] = field(default_factory=dict)


class FileSearch:
    """A search for files by name, with or without their ending.

    It lists the nearest folders below `root`, or else below the list's own folder.
    is_foreign: the names are paths on another machine, so their first folders may be left off.
    """

    def __init__(
        self,
        folder: Location,
        options: ReadOptions,
        is_foreign: bool = False,
        lookups: Lookups | None = None,
        is_brief: bool = False,
    ) -> None:
        if options.root and not options.root.is_dir():
            raise InputError(f"{options.root}: there is no such folder. Mend --root.")
        self._base, self._options = options.root or folder, options
        self._may_shorten = is_foreign or options.root is not None
        self._max_folders = _FEW_FOLDERS if is_brief else _MAX_FOLDERS
        self._lookups, self.has_searched = lookups or Lookups(), False

    def share_found(self, names: Sequence[str], kind: FileType) -> float:
        """Estimate the share of the names that have a file of this kind. A URI counts as one."""
        probes = _probes(names)
        has_endings = any(map(kind.has_name, probes))
        if has_endings and (any(map(is_uri, probes)) or self._exist_as_written(probes)):
            return 1
        return sum(map(bool, self._matches(probes, kind))) / max(1, len(probes))

    def resolve(
        self, names: Sequence[str], source: object, kind: FileType, is_quiet: bool = False
    ) -> list[str]:
        """Give each file's absolute path. One that is not found keeps the path as written."""
        paths, probes = [resolve_path(name, self._base) for name in names], _probes(names)
        # A list may name a slide, which lies beside the file of its features.
        is_literal = kind != BAG_FILES or any(map(kind.has_name, probes))
        is_elsewhere = not self._may_shorten and all(map(is_absolute, probes))
        if is_literal and (is_elsewhere or self._exist_as_written(probes)):
            return paths
        folders = set()
        for number, found in enumerate(self._matches(names, kind)):
            if len(found) > 1:
                raise self._two_matches(names[number], found, source, kind)
            for path, folder in found.items():
                paths[number] = (self._base / path).absolute
                folders.add(folder or str(self._base))
        if folders and not is_quiet:
            where = listing(sorted(folders), 5)
            log.info("%s: the %s are found in %s.", source, kind.plural, where)
            self.has_searched = True
        return paths

    def files_with_suffix(self, names: Sequence[str]) -> list[str]:
        """List one name's files, if most names have such as "NAME_red.png"."""
        stems, found = set(map(posixpath.basename, _probes(names))), defaultdict(list)
        for folder, files, _ in self._listings:
            for file in filter(SAMPLE_FILES.has_name, files):
                if (stem := file.rpartition("_")[0]) in stems:
                    found[stem].append(folder + file)
        return sorted(found[min(found)]) if 2 * len(found) > len(stems) else []

    def _exist_as_written(self, names: Sequence[str]) -> bool:
        """Tell whether any of these is a file. Another store than the list's is not asked."""
        own = (name for name in names if not is_uri(name) or not self._base.is_local)
        return any(self._is_file(resolve_path(name, self._base)) for name in own)

    def _is_file(self, reference: str) -> bool:
        known = self._lookups.is_file
        if reference not in known:
            with suppress(InputError, OSError):
                known[reference] = Location.of(reference).is_file()
        return known.get(reference, False)

    def _matches(self, names: Sequence[str], sought: FileType) -> list[dict[str, str]]:
        """Give each name's files below the base, each with the folder that the name starts in."""
        for spelled, kind in self._spellings(names, sought):
            wanted, first_folders = set(spelled), {n.partition("/")[0] for n in spelled if "/" in n}
            found: dict[str, dict[str, str]] = defaultdict(dict)
            for folder, files, subfolders in self._listings:
                for first in first_folders.intersection(subfolders):
                    below = file_sizes(self._base / (folder + first))
                    files = files + [f"{first}/{n}" for n in below if not is_system_file(n)]
                for file in filter(kind.has_name, files):
                    for name in wanted.intersection((file, file.rpartition(".")[0])):
                        found[name][folder + file] = folder
                if self._options.root and found and not folder:
                    break
            if found:
                return [_without_copies(found[name]) for name in spelled]
        return [{} for _ in names]

    def _spellings(self, names: Sequence[str], kind: FileType) -> Iterator[_Sought]:
        """Yield the names as written, and then as other tools rename files.

        Each comes without more and more of the folders that all share. Those may always be left off
        as far as the name of the base itself.
        """
        features = FileType(kind.plural, lambda name: kind.has_name(name) and is_bag_name(name))
        forms, own_name = [(list(names), kind)], Location.of(self._base.absolute).name
        for pattern, own_kind in (_SLIDE_ENDING, features), (_UPLOAD_PREFIX, kind):
            renamed = [pattern.sub("", name) for name in names]
            if renamed != list(names) and len(set(renamed)) == len(set(names)):
                forms.append((renamed, own_kind))
        for form, own_kind in forms:
            paths = [name.replace("\\", "/").removeprefix("./") for name in form]
            shared = posixpath.commonprefix(paths).split("/")[:-1]
            for n_parts in range(len(shared) + 1):
                if not n_parts or self._may_shorten or shared[n_parts - 1] == own_name:
                    yield [path.split("/", n_parts)[-1] for path in paths], own_kind

    @cached_property
    def _listings(self) -> list[tuple[str, list[str], list[str]]]:
        """The nearest folders, each as a path that ends in a slash, its files and its folders."""
        listings, queue, known = list[Any](), deque([""]), self._lookups.listings
        while queue and len(listings) < self._max_folders:
            if (path := queue.popleft()) not in known:
                known[path] = files, folders = list[str](), list[str]()
                with suppress(OSError):
                    for info in (self._base / path[:-1] if path else self._base).entries():
                        if not (is_system_file(info.base_name) or info.base_name.startswith("__")):
                            (files if info.is_file else folders).append(info.base_name)
            listings.append((path, *known[path]))
            if path.count("/") < _MAX_DEPTH:
                queue += [f"{path}{name}/" for name in sorted(known[path][1])]
        return listings

    def _two_matches(
        self, name: str, found: dict[str, str], source: object, kind: FileType
    ) -> InputError:
        problem = f'{source}: "{name}" could be {" or ".join(sorted(found)[:4])}.'
        if len(folders := sorted(set(found.values()))) == 1:
            return InputError(f"{problem} Write the names with their endings.")
        roots = ((self._base / (folder[:-1] or ".")).shown for folder in folders)
        readings = [Reading(f"the {kind.plural} in {root}", {"root": root}) for root in roots]
        return ambiguity(problem, readings, self._options)


def _without_copies(found: dict[str, str]) -> dict[str, str]:
    return {p: found[p] for p in without_clam_copies(list(found))} if len(found) > 1 else found


def _probes(names: Sequence[str]) -> list[str]:
    distinct = [name for name in dict.fromkeys(names) if name]
    return distinct[:: 1 + len(distinct) // _N_PROBES]
