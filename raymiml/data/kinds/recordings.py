"""Recordings: a list of paths or URIs of sound files. Each becomes a bag of windows."""

import logging
import os
from typing import Any

from raymiml.core.errors import InputError
from raymiml.core.messages import counted
from raymiml.core.progress import stage
from raymiml.data.kinds.base import LoadCheck, SampleKind, digest
from raymiml.data.kinds.stored import names_from_first_folder
from raymiml.data.recordings import Checked, Part, check_recording, is_recording_name
from raymiml.storage.location import Location
from raymiml.storage.prefetch import map_on_threads

log = logging.getLogger(__name__)

_MAX_THREADS = 16
_ULTRASONIC_RATE = 100_000


class Recordings(SampleKind):
    """Samples that are sound files, or parts of them."""

    name, noun, default_method = "recordings", "recording", "imimlc"
    has_instances = is_file = is_encoded_as_bags = True

    def check(self, X: Any, ids: list[str]) -> list[str] | None:
        if not (isinstance(X, list) and all(isinstance(item, str | os.PathLike) for item in X)):
            return None
        return paths if self.matches(paths := [os.fspath(path) for path in X]) else None

    def matches(self, X: Any) -> bool:
        return isinstance(X[0], str) and is_recording_name(X[0])

    def fingerprint(self, X: Any) -> str:
        return digest([], names_from_first_folder(X))

    def duplicate_keys(self, X: Any) -> list[str]:
        return X

    def for_workers(self, X: Any) -> list[str]:
        parts = map(Part.of, X)
        return [part._replace(file=Location.of(part.file).absolute).reference for part in parts]

    def files(self, X: Any) -> list[str]:
        return list(dict.fromkeys(Part.of(reference).file for reference in self.for_workers(X)))

    def check_loading(self, X: Any) -> LoadCheck:
        parts = {reference: Part.of(reference) for reference in X}
        files = list(dict.fromkeys(part.file for part in parts.values()))
        with stage("Checking recordings", total=len(files)) as progress:
            results = map_on_threads(
                _checked_or_error, files, min(_MAX_THREADS, os.cpu_count() or 1)
            )
            found = dict(zip(files, progress.track(results), strict=True))
        checked = {file: own for file, own in found.items() if isinstance(own, Checked)}
        if n_fast := sum(own.rate >= _ULTRASONIC_RATE for own in checked.values()):
            note = "%s could hold ultrasound. A model hears it only if its band is set to reach it."
            log.info(note, counted(n_fast, "recording"))
        digests = {
            reference: part._replace(file=checked[part.file].digest).reference
            for reference, part in parts.items()
            if part.file in checked
        }
        errors = [own for own in found.values() if isinstance(own, str)]
        errors += [
            f"{reference}: this is no part of a recording of {own.seconds:.1f} s."
            for reference, part in parts.items()
            if part.end is not None
            and (own := checked.get(part.file))
            and part.start >= min(part.end, own.seconds)
        ]
        return LoadCheck(digests, errors)


def _checked_or_error(file: str) -> Checked | str:
    if not is_recording_name(file):
        return f"{file}: its name does not end as a recording's does."
    try:
        return check_recording(file)
    except InputError as error:
        return str(error)
