"""Pictures: a list of paths or URIs. The files are loaded where the work runs."""

import io
import os
from functools import partial
from typing import Any

from raymiml.data.kinds.stored import StoredKind, load_samples
from raymiml.data.pictures import decode_picture

_QUALITIES = (85, 60)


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

    def load_thumbnails(self, X: Any, side: int, max_bytes: int) -> list[bytes]:
        return list(load_samples(X, partial(_as_thumbnail, side=side, max_bytes=max_bytes)))


def _as_thumbnail(content: bytes, reference: str, side: int, max_bytes: int) -> bytes:
    """Encode a picture as JPEG: at a lower quality, and then smaller, until it fits."""
    picture = decode_picture(content, reference, side, keep_shape=True)
    # A picture's own comment and profile have no place in a page that may be passed on.
    picture.info.clear()
    while True:
        for quality in _QUALITIES:
            picture.save(jpeg := io.BytesIO(), "JPEG", quality=quality)
            if jpeg.tell() <= max_bytes or max(picture.size) == 1:
                return jpeg.getvalue()
        side = max(1, int(0.9 * max(picture.size) * (max_bytes / jpeg.tell()) ** 0.5))
        picture.thumbnail((side, side))
