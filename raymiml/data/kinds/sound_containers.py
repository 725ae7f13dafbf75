"""Find where the sound lies in a file, since a header may be unfinished, stale or one of several.

Nothing is decoded here. Files that were joined give one `Link` each, as Ogg calls them.
"""

import re
import struct
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from typing import BinaryIO, Literal, NamedTuple

from raymiml.core import limits
from raymiml.core.errors import InputError

_BLOCK = 2**16
# The names that tags and chunks of metadata start with.
_METADATA = re.compile(rb"LIST|list|[iI][dD]3|TAG|APET|guan|wamd|cue |bext|iXML|smpl|ANNO|info")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_MP3_IN_WAV = re.compile(rb"RIFF.{8}fmt .{4}U\0", re.DOTALL)
_COMPRESSED_CAF = re.compile(rb"caff.{24}(aac |alac|opus|flac)", re.DOTALL)
FLAC_START = rb"fLaC[\0\x80]\0\0\x22"
_MP4_TABLE = re.compile(rb"(stsz|stz2|trun|elst|cmov)(?=([\0\1].{11}))", re.DOTALL)
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MAX_CHUNKS, _MAX_FALSE_STARTS = 10_000, 100_000
# What ffmpeg, SoX and arecord write for a size that they do not know yet, less a sample's bytes.
_OPEN_SIZES, _OPEN_SIZE_SLACK = (0x7F000010, 0x7FFFF000, 2**31, 2**32, 2**63, 2**64), 64


@dataclass(frozen=True)
class Link:
    """The bytes of a file that decode by themselves, and what a decoder has to be told of them.

    container: FFmpeg's name for it. It has none if it holds plain samples.
    patch: a place after `start`, and the bytes that should stand there.
    n_frames: the length, if it was counted.
    n_surplus_frames: how many more the header declares than there are.
    is_cut: whether it ends before it should.
    n_missing_frames: how many were cut off, if it tells.
    missing_per_present: the bytes of sound that were cut off, over those that are there.
    padded_size: the bytes that make a decoder's estimate of the length reach `n_frames`.
    """

    start: int
    end: int
    container: str = ""
    patch: tuple[int, bytes] = (0, b"")
    n_frames: int | None = None
    n_surplus_frames: int = 0
    is_cut: bool = False
    n_missing_frames: int = 0
    missing_per_present: float = 0.0
    padded_size: int = 0


class _Chunks(NamedTuple):
    """How a container lays out its chunks, each of which starts with a name and a size."""

    first: int
    sound_name: bytes
    order: Literal["little", "big"]
    name_width: int = 4
    size_width: int = 4
    alignment: int = 2
    # The bytes of its own header that a chunk's size counts.
    n_counted: int = 0
    # Where the sound's size is kept, if not in its chunk. It then has 8 bytes.
    size_place: int = 0
    # Whether libsndfile would take later chunks for sound. Otherwise it may need them.
    hides_trailer: bool = False


_CHUNKED = {
    b"RIFF": _Chunks(12, b"data", "little"),
    b"RIFX": _Chunks(12, b"data", "big"),
    b"RF64": _Chunks(12, b"data", "little", size_place=28),
    b"FORM": _Chunks(12, b"SSND", "big"),
    b"riff": _Chunks(40, b"data", "little", 16, 8, alignment=8, n_counted=24, hides_trailer=True),
    b"caff": _Chunks(8, b"data", "big", size_width=8, alignment=1),
}


@dataclass(frozen=True)
class Content:
    """A file's bytes. Unless they are on this machine, reading all of them is slow.

    What is found in them is kept under `identity`, if there is one.
    """

    stream: BinaryIO
    size: int
    name: str
    is_local: bool = True
    identity: Hashable = None
    local_path: str | None = None

    def read(self, start: int, n_bytes: int) -> bytes:
        if start >= self.size:
            return b""
        self.stream.seek(start)
        return self.stream.read(min(n_bytes, self.size - start))

    def find(self, pattern: bytes, start: int, end: int | None = None) -> int:
        """Give the place of the next match, which is at most 16 bytes long, or else the end."""
        end = self.size if end is None else min(end, self.size)
        n_bytes = 64
        while start < end:
            if found := re.search(pattern, self.read(start, n_bytes + 16)):
                return min(start + found.start(), end)
            start, n_bytes = start + n_bytes, min(2 * n_bytes, _BLOCK)
        return end

    def is_all_of(self, link: Link) -> bool:
        """Tell whether a link of a known container is these bytes, with nothing to mend."""
        place, patch = link.patch
        is_whole = (link.start, link.end, link.padded_size) == (0, self.size, 0)
        return is_whole and bool(link.container or patch) and self.read(place, len(patch)) == patch

    def damaged(self, cause: object) -> InputError:
        return InputError(
            f"{self.name}: this is no WAV, FLAC, Ogg, MP3 or M4A file, or it is damaged: {cause}"
        )


