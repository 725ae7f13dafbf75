"""Decode a sound file a block at a time, within the limits on its size.

libsndfile decodes what it can, since it is the faster and keeps an Opus file's own rate. FFmpeg
decodes the rest. It can follow references to other files, so it is only given a link's bytes.
"""

import io
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from math import isnan, nan
from typing import Any, NamedTuple

import numpy as np
import soundfile

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.data.kinds.sound_containers import Content, Link, find_links

# With these, no file can make FFmpeg open another file or a URL, or decode anything but sound.
_FFMPEG_OPTIONS = {
    "protocol_whitelist": "none",
    "enable_drefs": "0",
    "codec_whitelist": "aac,alac,flac,mp3float,opus",
}
# FFmpeg opens no others, and is never left to guess.
_FFMPEG_CONTAINERS = ("mov", "caf", "flac")
_LAST_TIME = 2**40
# Encoders disagree by less than this on where the sound ends.
_SLACK_SECONDS = 0.1
# A lossy frame depends on those before it.
_LEAD_IN_SECONDS = 1
_MAX_KNOWN_FILES = 256

_Blocks = Iterator[np.ndarray]


class _Measured(NamedTuple):
    """A link, and the sound in it. `n_missing` frames were cut off, which is NaN if unknown."""

    link: Link
    rate: int
    n_channels: int
    n_frames: int
    n_missing: float
    needs_ffmpeg: bool = False


# So that a long file is gone through once, and not for each of its parts.
_known_files: dict[Hashable, list[_Measured]] = {}


class _LinkFile(io.RawIOBase):
    """A link as a file of its own, with its header mended."""

    def __init__(self, content: Content, link: Link) -> None:
        self._content, self._link, self._place = content, link, 0
        self._size = max(link.end - link.start, link.padded_size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._size)[whence])
        return self._place

    def readinto(self, buffer: Any) -> int:
        link, place = self._link, self._place
        n_bytes = max(0, min(len(buffer), link.end - link.start - place))
        found = self._content.read(link.start + place, n_bytes)
        if place + len(buffer) == link.padded_size:
            # The decoder looks for a tag here, and does not estimate the length if that fails.
            found = found.ljust(len(buffer), b"\0")
        at, patch = link.patch
        if place < at + len(patch) and at < place + len(found):
            mended = found[: max(0, at - place)] + patch[max(0, place - at) :]
            found = (mended + found[len(mended) :])[: len(found)]
        buffer[: len(found)] = found
        self._place += len(found)
        return len(found)


class _SoundStream(soundfile.SoundFile):
    """A `SoundFile` that does not seek after each read, which costs an MP3 its next frames."""

    def seekable(self) -> bool:
        return False


