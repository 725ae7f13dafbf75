"""Parse ARFF's syntax: the attribute declarations, and the values of a row.

A value of None is ARFF's missing value, an unquoted question mark.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from raymiml.core.errors import InputError
from raymiml.core.messages import counted, quoted

_QUOTED = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
_DECLARATION = re.compile(rf"@(\w+)\s*({_QUOTED}|[^\s{{]*)\s*(.*)", re.DOTALL)
_BARE = r"""(?!['"\s])(?:[^,\t%]|(?<! )%)*+"""
_VALUE = re.compile(rf"\s*({_QUOTED}|{_BARE})[ ]*(,|\s*%.*|\t\s*,?|$)", re.DOTALL)
_SPARSE_VALUE = re.compile(rf"""\s*(\d{{1,9}})\s+({_QUOTED}|[^,'"]+)\s*(?:,|$)""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_KINDS = {
    **dict.fromkeys(("numeric", "real", "integer"), "numeric"),
    **dict.fromkeys(("string", "date"), "string"),
    "relational": "relational",
}

ValueList = list[str | None]
Values = dict[int, str | None]


@dataclass
class ArffAttribute:
    """One @attribute declaration.

    kind: "numeric", "nominal", "string" or "relational".
    values: those of a nominal attribute. children: the attributes inside a relational one.
    """

    name: str
    kind: str
    values: ValueList = field(default_factory=list)
    children: list["ArffAttribute"] = field(default_factory=list)

    @property
    def default(self) -> str | None:
        """The value that a sparse row omits: 0, which for a nominal attribute is its first."""
        return self.values[0] if self.kind == "nominal" else "0" if self.kind == "numeric" else ""


@dataclass
class ArffFile:
    """An ARFF file with its header parsed and its rows still as text.

    rows: pairs of a row's place for messages (the file and the line) and its text.
    """

    relation: str
    attributes: list[ArffAttribute]
    rows: list[tuple[str, str]]

    @property
    def relational(self) -> list[ArffAttribute]:
        """The attributes that hold bags."""
        return [attribute for attribute in self.attributes if attribute.kind == "relational"]


def _content_lines(text: str, source: str) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each line that is neither blank nor a comment."""
    for number, line in enumerate(map(str.strip, re.split(r"\r\n|\r|\n", text)), start=1):
        if line and not line.startswith("%"):
            yield f"{source}, line {number}", line


def parse_arff(text: str, source: str) -> ArffFile:
    """Parse the header, and keep the rows for `split_row`."""
    lines, relation = _content_lines(text, source), ""
    attributes: list[ArffAttribute] = []
    current, seen = attributes, set()
    for place, line in lines:
        match = _DECLARATION.fullmatch(line)
        keyword, name, rest = match.groups() if match else ("", "", "")
        keyword = keyword.lower()
        if keyword == "relation":
            relation = f"{_unquote(name)} {rest}".strip()
        elif keyword == "attribute":
            attribute = _parse_attribute(_unquote(name), rest, place)
            if (id(current), attribute.name) in seen:
                raise InputError(f'{place}: the attribute "{attribute.name}" is declared twice.')
            seen.add((id(current), attribute.name))
            current.append(attribute)
            if attribute.kind == "relational":
                if current is not attributes:
                    raise InputError(f"{place}: a bag cannot hold another relational attribute.")
                current = attribute.children
        elif keyword == "end" and current is not attributes:
            current = attributes
        elif keyword == "data":
            if current is not attributes:
                raise InputError(f"{place}: @end {attributes[-1].name} must come before @data.")
            if name and not name.startswith("%"):
                raise InputError(f"{place}: the first row must start on the line after @data.")
            return ArffFile(relation, attributes, list(lines))
        else:
            raise InputError(
                f'{place}: expected @relation, @attribute or @data, but found "{line[:40]}". '
                "Start a comment with %."
            )
    raise InputError(f"{source}: there is no @data line. The file is not ARFF, or it is cut short.")


def _parse_attribute(name: str, declared: str, place: str) -> ArffAttribute:
    if nominal := re.fullmatch(r"\{(.*)\}\s*(%.*)?", declared):
        return ArffAttribute(name, "nominal", _split_values(nominal[1], place))
    word = re.split(r"[\s%]", declared)[0].lower()
    if word not in _KINDS:
        raise InputError(
            f'{place}: attribute "{name}" has the type "{declared[:40]}". ARFF has {{a,b}} and '
            f"{quoted(_KINDS)}. Quote a name that holds a space."
        )
    return ArffAttribute(name, _KINDS[word])


def split_row(line: str, attributes: list[ArffAttribute], place: str) -> Values:
    """Map attribute positions to a row's values. A sparse row gives only some of them."""
    if line.startswith("{"):
        return _split_sparse_row(line, attributes, place)
    values = _split_values(line, place)
    if len(values) != len(attributes):
        raise InputError(
            f"{place}: there are {counted(len(values), 'value')} for "
            f"{counted(len(attributes), 'attribute')}. Give exactly one value for each, with "
            "commas between them and points for decimals."
        )
    return dict(enumerate(values))


def _split_values(line: str, place: str) -> ValueList:
    """Split at the commas and tabs that are outside quotes."""
    if not any(character in line for character in "'\"%\t?"):
        return [value.strip() for value in line.split(",")]
    values: ValueList = []
    position = 0
    while match := _VALUE.match(line, position):
        values.append(_parse_value(match[1]))
        if not match[2] or match[2].startswith("%"):
            return values
        position = match.end()
    raise InputError(
        f"{place}: value {len(values) + 1} opens a quote that does not close before a comma or "
        "the end of the line. Instances in a bag are separated by the two characters \\n."
    )


def _split_sparse_row(line: str, attributes: list[ArffAttribute], place: str) -> Values:
    braces = re.fullmatch(r"\{(.*)\}\s*(%.*)?", line)
    if not braces:
        raise InputError(f"{place}: the sparse row has no closing brace.")
    values: Values = {}
    body, position = braces[1].strip(), 0
    while position < len(body):
        match = _SPARSE_VALUE.match(body, position)
        if not match or int(match[1]) >= len(attributes) or int(match[1]) in values:
            raise InputError(
                f'{place}: cannot read the sparse row at "{body[position:][:30].strip()}". Each '
                f"entry is a new index from 0 to {len(attributes) - 1}, a space and a value."
            )
        values[int(match[1])] = _parse_value(match[2])
        position = match.end()
    return values


def _parse_value(token: str) -> str | None:
    token = token.strip()
    return None if token == "?" else _unquote(token)


def _unquote(token: str) -> str:
    if len(token) < 2 or token[0] not in "'\"" or token[-1] != token[0]:
        return token
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1])
