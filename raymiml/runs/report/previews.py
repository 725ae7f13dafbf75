"""What a page can show of a sample itself: a recording to play, or a text to read.

Of a long one it shows the part around a span, and says which part that is.
"""

from collections.abc import Sequence

from raymiml.data import recordings
from raymiml.data.dataset import LabeledData
from raymiml.data.recordings import Part
from raymiml.runs.report.page import EmbeddedMedia

_MAX_CHARACTERS, _CHARACTERS_BEFORE = 2500, 200
# The sound of all suspects together. At about 6 kB a second, it takes 10 MB as base64.
_TOTAL_SECONDS, _MAX_SECONDS = 1200, 30


def clip_around(reference: str, span: Sequence[float], seconds: float) -> Part:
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


def preview(sample: LabeledData, span: Sequence[float], n_shown: int) -> EmbeddedMedia | str:
    """Give one sample's sound or text around a span. `n_shown` share the page."""
    if sample.kind == "recordings":
        seconds = min(_MAX_SECONDS, max(_TOTAL_SECONDS / n_shown, span[1] - span[0]))
        return sound_of(clip_around(sample.X[0], span, seconds))
    text: str = sample.X[0]
    if len(text) <= _MAX_CHARACTERS:
        return text
    start = max(0, int(span[0]) - _CHARACTERS_BEFORE)
    end = min(len(text), start + _MAX_CHARACTERS)
    excerpt = "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
    return f"[Characters {start + 1:,} to {end:,} of {len(text):,}]\n{excerpt}"
