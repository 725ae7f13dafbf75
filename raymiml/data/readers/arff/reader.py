"""Bags from relational ARFF, and vectors from flat or sparse ARFF."""

import logging
from typing import Any

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.dataset import LabeledData, Origin
from raymiml.data.readers.arff.features import Encoder
from raymiml.data.readers.arff.labels import find_label_names
from raymiml.data.readers.arff.syntax import Arff, Attribute, parse_arff, split_row
from raymiml.data.readers.bag_rows import Owners, factorize
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.tables.label_cells import label_value
from raymiml.data.readers.tables.roles import BAG_NAMES
from raymiml.storage.documents import read_text
from raymiml.storage.location import Location

log = logging.getLogger(__name__)


def read_arff(source: Location, options: ReadOptions) -> LabeledData:
    text = read_text(source)
    arff = parse_arff(text, str(source))
    by_name = {attribute.name: attribute for attribute in arff.attributes}
    require_names(filter(None, [options.id, options.group]), by_name, source, "attribute")
    bags = [attribute for attribute in arff.attributes if attribute.kind == "relational"]
    if len(bags) > 1 or not by_name or not arff.rows:
        raise InputError(
            f"{source}: it needs attributes, at most one of them relational, and rows."
        )
    bag, labels = next(iter(bags), None), find_label_names(arff, options, source)
    taken = {options.id, options.group, *labels}
    rest = [attribute for attribute in arff.attributes if attribute.name not in taken]
    encoder, features = _encoder(arff, bag, rest, options, source)
    others = [name for name in by_name if name not in labels and (bag or name not in features)]
    limits.require_numbers(len(arff.rows) * (len(encoder.names) + len(by_name)), source, len(text))
    X, Y, columns = _read_rows(arff, encoder if not bag else None, labels, others)
    if bag:
        texts = zip(columns.pop(bag.name), arff.rows, strict=True)
        limits.require_numbers(text.count("\\n") * len(encoder.names), source, len(text))
        X = [_bag(own, bag, encoder, place) for own, (place, _) in texts]

    id_name = options.id or _id_name(columns, options.group)
    if unused := [name for name in columns if name not in (id_name, options.group)]:
        log.info("%s: these attributes are not used: %s.", source, quoted(unused))
    found: dict[str, Any] = {"X": X, "Y": Y, "ids": columns.get(id_name)}
    found["groups"] = columns.get(options.group)
    if not bag and id_name and None not in found["ids"] and len(set(found["ids"])) < len(X):
        found = _as_bags(arff, found, labels, options.group)
    found |= {"Y": found["Y"] if labels else None, "feature_names": encoder.names}
    roles = {"id": id_name, "group": options.group, "labels": labels, "unused": unused}
    roles = {role: names for role, names in roles.items() if names}
    origin = Origin(str(source), roles, frozenset(encoder.nominal))
    return LabeledData(**found, label_names=labels or None, origin=origin)


def _encoder(
    arff: Arff, bag: Attribute | None, rest: list[Attribute], options: ReadOptions, source: Location
) -> tuple[Encoder, set[str]]:
    attributes = bag.children if bag else arff.attributes
    place = {attribute.name: position for position, attribute in enumerate(attributes)}
    usable = bag.children if bag else [a for a in rest if a.name.lower() not in ("id", *BAG_NAMES)]
    features = options.features or [a.name for a in usable if a.kind != "string"]
    require_names(features, place, source, "attribute in the bag called" if bag else "attribute")
    return Encoder(attributes, [place[name] for name in features]), set(features)


def _read_rows(
    arff: Arff, encoder: Encoder | None, labels: list[str], others: list[str]
) -> tuple[Any, np.ndarray, dict[Any, list[str | None]]]:
    attributes = arff.attributes
    place = {attribute.name: position for position, attribute in enumerate(attributes)}
    X = np.empty((len(arff.rows), len(encoder.names) if encoder else 0))
    Y = np.empty((len(arff.rows), len(labels)), dtype=np.float32)
    columns: dict[Any, list[str | None]] = {name: [] for name in others}
    for row, (at, line) in enumerate(arff.rows):
        values = split_row(line, attributes, at)
        own = {n: values.get(place[n], attributes[place[n]].left_out) for n in (*labels, *others)}
        Y[row] = [_label(own[name], name, at) for name in labels]
        for name in others:
            columns[name].append(own[name])
        if encoder:
            encoder.fill(X[row], values, at)
    return X, Y, columns


def _id_name(columns: dict[str, list[str | None]], group: str | None) -> str | None:
    named = (name for name in columns if name.lower() in ("id", *BAG_NAMES))
    distinct = (n for n, cells in columns.items() if n != group and len(set(cells)) == len(cells))
    return next(named, next(distinct, None))


def _as_bags(arff: Arff, rows: dict[str, Any], labels: list[str], group: Any) -> dict[str, Any]:
    """Weka's flat form of bags, in which the rows with one id are a bag."""

    def place(row: int) -> str:
        return arff.rows[row][0]

    owners = Owners.of(*factorize(rows["ids"]))
    found = {"X": owners.split(rows["X"][owners.order]), "ids": owners.ids}
    found |= {"Y": owners.per_sample(rows["Y"], labels, place)}
    if group:
        codes, names = factorize(rows["groups"])
        found["groups"] = [names[c] for c in owners.per_sample(codes[:, None], [group], place).flat]
    return found | {"instance_ids": owners.split(owners.order + 1)}


def _label(value: str | None, name: str, place: str) -> float:
    if value is None:
        return np.nan
    if (number := label_value(value)) is None:
        raise InputError(
            f'{place}: label "{name}" is "{value[:40]}". Use 1 for present, 0 for absent, and ? '
            "for not checked."
        )
    return number


def _bag(text: str | None, bag: Attribute, encoder: Encoder, place: str) -> np.ndarray:
    """Weka writes a bag without instances as an empty text or as a missing value."""
    lines = [line.strip() for line in (text or "").split("\n") if line.strip()]
    instances = np.empty((len(lines), len(encoder.names)))
    for number, (line, instance) in enumerate(zip(lines, instances, strict=True), start=1):
        at = f"{place}, instance {number}"
        encoder.fill(instance, split_row(line, bag.children, at), at)
    return instances
