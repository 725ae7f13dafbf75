"""Pictures from a COCO instances file. A label is present if any annotation has its category."""

import json
import logging
from typing import Any

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.data.dataset import LabeledData, Origin
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.picture_paths import resolve
from raymiml.storage.documents import read_text
from raymiml.storage.location import Location

log = logging.getLogger(__name__)


def read_coco(source: Location, options: ReadOptions) -> LabeledData:
    options.refuse_label_file(source, "a COCO file")
    content = _parse(source)
    images = _items(content, "images", ("id", "file_name"), source)
    categories = _items(content, "categories", ("id", "name"), source)
    annotations = _items(content, "annotations", ("image_id", "category_id"), source)
    if not images:
        raise InputError(f'{source}: there are no "images", so this is not a COCO instances file.')

    def field(key: str) -> list[Any]:
        require_names([key], list(images[0]), source, "image key")
        return [image.get(key) for image in images]

    names = list(dict.fromkeys(str(category["name"]).strip() for category in categories))
    Y = None
    if "annotations" in content and (annotations or categories):
        Y = _labels(images, categories, annotations, names, source)
        if options.labels:
            require_names(options.labels, names, source, "category")
            Y, names = Y[:, [names.index(name) for name in options.labels]], list(options.labels)
    files = [str(name) for name in field(options.features[0] if options.features else "file_name")]
    folder = _picture_folder(source, files)
    return LabeledData(
        [resolve(name, folder) for name in files],
        Y,
        None if Y is None else names,
        ids=field(options.id) if options.id else [_key(image["id"]) for image in images],
        groups=field(options.group) if options.group else None,
        origin=Origin(str(source)),
    )


def _parse(source: Location) -> dict[str, Any]:
    def slim(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        item = dict(pairs)
        if len(item) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f'the key "{max(keys, key=keys.count)}" is given twice in one object')
        # Outlines are most of a COCO file.
        item.pop("segmentation", None)
        return item

    text = read_text(source)
    try:
        content = json.loads(text, object_pairs_hook=slim)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: this is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(
            f'{source}: a COCO instances file is one object with "images", "annotations" and '
            '"categories".'
        )
    return content


def _items(
    content: dict[str, Any], key: str, needs: tuple[str, ...], source: Location
) -> list[dict[str, Any]]:
    items = content.get(key, [])
    if not isinstance(items, list):
        raise InputError(f'{source}: "{key}" must be a list.')
    for number, item in enumerate(items, start=1):
        for need in needs:
            if not isinstance(item, dict) or type(item.get(need)) not in (str, int, float):
                raise InputError(f'{source}: item {number} of "{key}" has no "{need}".')
    return items


def _labels(
    images: list[dict[str, Any]],
    categories: list[dict[str, Any]],
    annotations: list[dict[str, Any]],
    names: list[str],
    source: Location,
) -> np.ndarray:
    def positions(items: list[dict[str, Any]], key: str, noun: str) -> list[int]:
        known: dict[str, int] = {}
        for position, item in enumerate(items):
            if known.setdefault(_key(item["id"]), position) != position:
                raise InputError(f"{source}: more than one {noun} has the id {item['id']}.")
        for number, annotation in enumerate(annotations, start=1):
            if _key(annotation[key]) not in known:
                raise InputError(
                    f"{source}: annotation {number} has the {key} {annotation[key]}, and there "
                    f"is no such {noun}."
                )
        return [known[_key(annotation[key])] for annotation in annotations]

    limits.require_numbers(len(images) * len(names), source)
    # Categories that share a name are one label.
    place = {name: column for column, name in enumerate(names)}
    columns = np.array([place[str(category["name"]).strip()] for category in categories], dtype=int)
    Y = np.zeros((len(images), len(names)), dtype=np.float32)
    rows = positions(images, "image_id", "image")
    Y[rows, columns[positions(categories, "category_id", "category")]] = 1
    return Y


def _key(value: str | float) -> str:
    """Tools write the id 7 as 7, 7.0 or "7"."""
    return str(value).removesuffix(".0")


def _picture_folder(source: Location, files: list[str]) -> Location:
    """The file does not say where its pictures are, so the usual layouts are tried."""
    here = Location.of(source.absolute).parent
    part = source.name.partition(".")[0].rpartition("_")[2]
    inner = (part, f"images/{part}", "images", "data")
    folders = [here, *(root / name for root in (here, here.parent) for name in inner), here.parent]
    for folder in folders:
        if any(Location.of(resolve(name, folder)).is_file() for name in files[:5]):
            return folder
    log.info('%s: "%s" is in none of %s.', source, files[0], listing(folders))
    return here
