"""Texts: a list of `Text`. Each becomes a bag of sentences."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import counted
from raymiml.data.kinds.base import SampleKind, digest
from raymiml.data.kinds.files import as_paths
from raymiml.data.texts import Text
from raymiml.storage.documents import read_text, record_documents
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch

PATHS_HINT = "A list of strings means paths: give texts as Texts([...])."
_MAX_CHARACTERS, _CHARACTERS_BEFORE = 2500, 200


def is_text_name(name: str) -> bool:
    return TextKind().has_name(name)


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
    endings = (".txt",)
    has_instances = has_spans = joins_gaps = True
    encoder, encoder_settings = "raymiml.encoders.text_encoder:TextEncoder", ("encoder",)
    batch_size, shard_size = 256, 2048
    hints: ClassVar = {"pictures": PATHS_HINT}

    def check(self, X: Any, ids: list[str]) -> list[Text] | None:
        if not (paths := as_paths(X)):
            return None
        if any(isinstance(item, Text) for item in X):
            return [item if isinstance(item, Text) else Text(item) for item in X]
        return read_texts(paths) if all(map(self.has_name, paths)) else None

    def bag_sizes(self, X: Any) -> np.ndarray:
        return np.array([len(text.spans) for text in X])

    def fingerprint(self, X: Any) -> str:
        return digest([], X)

    def preview(self, sample: Any, span: Sequence[float], n_shown: int) -> str:
        if len(sample) <= _MAX_CHARACTERS:
            return sample
        start = max(0, int(span[0]) - _CHARACTERS_BEFORE)
        end = min(len(sample), start + _MAX_CHARACTERS)
        excerpt = "…" * (start > 0) + sample[start:end] + "…" * (end < len(sample))
        return f"[Characters {start + 1:,} to {end:,} of {len(sample):,}]\n{excerpt}"
