"""Read pictures and their labels from the labels.json of a FiftyOne export."""

from typing import Any

from raymiml.core.errors import InputError
from raymiml.data.label_lists import NameLists, from_lists
from raymiml.data.readers.labels.name_cells import names_in
from raymiml.data.readers.listed import found_pictures, listed_samples
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.table import Table
from raymiml.storage.location import Location


def is_fiftyone(content: Any) -> bool:
    is_object = isinstance(content, dict) and isinstance(content.get("labels"), dict)
    return is_object and content.keys() <= {"classes", "labels"}


def open_fiftyone(content: dict[str, Any], source: Location, options: ReadOptions) -> Table:
    """Read each picture's classes, given by name or by number. A null was not checked."""
    classes = names_in(content.get("classes"))

    def named(value: Any) -> list[str]:
        if isinstance(value, list):
            return [name for item in value for name in named(item)]
        value = value.get("label") if isinstance(value, dict) else value
        if classes and type(value) is int:
            if not 0 <= value < len(classes):
                raise InputError(f'{source}: there is no class {value} among its "classes".')
            return [classes[value]]
        return names_in(value)

    lists: NameLists = [None if x is None else named(x) for x in content["labels"].values()]
    folder = source.parent / "data" if (source.parent / "data").is_dir() else None
    samples = found_pictures(list(content["labels"]), source, options, folder)
    return listed_samples(source, samples, from_lists(lists, source, classes), options)
