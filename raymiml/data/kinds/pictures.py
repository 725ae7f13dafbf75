"""Pictures: a list of paths or URIs. The files are loaded where the work runs."""

import io
import os
from typing import Any

from raymiml.data.kinds.base import SampleKind, digest
from raymiml.data.pictures import find_unreadable, open_picture
from raymiml.storage.location import Location

_THUMBNAIL_SIZE = 240


class Pictures(SampleKind):
    """Samples that are picture files."""

    name, noun, is_stored = "pictures", "picture", True

    def check(self, X: Any, ids: list[str]) -> list[str] | None:
        are_paths = isinstance(X, list) and all(isinstance(item, str | os.PathLike) for item in X)
        return [os.fspath(path) for path in X] if are_paths else None

    def matches(self, X: Any) -> bool:
        return isinstance(X[0], str)

    def fingerprint(self, X: Any) -> str:
        """Digest the files' names from the first one's folder, so that the folder can move."""
        return digest([], [os.path.relpath(path, os.path.dirname(X[0]) or ".") for path in X])

    def duplicate_keys(self, X: Any) -> list[str]:
        return X

    def for_workers(self, X: Any) -> list[str]:
        return [Location.of(path).absolute for path in X]

    def load_errors(self, X: Any) -> list[str]:
        return find_unreadable(X)

    def load_thumbnail(self, sample: str) -> bytes:
        picture, content = open_picture(sample, _THUMBNAIL_SIZE), io.BytesIO()
        picture.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        # A picture's own comment and profile have no place in a page that may be passed on.
        picture.info.clear()
        picture.save(content, "JPEG", quality=85)
        return content.getvalue()
