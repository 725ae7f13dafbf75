"""Read pictures and their labels from the XML that CVAT exports as "CVAT for images"."""

from dataclasses import replace

from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import quoted
from raymiml.data.dataset import LabeledData
from raymiml.data.label_lists import NameLists, from_lists
from raymiml.data.readers.annotations.listed import listed_pictures
from raymiml.data.readers.options import ReadOptions
from raymiml.storage.documents import read_xml
from raymiml.storage.location import Location


def read_cvat(source: Location, options: ReadOptions) -> LabeledData:
    """Read an export. A label is present if a picture has it as a tag or on any shape."""
    root = read_xml(source)
    images = root.findall("image")
    if root.tag != "annotations" or not images or not all(image.get("name") for image in images):
        raise InputError(
            f'{source}: this is not an export as "CVAT for images", which has an <image> with a '
            "name for each picture. For PASCAL VOC, name the folder that holds Annotations."
        )
    replace(options, labels=None).refuse_columns(source, "a CVAT export")
    # A skeleton's points are labels too, with a parent.
    labels = [x for x in root.findall("meta/*/labels/label") if not x.findtext("parent")]
    declared = list(dict.fromkeys((label.findtext("name") or "").strip() for label in labels))
    lists: NameLists = [[s.attrib["label"].strip() for s in x if s.get("label")] for x in images]
    if attributes := {item.get("name") for item in root.iterfind("image/tag/attribute")}:
        unread = quoted(sorted(map(str, attributes)))
        warn_of_data(f"{source}: the tags' attributes are not read as labels: {unread}.")
    names = [image.attrib["name"] for image in images]
    subsets = [image.get("subset") for image in images]
    # A project's export keeps each subset's pictures in a folder of its own.
    if all(subsets) and all((source.parent / f"images/{n}").is_dir() for n in set(subsets)):
        names = [f"images/{subset}/{name}" for subset, name in zip(subsets, names, strict=True)]
    return listed_pictures(names, from_lists(lists, source, declared), source, options)
