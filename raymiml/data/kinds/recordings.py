"""Recordings: a list of paths or URIs of sound files. Each becomes a bag of windows."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from raymiml.core.errors import InputError
from raymiml.core.messages import counted
from raymiml.core.progress import stage
from raymiml.data import recordings
from raymiml.data.kinds.base import EmbeddedMedia, LoadCheck
from raymiml.data.kinds.files import FileKind
from raymiml.data.recordings import Checked, Part, check_recording, is_recording_name
from raymiml.storage.location import Location
from raymiml.storage.prefetch import map_on_threads

log = logging.getLogger(__name__)

_MAX_THREADS = 16
_ULTRASONIC_RATE = 100_000
# The sound of all previews together. At about 6 kB a second, it takes 10 MB as base64.
_TOTAL_SECONDS, _MAX_SECONDS = 1200, 30


class Recordings(FileKind):
    """Samples that are sound files, or parts of them."""

    name, noun, default_method = "recordings", "recording", "imimlc"
    endings = recordings.SUFFIXES
    has_instances = has_spans = True
    encoder = "raymiml.encoders.recording_encoder:RecordingEncoder"
    encoder_settings = ("encoder", "pretrained", "window", "hop", "band")
    # A recording may be hours long, and its windows are all held until it has been scored.
    batch_size, shard_size = 8, 512

    def has_name(self, name: str) -> bool:
        return is_recording_name(name)

    def groups(self, X: Any) -> list[str]:
        return [Part.of(reference).file for reference in X]

    def for_workers(self, X: Any) -> list[str]:
        parts = map(Part.of, X)
        return [part._replace(file=Location.of(part.file).absolute).reference for part in parts]

    def files(self, X: Any) -> list[str]:
        return list(dict.fromkeys(self.groups(self.for_workers(X))))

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

    def preview(self, sample: Any, span: Sequence[float], n_shown: int) -> EmbeddedMedia:
        seconds = min(_MAX_SECONDS, max(_TOTAL_SECONDS / n_shown, span[1] - span[0]))
        return sound_of(part_around(sample, span, seconds))


def part_around(reference: str, span: Sequence[float], seconds: float) -> Part:
    """Choose that many seconds of a recording, with the span as near their middle as it can be."""
    part = Part.of(reference)
    length = recordings.duration(part.file)
    last = min(part.end or length, length)
    start = max(part.start, min((sum(span) - seconds) / 2, last - seconds))
    return Part(part.file, start, min(start + seconds, last))


def sound_of(clip: Part) -> EmbeddedMedia:
    """Encode a clip, and describe it by its times and its file's length."""
    length, end = recordings.duration(clip.file), clip.end or 0
    times = f"{clip.start:,.1f} to {end:,.1f} s of" if end - clip.start < length else "All"
    content = recordings.as_mp3(clip.reference, end - clip.start)
    return EmbeddedMedia(content, "audio/mpeg", f"{times} {length:,.1f} s")


def _checked_or_error(file: str) -> Checked | str:
    if not is_recording_name(file):
        return f"{file}: its name does not end as a recording's does."
    try:
        return check_recording(file)
    except InputError as error:
        return str(error)
