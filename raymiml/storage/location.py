"""Files and folders, local or at a URI, with atomic writes."""

import hashlib
import io
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from raymiml.core.credentials import with_escaped_credentials, without_credentials
from raymiml.core.errors import InputError

if TYPE_CHECKING:
    from raymiml.storage.s3 import S3Object

# A question mark starts the options only if one follows. Otherwise it belongs to a name.
_PARTS = re.compile(r"(.*?://[^/?]*)(.*?)(\?(?:[\w-]+=.*)?)?", re.DOTALL)
_NEEDS_ESCAPE = re.compile(r"%(?=[0-9a-fA-F]{2})|\?")

PathLike = str | os.PathLike[str]

# These have no folders to make, and a rename there is a copy.
_OBJECT_STORES = ("s3", "gcs", "abfs")
_UNWRITABLE = "this file cannot be written"
RECEIPT_ENDING = ".raymiml"
_PARTIAL_FILE = re.compile(r"\..+\.[0-9a-f]{8}\.part")
_UNLISTED = re.compile(rf"{_PARTIAL_FILE.pattern}|(?s:\..*){re.escape(RECEIPT_ENDING)}")


def is_uri(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


class Uri(NamedTuple):
    """The parts of a URI as written, such as `s3://bucket`, `/a%20b` and `?region=x`."""

    origin: str
    path: str
    query: str

    @classmethod
    def parse(cls, text: str) -> "Uri":
        parts = _PARTS.fullmatch(text)
        assert parts
        return cls(*parts.groups(""))

    def __str__(self) -> str:
        return "".join(self)

    @property
    def root(self) -> str:
        """The URI of the bucket, with the options."""
        return f"{self.origin}/{self.query}"

    def join(self, name: str) -> "Uri":
        """Append a relative path, whose every character stands for itself.

        Only what would be misread is escaped, since runs record their pictures' URIs.
        """
        escaped = _NEEDS_ESCAPE.sub(lambda found: f"%{ord(found[0]):02X}", name)
        return self._replace(path=normalize(posixpath.join(self.path, escaped)))


def normalize(path: str) -> str:
    """Resolve `.` and `..` in a URI's path. An object store would take them for names."""
    return posixpath.normpath("/" + path.lstrip("/")).rstrip("/")


def has_ending(name: str, endings: tuple[str, ...]) -> bool:
    """Tell whether a path ends so in any case, or a URI does before its options."""
    return (name.partition("?")[0] if is_uri(name) else name).lower().endswith(endings)


@lru_cache(maxsize=32)
def _file_system(root: str, process_id: int) -> tuple[fs.FileSystem, str]:
    """Make a bucket's file system, which may cost a request. A connection survives no fork."""
    return fs.FileSystem.from_uri(root)


def as_bytes(content: bytes | str) -> bytes:
    """Give what a file is to hold. Text is stored without credentials."""
    return without_credentials(content).encode() if isinstance(content, str) else content


class Sink(io.RawIOBase):
    """A stream that is being written. Its failures, such as a full disk, name the file."""

    def __init__(self, stream: pa.NativeFile, name: str) -> None:
        self._stream, self._name = stream, name
        self.checksum = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._stream.tell())

    def write(self, content: Any) -> int:
        self.checksum.update(content)
        with _naming_failure(self._name):
            return int(self._stream.write(content))

    def close(self) -> None:
        super().close()
        # A network's file system may report a full disk only now.
        with _naming_failure(self._name):
            self._stream.close()


