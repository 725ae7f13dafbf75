"""Which attributes of an ARFF file are its labels: by Mulan's XML, MEKA's -C, or position."""

import logging
import re
from itertools import takewhile

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.readers.arff.syntax import Arff, Attribute
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.storage.documents import plain_name, read_xml
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_BINARY = {"0", "1", "+1", "-1", "0.0", "1.0", "true", "false"}


def find_label_names(arff: Arff, options: ReadOptions, source: Location) -> list[str]:
    """In the order of the ARFF file."""
    names = [attribute.name for attribute in arff.attributes]
    if options.labels:
        require_names(options.labels, names, source, "attribute")
        wanted = set(options.labels)
    elif xml := options.label_file or _xml_beside(source):
        listed = _xml_labels(xml)
        if not options.label_file and set(listed).isdisjoint(names) and not _ends_in_marks(arff):
            return []
        require_names(listed, names, f"{source}, with the labels of {xml}", "attribute")
        wanted = set(listed)
        if set(_counted(arff, source) or wanted) != wanted:
            log.info("%s: its -C option and %s name other labels. The XML wins.", source, xml)
    elif _are_expected(arff, options):
        wanted = set(options.expected_labels)
    else:
        wanted = set(_counted(arff, source) or _by_position(arff, options, source))
    return [name for name in names if name in wanted]


def _are_expected(arff: Arff, options: ReadOptions) -> bool:
    names = {attribute.name for attribute in arff.attributes}
    has_features = bool(options.expected_features) and names == set(options.expected_features)
    return has_features or not names.isdisjoint(options.expected_labels)


def _xml_beside(source: Location) -> Location | None:
    """Mulan's emotions-train.arff goes with emotions.xml."""
    stem = plain_name(source.name).rpartition(".")[0]
    stems = (stem, re.sub(r"(?i)[-_](train|test|val|validation)$", "", stem))
    return next(filter(Location.is_file, (source.parent / f"{own}.xml" for own in stems)), None)


def _xml_labels(source: Location) -> list[str]:
    names = [element.get("name", "") for element in read_xml(source).findall(".//{*}label")]
    if not names:
        raise InputError(f'{source}: there is no <label name="..."> element.')
    return names


def _counted(arff: Arff, source: Location) -> list[str]:
    """The first n attributes for -C n in the relation's name, and the last n for -C -n."""
    # Weka appends the options of its filters, which have a -C of their own.
    found = re.search(r"(?<![^\s:])-C\s+(-?[0-9]{1,9})", arff.relation.partition("-weka.")[0])
    count, names = int(found[1]) if found else 0, [a.name for a in arff.attributes]
    if abs(count) >= len(names) > 0:
        raise InputError(f"{source}: -C {count} leaves none of {len(names)} attributes a feature.")
    return names[:count] if count >= 0 else names[count:]


def _is_binary(attribute: Attribute) -> bool:
    return attribute.kind == "nominal" and {str(v).lower() for v in attribute.values} <= _BINARY


def _ends_in_marks(arff: Arff) -> bool:
    return _is_binary(arff.attributes[-1]) and not all(map(_is_binary, arff.attributes))


def _by_position(arff: Arff, options: ReadOptions, source: Location) -> list[str]:
    taken = {options.id, options.group, *(options.features or ())}
    free = [attribute for attribute in arff.attributes if attribute.name not in taken]
    if any(attribute.kind == "relational" for attribute in free):
        last = list(takewhile(lambda a: a.kind != "relational", reversed(free)))[::-1]
        if others := [a.name for a in last if not _is_binary(a)]:
            raise InputError(
                f"{source}: {quoted(others)} follow the bag but are not declared {{0,1}}, so it is "
                "not evident which attributes are labels. Name the labels, or their XML file, "
                "with --labels."
            )
        return [attribute.name for attribute in last]
    marks = [attribute.name for attribute in free if _is_binary(attribute)]
    n_last = len(list(takewhile(_is_binary, reversed(free))))
    if not options.features and marks and not len(marks) == n_last < len(free):
        raise InputError(
            f"{source}: each of the 0/1 attributes {quoted(marks)} could be a label or a feature. "
            "Name the labels, or their XML file, with --labels."
        )
    if marks:
        log.info("%s: the labels are taken to be %s.", source, quoted(marks))
    return marks
