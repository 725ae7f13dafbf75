"""Read bags from relational ARFF, and vectors from flat or sparse ARFF."""

from typing import Any

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData, Origin
from raymiml.data.label_lists import LabelMatrix
from raymiml.data.readers.arff.features import AttributeEncoder
from raymiml.data.readers.arff.labels import find_label_names
from raymiml.data.readers.arff.syntax import ArffAttribute, ArffFile, parse_arff, split_row
from raymiml.data.readers.assembly import assemble
from raymiml.data.readers.bag_rows import RowGrouping, factorize
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.split_columns import (
    as_columns,
    may_bear_on_split,
    read_split_columns,
    role_of,
)
from raymiml.data.readers.tables.cells import parse_mark
from raymiml.data.readers.tables.usual_names import BAG_NAMES
from raymiml.storage.documents import read_text
from raymiml.storage.location import Location


def read_arff(source: Location, options: ReadOptions) -> LabeledData:
    """Read an ARFF file. In a flat one, rows with the same id form a bag."""
    text = read_text(source)
    arff = parse_arff(text, str(source))
    by_name = {attribute.name: attribute for attribute in arff.attributes}
    require_names(filter(None, [options.id, options.group]), by_name, source, "attribute")
    if len(arff.relational) > 1 or not by_name or not arff.rows:
        raise InputError(
            f"{source}: it needs attributes, at most one of them relational, and rows."
        )
    bag, labels = next(iter(arff.relational), None), find_label_names(arff, options, source)
    taken = {options.id, options.group, *labels}
    rest = [attribute for attribute in arff.attributes if attribute.name not in taken]
    split_cells = _split_cells(arff, labels)
    if options.infers_group:
        used = {name.partition("=")[0] for name in options.expected_features}
        unlearned = {c.name for c in as_columns(split_cells, source) if role_of(c)} - used
        rest = [attribute for attribute in rest if attribute.name not in unlearned]
    encoder, features = _make_encoder(arff, rest, options, source)
    others = [name for name in by_name if name not in labels and (bag or name not in features)]
    limits.require_numbers(len(arff.rows) * (len(encoder.names) + len(by_name)), source, len(text))
    X, Y, columns = _read_rows(arff, encoder if not bag else None, labels, others)
    if bag:
        texts = zip(columns.pop(bag.name), arff.rows, strict=True)
        limits.require_numbers(text.count("\\n") * len(encoder.names), source, len(text))
        X = [_parse_bag(cell or "", bag, encoder, place) for cell, (place, _) in texts]

    id_name = options.id or _find_id_attribute(columns, options.group)
    unused = [name for name in columns if name not in (id_name, options.group)]
    unused += [child.name for child in bag.children if child.name not in features] if bag else []
    found: dict[str, Any] = {"X": X, "Y": Y, "ids": columns.get(id_name)}
    found["groups"] = columns.get(options.group)
    sample_of_row = None
    if not bag and id_name and None not in found["ids"] and len(set(found["ids"])) < len(X):
        sample_of_row = factorize(found["ids"])[0]
        found = _as_bags(arff, found, labels, options.group)
    roles: dict[str, Any] = {"id": id_name, "group": options.group, "bag": bag and bag.name}
    roles["features"] = [a.name for a in (bag.children if bag else rest) if a.name in features]
    roles |= {"labels": labels, "unused": unused}
    roles = {role: names for role, names in roles.items() if names}
    split_columns = read_split_columns(as_columns(split_cells, source), sample_of_row)
    origin = Origin(str(source), roles, frozenset(encoder.nominal), split_columns=split_columns)
    marks = LabelMatrix(found.pop("Y"), labels)
    return assemble(found.pop("X"), marks, origin, options, feature_names=encoder.names, **found)


def _split_cells(arff: ArffFile, labels: list[str]) -> dict[str, list[str | None]]:
    """Read the attributes that may name people, sites or parts.

    A sparse file's are counts of words, such as "patient".
    """
    names = [a.name for a in arff.attributes if a.name not in labels and may_bear_on_split(a.name)]
    if not names or arff.rows[0][1].lstrip().startswith("{"):
        return {}
    return _read_rows(arff, None, [], names)[2]


