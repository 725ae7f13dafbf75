"""Find when a recording began, by its recorder's clock: in the file's name, or in its header."""

import posixpath
import re
from contextlib import suppress
from datetime import datetime

from raymiml.storage.location import Location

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
