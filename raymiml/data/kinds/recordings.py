"""Recordings: sound files, which are read a window at a time so that their length takes no memory.

A sample is a path or URI. With `#t=START,END` after it, in seconds, it is that part of the file.
"""

import hashlib
import io
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError, counted
from raymiml.data.kinds.base import N_CORES, EmbeddedMedia, FileKind, LoadCheck
from raymiml.data.kinds.sound_containers import FLAC_START, Content
from raymiml.storage.location import Location
from raymiml.storage.prefetch import map_on_threads

if TYPE_CHECKING:
    from raymiml.data.kinds.sound_decoding import Sound

log = logging.getLogger(__name__)

# In Hz: what is heard unless a model says otherwise.
DEFAULT_BAND = (20.0, 16_000.0)
_ULTRASONIC_RATE = 100_000
# The sound of all previews together. At about 6 kB a second, it takes 10 MB as base64.
_TOTAL_SECONDS, _MAX_SECONDS = 1200, 30
_PART = re.compile(r"(.*)#t=([\d.]+),([\d.]+)", re.DOTALL)
_NUMBERS_PER_BLOCK, _BYTES_PER_READ, _BYTES_PER_REQUEST = 2**19, 2**17, 2**22
# A last window, which ends with the recording, is added if this share of one is left over.
_MIN_REMAINDER = 0.1
# One value for this share of a window is digital silence.
_MIN_DROPOUT, _N_SAMPLED_FILES = 0.05, 20

_DATE = r"(?P<year>(19|20)\d\d)[-_.]?(?P<month>\d\d)[-_.]?(?P<day>\d\d)"
_TIME = r"(?P<hour>\d\d)[-_.:]?(?P<minute>\d\d)[-_.:]?(?P<second>\d\d)"
# As in 20240501_053000.WAV of AudioMoth, and NORTH_20240501$053000.wav of an older Song Meter.
_IN_NAME = re.compile(rf"(?<!\d){_DATE}[-_$T ]?{_TIME}(?!\d)")
_IN_HEADER = (
    # AudioMoth's comment, and the GUANO metadata of Song Meter and of bat detectors.
    re.compile(rf"Recorded at {_TIME} (?P<day>\d\d)/(?P<month>\d\d)/(?P<year>\d{{4}})"),
    re.compile(rf"(?m)^Timestamp: *{_DATE}[T ]{_TIME}"),
)
# Metadata lies before the sound or after it.
_N_BYTES = 8192


class Part(NamedTuple):
    """A file, and the seconds at which to start and to end. Without an end, all the rest."""

    file: str
    start: float = 0.0
    end: float | None = None

    @classmethod
    def of(cls, reference: str) -> "Part":
        found = _PART.fullmatch(reference)
        return cls(found[1], float(found[2]), float(found[3])) if found else cls(reference)

    @property
    def reference(self) -> str:
        if self.end is None:
            return self.file
        start, end = (np.format_float_positional(t, 3, trim="-") for t in (self.start, self.end))
        return f"{self.file}#t={start},{end}"


class Window(NamedTuple):
    """Some (samples, channels) of sound, with their place in the file in seconds."""

    start: float
    end: float
    samples: np.ndarray
    rate: int


class Recordings(FileKind):
    """Samples that are sound files, or parts of them."""

    name, noun, default_method = "recordings", "recording", "imimlc"
    endings = (
        *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"),
        *(".aifc", ".m4a", ".w64", ".rf64", ".caf"),
    )
    has_instances = has_spans = is_timed = True
    encoder = "raymiml.encoders.recording_encoder:RecordingEncoder"
    encoder_settings = ("encoder", "pretrained", "window", "hop", "band", "sample_rate")
    # A recording may be hours long, and its windows are all held until it has been scored.
    batch_size, max_amount, shard_size = 64, 300, 512
    unit = "seconds of sound"

    def seconds(self, X: Any) -> np.ndarray:
        return np.array([*map_on_threads(part_duration, X, N_CORES)])

    def amounts(self, X: Any) -> np.ndarray:
        return np.ceil(self.seconds(X)).astype(int)

    def has_name(self, name: str) -> bool:
        return super().has_name(Part.of(name).file)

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
        checked, problems = self._check_each(check_recording, files, files, N_CORES)
        if n_fast := sum(rate >= _ULTRASONIC_RATE for _, rate, _ in checked.values()):
            note = "%s could hold ultrasound. A model hears it only if its band is set to reach it."
            log.info(note, counted(n_fast, "recording"))
        loaded = LoadCheck({}, {})
        for reference, part in parts.items():
            digest, _, seconds = checked.get(part.file, ("", 0, 0))
            if part.file in problems:
                loaded.problems[reference] = problems[part.file]
            elif part.end is not None and part.start >= min(part.end, seconds):
                problem = f"{reference}: this is no part of a recording of {seconds:.1f} s."
                loaded.problems[reference] = problem
            else:
                loaded.digests[reference] = part._replace(file=digest).reference
        return loaded

    def preview(self, sample: Any, span: Sequence[float], n_shown: int) -> EmbeddedMedia:
        seconds = min(_MAX_SECONDS, max(_TOTAL_SECONDS / n_shown, span[1] - span[0]))
        return sound_of(part_around(sample, span, seconds))


