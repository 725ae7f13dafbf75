"""What a report is made of, and its HTML. Every text is escaped, and every plot is a picture."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from raymiml.core.messages import format_value, printable


class Picture(NamedTuple):
    content: bytes
    media_type: str
    description: str

    @property
    def uri(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"


class Marked(NamedTuple):
    """A cell with a `tone` of "good" or "bad". Its text has to say the same, for print."""

    text: str | None
    tone: str = ""


@dataclass(frozen=True)
class Table:
    """A cell is a text, a number, None for undefined, or `Marked`. `bars` names the columns of
    shares, which get a bar. The first `n_texts` columns are set to the left."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    is_sortable: bool = False
    bars: Sequence[str] = ()
    n_texts: int = 1


class Card(NamedTuple):
    picture: Picture
    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    notes: Sequence[str] = ()
    tables: Sequence[Table] = ()
    plots: Sequence[Picture] = ()
    cards: Sequence[Card] = ()
    cautions: Sequence[str] = ()


def render(title: str, lead: str, sections: Sequence[Section]) -> str:
    return str(_template().render(title=title, lead=lead, sections=sections))


@cache
def _template() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["shown"] = format_value
    environment.tests["marked"] = lambda value: isinstance(value, Marked)
    return environment.get_template("page.html")
