"""Read pictures and their labels from a COCO instances file, also as LVIS and Roboflow write it."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.label_lists import LabelMatrix
from raymiml.data.readers.file_kinds import resolve_path
from raymiml.data.readers.listed import found_pictures, listed_samples
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.tables.table import Table
from raymiml.storage.location import Location

log = logging.getLogger(__name__)


def is_coco(content: Any) -> bool:
    """Tell a COCO file by its keys, or a list of its pictures alone by theirs."""
    if not isinstance(content, dict) or not content.keys() & {"images", "annotations"}:
        return False
    images = content.get("images")
    first = images[0] if isinstance(images, list) and images else {}
    is_bare = isinstance(first, dict) and {"id", "file_name"} <= first.keys()
    return is_bare or len(content.keys() & {"images", "annotations", "categories"}) > 1


def open_coco(content: dict[str, Any], source: Location, options: ReadOptions) -> Table:
    """Read a COCO instances file. A label is present if any annotation has its category."""
    for image in _checked_items(content, "images", ("id",), source):
        # LVIS gives only a URL, which ends in the picture's folder and name.
        if "file_name" not in image and isinstance(url := image.get("coco_url"), str):
            image["file_name"] = "/".join(url.split("/")[-2:])
    images = _checked_items(content, "images", ("file_name",), source)
    categories = _checked_items(content, "categories", ("id", "name"), source)
    annotations = _checked_items(content, "annotations", ("image_id", "category_id"), source)
    if not images:
        raise InputError(f'{source}: there are no "images", so this is not a COCO instances file.')
    labels = None
    if "annotations" in content and (annotations or categories):
        categories = _without_root(categories, annotations, source, options)
        names = list(dict.fromkeys(str(category["name"]).strip() for category in categories))
        labels = LabelMatrix(_label_matrix(images, categories, annotations, names, source), names)
    columns = {key: [image.get(key) for image in images] for key in images[0]}
    require_names(keys := options.features or ["file_name"], columns, source, "image key")
    files = list(map(str, columns[keys[0]]))
    samples = found_pictures(files, source, options, _picture_folder(source, files))
    samples = replace(samples, ids=[_normalize_id(image["id"]) for image in images])
    return listed_samples(source, samples, labels, replace(options, features=None), columns)


def _without_root(
    categories: list[dict[str, Any]],
    annotations: list[dict[str, Any]],
    source: Location,
    options: ReadOptions,
) -> list[dict[str, Any]]:
    """Drop a category that no annotation has and that is all others' supercategory, as Roboflow's.

    A model that was trained with it, or a keyword that names it, keeps it.
    """
    used = {_normalize_id(annotation["category_id"]) for annotation in annotations}
    for root in categories[:1]:
        others, name = categories[1:], root["name"]
        is_root = bool(others) and all(other.get("supercategory") == name for other in others)
        is_wanted = name in (*options.expected_labels, *(options.labels or ()))
        if is_root and _normalize_id(root["id"]) not in used and not is_wanted:
            log.info(
                "%s: %s only heads the other categories, and is no label.", source, quoted([name])
            )
            return others
    return categories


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

    Categories that share a name are one label. A picture that lists the categories known to be
    absent, as in LVIS, was not checked for any other.
    """
    limits.require_numbers(len(images) * len(names), source)
    row_of, place_of = (
        _positions(images, "image", source),
        _positions(categories, "category", source),
    )
    column_by_name = {name: column for column, name in enumerate(names)}
    column_of = {k: column_by_name[str(categories[n]["name"]).strip()] for k, n in place_of.items()}
    Y = np.zeros((len(images), len(names)), dtype=np.float32)
    for row, image in zip(Y, images, strict=True):
        for key, mark in ("neg_category_ids", 0), ("not_exhaustive_category_ids", 1):
            if isinstance(ids := image.get(key), list):
                row[:] = row if mark else np.nan
                row[[column_of[n] for n in map(_normalize_id, ids) if n in column_of]] = mark
    for number, annotation in enumerate(annotations, start=1):
        image_id, category_id = (_normalize_id(annotation[k]) for k in ("image_id", "category_id"))
        if image_id not in row_of or category_id not in column_of:
            noun = "category" if image_id in row_of else "image"
            raise InputError(
                f"{source}: annotation {number} has the {noun}_id {annotation[f'{noun}_id']}, and "
                f"there is no such {noun}."
            )
        Y[row_of[image_id], column_of[category_id]] = 1
    return Y


def _positions(items: list[dict[str, Any]], noun: str, source: Location) -> dict[str, int]:
    known: dict[str, int] = {}
    for position, item in enumerate(items):
        if known.setdefault(_normalize_id(item["id"]), position) != position:
            raise InputError(f"{source}: more than one {noun} has the id {item['id']}.")
    return known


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
    return here