def find_links(content: Content) -> list[Link]:
    """Tell the container by its first bytes, whatever the file's name ends in."""
    start = _after_tags(content, 0)
    head = content.read(start, 8)
    found: Iterator[Link] | list[Link]
    if head[4:8] == b"ftyp":
        found = [_mp4_link(content, start)]
    elif head[:4] in _CHUNKED:
        found = _chunked_links(content, start)
    elif head[:4] == b"OggS":
        found = _ogg_links(content, start)
    elif head[:4] == b"fLaC":
        found = _flac_links(content, start)
    else:
        # Speech corpora have NIST's and Sun's formats under the ending of a WAV.
        found = [] if head[:4] in (b"NIST", b".snd") else _mp3_links(content, start, content.size)
    links = list(islice(found, limits.MAX_JOINED_FILES + 1))
    limits.require_within(len(links), limits.MAX_JOINED_FILES, "joined files", content.name)
    return links or [Link(0, content.size)]


def _after_tags(content: Content, place: int) -> int:
    """Skip ID3 tags, whose pictures can hold anything."""
    while len(head := content.read(place, 10)) == 10 and head[:3] == b"ID3" and max(head[6:]) < 128:
        place += 10 + sum(byte << 7 * n for n, byte in enumerate(reversed(head[6:])))
    return place


def _iter_chunks(content: Content, place: int, form: _Chunks) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's name, and where it says that its body starts and ends."""
    for _ in range(_MAX_CHUNKS):
        head = content.read(place, width := form.name_width + form.size_width)
        if len(head) < width or not _CHUNK_NAME.match(head):
            return
        size = max(0, int.from_bytes(head[form.name_width :], form.order) - form.n_counted)
        yield head[:4], place + width, place + width + size
        place += width + size + -size % form.alignment


def _chunked_links(content: Content, start: int) -> Iterator[Link]:
    """Go through a WAV or one of its kin. Its sound lasts until something else is seen to start."""
    while form := _CHUNKED.get(content.read(start, 4)):
        chunks = _iter_chunks(content, start + form.first, form)
        if not (found := next((own for own in chunks if own[0] == form.sound_name), None)):
            yield Link(start, content.size)
            return
        _, body, end = found
        place, width = body - form.size_width, form.size_width
        if form.size_place:
            place, width = start + form.size_place, 8
            end = body + int.from_bytes(content.read(place, width), form.order)
        is_open = any(0 <= size - (end - body) <= _OPEN_SIZE_SLACK for size in _OPEN_SIZES)
        # Some programs count the header as sound.
        is_cut = not is_open and end - content.size > body - start
        ratio = (end - content.size) / max(1, content.size - body)
        following = _after_sound(content, end, -(end - body) % form.alignment, form)
        if following is None:
            end, following = _start_of_trailer(content, body, form), content.size
        head = content.read(start, 32)
        if _MP3_IN_WAV.match(head):
            yield from _mp3_links(content, body, end)
        else:
            size = end - body + form.n_counted
            patch = place - start, min(size, 256**width - 1).to_bytes(width, form.order)
            if size >= 256**width:
                patch = _unclosed_header(content, start, body)
            last = min(end, following) if form.hides_trailer else following
            container = "caf" if _COMPRESSED_CAF.match(head) else ""
            yield Link(start, last, container, patch, is_cut=is_cut, missing_per_present=ratio)
        start = following


def _unclosed_header(content: Content, start: int, body: int) -> tuple[int, bytes]:
    """Give the sizes with which libsndfile reads a WAV to its end, even beyond 4 GB."""
    if content.read(start, 4) != b"RIFF":
        raise content.damaged("it has more sound than its header can declare.")
    return 4, b"\x08\0\0\0" + content.read(start + 8, body - start - 12) + bytes(4)