class Sound:
    """An open sound file, with the `rate`, `n_channels` and `n_frames` that it decodes to.

    Joined files follow each other, at the highest rate and with the most channels of any.
    """

    def __init__(self, content: Content, stack: ExitStack) -> None:
        self._content, self._stack = content, stack
        self._last_opened: tuple[Link, Any] | None = None
        known = _known_files.get(content.identity)
        self._links = known or list(map(self._measure, find_links(content)))
        if len(_known_files) >= _MAX_KNOWN_FILES:
            _known_files.clear()
        if content.identity:
            _known_files[content.identity] = self._links
        self.containers = [own.link.container for own in self._links]
        self.rate = max(own.rate for own in self._links)
        self.n_channels = max(own.n_channels for own in self._links)
        self._lengths = [own.n_frames * self.rate // own.rate for own in self._links]
        self.n_frames = sum(self._lengths)
        self.seconds = self.n_frames / self.rate
        name, rate, n_channels = content.name, self.rate, self.n_channels
        limits.require_within(rate, limits.MAX_SAMPLE_RATE, f"Hz, with {rate:,}", name)
        what = f"channels, with {n_channels:,}"
        limits.require_within(n_channels, limits.MAX_CHANNELS, what, name)
        limits.require_sound(self.n_frames, rate, n_channels, content.size, name)
        if missing := sum(own.n_missing / own.rate for own in self._links):
            raise self._cut_short(self.seconds, missing)

    def _cut_short(self, seconds: float, missing: float) -> InputError:
        lost = "its end is" if isnan(missing) else f"{_shown(missing)} s are"
        return InputError(
            f"{self._content.name}: this recording was cut short. It has {_shown(seconds)} s, and "
            f"{lost} missing. Copy it again. To use what is left, write that to a new file, as "
            "with `ffmpeg -i FILE new.flac`."
        )

    def _measure(self, link: Link) -> _Measured:
        if link.container in _FFMPEG_CONTAINERS:
            return self._measure_packets(link)
        sound = self._open(link)
        n_frames = link.n_frames or max(0, sound.frames - link.n_surplus_frames)
        n_missing = link.n_missing_frames or n_frames * link.missing_per_present or nan
        form = sound.samplerate, sound.channels
        return _Measured(link, *form, n_frames, n_missing if link.is_cut else 0)

    def _measure_packets(self, link: Link) -> _Measured:
        """Go by the times of the first and the last packet, without reading those between."""
        with self._demuxing(link) as (container, stream):
            rate, n_channels = stream.codec_context.sample_rate, stream.codec_context.channels
            if not (rate and n_channels):
                raise self._content.damaged("its sound is not FLAC, AAC or ALAC.")
            first = next((packet.pts for packet in _iter_packets(container, stream)), 0)
            length = _end_time(container, stream) - max(0, first)
            n_frames = max(0, round(length * stream.time_base * rate))
            n_declared = round((stream.duration or 0) * stream.time_base * rate)
        limits.require_sound(n_declared, rate, n_channels, self._content.size, self._content.name)
        n_missing = max(0, n_declared - n_frames)
        if link.container == "flac":
            # A piece that was copied out of a longer file keeps that file's header.
            n_missing = 0 if first > 0 else n_missing
        else:
            n_missing = (n_missing or nan) if link.is_cut else 0
        is_usual = link.container == "flac" and n_frames == n_declared > 0 and not first
        return _Measured(link, rate, n_channels, n_frames, n_missing, not is_usual)

    def _open(self, link: Link) -> Any:
        """Open a link with libsndfile. The last stays open, since opening Vorbis takes a while."""
        if not self._last_opened or self._last_opened[0] is not link:
            self._stack.close()
            # With a path, it reads without calling Python, so threads do not wait for each other.
            path = self._content.is_all_of(link) and self._content.local_path
            sound = _SoundStream(path or _LinkFile(self._content, link), "r")
            self._last_opened = link, self._stack.enter_context(sound)
        return self._last_opened[1]

    @contextmanager
    def _demuxing(self, link: Link) -> Iterator[tuple[Any, Any]]:
        """Open a link with FFmpeg, and give the container with its first stream of sound."""
        import av

        file = _LinkFile(self._content, link)
        options: Any = {"container_options": _FFMPEG_OPTIONS, "metadata_errors": "ignore"}
        try:
            with av.open(file, "r", link.container, **options) as container:
                if not (container.streams.audio and container.streams.audio[0].codec_context):
                    raise self._content.damaged("it holds no sound.")
                stream = container.streams.audio[0]
                if (link.container, stream.codec_context.name) == ("caf", "alac"):
                    # FFmpeg would cut padding off the last packet, which has none.
                    stream.codec_context.options = {"flags2": "+skip_manual"}
                yield container, stream
        except InputError:
            raise
        except (av.FFmpegError, ValueError) as error:
            cause = "it was cut short." if link.is_cut else getattr(error, "strerror", error)
            raise self._content.damaged(cause) from error

    def iter_blocks(self, start: int, end: int, size: int) -> _Blocks:
        """Yield the frames from `start` to `end`, as (about `size`, channels) in float32."""
        offset = 0
        for own, length in zip(self._links, self._lengths, strict=True):
            first, n_left = max(0, start - offset), min(offset + length, end) - max(start, offset)
            offset += length
            if n_left <= 0:
                continue
            read = self._by_ffmpeg if own.needs_ffmpeg else self._by_libsndfile
            counts = (n * own.rate // self.rate for n in (first, n_left, size))
            blocks = read(own, *counts)
            channels = np.arange(self.n_channels) % own.n_channels
            for block in blocks if own.rate == self.rate else _resampled(blocks, own, self.rate):
                block = block if own.n_channels == self.n_channels else block[:, channels]
                yield block[:n_left]
                if (n_left := n_left - len(block)) <= 0:
                    break
            if n_left > max(_SLACK_SECONDS, 1 / own.rate) * self.rate:
                raise self._cut_short(self.seconds - n_left / self.rate, n_left / self.rate)

    def _by_libsndfile(self, own: _Measured, start: int, n_left: int, size: int) -> _Blocks:
        sound = self._open(own.link)
        self._last_opened = None  # It is no longer at its start.
        n_lead_in = min(start, _LEAD_IN_SECONDS * own.rate) if own.link.container == "mp3" else 0
        if start > n_lead_in:
            sound.seek(start - n_lead_in)
        sound.read(n_lead_in, "float32")
        while len(block := sound.read(min(max(1, size), n_left), "float32", always_2d=True)):
            n_left -= len(block)
            yield block

    def _by_ffmpeg(self, own: _Measured, start: int, n_left: int, size: int) -> _Blocks:
        import av

        with self._demuxing(own.link) as (container, stream):
            origin = max(0, stream.start_time or 0)
            if (seconds := start / own.rate - _LEAD_IN_SECONDS) > 0:
                container.seek(origin + int(seconds / stream.time_base), stream=stream)
            as_float, held, n_held = av.AudioResampler("flt"), [], None
            for frame in container.decode(stream):
                if (frame.rate, frame.layout.nb_channels) != (own.rate, own.n_channels):
                    raise self._content.damaged("its rate or its channels change.")
                if n_held is None:
                    # This is negative while the lead-in lasts.
                    first = round((frame.pts - origin) * stream.time_base * own.rate)
                    n_held = max(0, first) - start
                if (n_held := n_held + frame.samples) > 0:
                    held += [_as_array(each)[-n_held:] for each in as_float.resample(frame)]
                if n_held >= min(max(1, size), n_left):
                    yield np.concatenate(held)
                    held, n_left, n_held = [], n_left - n_held, 0
                if n_left <= 0:
                    return
            if held:
                yield np.concatenate(held)


def _as_array(frame: Any) -> np.ndarray:
    return np.asarray(frame.to_ndarray()).reshape(frame.samples, -1)


def _resampled(blocks: _Blocks, own: _Measured, new_rate: int) -> _Blocks:
    """Change the rate, without a seam between the blocks."""
    import av

    resampler, layout = av.AudioResampler(rate=new_rate), f"{own.n_channels} channels"
    for block in filter(len, blocks):
        frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), "flt", layout)
        frame.rate = own.rate
        yield from map(_as_array, resampler.resample(frame))
    yield from map(_as_array, resampler.resample(None))


