"""The syntax of a URI: its parts, and the escapes that a file's name needs in one."""

import os
import posixpath
import re
from typing import NamedTuple

# A question mark starts the options only if one follows. Otherwise it belongs to a name.
_PARTS = re.compile(r"(.*?://[^/?]*)(.*?)(\?(?:[\w-]+=.*)?)?", re.DOTALL)
_NEEDS_ESCAPE = re.compile(r"%(?=[0-9a-fA-F]{2})|\?")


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
