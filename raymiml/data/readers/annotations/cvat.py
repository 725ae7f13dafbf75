"""Read pictures and their labels from the XML that CVAT exports as "CVAT for images"."""

from collections import Counter

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.label_lists import NameLists, from_lists
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.listed import found_pictures, listed_samples
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.table import Table
from raymiml.storage.documents import read_xml
from raymiml.storage.location import Location


def open_cvat(source: Location, options: ReadOptions) -> Table:
    """Read an export. A label is present if a picture has it as a tag or on any shape."""
    root = read_xml(source)
    images = root.findall("image")
    if root.tag != "annotations" or not images or not all(image.get("name") for image in images):
        raise InputError(
            f'{source}: this is not an export as "CVAT for images", which has an <image> with a '
            "name for each picture. For PASCAL VOC, name the folder that holds Annotations."
        )
    # A skeleton's points are labels too, with a parent.
    labels = [x for x in root.findall("meta/*/labels/label") if not x.findtext("parent")]
    declared = list(dict.fromkeys((label.findtext("name") or "").strip() for label in labels))
    lists: NameLists = [[s.attrib["label"].strip() for s in x if s.get("label")] for x in images]
    marks = from_lists(lists, source, declared)
    values = {(item.get("name"), item.text) for item in root.iterfind("image/tag/attribute")}
    varying = [str(name) for name, n in Counter(name for name, _ in values).items() if n > 1]
    if varying and not (options.labels or options.schema):
        problem = (
            f"{source}: the tags' attributes {quoted(sorted(varying))} may be labels, and raymiml "
            "reads only the tags. Make a tag of each value that is a label."
        )
        raise ambiguity(problem, [Reading("the tags alone", {"labels": marks.names})], options)
    names = [image.attrib["name"] for image in images]
    subsets = [image.get("subset") for image in images]
    # A project's export keeps each subset's pictures in a folder of its own.
    if all(subsets) and all((source.parent / f"images/{n}").is_dir() for n in set(subsets)):
        names = [f"images/{subset}/{name}" for subset, name in zip(subsets, names, strict=True)]
    return listed_samples(source, found_pictures(names, source, options), marks, options)