def _after_sound(content: Content, end: int, n_padding: int, form: _Chunks) -> int | None:
    """Give where the next joined file starts, or the file ends. None if the sound is not over."""
    if end > content.size:
        return None
    # Not every program pads a chunk.
    for place in (end, end + n_padding):
        chunks = (own[2] for own in _iter_chunks(content, place, form) if own[2] <= content.size)
        later = (last + n for last in chunks for n in range(min(2, form.alignment)))
        is_metadata = False
        for following in chain([place], later):
            if (name := content.read(following, 4)) in _CHUNKED:
                return following
            is_metadata |= bool(_METADATA.match(name))
        # Too little for a chunk is too little for a sound, and zeros only fill the file up.
        if is_metadata or content.find(rb"[^\0]", following + 8) == content.size:
            return content.size
    return None


def _start_of_trailer(content: Content, body: int, form: _Chunks) -> int:
    """Find the chunks of metadata that a file ends with, or else its end."""
    start = max(body, content.size - _BLOCK)
    for found in list(_METADATA.finditer(content.read(start, _BLOCK)))[:20]:
        chunks = _iter_chunks(content, start + found.start(), form)
        if any(0 <= content.size - end < form.alignment for _, _, end in chunks):
            return start + found.start()
    return content.size


def _ogg_links(content: Content, start: int) -> Iterator[Link]:
    """Go through the pages. A link lasts until each stream that it has begun has ended."""
    place = end = start
    # Each stream's last page so far: its number, and whether sound has come by then.
    unended: dict[bytes, tuple[int, bool]] = {}
    while len(head := content.read(place := content.find(b"OggS", end), 27 + 255)) >= 27:
        flags, time, serial, number, n_segments = struct.unpack_from("<5xBq4sI4xB", head)
        is_first, is_last = flags & 2, flags & 4
        last_number, has_sound = unended.get(serial, (0, False))
        size = 27 + n_segments + sum(head[27 : 27 + n_segments])
        if place + size > content.size or (is_first and serial in unended):
            break
        # What was taken from a broadcast has a gap between its headers and its sound.
        is_after_gap = unended and (place != end or (has_sound and number != last_number + 1))
        is_stray = not is_first and serial not in unended and n_segments > 1
        if is_after_gap or is_stray:
            raise content.damaged(f"a piece is missing or was cut short near byte {end:,}.")
        start, end = place if is_first and not unended else start, place + size
        if is_first or serial in unended:
            unended[serial] = number, has_sound or time > 0
        if is_last and unended.pop(serial, None) and not unended:
            # The length comes from this page. The loss of any other shows in decoding.
            if not _is_intact(content.read(place, size)):
                raise content.damaged("its last page is broken or was cut short.")
            yield Link(start, end, "ogg")
    if unended:
        yield Link(start, end, "ogg", is_cut=True)


def _is_intact(page: bytes) -> bool:
    """Check an Ogg page's CRC, which is zlib's with the bits in reverse order."""
    blank = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    checksum = zlib.crc32(blank, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4).translate(_REVERSED_BITS) == page[22:26]


class _Frame(NamedTuple):
    """What the header of a frame of MPEG audio says."""

    n_bytes: int
    n_samples: int
    rate: int
    is_mono: bool


def _frames_by_header() -> dict[tuple[bytes, bool], _Frame]:
    """List the frames of layers II and III, by their first three bytes and by being mono."""
    low = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
    second = (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384)
    third = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
    # By the second byte: the samples, what the rate is divided by, and the kilobits a second.
    forms = {0xFA: (1152, 1, third), 0xFC: (1152, 1, second)}
    forms |= {0xF2: (576, 2, low), 0xF4: (1152, 2, low), 0xE2: (576, 4, low)}
    frames = {}
    for byte, (n_samples, divisor, kilobits) in forms.items():
        for bits, has_no_crc, is_mono in product(range(0x10, 0xF0), (0, 1), (False, True)):
            if rate := (44_100, 48_000, 32_000, 0)[bits >> 2 & 3] // divisor:
                n_bytes = 125 * n_samples * kilobits[(bits >> 4) - 1] // rate + (bits >> 1 & 1)
                head = bytes([0xFF, byte + has_no_crc, bits])
                frames[head, is_mono] = _Frame(n_bytes, n_samples, rate, is_mono)
    return frames


_FRAMES = _frames_by_header()
# So many frames in a row are no accident.
_MIN_FRAMES, _MAX_FRAME_SAMPLES = 3, 1152


