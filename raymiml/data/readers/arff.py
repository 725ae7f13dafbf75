"""Open Weka's ARFF, as Mulan and MEKA write it: relational files hold bags, and others vectors."""

import logging
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raymiml.core import limits
from raymiml.core.errors import GapError, InputError, counted, quoted
from raymiml.data.checks import MAX_MAGNITUDE
from raymiml.data.readers.options import Reading, ReadOptions, ambiguity, require_names
from raymiml.data.readers.split_columns import may_bear_on_split, role_of
from raymiml.data.readers.tables.table import Samples, Table
from raymiml.data.readers.tables.usual_names import BAG_NAMES, in_series
from raymiml.storage.documents import read_text, read_xml, uncompressed_name
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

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

# None is ARFF's missing value, an unquoted question mark.
ValueList = list[str | None]
_BOOLEANS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0}
_BINARY = {"0", "1", "+1", "-1", "0.0", "1.0", "true", "false"}
_MAX_CUTS = 5
_NAME_THE_LABELS = "Name the labels, or their XML file, with --labels."


@dataclass
class _Attribute:
    """One @attribute declaration.

    kind: "numeric", "nominal", "string" or "relational".
    values: those of a nominal attribute. children: the attributes inside a relational one.
    """

    name: str
    kind: str
    values: ValueList = field(default_factory=list)
    children: list["_Attribute"] = field(default_factory=list)

    @property
    def is_binary(self) -> bool:
        return self.kind == "nominal" and {str(v).lower() for v in self.values} <= _BINARY

    @property
    def is_one_hot(self) -> bool:
        """Whether it becomes a 0/1 feature for each of its values."""
        lowered = sorted(str(value).lower() for value in set(self.values))
        return lowered not in ([], ["0", "1"], ["false", "true"])


class _ArffFile(NamedTuple):
    """A parsed header, and each row's place for messages and its text."""

    relation: str
    attributes: list[_Attribute]
    rows: list[tuple[str, str]]


def _parse(text: str, source: str) -> _ArffFile:
    """Parse the header, and keep the rows as text. Blank lines and comments are skipped."""
    numbered = enumerate(map(str.strip, re.split(r"\r\n|\r|\n", text)), start=1)
    lines = ((f"{source}, line {n}", line) for n, line in numbered if line and line[0] != "%")
    attributes: list[_Attribute] = []
    current, seen, relation = attributes, set(), ""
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
            return _ArffFile(relation, attributes, list(lines))
        else:
            problem = f'expected @relation, @attribute or @data, but found "{line[:40]}".'
            raise InputError(f"{place}: {problem} Start a comment with %.")
    raise InputError(f"{source}: there is no @data line. The file is not ARFF, or it is cut short.")


def _parse_attribute(name: str, declared: str, place: str) -> _Attribute:
    if nominal := re.fullmatch(r"\{(.*)\}\s*(%.*)?", declared):
        return _Attribute(name, "nominal", _split_values(nominal[1], place))
    word = re.split(r"[\s%]", declared)[0].lower()
    if word not in _KINDS:
        raise InputError(
            f'{place}: attribute "{name}" has the type "{declared[:40]}". ARFF has {{a,b}} and '
            f"{quoted(_KINDS)}. Quote a name that holds a space."
        )
    return _Attribute(name, _KINDS[word])


def _split_row(line: str, attributes: list[_Attribute], place: str) -> dict[int, str | None]:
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


