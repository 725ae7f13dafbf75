"""The parts of a report, and their HTML. Every text is escaped, and every plot is an image."""

import shlex
from collections.abc import Callable, Sequence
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


class Suspect(NamedTuple):
    """An entry for a reviewer to check. `facts` describe its sample, each by a title and a text."""

    id: str
    label: str
    is_given: bool
    chance: float
    facts: Sequence[tuple[str, str]]
    picture: EmbeddedMedia | None
    preview: EmbeddedMedia | str | None = None
    heat_map: EmbeddedMedia | None = None


class ReviewForm(NamedTuple):
    """The suspects of an audit, and what the page needs to keep and to download the answers.

    header, lines: the download's first line, and each suspect's for the answers 0 and 1.
    key: tells this audit's stored answers from those of any other.
    """

    suspects: Sequence[Suspect]
    header: str
    lines: Sequence[Sequence[str]]
    key: str
    file_name: str
    train_command: Sequence[str]
    audit_command: Sequence[str]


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
    environment.filters["shown"] = format_value
    environment.filters["interval"] = format_interval
    environment.filters["command"] = lambda arguments: shlex.join(map(hide, arguments))
    environment.tests["estimate"] = lambda value: isinstance(value, Estimate)
    environment.tests["highlighted"] = lambda value: isinstance(value, HighlightedCell)
    environment.tests["sound"] = lambda value: isinstance(value, EmbeddedMedia)
    return environment.get_template("page.html").render(title=title, lead=lead, sections=sections)
