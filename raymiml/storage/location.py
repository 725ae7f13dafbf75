"""Files and folders, local or at a URI, with atomic writes."""

import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from raymiml.core.errors import InputError

PathLike = str | os.PathLike[str]


def is_uri(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def _open_uri(uri: str) -> tuple[fs.FileSystem, str]:
    """Split a URI into a file system and a path on it.

    Making a file system may cost a request, so all files of a bucket share one.
    """
    parts = urlsplit(uri, allow_fragments=False)
    root = f"{parts.scheme}://{parts.netloc}/" + (f"?{parts.query}" if parts.query else "")
    filesystem, root_path = _file_system(root, os.getpid())
    return filesystem, root_path.rstrip("/") + unquote(parts.path)


@lru_cache(maxsize=32)
def _file_system(root: str, process_id: int) -> tuple[fs.FileSystem, str]:
    """Make a bucket's file system, once per process: a connection does not survive a fork."""
    filesystem, root_path = fs.FileSystem.from_uri(root)
    return filesystem, root_path


@dataclass(frozen=True)
class Location:
    """A file or folder on a pyarrow file system.

    `shown` is how the user spelled `path`, for messages.
    """

    filesystem: fs.FileSystem
    path: str
    shown: str

    @classmethod
    def of(cls, path: "PathLike | Location") -> "Location":
        """Make a location from a local path or a URI."""
        if isinstance(path, Location):
            return path
        shown = os.fspath(path)
        if not is_uri(shown):
            return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(shown)), shown)
        try:
            filesystem, inner_path = _open_uri(shown)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{shown}: this URI cannot be opened: {error}") from error
        return cls(filesystem, inner_path.rstrip("/"), shown)

    def __str__(self) -> str:
        return self.shown

    def __truediv__(self, name: str) -> "Location":
        shown = self._edit_shown(lambda base: posixpath.join(base, name))
        return Location(self.filesystem, posixpath.join(self.path, name), shown)

    def _edit_shown(self, edit: Callable[[str], str]) -> str:
        """Edit the shown path. A URI's query holds options, and has to stay at the end."""
        base = self.shown.partition("?")[0] if is_uri(self.shown) else self.shown
        return edit(base) + self.shown[len(base) :]

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        shown = self._edit_shown(lambda base: posixpath.dirname(base.rstrip("/")))
        return Location(self.filesystem, posixpath.dirname(self.path), shown)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def absolute(self) -> str:
        """The path or URI in a form that means the same from any working directory."""
        return self.path if self.is_local else self.shown

    def is_same(self, other: "Location") -> bool:
        """Tell whether both are one file or folder, following symbolic links."""
        if self.is_local and other.is_local:
            return os.path.realpath(self.path) == os.path.realpath(other.path)
        return self.path == other.path and bool(self.filesystem.equals(other.filesystem))

    def is_file(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type == fs.FileType.File)

    def is_dir(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type == fs.FileType.Directory)

    def names(self) -> list[str]:
        """List the folder's entries, apart from temporary files left by interrupted writes."""
        selector = fs.FileSelector(self.path, allow_not_found=True)
        names = (info.base_name for info in self.filesystem.get_file_info(selector))
        return sorted(name for name in names if not re.fullmatch(r"\..+\.[0-9a-f]{8}\.part", name))

    def open(self) -> pa.NativeFile:
        """Open the file for reading bytes."""
        if self.is_dir():
            raise InputError(f"{self}: this is a folder. Name a file.")
        if not self.is_file():
            raise FileNotFoundError(f"{self}: there is no such file.")
        try:
            return self.filesystem.open_input_file(self.path)
        except OSError as error:
            raise InputError(f"{self}: this file cannot be opened: {error}") from error

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def make_dir(self) -> None:
        try:
            self.filesystem.create_dir(self.path)
        except OSError as error:
            raise InputError(f"{self}: this folder cannot be made: {error}") from error

    @contextmanager
    def writing(self) -> Iterator[pa.NativeFile]:
        """Open a temporary file, which replaces this one only if the block does not raise."""
        if self.is_dir():
            raise InputError(f"{self}: this is a folder. Name a file to write.")
        self.parent.make_dir()
        temporary = (self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.part").path
        try:
            stream = self.filesystem.open_output_stream(temporary, compression=None)
        except OSError as error:
            raise InputError(f"{self}: this file cannot be written: {error}") from error
        try:
            with stream:
                yield stream
            self.filesystem.move(temporary, self.path)
        except BaseException:
            with suppress(OSError):
                self.filesystem.delete_file(temporary)
            raise

    def write(self, content: bytes | str) -> None:
        """Replace the file's content atomically."""
        with self.writing() as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
