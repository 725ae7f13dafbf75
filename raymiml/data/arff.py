"""Bags from relational ARFF, with the labels named by a Mulan XML file or found by position."""

import logging
import re
from collections.abc import Sequence
from xml.etree import ElementTree

import numpy as np

from raymiml.data.arff_syntax import Arff, Attribute, parse, split_row
from raymiml.data.dataset import LabeledData
from raymiml.data.label_cells import label_value
from raymiml.data.options import ReadOptions, require_names
from raymiml.errors import InputError, quoted
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_BINARY = {"0", "1", "+1", "-1", "0.0", "1.0", "true", "false"}


def read_arff(source: Location, options: ReadOptions) -> LabeledData:
    arff = parse(source.read_text(), str(source))
    names = [attribute.name for attribute in arff.attributes]
    require_names(filter(None, [options.id, options.group]), names, source, "attribute")
    bags = [attribute for attribute in arff.attributes if attribute.kind == "relational"]
    if len(bags) != 1:
        raise InputError(
            f"{source}: bags need exactly one relational attribute, and there are {len(bags)}."
        )
    bag = bags[0]
    labels = _label_names(arff, bag, options, source)

    def column(name: str) -> list[tuple[str, str | None]]:
        position = names.index(name)
        return [(place, row[position]) for place, row in arff.rows]

    leading = [name for name in names[: names.index(bag.name)] if name not in labels]
    distinct = (n for n in leading if len({value for _, value in column(n)}) == len(arff.rows))
    id_name = options.id or next((n for n in leading if n.lower() == "id"), next(distinct, None))
    if unused := [n for n in names if n not in {bag.name, id_name, options.group, *labels}]:
        log.info("%s: these attributes are not used: %s.", source, quoted(unused))

    inner = [child.name for child in bag.children]
    features = list(options.features or inner)
    require_names(features, inner, source, "attribute in the bag called")
    picked = [inner.index(name) for name in features]
    Y = [[_label(value, name, place) for place, value in column(name)] for name in labels]
    return LabeledData(
        [_bag(text, bag, picked, place) for place, text in column(bag.name)],
        np.array(Y).T if labels else None,
        labels or None,
        features,
        [value for _, value in column(id_name)] if id_name else None,
        groups=[value for _, value in column(options.group)] if options.group else None,
        _source=str(source),
    )


def _label_names(arff: Arff, bag: Attribute, options: ReadOptions, source: Location) -> list[str]:
    """The label attributes, in the order of the ARFF file."""
    names = [attribute.name for attribute in arff.attributes]
    beside = source.parent / re.sub(r"(?i)\.arff$", ".xml", source.name)
    xml = options.label_file or (beside if beside.is_file() else None)
    wanted: Sequence[str]
    if options.labels:
        wanted = options.labels
        require_names(wanted, names, source, "attribute")
    elif xml:
        wanted = _xml_labels(xml)
        if not options.label_file and names[-1] == bag.name and set(wanted).isdisjoint(names):
            return []
        require_names(wanted, names, f"{source}, with the labels of {xml}", "attribute")
    else:
        after = arff.attributes[names.index(bag.name) + 1 :]
        after = [
            attribute for attribute in after if attribute.name not in (options.id, options.group)
        ]
        if others := [a.name for a in after if not _is_binary(a)]:
            raise InputError(
                f"{source}: {quoted(others)} follow the bag but are not declared {{0,1}}, so it is "
                "not evident which attributes are labels. Name the labels, or their XML file, "
                "with --labels."
            )
        wanted = [attribute.name for attribute in after]
    return [name for name in names if name in set(wanted)]


def _is_binary(attribute: Attribute) -> bool:
    values = [str(value).lower() for value in attribute.values]
    return attribute.kind == "nominal" and set(values) <= _BINARY


def _xml_labels(source: Location) -> list[str]:
    try:
        root = ElementTree.fromstring(source.read_bytes())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{source}: this is not readable XML: {error}.") from error
    names = [element.get("name", "") for element in root.findall(".//{*}label")]
    if not names:
        raise InputError(f'{source}: there is no <label name="..."> element.')
    return names


def _label(value: str | None, name: str, place: str) -> float:
    if value is None:
        return np.nan
    if (number := label_value(value)) is None:
        raise InputError(
            f'{place}: label "{name}" is "{value[:40]}". Use 1 for present, 0 for absent, and ? '
            "for not checked."
        )
    return number


def _bag(text: str | None, bag: Attribute, picked: list[int], place: str) -> np.ndarray:
    """Weka writes a bag without instances as an empty text or as a missing value."""
    lines = [line.strip() for line in (text or "").split("\n") if line.strip()]
    instances = np.empty((len(lines), len(picked)))
    for number, line in enumerate(lines, start=1):
        at = f"{place}, instance {number}"
        values = split_row(line, bag.children, at)
        instances[number - 1] = [_number(values[i], bag.children[i].name, at) for i in picked]
    return instances


def _number(value: str | None, name: str, place: str) -> float:
    try:
        # Python would read 1_0 as ten.
        return float((value or "").replace("_", " "))
    except ValueError:
        shown = "?" if value is None else value[:40]
        raise InputError(
            f'{place}: attribute "{name}" holds "{shown}", which is not a number. Fill it in, or '
            "choose the other attributes with --features."
        ) from None
