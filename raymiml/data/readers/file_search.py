"""Find the files that a list names: where it says, under `root`, or in the folders beside it."""

import logging
import posixpath
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.file_kinds import (
    BAG_FILES,
    PICTURES,
    SAMPLE_FILES,
    FileType,
    is_absolute,
    is_system_file,
    renamings,
    resolve_path,
    without_clam_copies,
)
from raymiml.data.readers.options import ReadOptions
from raymiml.storage.location import Location
from raymiml.storage.uri import is_uri

log = logging.getLogger(__name__)


MAX_FOLDERS = 2000
# A table that can be read without any other file is worth only a short search.
FEW_FOLDERS = 50
_MAX_DEPTH = 3
_N_PROBES = 12


class _Listing(NamedTuple):
    """The names in one folder. Its `path` starts at the search's base, and ends in a slash."""

    path: str
    files: list[str]
    folders: list[str]


@dataclass
class Lookups:
    """What searches below one folder have asked of storage, so that a later one need not again."""

    is_file: dict[str, bool] = field(default_factory=dict)
    listings: dict[str, _Listing] = field(default_factory=dict)


class FileSearch:
    """A search for files by name, with or without their ending.

    It lists the nearest `max_folders` folders below `root`, or else below the list's own folder.
    is_foreign: the names are paths on another machine, so their first folders may be left off.
    """

    def __init__(
        self,
        folder: Location,
        options: ReadOptions,
        max_folders: int = MAX_FOLDERS,
        is_foreign: bool = False,
        lookups: Lookups | None = None,
    ) -> None:
        if options.root and not options.root.is_dir():
            raise InputError(f"{options.root}: there is no such folder. Mend --root.")
        self._base, self._options, self._max_folders = options.root or folder, options, max_folders
        self._may_shorten = is_foreign or options.root is not None
        self._lookups = lookups or Lookups()
        self.has_searched = False

    def share_found(self, names: Sequence[str], kind: FileType) -> float:
        """Estimate the share of the names that have a file of this kind. A URI counts as one."""
        probes = _probes(names)
        if any(map(kind.has_name, probes)) and (
            any(map(is_uri, probes)) or self._exist_as_written(probes)
        ):
            return 1
        return sum(map(bool, self._matches(probes, kind))) / max(1, len(probes))

    def resolve(
        self,
        names: Sequence[str],
        source: object,
        kind: FileType = PICTURES,
        is_quiet: bool = False,
    ) -> list[str]:
        """Give each file's absolute path. One that is not found keeps the path as written."""
        written = [resolve_path(name, self._base) for name in names]
        probes = _probes(names)
        # A list may name a slide, which lies beside the file of its features.
        is_literal = kind != BAG_FILES or any(map(kind.has_name, probes))
        is_elsewhere = not self._may_shorten and all(map(is_absolute, probes))
        if is_literal and (is_elsewhere or self._exist_as_written(probes)):
            return written
        matches = self._matches(names, kind)
        for name, found in zip(names, matches, strict=True):
            if len(found) > 1:
                raise self._two_matches(name, found, source, kind)
        folders = sorted({found[0][0] or str(self._base) for found in matches if found})
        if folders and not is_quiet:
            log.info("%s: the %s are found in %s.", source, kind.plural, listing(folders, 5))
            self.has_searched = True
        pairs = zip(matches, written, strict=True)
        return [
            (self._base / "".join(found[0])).absolute if found else path for found, path in pairs
        ]

    def files_with_suffix(self, names: Sequence[str]) -> list[str]:
        """List one name's files, if most names have such as "NAME_red.png"."""
        stems = {posixpath.basename(name) for name in _probes(names)}
        found = defaultdict(list)
        for folder in self._listings:
            for file in filter(SAMPLE_FILES.has_name, folder.files):
                if (stem := file.rpartition("_")[0]) in stems:
                    found[stem].append(folder.path + file)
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

    def _matches(self, names: Sequence[str], kind: FileType) -> list[list[tuple[str, str]]]:
        """List each name's files, as a folder below the base and a path within that."""
        spellings = [(s, k) for own, k in renamings(names, kind) for s in self._spellings(own)]
        for spelled, kind in spellings:
            wanted, first_folders = set(spelled), {n.partition("/")[0] for n in spelled if "/" in n}
            found = defaultdict(list)
            for folder in self._listings:
                below = (self._files_below(folder, n) for n in folder.folders if n in first_folders)
                for file in folder.files + [file for files in below for file in files]:
                    if kind.has_name(file):
                        for name in wanted.intersection((file, file.rpartition(".")[0])):
                            found[name].append((folder.path, file))
                if self._options.root and found and not folder.path:
                    break
            if found:
                return [_without_copies(found.get(name, [])) for name in spelled]
        return [[] for _ in names]

    def _spellings(self, names: Sequence[str]) -> Iterator[list[str]]:
        """Yield the names as written, and then without more and more of the folders they share.

        Those may always be left off as far as the name of the base itself.
        """
        paths = [name.replace("\\", "/").removeprefix("./") for name in names]
        shared = posixpath.commonprefix(paths).split("/")[:-1]
        own_name = Location.of(self._base.absolute).name
        for n_parts in range(len(shared) + 1):
            if not n_parts or self._may_shorten or shared[n_parts - 1] == own_name:
                yield [path.split("/", n_parts)[-1] for path in paths]

    def _files_below(self, folder: _Listing, name: str) -> list[str]:
        place = self._base / (folder.path + name)
        entries = (info for info in place.entries(recursive=True) if info.is_file)
        paths = (name + info.path[len(place.path) :] for info in entries)
        return [path for path in paths if not is_system_file(path)]

    @cached_property
    def _listings(self) -> list[_Listing]:
        listings: list[_Listing] = []
        queue = deque([""])
        while queue and len(listings) < self._max_folders:
            path = queue.popleft()
            listings.append(found := self._listing(path))
            if path.count("/") < _MAX_DEPTH:
                queue += [f"{path}{name}/" for name in sorted(found.folders)]
        return listings

    def _listing(self, path: str) -> _Listing:
        known = self._lookups.listings
        if path not in known:
            found = _Listing(path, [], [])
            with suppress(OSError):
                for info in (self._base / path[:-1] if path else self._base).entries():
                    if not (is_system_file(info.base_name) or info.base_name.startswith("__")):
                        (found.files if info.is_file else found.folders).append(info.base_name)
            known[path] = found
        return known[path]

    def _two_matches(
        self, name: str, found: list[tuple[str, str]], source: object, kind: FileType
    ) -> InputError:
        problem = f'{source}: "{name}" could be {" or ".join(sorted(map("".join, found))[:4])}.'
        folders = sorted({folder for folder, _ in found})
        if len(folders) == 1:
            return InputError(f"{problem} Write the names with their endings.")
        roots = ((self._base / (folder[:-1] or ".")).shown for folder in folders)
        readings = [Reading(f"the {kind.plural} in {root}", {"root": root}) for root in roots]
        return ambiguity(problem, readings, self._options)


def _without_copies(found: list[tuple[str, str]]) -> list[tuple[str, str]]:
    if len(found) < 2:
        return found
    kept = without_clam_copies(["".join(match) for match in found])
    return [match for match in found if "".join(match) in kept]


def _probes(names: Sequence[str]) -> list[str]:
    distinct = [name for name in dict.fromkeys(names) if name]
    return distinct[:: 1 + len(distinct) // _N_PROBES]