@dataclass(frozen=True, repr=False)
class Location:
    """A file or folder on a pyarrow file system.

    `shown` is how the user spelled `path`. It and `absolute` can be opened again, so they keep a
    URI's credentials. `str` leaves those out, for messages. `path` has forward slashes on Windows
    too, as Arrow's listings have.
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
            absolute = os.path.abspath(os.path.expanduser(shown))
            return cls(fs.LocalFileSystem(), absolute.replace(os.sep, "/"), shown)
        uri = Uri.parse(shown := with_escaped_credentials(shown))
        try:
            filesystem, root_path = _file_system(uri.root, os.getpid())
        except (pa.ArrowException, OSError, ValueError) as error:
            # A traceback would show Arrow's own error, which quotes the credentials.
            raise InputError(f"{shown}: this URI cannot be opened: {error}") from None
        return cls(filesystem, root_path.rstrip("/") + normalize(unquote(uri.path)), shown)

    def __str__(self) -> str:
        return without_credentials(self.shown)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> "Location":
        if is_uri(self.shown):
            return Location.of(str(Uri.parse(self.shown).join(name)))
        path, shown = (os.path.join(base, name) for base in (self.path, self.shown))
        return Location(self.filesystem, path.replace(os.sep, "/"), shown)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        if is_uri(self.shown):
            return self / ".."
        shown = os.path.dirname(self.shown.rstrip("/" + os.sep))
        return Location(self.filesystem, os.path.dirname(self.path), shown)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def absolute(self) -> str:
        """The path or URI in a form that means the same from any working directory."""
        return self.path if self.is_local else self.shown

    def identity(self) -> tuple[object, object]:
        """Make a key that all names of one file or folder share.

        A local file's inode is the same through links, bind mounts and, where a file system ignores
        case, capitals. An object's path is the same whatever options its URI has.
        """
        if not self.is_local:
            return self.filesystem.type_name, self.path
        with suppress(OSError):
            # Some mounted file systems number no files.
            if (status := os.stat(self.path)).st_ino:
                return status.st_dev, status.st_ino
        return "local", os.path.realpath(self.path)

    def is_same(self, other: "Location") -> bool:
        return self.identity() == other.identity()

    def is_file(self) -> bool:
        return bool(self._file_type() == fs.FileType.File)

    def size(self) -> int:
        """Count the file's bytes, which are none if it is not there."""
        return int(self.filesystem.get_file_info(self.path).size) if self.is_file() else 0

    def is_dir(self) -> bool:
        if (file_type := self._file_type()) is not None:
            return bool(file_type == fs.FileType.Directory)
        # Credentials for the keys under `data/` may list those, but not ask about `data` itself.
        with suppress(InputError):
            return bool(self.entries())
        return False

    def _file_type(self) -> fs.FileType | None:
        """Ask what this is, or give None if S3 refuses, as it may for a key that is not there."""
        try:
            return self._ask(self.path).type
        except PermissionError:
            if self.is_local:
                raise
            return None

    def _ask(self, files: str | fs.FileSelector) -> Any:
        """Ask about files. S3's refusal, which Arrow marks only in its text, gets its class."""
        try:
            return self.filesystem.get_file_info(files)
        except OSError as error:
            if "AWS Error ACCESS_DENIED" in str(error):
                raise PermissionError(str(error)) from error
            raise

    def entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        """List what is in this folder, which need not exist."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        try:
            return list(self._ask(selector))
        except PermissionError as error:
            problem = "this folder may not be listed. Check your permissions."
            raise InputError(f"{self}: {problem} {error}") from error

    def names(self) -> list[str]:
        """List the folder's entries, apart from receipts and what interrupted writes have left."""
        return sorted(filterfalse(_UNLISTED.fullmatch, (own.base_name for own in self.entries())))

    def remove_partial_files(self, start: str) -> None:
        """Delete what killed writes have left of the files whose names have this start.

        The caller must hold the folder's lock.
        """
        for info in self.entries():
            if info.base_name.startswith(f".{start}") and _PARTIAL_FILE.fullmatch(info.base_name):
                self.filesystem.delete_file(info.path)

    def open(self) -> pa.NativeFile:
        """Open the file for reading bytes."""
        with self._explaining_read_errors():
            # Opening a named pipe would block.
            if self.is_local and not self.is_file():
                raise FileNotFoundError
            return self.filesystem.open_input_file(self.path)

    def read_bytes(self) -> bytes:
        """Read the whole file. On S3 this is one request."""
        if s3_object := self._s3_object():
            with self._explaining_read_errors():
                return s3_object.get()
        with self.open() as file, self._explaining_read_errors():
            return bytes(file.read())

    @contextmanager
    def _explaining_read_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Telling a folder from nothing would cost an object store two more requests.
            if self.is_local and self.is_dir():
                raise InputError(f"{self}: this is a folder. Name a file.") from None
            if isinstance(error, FileNotFoundError | NotADirectoryError):
                raise FileNotFoundError(f"{self}: there is no such file.") from None
            raise InputError(f"{self}: this file cannot be opened: {error}") from error

    def delete(self) -> None:
        self.filesystem.delete_file(self.path)

    def delete_folder(self) -> None:
        """Delete this folder and all in it. Arrow would ask a store about its bucket."""
        if self.has_folders and self.is_dir():
            self.filesystem.delete_dir(self.path)
        for entry in self.entries(recursive=True):
            if entry.is_file:
                self.filesystem.delete_file(entry.path)

    @property
    def has_folders(self) -> bool:
        return self.filesystem.type_name not in _OBJECT_STORES

    def make_dir(self) -> None:
        """Make this folder and those above it, unless the store has no folders."""
        if self.has_folders:
            with self._explaining_write_errors("this folder cannot be made"):
                self.filesystem.create_dir(self.path)

    @contextmanager
    def writing(self) -> Iterator[Sink]:
        """Open a temporary file, which replaces this one only if the block does not raise."""
        self._refuse_folder()
        with self._renaming() if self.has_folders else self._uploading() as stream:
            yield stream

    def write(self, content: bytes | str) -> None:
        """Replace the file's content atomically."""
        content = as_bytes(content)
        if s3_object := self._s3_object():
            self._refuse_folder()
            with self._explaining_write_errors():
                s3_object.put(io.BytesIO(content))
        else:
            with self.writing() as stream:
                stream.write(content)

    @contextmanager
    def _renaming(self) -> Iterator[Sink]:
        """Write beside this file, and rename at the end."""
        self.parent.make_dir()
        temporary = (self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.part").path
        with self._explaining_write_errors():
            stream = self.filesystem.open_output_stream(temporary, compression=None)
        try:
            with Sink(stream, str(self)) as sink:
                if self.is_local:
                    _copy_permissions(self.path, temporary)
                yield sink
            with _naming_failure(str(self)):
                self.filesystem.move(temporary, self.path)
        except BaseException:
            with suppress(OSError):
                self.filesystem.delete_file(temporary)
            raise

    @contextmanager
    def _uploading(self) -> Iterator[Sink]:
        """Write to the local disk, and upload at the end. A store shows only whole uploads."""
        if s3_object := self._s3_object():
            # The block may work for hours.
            with self._explaining_write_errors():
                s3_object.check_writable()
        # Windows could not open a `NamedTemporaryFile` a second time.
        with tempfile.TemporaryDirectory(prefix="raymiml-") as folder:
            spool = os.path.join(folder, "upload")
            name = f"{self} (on its way through {tempfile.gettempdir()})"
            with Sink(pa.OSFile(spool, "wb"), name) as sink:
                yield sink
            with self._explaining_write_errors():
                if s3_object:
                    with open(spool, "rb") as content:
                        s3_object.put(content)
                else:
                    fs.copy_files(spool, self.path, destination_filesystem=self.filesystem)

    def _refuse_folder(self) -> None:
        if self.is_dir():
            raise InputError(f"{self}: this is a folder. Name a file to write.")

    @contextmanager
    def _explaining_write_errors(self, problem: str = _UNWRITABLE) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{self}: {problem}: {error}") from error

    def _s3_object(self) -> "S3Object | None":
        if self.filesystem.type_name != "s3":
            return None
        from raymiml.storage.s3 import S3Object

        return S3Object(Uri.parse(self.shown).root, self.filesystem.region, self.path)


@contextmanager
def _naming_failure(name: str) -> Iterator[None]:
    """Add the file's name to the failure of a write, which neither Arrow nor the system does."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        named = OSError(f"{name}: {_UNWRITABLE}: {cause}")
        named.errno = error.errno
        raise named from error


def _copy_permissions(source: str, target: str) -> None:
    """Give `target` the mode of `source`, if that exists, and its group and owner if we may."""
    with suppress(OSError):
        status = os.stat(source)
        os.chmod(target, status.st_mode & 0o777)
        if hasattr(os, "chown"):
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "raymiml").expanduser()
