"""The column names that have a usual meaning. They decide only what the cells leave open."""

import re
from functools import lru_cache

# A wide table asks about each of its names several times.
_N_CACHED = 2**16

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
GROUPS = re.compile("group|patient")
BOOKKEEPING = re.compile(
    r"site|fold|split|instance_labels?|.*_id|unnamed:_0|index|selection|row_name"
)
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
    return is_listed or is_named(name, TIMES, GROUPS, BOOKKEEPING)