def _iter_packets(container: Any, stream: Any) -> Iterator[Any]:
    return (own for own in container.demux(stream) if own.pts is not None and not own.is_discard)


def _end_time(container: Any, stream: Any) -> int:
    """Find where the last packet ends, in the stream's unit of time."""
    # In a file that was cut short, the index points past the end.
    for time in (_LAST_TIME, 0):
        # FFmpeg gives this error for a seek that has failed.
        with suppress(PermissionError):
            container.seek(time, stream=stream)
        for last in deque(_iter_packets(container, stream), maxlen=1):
            if stream.codec_context.name == "alac" and not last.is_corrupt:
                # A CAF file does not tell that its last packet is shorter.
                seconds = sum(Fraction(frame.samples, frame.rate) for frame in last.decode())
                return int(last.pts + seconds / stream.time_base)
            return int(last.pts + (last.duration or 0))
    return 0


def _shown(seconds: float) -> str:
    return f"{seconds:,.1f}" if seconds >= 1 else f"{seconds:.2g}"


@contextmanager
def decoding(content: Content) -> Iterator[Sound]:
    """Open a file's content. If that or any reading fails, an `InputError` names it."""
    try:
        with ExitStack() as stack:
            yield Sound(content, stack)
    except soundfile.LibsndfileError as error:
        raise content.damaged(error.error_string) from error