def _make_encoder(
    arff: ArffFile, rest: list[ArffAttribute], options: ReadOptions, source: Location
) -> tuple[AttributeEncoder, set[str]]:
    """Choose the feature attributes, and return their encoder and their names."""
    bag = next(iter(arff.relational), None)
    attributes = bag.children if bag else arff.attributes
    place = {attribute.name: position for position, attribute in enumerate(attributes)}
    usable = bag.children if bag else [a for a in rest if a.name.lower() not in ("id", *BAG_NAMES)]
    features = options.features or [a.name for a in usable if a.kind != "string"]
    require_names(features, place, source, "attribute in the bag called" if bag else "attribute")
    return AttributeEncoder(
        attributes, [place[name] for name in features], options.accepts_gaps
    ), set(features)


def _read_rows(
    arff: ArffFile, encoder: AttributeEncoder | None, labels: list[str], others: list[str]
) -> tuple[Any, np.ndarray, dict[Any, list[str | None]]]:
    """Return X, Y and the text of the `others` attributes. Without an encoder, X is empty."""
    attributes = arff.attributes
    place = {attribute.name: position for position, attribute in enumerate(attributes)}
    X = np.empty((len(arff.rows), len(encoder.names) if encoder else 0))
    Y = np.empty((len(arff.rows), len(labels)), dtype=np.float32)
    columns: dict[Any, list[str | None]] = {name: [] for name in others}
    for row, (row_place, line) in enumerate(arff.rows):
        values = split_row(line, attributes, row_place)
        cells = {n: values.get(place[n], attributes[place[n]].default) for n in (*labels, *others)}
        Y[row] = [_parse_label(cells[name], name, row_place) for name in labels]
        for name in others:
            columns[name].append(cells[name])
        if encoder:
            encoder.fill(X[row], values, row_place)
    return X, Y, columns


def _find_id_attribute(columns: dict[str, list[str | None]], group: str | None) -> str | None:
    """Find an attribute that is named like an id, or else one whose values are all distinct."""
    named = (name for name in columns if name.lower() in ("id", *BAG_NAMES))
    distinct = (n for n, cells in columns.items() if n != group and len(set(cells)) == len(cells))
    return next(named, next(distinct, None))


def _as_bags(arff: ArffFile, rows: dict[str, Any], labels: list[str], group: Any) -> dict[str, Any]:
    """Group the rows with one id into a bag, which is Weka's flat form of bags."""

    def place(row: int) -> str:
        return arff.rows[row][0]

    bags = RowGrouping.of(*factorize(rows["ids"]))
    found = {"X": bags.split(rows["X"][bags.order]), "ids": bags.ids}
    found |= {"Y": bags.per_sample(rows["Y"], labels, place)}
    if group:
        codes, names = factorize(rows["groups"])
        found["groups"] = [names[c] for c in bags.per_sample(codes[:, None], [group], place).flat]
    return found | {"instance_ids": bags.split(bags.order + 1)}


def _parse_label(value: str | None, name: str, place: str) -> float:
    if value is None:
        return np.nan
    if (number := parse_mark(value)) is None:
        raise InputError(
            f'{place}: label "{name}" is "{value[:40]}". Use 1 for present, 0 for absent, and ? '
            "for not checked."
        )
    return number


def _parse_bag(text: str, bag: ArffAttribute, encoder: AttributeEncoder, place: str) -> np.ndarray:
    """Parse a relational value as an (n_instances, n_features) array.

    Weka writes a bag without instances as an empty text or as a missing value.
    """
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    instances = np.empty((len(lines), len(encoder.names)))
    for number, (line, instance) in enumerate(zip(lines, instances, strict=True), start=1):
        row_place = f"{place}, instance {number}"
        encoder.fill(instance, split_row(line, bag.children, row_place), row_place)
    return instances
