"""The column names that have a usual meaning. They decide only what the cells leave open."""

import re
from collections import Counter
from functools import lru_cache

# A wide table asks about each of its names several times.
_N_CACHED = 2**16
_DIGITS = re.compile(r"\d+")

ROW_NAMES, ROW_NUMBER = "row name", "row number"
BAG_NAMES = ("bag", "bag_id", "bagid", "bag_name")
_SAMPLE_NOUNS = ("recording", "rec", "clip", "sample", "image")
_SAMPLE_NAMES = tuple(noun + suffix for noun in _SAMPLE_NOUNS for suffix in ("_id", ""))
ID_NAMES = (*BAG_NAMES, *_SAMPLE_NAMES, "id", "file", "filename", "file_name", "path")
INSTANCE_NAMES = ("instance_id", "instance", "segment_id", "segment", "id")
LABEL_NAMES = ("labels", "tags", "classes", "label", "tag", "class", "species")

TIMES = re.compile(
    r"((start|begin|end|stop|onset|offset)_?(time)?|t_?(start|end)|time(stamp)?)"
    r"(_?\(?(s|ms|secs?|seconds)\)?)?|date|night"
)
_SECONDS = r"(_?time)?(_?\(?(s|secs?|seconds)\)?)?"
START_TIMES, END_TIMES = (
    re.compile(rf"(t_?)?({words}){_SECONDS}") for words in ("start|begin|onset", "end|stop|offset")
)
SPAN = START_TIMES, END_TIMES
GROUPS = re.compile("group|patient")
BOOKKEEPING = re.compile(r"group|patient|site|fold|split|instance_labels?|.*_id|row_name")
INDEX = re.compile("index|unnamed:_0|selection")
NOTES = re.compile(r"(.*_)?(notes?|remarks?)")
NO_CATEGORY = re.compile(rf"{NOTES.pattern}|(.*_)?(comments?|file(_?name)?|path|url)")
ANNOTATORS = re.compile(
    r"(.*[_.:])?(annotator|worker|rater|labell?er|tagger|voter|reviewer|coder|judge|observer|user"
    r"|expert|reader|(completed|annotated|labell?ed)_by)_?(id|name)?"
)
VOTED_IDS = re.compile(rf"{'|'.join(ID_NAMES)}|.*_id|item|task|unit")
LABEL_WORD = re.compile(rf"(.*[_.])?({'|'.join(LABEL_NAMES)})(_?(\d+|names?))?")


@lru_cache(maxsize=_N_CACHED)
def normalize_name(name: str) -> str:
    """Normalize a column's name, so that RecordingID, Recording ID and recording-id are equal."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", name).lower()


@lru_cache(maxsize=_N_CACHED)
def is_named(name: str, *patterns: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(normalize_name(name)) for pattern in patterns)


@lru_cache(maxsize=_N_CACHED)
def is_usual_name(name: str) -> bool:
    is_listed = normalize_name(name) in (*ID_NAMES, *INSTANCE_NAMES, *LABEL_NAMES)
    return is_listed or is_named(name, TIMES, BOOKKEEPING, INDEX)


def is_id_name(name: str) -> bool:
    return (own := normalize_name(name)) in ID_NAMES or own.endswith(("_id", "row_name"))


def in_series(names: list[str]) -> dict[str, str]:
    """Give the stem of each name that is one of a numbered series, as "f" is of "f0" and "f1"."""
    stems = {name: _DIGITS.sub("#", name) for name in names}
    counts = Counter(stems.values())
    return {name: stem for name, stem in stems.items() if counts[stem] > 1}