def _split_sparse_row(line: str, attributes: list[_Attribute], place: str) -> dict[int, str | None]:
    braces = re.fullmatch(r"\{(.*)\}\s*(%.*)?", line)
    if not braces:
        raise InputError(f"{place}: the sparse row has no closing brace.")
    values: dict[int, str | None] = {}
    body, position = braces[1].strip(), 0
    while position < len(body):
        match = _SPARSE_VALUE.match(body, position)
        if not match or int(match[1]) >= len(attributes) or int(match[1]) in values:
            raise InputError(
                f'{place}: cannot read the sparse row at "{body[position:][:30].strip()}". Each '
                f"item is a new index from 0 to {len(attributes) - 1}, a space and a value."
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


class _Values:
    """Rows as Weka holds them: a number as it is, a text as its code, and a missing value as NaN.

    What a sparse row leaves out is 0 either way. The attributes in `as_text` are coded as the
    nominal ones are, and all others have to be numbers.
    """

    def __init__(
        self, rows: list[tuple[str, str]], attributes: list[_Attribute], as_text: Collection[str]
    ) -> None:
        self.places, self._attributes = [place for place, _ in rows], attributes
        self._position = {attribute.name: n for n, attribute in enumerate(attributes)}
        self._codes: dict[int, dict[Any, int]] = {}
        for n, own in enumerate(attributes):
            if own.values or own.name in as_text:
                texts = dict.fromkeys(own.values or ["0" if own.kind == "numeric" else ""])
                self._codes[n] = {text: code for code, text in enumerate(texts)}
        self._matrix = np.zeros((len(rows), len(attributes)))
        for (place, line), row in zip(rows, self._matrix, strict=True):
            for n, value in _split_row(line, attributes, place).items():
                if value is None:
                    row[n] = np.nan
                elif (codes := self._codes.get(n)) is not None:
                    row[n] = codes.setdefault(value, len(codes))
                else:
                    row[n] = _parse_number(value, attributes[n].name, place)

    def column(self, name: str, missing: str = "") -> pa.Array:
        """Give an attribute's values. Among texts, `missing` stands for ARFF's question mark."""
        n = self._position[name]
        values = pa.array(self._matrix[:, n], from_pandas=True)
        if n not in self._codes:
            return values
        texts = pa.array(list(self._codes[n]), pa.large_string())
        return texts.take(values.cast("int64")).fill_null(missing)

    def features(
        self, names: Sequence[str], accepts_gaps: bool, source: object, n_file_bytes: int
    ) -> tuple[np.ndarray, list[str]]:
        """Encode these attributes as a matrix, and name its columns."""
        attributes = [self._attributes[self._position[name]] for name in names]
        values = self._matrix.take([self._position[name] for name in names], axis=1)
        for row, column in () if accepts_gaps else np.argwhere(np.isnan(values))[:1]:
            raise GapError(f'{self.places[row]}: attribute "{names[column]}" holds "?".')
        encoded = []
        for own in attributes:
            one_hot = [f"{own.name}={value}" for value in dict.fromkeys(own.values)]
            encoded += one_hot if own.is_one_hot else [own.name]
        limits.require_numbers(len(values) * len(encoded), source, n_file_bytes)
        if not self._codes.keys() & map(self._position.get, names):
            return values, encoded
        return np.column_stack(list(map(self._encode, attributes, values.T))), encoded

    def _encode(self, attribute: _Attribute, values: np.ndarray) -> np.ndarray:
        """Look up the features of each row's code. The last row of the lookup is that of a gap."""
        if (codes := self._codes.get(self._position[attribute.name])) is None:
            return values
        declared = list(dict.fromkeys(attribute.values))
        rows = np.nan_to_num(values, nan=-1).astype(int)
        for row in np.flatnonzero(rows >= len(declared))[:1]:
            raise InputError(
                f'{self.places[row]}: attribute "{attribute.name}" holds '
                f'"{list(codes)[rows[row]]!s:.40}", and not one of {quoted(declared)}.'
            )
        if not attribute.is_one_hot:
            return np.array([*(_BOOLEANS[str(text).lower()] for text in declared), np.nan])[rows]
        return np.where(rows[:, None] < 0, np.nan, rows[:, None] == np.arange(len(declared)))


def _parse_number(value: str, name: str, place: str) -> float:
    with suppress(ValueError):
        # Python would read 1_0 as ten.
        if abs(number := float(value.replace("_", " "))) <= MAX_MAGNITUDE:
            return number
    raise InputError(
        f'{place}: attribute "{name}" holds "{value[:40]}", which is not a finite number. Fill it '
        "in, or choose the other attributes with --features."
    )


def _find_labels(arff: _ArffFile, options: ReadOptions, source: Location) -> list[str]:
    """Name the labels, by an option, Mulan's XML, a model's names, MEKA's -C, or their place."""
    names = [attribute.name for attribute in arff.attributes]
    # emotions.xml also serves emotions-train.arff.
    stem = uncompressed_name(source.name).rpartition(".")[0]
    stems = stem, re.sub(r"(?i)[-_](train|test|val|validation)$", "", stem)
    beside = filter(Location.is_file, (source.parent / f"{name}.xml" for name in stems))
    if wanted := options.labels:
        require_names(wanted, names, source, "attribute")
    elif xml := options.label_file or next(beside, None):
        if not (wanted := [own.get("name", "") for own in read_xml(xml).findall(".//{*}label")]):
            raise InputError(f'{xml}: there is no <label name="..."> element.')
        binary = [attribute.is_binary for attribute in arff.attributes]
        may_have_labels = options.label_file or (binary[-1] and not all(binary))
        if not may_have_labels and set(wanted).isdisjoint(names):
            return []
        require_names(wanted, names, f"{source}, with the labels of {xml}", "attribute")
        if set(_meka_labels(arff, source) or wanted) != set(wanted):
            log.info("%s: its -C option and %s name other labels. The XML wins.", source, xml)
    elif set(names) == set(options.expected_features) or set(names) & set(options.expected_labels):
        wanted = options.expected_labels
    else:
        wanted = _meka_labels(arff, source) or _labels_by_position(arff, options, source)
    chosen = set(wanted)
    return [name for name in names if name in chosen]


def _meka_labels(arff: _ArffFile, source: Location) -> list[str]:
    """List the first n attributes for -C n in the relation's name, or the last n for -C -n."""
    # Weka appends the options of its filters, which have a -C of their own.
    found = re.search(r"(?<![^\s:])-C\s+(-?[0-9]{1,9})", arff.relation.partition("-weka.")[0])
    count, names = int(found[1]) if found else 0, [a.name for a in arff.attributes]
    if abs(count) >= len(names) > 0:
        raise InputError(f"{source}: -C {count} leaves none of {len(names)} attributes a feature.")
    return names[:count] if count >= 0 else names[count:]


def _labels_by_position(arff: _ArffFile, options: ReadOptions, source: Location) -> list[str]:
    """Take the binary attributes at the end as the labels, or raise if that is ambiguous."""
    taken = {options.id, options.group, *(options.features or ())}
    free = [attribute for attribute in arff.attributes if attribute.name not in taken]
    if any(attribute.kind == "relational" for attribute in free):
        after = list(takewhile(lambda a: a.kind != "relational", reversed(free)))[::-1]
        if others := [a.name for a in after if not a.is_binary]:
            raise InputError(
                f"{source}: {quoted(others)} follow the bag but are not declared {{0,1}}, so it is "
                f"not evident which attributes are labels. {_NAME_THE_LABELS}"
            )
        return [attribute.name for attribute in after]
    binary = [attribute.name for attribute in free if attribute.is_binary]
    last = binary[len(binary) - len(list(takewhile(lambda a: a.is_binary, reversed(free)))) :]
    if options.features or not binary:
        return binary
    if last == binary and len(last) < len(free):
        # Numbered names show where the features end, as in any table.
        series = in_series([attribute.name for attribute in free])
        before, first, final = (series.get(free[n].name) for n in (-len(last) - 1, -len(last), -1))
        if len(last) == 1 or (first != before and (before or first == final)):
            return last
    choices = [last[cut:] for cut in range(min(len(last), _MAX_CUTS))]
    readings = [Reading(f"the labels {quoted(own, 4)}", {"labels": own}) for own in choices]
    problem = f"each of the 0/1 attributes {quoted(binary)} could be a label or a feature."
    raise ambiguity(f"{source}: {problem} {_NAME_THE_LABELS}", readings, options)


def open_arff(source: Location, options: ReadOptions) -> Table:
    """Decode the features, and leave the other attributes as columns of the table."""
    text = read_text(source)
    arff = _parse(text, str(source))
    bags = [attribute for attribute in arff.attributes if attribute.kind == "relational"]
    if len(bags) > 1 or not arff.attributes or not arff.rows:
        raise InputError(f"{source}: it needs attributes, at most one relational, and rows.")
    bag, labels = next(iter(bags), None), _find_labels(arff, options, source)
    names = [attribute.name for attribute in arff.attributes if attribute is not bag]
    require_names([options.id or None, options.group or None], names, source, "attribute")
    named = {*labels, *(() if bag else options.features or ())}
    ids = [name for name in names if name.lower() in ("id", *BAG_NAMES) and name not in named]
    attributes = {a.name: a for a in (bag.children if bag else arff.attributes)}
    noun = "attribute in the bag called" if bag else "attribute"
    require_names(options.features or (), attributes, source, noun)
    taken = set() if bag else {options.id, options.group, *ids, *labels}
    chosen = options.features or [name for name, a in attributes.items() if a.kind != "string"]
    features = {name: "features" for name in chosen if name not in taken}

    others = {a.name for a in arff.attributes if bag or a.name not in features}
    limits.require_numbers(len(arff.rows) * len(arff.attributes), source, len(text))
    values = _Values(arff.rows, arff.attributes, as_text=others)
    # In a sparse file, an attribute such as "patient" counts a word.
    is_dense = not arff.rows[0][1].startswith("{")
    kept = [name for name in names if name in others or (is_dense and may_bear_on_split(name))]
    cells = pa.table({name: values.column(name, "?" * (name in labels)) for name in kept})
    table = Table(str(source), source.parent, cells, values.places.__getitem__)
    if options.infers_group and not (bag or options.features):
        learned = {name.partition("=")[0] for name in options.expected_features}
        others |= {name for name in kept if role_of(table[name])} - learned
        features = {name: role for name, role in features.items() if name not in others}
    free = [name for name in kept if name in others and name not in (options.group, *labels)]
    keys = chain([options.id], ids, (name for name in free if table[name].is_unique))
    known = dict.fromkeys(islice(filter(None, keys), 1), "id") | dict.fromkeys(labels, "labels")

    sizes, unused = None, {name: "unused" for name in attributes if bag and name not in features}
    if bag:
        limits.require_numbers(text.count("\\n") * len(attributes), source, len(text))
        values, sizes = _read_instances(values, bag, set(unused))
    X, encoded = values.features(list(features), options.accepts_gaps, source, len(text))
    nominal = frozenset(name for name in features if attributes[name].is_one_hot)
    samples = Samples.of_numbers(X, sizes, feature_names=encoded, by_id=not bag)
    return table.with_known(features | unused | known, samples=samples.with_origin(nominal=nominal))


def _read_instances(values: _Values, bag: _Attribute, unused: set[str]) -> tuple[_Values, Any]:
    """Decode the instances of all bags, and count those of each.

    Weka writes a bag without instances as an empty text or as a missing value.
    """
    texts = values.column(bag.name).to_pylist()
    bags = [list(filter(None, map(str.strip, text.split("\n")))) for text in texts]
    rows = [
        (f"{place}, instance {number}", line)
        for place, lines in zip(values.places, bags, strict=True)
        for number, line in enumerate(lines, start=1)
    ]
    return _Values(rows, bag.children, unused), np.array(list(map(len, bags)))