@contextmanager
def opened(file: str) -> Iterator["Sound"]:
    """Open a recording's file. One that cannot be decoded whole raises an `InputError`."""
    from raymiml.data.kinds.sound_decoding import decoding

    source = Location.of(file)
    try:
        with source.open() as stream:
            n_buffered = _BYTES_PER_READ if source.is_local else _BYTES_PER_REQUEST
            buffered, size = io.BufferedReader(stream, n_buffered), stream.size()
            path = source.path if source.is_local else None
            # Asking storage when a file was changed would cost a request, so its start stands in.
            version = os.stat(path).st_mtime_ns if path else None, hash(buffered.peek())
            identity = source.absolute, size, version
            content = Content(buffered, size, str(source), source.is_local, identity, path)
            with decoding(content) as sound:
                yield sound
    except FileNotFoundError as error:
        raise InputError(str(error)) from error


def _blocks(sound: "Sound", part: Part, min_size: int = 1) -> Iterator[np.ndarray]:
    """Read a part in blocks."""
    if part.end is not None and not part.start < part.end:
        raise InputError(f"{part.reference}: the part does not end after its start.")
    if part.start > sound.seconds:
        raise InputError(f"{part.reference}: the part starts after the end of the recording.")
    start, end = round(part.start * sound.rate), sound.n_frames
    if part.end is not None:
        end = start + round((part.end - part.start) * sound.rate)
    size = max(min_size, _NUMBERS_PER_BLOCK // sound.n_channels)
    for block in sound.iter_blocks(start, end, size):
        if not np.isfinite(block).all():
            raise InputError(f"{part.file}: some of its samples are NaN or infinite.")
        yield block


def iter_windows(reference: str, window: float, hop: float) -> Iterator[Window]:
    """Yield windows of `window` seconds, one every `hop`. A shorter recording is repeated."""
    part = Part.of(reference)
    with opened(part.file) as sound:
        rate = sound.rate
        size, buffer = max(1, round(window * rate)), np.empty((0, sound.n_channels), np.float32)
        what = f"numbers in a window, with {size * sound.n_channels:,} in {window:g} s"
        limits.require_within(size * sound.n_channels, limits.MAX_WINDOW_NUMBERS, what, part.file)
        offset = n_windows = n_covered = 0

        def cut(start: int) -> Window:
            samples = buffer[start - offset : start - offset + size]
            first, last = (round(part.start + n / rate, 4) for n in (start, start + len(samples)))
            return Window(first, last, np.resize(samples, (size, sound.n_channels)), rate)

        for block in _blocks(sound, part, size // 2 + 1):
            offset += max(0, len(buffer) - size)
            buffer = np.concatenate([buffer[-size:], block])
            while (start := round(n_windows * hop * rate)) + size <= offset + len(buffer):
                yield cut(start)
                n_windows, n_covered = n_windows + 1, start + size
        n_samples = offset + len(buffer)
        if not n_windows or n_samples - n_covered > _MIN_REMAINDER * size:
            yield cut(max(0, n_samples - size))


def without_dropouts(samples: np.ndarray) -> np.ndarray:
    """Cut digital silence out of a window, and repeat the rest to fill it. With none left it is 0.

    Against silence, the faintest noise would look like the loudest call.
    """
    starts = np.flatnonzero(np.append(True, (samples[1:] != samples[:-1]).any(axis=1)))
    lengths = np.diff(starts, append=len(samples))
    is_kept = np.repeat(lengths < _MIN_DROPOUT * len(samples), lengths)
    if is_kept.all():
        return samples
    return np.resize(samples[is_kept], samples.shape) * (is_kept.mean() >= _MIN_DROPOUT)


def sampled_rates(references: Sequence[str]) -> dict[str, int]:
    """Give the sample rates of a few of these recordings. Unreadable ones are named elsewhere."""
    rates = {}
    for reference in references[:: 1 + len(references) // _N_SAMPLED_FILES]:
        with suppress(InputError), opened(file := Part.of(reference).file) as sound:
            rates[file] = sound.rate
    return rates


def check_recording(file: str) -> tuple[str, int, float]:
    """Decode a whole file, a block at a time. Give its SHA-256, its sample rate and its seconds."""
    if not Recordings().has_name(file):
        raise InputError(f"{file}: its name does not end as a recording's does.")
    with opened(file) as sound:
        seconds = sum(map(len, _blocks(sound, Part(file)))) / sound.rate
    digest, n_flac_starts = hashlib.sha256(), 0
    with Location.of(file).open() as stream:
        while content := stream.read(_BYTES_PER_REQUEST):
            digest.update(content)
            if sound.containers == ["flac"]:
                n_flac_starts += len(re.findall(FLAC_START, content))
    if n_flac_starts > 1:
        raise InputError(
            f"{Location.of(file)}: these are {n_flac_starts} joined FLAC files, which are read "
            "only from a local disk. Copy it there, or use the files that it was made of."
        )
    return digest.hexdigest(), sound.rate, seconds


def duration(file: str) -> float:
    """Give the seconds that a file decodes to, whatever its header says."""
    with opened(file) as sound:
        return sound.seconds


def part_duration(reference: str) -> float:
    """Give the seconds of a recording or a part. One that cannot be read is named elsewhere."""
    part = Part.of(reference)
    with suppress(InputError):
        return max(0, (part.end or duration(part.file)) - part.start)
    return 0


def measure_sound(content: bytes, name: str) -> tuple[float, int]:
    """Give a file's seconds, and its numbers per second, without decoding it."""
    from raymiml.data.kinds.sound_decoding import decoding

    with decoding(Content(io.BytesIO(content), len(content), name)) as sound:
        return sound.seconds, sound.rate * sound.n_channels


def as_mono(block: np.ndarray) -> np.ndarray:
    """Average the channels. One that would cancel the first is inverted."""
    return np.asarray((block * np.where(block[:, 0] @ block < 0, -1, 1)).mean(axis=1))


def as_mp3(reference: str, max_seconds: float) -> bytes:
    """Encode a recording's start for a browser: in mono at 32 kHz, and nearly at full scale."""
    import soundfile
    from scipy.signal import resample_poly

    part = Part.of(reference)
    part = part._replace(end=min(part.start + max_seconds, part.end or np.inf))
    with opened(part.file) as sound:
        samples = np.concatenate([np.zeros(1), *map(as_mono, _blocks(sound, part))])
        # The filter grows with the terms of the ratio.
        ratio = Fraction(32_000, sound.rate).limit_denominator(1000)
        samples = resample_poly(samples, *ratio.as_integer_ratio())
    samples *= 0.9 / max(abs(samples).max(), 1e-3)
    soundfile.write(content := io.BytesIO(), samples, 32_000, format="MP3", compression_level=0.6)
    return content.getvalue()


def part_around(reference: str, span: Sequence[float], seconds: float) -> Part:
    """Choose that many seconds of a recording, with the span as near their middle as it can be."""
    part = Part.of(reference)
    last = min(part.end or np.inf, duration(part.file))
    start = max(part.start, min((sum(span) - seconds) / 2, last - seconds))
    return Part(part.file, start, min(start + seconds, last))


def sound_of(clip: Part) -> EmbeddedMedia:
    """Encode a clip, and describe it by its times and its file's length."""
    whole, end = duration(clip.file), clip.end or 0
    times = f"{clip.start:,.1f} to {end:,.1f} s of" if end - clip.start < whole else "All"
    content = as_mp3(clip.reference, end - clip.start)
    return EmbeddedMedia(content, "audio/mpeg", f"{times} {whole:,.1f} s")


def start_in_name(file: str) -> datetime | None:
    return _as_time(_IN_NAME.search(posixpath.basename(file.partition("?")[0])))


def start_of(file: str) -> datetime | None:
    """Give the time in a file's name, or else that in its header, if either has one."""
    if found := start_in_name(file):
        return found
    with Location.of(file).open() as stream:
        size = min(_N_BYTES, stream.size())
        ends = stream.read_at(size, 0) + stream.read_at(size, stream.size() - size)
    times = (_as_time(pattern.search(ends.decode("latin-1"))) for pattern in _IN_HEADER)
    return next(filter(None, times), None)


def _as_time(found: re.Match[str] | None) -> datetime | None:
    parts = "year", "month", "day", "hour", "minute", "second"
    with suppress(ValueError):
        return found and datetime.strptime(" ".join(map(found.group, parts)), "%Y %m %d %H %M %S")
    return None
