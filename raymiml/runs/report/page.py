"""The parts of a report, and their HTML. Every text is escaped, and every plot is an image."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raymiml.core.messages import format_value, printable
from raymiml.data.kinds.base import EmbeddedMedia
from raymiml.evaluation.intervals import Interval, format_interval


class HighlightedCell(NamedTuple):
    """A table cell with a `tone` of "good" or "bad". Its text has to say the same, for print."""

    text: str | None
    tone: str = ""


class Estimate(NamedTuple):
    """A table cell with a score, and its interval below it."""

    value: float | None
    interval: Interval | None


@dataclass(frozen=True)
class Table:
    """A table of the report.

    A cell is a text, a number, None for undefined, a sound, an `Estimate` or a `HighlightedCell`.
    `bars` names the columns of shares, which get a bar. The first `n_texts` are aligned left.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    is_sortable: bool = False
    bars: Sequence[str] = ()
    n_texts: int = 1


class ThumbnailCard(NamedTuple):
    """A sample's thumbnail, with a title, some lines of text, and a heat map to lay over it."""

    picture: EmbeddedMedia
    title: str
    lines: Sequence[str]
    heat_map: EmbeddedMedia | None = None


class Passage(NamedTuple):
    """A stretch of a text, and the labels that were found in it."""

    text: str
    labels: Sequence[str]


class Example(NamedTuple):
    """A sample with its detections: a spectrogram and its sound, or the passages of a text."""

    title: str
    note: str
    picture: EmbeddedMedia | None = None
    sound: EmbeddedMedia | None = None
    passages: Sequence[Passage] = ()


class Clip(NamedTuple):
    sound: EmbeddedMedia
    spectrogram: EmbeddedMedia


class Excerpt(NamedTuple):
    """A marked sentence between its neighbours and, if that is not all, the `whole` to open."""

    before: str
    marked: str
    after: str
    title: str = ""
    whole: str = ""


class ReviewRow(NamedTuple):
    """An entry for a reviewer to check.

    facts: describe its sample, each by a title and a text.
    given: the data's own mark, if there is one.
    marked: where a window starts and ends in the clip, as shares of its length.
    """

    id: str
    label: str
    facts: Sequence[tuple[str, str]]
    note: str = ""
    given: int | None = None
    picture: EmbeddedMedia | None = None
    heat_map: EmbeddedMedia | None = None
    clip: Clip | None = None
    marked: Sequence[float] = ()
    excerpt: Excerpt | None = None


class Aim(NamedTuple):
    """What a reviewer may want, and the numbers of the rows to answer for it, in their order."""

    title: str
    note: str
    rows: Sequence[int]


class ReviewForm(NamedTuple):
    """The rows to review, and what the page needs to keep and to download the answers.

    header, lines: the download's first line, and each row's for the answers 0 and 1.
    key: tells this page's stored answers from those of any other.
    commands: by its verb, each command that takes the download, after a sentence that leads to it.
    """

    rows: Sequence[ReviewRow]
    aims: Sequence[Aim]
    header: str
    lines: Sequence[Sequence[str]]
    key: str
    file_name: str
    commands: Mapping[str, tuple[str, Sequence[str]]]


@dataclass(frozen=True)
class Section:
    """A titled part of the report, with its notes, tables, plots, cards, cautions and a command."""

    key: str
    title: str
    notes: Sequence[str] = ()
    tables: Sequence[Table] = ()
    plots: Sequence[EmbeddedMedia] = ()
    cards: Sequence[ThumbnailCard] = ()
    cautions: Sequence[str] = ()
    command: Sequence[str] = ()
    review: ReviewForm | None = None
    examples: Sequence[Example] = ()


def render(
    title: str, lead: str, sections: Sequence[Section], hide: Callable[[str], str] = str
) -> str:
    """Render the report as one self-contained HTML page. Every text goes through `hide`."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(hide(value)) if type(value) is str else value,
    )
    numbers: dict[bytes | str, int] = {}

    def once(content: bytes | str) -> tuple[int, bool]:
        """Number some content, and tell whether the page meets it for the first time."""
        is_first = content not in numbers
        return numbers.setdefault(content, len(numbers)), is_first

    environment.globals["once"] = once
    environment.filters["shown"] = format_value
    environment.filters["interval"] = format_interval
    environment.filters["command"] = lambda arguments: shlex.join(map(hide, arguments))
    environment.tests["estimate"] = lambda value: isinstance(value, Estimate)
    environment.tests["highlighted"] = lambda value: isinstance(value, HighlightedCell)
    environment.tests["sound"] = lambda value: isinstance(value, EmbeddedMedia)
    return environment.get_template("page.html").render(title=title, lead=lead, sections=sections)
