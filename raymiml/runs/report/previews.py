"""What a page can show of a sample itself: a recording to play, or a text to read."""

from raymiml.data import recordings
from raymiml.data.dataset import LabeledData
from raymiml.runs.report.page import EmbeddedMedia

_MAX_CHARACTERS = 2500
# The sound of all suspects together. At about 6 kB a second, it takes 10 MB as base64.
_TOTAL_SECONDS, _MAX_SECONDS = 1200, 30


def sound_of(reference: str, max_seconds: float) -> EmbeddedMedia:
    return EmbeddedMedia(recordings.as_mp3(reference, max_seconds), "audio/mpeg", "Its sound")


def preview(sample: LabeledData, n_shown: int) -> EmbeddedMedia | str | None:
    """Give the start of one sample's sound or text, if it has one. `n_shown` share the page."""
    if sample.kind == "recordings":
        return sound_of(sample.X[0], min(_MAX_SECONDS, _TOTAL_SECONDS / n_shown))
    if sample.kind == "texts":
        return sample.X[0][:_MAX_CHARACTERS] + "…" * (len(sample.X[0]) > _MAX_CHARACTERS)
    return None
