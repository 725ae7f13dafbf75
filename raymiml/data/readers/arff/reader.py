"""Open ARFF as a table: relational files hold bags, and flat or sparse ones vectors."""

from itertools import chain, islice

import numpy as np
import pyarrow as pa

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.data.readers.arff.labels import find_label_names
from raymiml.data.readers.arff.syntax import ArffAttribute, parse_arff
from raymiml.data.readers.arff.values import ArffValues, is_one_hot
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.split_columns import may_bear_on_split, role_of
from raymiml.data.readers.tables.samples import Samples
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import BAG_NAMES
from raymiml.storage.documents import read_text
from raymiml.storage.location import Location


def open_arff(source: Location, options: ReadOptions) -> Table:
    """Decode the features, and leave the other attributes as columns of the table."""
    text = read_text(source)
    arff = parse_arff(text, str(source))
    if len(arff.relational) > 1 or not arff.attributes or not arff.rows:
        raise InputError(
            f"{source}: it needs attributes, at most one of them relational, and rows."
        )
    bag, labels = next(iter(arff.relational), None), find_label_names(arff, options, source)
    names = [attribute.name for attribute in arff.attributes if attribute is not bag]
    require_names(filter(None, [options.id, options.group]), names, source, "attribute")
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
    values = ArffValues(arff.rows, arff.attributes, as_text=others)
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
    nominal = frozenset(name for name in features if is_one_hot(attributes[name]))
    samples = Samples.of_numbers(X, sizes, feature_names=encoded, by_id=not bag)
    return table.with_known(features | unused | known, samples=samples.with_origin(nominal=nominal))


def _read_instances(
    values: ArffValues, bag: ArffAttribute, unused: set[str]
) -> tuple[ArffValues, np.ndarray]:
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
    return ArffValues(rows, bag.children, unused), np.array(list(map(len, bags)))
