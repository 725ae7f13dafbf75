"""Find the label attributes of an ARFF file: by Mulan's XML, MEKA's -C option, or position."""

import logging
import re
from itertools import takewhile

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.arff.syntax import ArffAttribute, ArffFile
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.tables.usual_names import in_series
from raymiml.storage.documents import read_xml, uncompressed_name
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_BINARY = {"0", "1", "+1", "-1", "0.0", "1.0", "true", "false"}
_MAX_CUTS = 5


def find_label_names(arff: ArffFile, options: ReadOptions, source: Location) -> list[str]:
    """Find the names of the label attributes, in the order of the ARFF file."""
    names = [attribute.name for attribute in arff.attributes]
    if options.labels:
        require_names(options.labels, names, source, "attribute")
        wanted = set(options.labels)
    elif xml := options.label_file or _xml_beside(source):
        listed = _xml_labels(xml)
        if not options.label_file and set(listed).isdisjoint(names) and not _ends_in_binary(arff):
            return []
        require_names(listed, names, f"{source}, with the labels of {xml}", "attribute")
        wanted = set(listed)
        if set(_meka_labels(arff, source) or wanted) != wanted:
            log.info("%s: its -C option and %s name other labels. The XML wins.", source, xml)
    elif _matches_model(arff, options):
        wanted = set(options.expected_labels)
    else:
        wanted = set(_meka_labels(arff, source) or _labels_by_position(arff, options, source))
    return [name for name in names if name in wanted]


def _matches_model(arff: ArffFile, options: ReadOptions) -> bool:
    """Tell whether the attributes are exactly a model's features, or include one of its labels."""
    names = {attribute.name for attribute in arff.attributes}
    has_features = bool(options.expected_features) and names == set(options.expected_features)
    return has_features or not names.isdisjoint(options.expected_labels)


def _xml_beside(source: Location) -> Location | None:
    """Find Mulan's label file, such as emotions.xml for emotions-train.arff."""
    stem = uncompressed_name(source.name).rpartition(".")[0]
    stems = (stem, re.sub(r"(?i)[-_](train|test|val|validation)$", "", stem))
    return next(filter(Location.is_file, (source.parent / f"{name}.xml" for name in stems)), None)


def _xml_labels(source: Location) -> list[str]:
    names = [element.get("name", "") for element in read_xml(source).findall(".//{*}label")]
    if not names:
        raise InputError(f'{source}: there is no <label name="..."> element.')
    return names


def _meka_labels(arff: ArffFile, source: Location) -> list[str]:
    """List the first n attributes for -C n in the relation's name, or the last n for -C -n."""
    # Weka appends the options of its filters, which have a -C of their own.
    found = re.search(r"(?<![^\s:])-C\s+(-?[0-9]{1,9})", arff.relation.partition("-weka.")[0])
    count, names = int(found[1]) if found else 0, [a.name for a in arff.attributes]
    if abs(count) >= len(names) > 0:
        raise InputError(f"{source}: -C {count} leaves none of {len(names)} attributes a feature.")
    return names[:count] if count >= 0 else names[count:]


def _is_binary(attribute: ArffAttribute) -> bool:
    return attribute.kind == "nominal" and {str(v).lower() for v in attribute.values} <= _BINARY


def _ends_in_binary(arff: ArffFile) -> bool:
    """Tell whether the last attribute is binary, while not all are."""
    return _is_binary(arff.attributes[-1]) and not all(map(_is_binary, arff.attributes))


def _labels_by_position(arff: ArffFile, options: ReadOptions, source: Location) -> list[str]:
    """Take the binary attributes at the end as the labels, or raise if that is ambiguous."""
    taken = {options.id, options.group, *(options.features or ())}
    free = [attribute for attribute in arff.attributes if attribute.name not in taken]
    if any(attribute.kind == "relational" for attribute in free):
        after = list(takewhile(lambda a: a.kind != "relational", reversed(free)))[::-1]
        if others := [a.name for a in after if not _is_binary(a)]:
            raise InputError(
                f"{source}: {quoted(others)} follow the bag but are not declared {{0,1}}, so it is "
                "not evident which attributes are labels. Name the labels, or their XML file, "
                "with --labels."
            )
        return [attribute.name for attribute in after]
    binary = [attribute.name for attribute in free if _is_binary(attribute)]
    last = binary[len(binary) - len(list(takewhile(_is_binary, reversed(free)))) :]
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
    raise ambiguity(
        f"{source}: each of the 0/1 attributes {quoted(binary)} could be a label or a feature. "
        "Name the labels, or their XML file, with --labels.",
        readings,
        options,
    )