def _iter_frames(content: Content, place: int, end: int) -> Iterator[tuple[_Frame, bytes]]:
    """Yield the whole frames of one form that follow each other from here, with their starts."""
    first = None
    while frame := _FRAMES.get(((head := content.read(place, 52))[:3], head[3:4] >= b"\xc0")):
        first = first or frame
        if (place := place + frame.n_bytes) > end or frame[1:] != first[1:]:
            return
        yield frame, head


def _declared(frame: _Frame, head: bytes) -> tuple[int, int] | None:
    """Give the frames and bytes that a length frame declares, which may be 0. None for sound."""
    place = 4 + ((32, 17) if frame.rate >= 32_000 else (17, 9))[frame.is_mono]
    if head[place : place + 4] not in (b"Xing", b"Info") or len(head) < place + 16:
        return None
    flags, n_frames, n_bytes = struct.unpack_from(">3I", head, place + 4)
    return n_frames * (flags & 1), n_bytes * (flags & 3 == 3)


def _mp3_links(content: Content, place: int, end: int) -> list[Link]:
    """Count the frames. Those that a length frame misses may follow a damaged place."""
    links, n_starts, n_following = [], 0, 0
    while (place := content.find(rb"\xff[\xe2-\xfd]|ID3[\2-\4]\0", place, end)) < end:
        if n_starts > _MAX_FALSE_STARTS:
            raise content.damaged("it has too much that is no sound.")
        if link := _mp3_link(content, place, end):
            links.append(link)
        place = link.end if link else max(place + 1, _after_tags(content, place))
        n_starts += 1
    for number, link in reversed(list(enumerate(links))):
        if link.is_cut:
            n_missing = link.n_surplus_frames - n_following
            is_cut = n_missing >= _MIN_FRAMES * _MAX_FRAME_SAMPLES
            links[number] = replace(link, is_cut=is_cut, n_missing_frames=n_missing)
        n_following = n_following + link.n_frames if link.n_frames else 0
    return links


def _mp3_link(content: Content, start: int, end: int) -> Link | None:
    """A link ends at what is no frame, at a length frame, or after the declared number."""
    frames = _iter_frames(content, start, end)
    if not (found := next(frames, None)):
        return None
    first, declared = found[0], _declared(*found)
    if declared and not declared[0]:
        return None
    n_declared, n_bytes = declared or (0, 0)
    place, n_found = start + first.n_bytes, 0 if declared else 1
    for frame, head in frames:
        if _declared(frame, head) or (declared and n_found == n_declared):
            break
        place, n_found = place + frame.n_bytes, n_found + 1
    if n_found < min(_MIN_FRAMES, n_declared or _MIN_FRAMES):
        return None
    if not declared:
        # libsndfile stops at its estimate, which is the file's size over the first frame's.
        size = (n_found + 1) * (first.n_bytes + 1)
        return Link(start, place, "mp3", n_frames=n_found * first.n_samples, padded_size=size)
    n_lacking = n_declared - n_found
    # If all the declared bytes are there, it is the count that is wrong.
    is_cut = place < start + n_bytes
    return Link(start, place, "mp3", n_surplus_frames=n_lacking * first.n_samples, is_cut=is_cut)


def _flac_links(content: Content, start: int) -> Iterator[Link]:
    """Only a search through all of a file shows that others were joined to it."""
    while start < content.size:
        end = content.find(FLAC_START, start + 1) if content.is_local else content.size
        yield Link(start, end, "flac")
        start = end


def _mp4_link(content: Content, start: int) -> Link:
    """Go through the boxes. FFmpeg takes memory for each packet that they declare, at each edit."""
    place, n_packets, n_edits = start, 0, 1
    while len(head := content.read(place, 16)) >= 8 and _CHUNK_NAME.match(head, 4):
        size = int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4])
        size = size if size >= 8 else content.size - place
        if head[4:8] != b"mdat":
            for name, fields in _MP4_TABLE.findall(content.read(place, size)):
                if name == b"cmov":
                    raise content.damaged("its index is compressed.")
                if name == b"elst":
                    n_edits = max(n_edits, int.from_bytes(fields[4:8]))
                else:
                    n_packets += int.from_bytes(fields[4:8] if name == b"trun" else fields[8:])
        place += size
    what = f"packets in a file of {content.size:,} bytes"
    limits.require_within(n_packets * n_edits, max(2**20, content.size // 8), what, content.name)
    return Link(start, content.size, "mov", is_cut=place > content.size)
