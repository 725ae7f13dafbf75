"""Pictures: a list of paths or URIs. The files are loaded where the work runs."""

import io
import os
from typing import Any

from raymiml.data.kinds.stored import StoredKind, load_samples
from raymiml.data.pictures import decode_picture

_THUMBNAIL_SIZE = 240


class Pictures(StoredKind):
    """Samples that are picture files."""

    name, noun = "pictures", "picture"

    def check(self, X: Any, ids: list[str]) -> list[str] | None:
        are_paths = isinstance(X, list) and all(isinstance(item, str | os.PathLike) for item in X)
        return [os.fspath(path) for path in X] if are_paths else None

    def matches(self, X: Any) -> bool:
        return isinstance(X[0], str)

    def check_content(self, content: bytes, reference: str) -> None:
        decode_picture(content, reference, 1)

    def load_thumbnail(self, sample: str) -> bytes:
        (jpeg,) = load_samples([sample], _as_thumbnail)
        return jpeg


def _as_thumbnail(content: bytes, reference: str) -> bytes:
    picture = decode_picture(content, reference, _THUMBNAIL_SIZE, keep_shape=True)
    # A picture's own comment and profile have no place in a page that may be passed on.
    picture.info.clear()
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return jpeg.getvalue()
