"""Texts: a list of `Text`. Each becomes a bag of sentences."""

import os
from typing import Any

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import counted
from raymiml.data.kinds.base import SampleKind, digest
from raymiml.data.texts import Text
from raymiml.storage.documents import read_text, record_documents
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch
from raymiml.storage.uri import is_uri


def is_text_name(name: str) -> bool:
    return (name.partition("?")[0] if is_uri(name) else name).lower().endswith(".txt")


def read_texts(paths: list[str]) -> list[Text]:
    """Read text files, and name all that cannot be read."""
    texts, errors = [], []
    for file in prefetch(paths):
        try:
            texts.append(Text(read_text(file)))
        except (InputError, FileNotFoundError) as error:
            errors.append(str(error))
    if errors:
        raise InputError(
            f"{len(errors):,} of {counted(len(paths), 'text')} cannot be read. Replace them, take "
            "them off the list, or name their folder with --root:\n  " + "\n  ".join(errors)
        )
    record_documents(map(Location.of, paths))
    return texts


class TextKind(SampleKind):
    """Samples that are texts in memory. A caller may also give the paths of .txt files."""

    name, noun, default_method = "texts", "text", "imimlc"
    has_instances = is_encoded_as_bags = True

    def check(self, X: Any, ids: list[str]) -> list[Text] | None:
        if not (isinstance(X, list) and all(isinstance(item, str | os.PathLike) for item in X)):
            return None
        if any(isinstance(item, Text) for item in X):
            return [item if isinstance(item, Text) else Text(item) for item in X]
        paths = [os.fspath(path) for path in X]
        return read_texts(paths) if all(map(is_text_name, paths)) else None

    def matches(self, X: Any) -> bool:
        return isinstance(X[0], Text)

    def bag_sizes(self, X: Any) -> np.ndarray:
        return np.array([len(text.spans) for text in X])

    def fingerprint(self, X: Any) -> str:
        return digest([], X)

    def duplicate_keys(self, X: Any) -> list[str | None]:
        return [text.strip() or None for text in X]
