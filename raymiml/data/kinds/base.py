"""The interface of a kind of sample, with defaults for arrays in memory and for files."""

import base64
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.executor import batch_slices
from raymiml.core.progress import stage
from raymiml.storage.location import Location, has_ending
from raymiml.storage.prefetch import in_memory, map_on_threads, prefetch

_ROWS_PER_UPDATE = 4096

Decoded = TypeVar("Decoded")

N_CORES = min(16, os.cpu_count() or 1)


class LoadCheck(NamedTuple):
    """What loading every stored sample has found.

    digests: the SHA-256 of each file's content, by its reference.
    problems: why a sample cannot be loaded, by its reference.
    """

    digests: dict[Any, Any]
    problems: dict[Any, str]

    @property
    def errors(self) -> list[str]:
        """The problems, with that of several parts of one file once."""
        return list(dict.fromkeys(self.problems.values()))


class EmbeddedMedia(NamedTuple):
    """An image or a sound that a page holds as a data URI, and its alt text or caption."""

    content: bytes
    media_type: str
    description: str

    @property
    def uri(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"


class SampleKind:
    """Checks, groups, loads and shows the samples of one kind, and names their encoder.

    name, noun: what `LabeledData.kind` gives, and its singular.
    default_method: the method that a job uses if it names none.
    endings: those of its files' names, in small letters, if samples can be given as files.
    is_file: whether each sample stays a file, which is loaded where the work runs.
    has_instances: whether a sample is a bag, or is encoded as one.
    has_spans: whether those instances follow each other, each with a start and an end.
    is_timed: whether those are seconds of sound.
    joins_gaps: whether two such instances are neighbours even if something lies between them.
    encoder: its `Encoder` as "module:Class", unless the samples are arrays already. The module is
        imported only when it is needed, since most import torch.
    encoder_settings: the estimator's settings that the encoder depends on.
    batch_size: how many samples `predict` takes at a time.
    max_amount: how much of its `unit` a batch has at most, unless one sample has more.
    shard_size: how many `embed` puts in a shard.
    hints: what to tell a caller who gave another kind in place of this one, by that kind's name.
    """

    name: ClassVar[str]
    noun: ClassVar[str]
    default_method: ClassVar[str] = "coasl"
    endings: ClassVar[tuple[str, ...]] = ()
    is_file: ClassVar[bool] = False
    has_instances: ClassVar[bool] = False
    has_spans: ClassVar[bool] = False
    is_timed: ClassVar[bool] = False
    joins_gaps: ClassVar[bool] = False
    encoder: ClassVar[str | None] = None
    encoder_settings: ClassVar[tuple[str, ...]] = ()
    batch_size: ClassVar[int] = 4096
    max_amount: ClassVar[float] = math.inf
    shard_size: ClassVar[int] = 8192
    hints: ClassVar[Mapping[str, str]] = {}

    def check(self, X: Any, ids: list[str]) -> Any:
        """Convert a caller's array or list to this kind's form, or give None for another kind."""

    def coerce(self, X: Any) -> Any:
        """Rewrite samples that are known to be of this kind, but that `check` may not recognise."""
        return X

    def has_name(self, name: str) -> bool:
        """Tell whether a path or URI ends as the files of this kind do."""
        return has_ending(name, self.endings)

    def matrices(self, X: Any) -> list[np.ndarray]:
        """List the (rows, features) arrays that hold the samples' numbers, if they have any."""
        return []

    def n_features(self, X: Any) -> int:
        """Give the width of an instance or a vector, or 0 if the samples are no numbers."""
        return next((int(matrix.shape[1]) for matrix in self.matrices(X)), 0)

    def bag_sizes(self, X: Any) -> np.ndarray:
        """Count each sample's instances."""
        return np.ones(len(X), dtype=int)

    @property
    def unit(self) -> str:
        """What `amounts` counts, for a display of progress."""
        return self.name

    def seconds(self, X: Any) -> np.ndarray:
        """Give each sample's length, if the kind `is_timed`."""
        return np.zeros(len(X))

    def amounts(self, X: Any) -> np.ndarray:
        """Give a whole number for each sample, which grows with the work to encode it."""
        return np.ones(len(X), dtype=int)

    def batches(self, amounts: np.ndarray, size: int) -> list[slice]:
        """Cut samples into batches of at most `size`, which keep to `max_amount`."""
        starts, total = [0], 0
        for row, amount in enumerate(amounts.tolist()):
            if row - starts[-1] == size or (total and total + amount > self.max_amount):
                starts.append(row)
                total = 0
            total += amount
        return [slice(*ends) for ends in pairwise([*starts, len(amounts)])]

    def fingerprint(self, X: Any) -> str:
        """Digest all samples, so that a resumed run can tell that they have changed."""
        return digest(self.matrices(X), None)

    def groups(self, X: Any) -> list[str]:
        """Name what each sample is a part of, if samples can be parts. No split cuts those."""
        return []

    def files(self, X: Any) -> list[str]:
        """List the absolute paths or URIs that are opened where the samples are loaded."""
        return []

    def for_workers(self, X: Any) -> Any:
        """Give the samples in a form that a process with another working directory can load."""
        return X

    def check_loading(self, X: Any) -> LoadCheck:
        """Load every sample that stays on storage, once."""
        return LoadCheck({}, {})

    def preview(self, sample: Any, span: Sequence[float], n_shown: int) -> EmbeddedMedia | str:
        """Give the part of a sample around a span, to play or to read. `n_shown` share the page."""
        return f"{span[0]:g} to {span[1]:g}"

    def load_thumbnails(
        self, X: Any, side: int, max_bytes: int, settings: Mapping[str, Any]
    ) -> Sequence[bytes | None]:
        """Load each sample as a JPEG within these limits, if it can be shown.

        settings: those of the encoder, or its config, so that a sample looks as it does to that.
        """
        return [None] * len(X)


def digest(arrays: Sequence[np.ndarray], names: object) -> str:
    """Hash arrays by their shapes and values, along with anything that JSON can hold."""
    hashed = hashlib.sha256(json.dumps(names).encode())
    for array in arrays:
        hashed.update(str(array.shape).encode())
        for rows in batch_slices(len(array), _ROWS_PER_UPDATE):
            hashed.update(np.ascontiguousarray(array[rows], dtype=np.float64).tobytes())
    return hashed.hexdigest()


def load_samples(
    references: Sequence[Any], decode: Callable[[bytes, str], Decoded], n_threads: int = 1
) -> Iterator[Decoded]:
    """Yield `decode(content, reference)` for each sample, in order.

    Each file costs one request, and the requests overlap. `n_threads` of them are decoded at once.
    A sample that is in memory is its content.
    """
    return map_on_threads(lambda f: decode(_read(f), f.shown), _files(references), n_threads)


def _files(references: Sequence[Any], name: str = "a picture") -> Iterator[Location]:
    return prefetch(in_memory(own, name) if isinstance(own, bytes) else own for own in references)


def _read(file: Location) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError as error:
        raise InputError(str(error)) from error


def as_paths(X: Any) -> list[str] | None:
    """Give a list of paths as strings, or None if it is anything else."""
    are_paths = isinstance(X, list) and all(isinstance(item, str | os.PathLike) for item in X)
    return list(map(os.fspath, X)) if are_paths else None


class FileKind(SampleKind):
    """A kind whose samples are a list of references, each the path or URI of a file."""

    is_file, batch_size = True, 256

    def check(self, X: Any, ids: list[str]) -> Any:
        paths = as_paths(X)
        return paths if paths and self.has_name(paths[0]) else None

    def check_content(self, content: bytes, reference: str) -> None:
        """Decode one file, and raise an `InputError` that names it if that fails."""

    def fingerprint(self, X: Any) -> str:
        """Digest the files' names from the first one's folder, so that the folder can move.

        Their content is digested by `check_loading`, which has to read it anyway.
        """
        return digest([], [os.path.relpath(path, os.path.dirname(X[0]) or ".") for path in X])

    def for_workers(self, X: Any) -> list[str]:
        return [Location.of(path).absolute for path in X]

    def files(self, X: Any) -> list[str]:
        return self.for_workers(X)

    def check_loading(self, X: Any) -> LoadCheck:
        def digest_of(file: Location) -> str:
            self.check_content(content := _read(file), file.shown)
            return hashlib.sha256(content).hexdigest()

        references = list(dict.fromkeys(X))
        files = _files(references, "its picture")
        return self._check_each(digest_of, files, references, 2 * N_CORES)

    def _check_each(
        self, check: Callable[[Any], Any], files: Iterable[Any], keys: list[Any], n_threads: int
    ) -> LoadCheck:
        """Put what `check` gives for each file, or else its problem, under that file's key."""

        def attempt(file: Any) -> Any:
            try:
                return check(file)
            except InputError as error:
                return error

        found = LoadCheck({}, {})
        with stage(f"Checking {self.name}", total=len(keys)) as progress:
            results = map_on_threads(attempt, files, n_threads)
            for key, result in zip(keys, progress.track(results), strict=True):
                if isinstance(result, InputError):
                    found.problems[key] = str(result)
                else:
                    found.digests[key] = result
        return found
