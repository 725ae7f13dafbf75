"""Read pictures and their labels from a COCO instances file."""

import logging
from typing import Any

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.data.dataset import LabeledData, Origin
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.picture_paths import resolve_path
from raymiml.storage.documents import parse_json, read_text
from raymiml.storage.location import Location

log = logging.getLogger(__name__)


def read_coco(source: Location, options: ReadOptions) -> LabeledData:
    """Read a COCO instances file. A label is present if any annotation has its category."""
    options.refuse_label_file(source, "a COCO file")
    content = _parse_json(source)
    images = _checked_items(content, "images", ("id", "file_name"), source)
    categories = _checked_items(content, "categories", ("id", "name"), source)
    annotations = _checked_items(content, "annotations", ("image_id", "category_id"), source)
    if not images:
        raise InputError(f'{source}: there are no "images", so this is not a COCO instances file.')

    def field(key: str) -> list[Any]:
        require_names([key], list(images[0]), source, "image key")
        return [image.get(key) for image in images]

    names = list(dict.fromkeys(str(category["name"]).strip() for category in categories))
    Y = None
    if "annotations" in content and (annotations or categories):
        Y = _label_matrix(images, categories, annotations, names, source)
        if options.labels:
            require_names(options.labels, names, source, "category")
            Y, names = Y[:, [names.index(name) for name in options.labels]], list(options.labels)
    files = [str(name) for name in field(options.features[0] if options.features else "file_name")]
    folder = _picture_folder(source, files)
    return LabeledData(
        [resolve_path(name, folder) for name in files],
        Y,
        None if Y is None else names,
        ids=field(options.id) if options.id else [_normalize_id(image["id"]) for image in images],
        groups=field(options.group) if options.group else None,
        origin=Origin(str(source)),
    )


def _parse_json(source: Location) -> dict[str, Any]:
    """Parse the file, refusing repeated keys and dropping the segmentations."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        item = dict(pairs)
        if len(item) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f'the key "{max(keys, key=keys.count)}" is given twice in one object')
        # Outlines are most of a COCO file.
        item.pop("segmentation", None)
        return item

    content = parse_json(read_text(source), source, object_pairs_hook=build_object)
    if not isinstance(content, dict):
        raise InputError(
            f'{source}: a COCO instances file is one object with "images", "annotations" and '
            '"categories".'
        )
    return content


def _checked_items(
    content: dict[str, Any], key: str, required_keys: tuple[str, ...], source: Location
) -> list[dict[str, Any]]:
    """Return the objects listed under `key`, each of which must have the required keys."""
    items = content.get(key, [])
    if not isinstance(items, list):
        raise InputError(f'{source}: "{key}" must be a list.')
    for number, item in enumerate(items, start=1):
        for required in required_keys:
            if not isinstance(item, dict) or type(item.get(required)) not in (str, int, float):
                raise InputError(f'{source}: item {number} of "{key}" has no "{required}".')
    return items


def _label_matrix(
    images: list[dict[str, Any]],
    categories: list[dict[str, Any]],
    annotations: list[dict[str, Any]],
    names: list[str],
    source: Location,
) -> np.ndarray:
    """Build the (n_images, n_labels) indicator matrix from the annotations.

    Categories that share a name are one label.
    """

    def positions(items: list[dict[str, Any]], key: str, noun: str) -> list[int]:
        known: dict[str, int] = {}
        for position, item in enumerate(items):
            if known.setdefault(_normalize_id(item["id"]), position) != position:
                raise InputError(f"{source}: more than one {noun} has the id {item['id']}.")
        for number, annotation in enumerate(annotations, start=1):
            if _normalize_id(annotation[key]) not in known:
                raise InputError(
                    f"{source}: annotation {number} has the {key} {annotation[key]}, and there "
                    f"is no such {noun}."
                )
        return [known[_normalize_id(annotation[key])] for annotation in annotations]

    limits.require_numbers(len(images) * len(names), source)
    column_of = {name: column for column, name in enumerate(names)}
    columns = np.array([column_of[str(item["name"]).strip()] for item in categories], dtype=int)
    Y = np.zeros((len(images), len(names)), dtype=np.float32)
    rows = positions(images, "image_id", "image")
    Y[rows, columns[positions(categories, "category_id", "category")]] = 1
    return Y


def _normalize_id(value: str | float) -> str:
    """Give an id one spelling, since tools write 7 as 7, 7.0 or "7"."""
    return str(value).removesuffix(".0")


def _picture_folder(source: Location, files: list[str]) -> Location:
    """Find the pictures' folder among the usual layouts, since the file does not name it."""
    here = Location.of(source.absolute).parent
    part = source.name.partition(".")[0].rpartition("_")[2]
    subfolders = (part, f"images/{part}", "images", "data")
    nearby = (root / name for root in (here, here.parent) for name in subfolders)
    folders = [here, *nearby, here.parent]
    for folder in folders:
        if any(Location.of(resolve_path(name, folder)).is_file() for name in files[:5]):
            return folder
    log.info('%s: "%s" is in none of %s.', source, files[0], listing(folders))
    return here
