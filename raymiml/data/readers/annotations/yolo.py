"""Read pictures and their labels from a YOLO data set: its config, or one of its folders."""

import logging
import posixpath
import re
from typing import Any
from urllib.parse import unquote

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.dataset import LabeledData, Origin
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.picture_paths import list_pictures, resolve_path
from raymiml.data.readers.tables import label_cells
from raymiml.storage.documents import parse_yaml, read_text
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch
from raymiml.storage.uri import is_uri

log = logging.getLogger(__name__)

_PARTS = {"train": "train", "val": "validation", "test": "test"}


def yolo_config(folder: Location) -> Location | None:
    """Find the config in this folder, or above it if it is among a YOLO set's `images`."""
    folder = Location.of(folder.absolute)
    has_labels = "/images/" in f"{folder.path}/" and _label_folder(folder).is_dir()
    ancestors = [folder.parent, folder.parent.parent, folder.parent.parent.parent]
    for place in [folder, *filter(Location.is_dir, ancestors if has_labels else ())]:
        files = [place / name for name in place.names() if name.lower().endswith((".yaml", ".yml"))]
        found = [file for file in files if re.search(rb"(?m)^names *:", file.read_bytes())]
        if len(found) > 1:
            configs = quoted(file.name for file in found)
            raise InputError(f"{place}: {configs} each name classes. Keep one.")
        if found:
            return found[0]
    return None


def read_yolo(
    config: Location, options: ReadOptions, folder: Location | None = None
) -> LabeledData:
    """Read the pictures in `folder`, or else the config's training part.

    A picture without a label file has no labels, as in YOLO.
    """
    options.refuse_all(config, "a YOLO data set")
    content = parse_yaml(read_text(config), config)
    names = _class_names(content, config)
    other_parts = {}
    if folder is None or folder.is_same(config.parent):
        parts = {_PARTS[k]: _part_locations(content, k, config) for k in _PARTS if content.get(k)}
        if "train" not in parts:
            raise InputError(f'{config}: there is no "train" key to say where the pictures are.')
        places = parts.pop("train")
        other_parts = {
            part: found[0].absolute
            for part, found in parts.items()
            if len(found) == 1 and found[0].is_dir() and not any(map(found[0].is_same, places))
        }
        log.info("%s: its training part is read. For another, name that part's folder.", config)
    else:
        places = [folder]
    paths = [path for place in places for path in _picture_paths(place)]
    files = prefetch(map(_label_file, paths))
    lists: label_cells.NameLists = [_read_classes(file, names) for file in files]
    labels = label_cells.from_lists(lists, config, list(names.values()))
    root = posixpath.commonpath([posixpath.dirname(path) for path in paths]) if paths else ""
    return LabeledData(
        paths,
        labels.Y,
        labels.names,
        ids=[(unquote if is_uri(path) else str)(posixpath.relpath(path, root)) for path in paths],
        origin=Origin(str(folder or config), other_parts=other_parts),
    )


def _class_names(content: Any, config: Location) -> dict[str, str]:
    """Map each class number, as text, to its name in the config."""
    names = content.get("names") if isinstance(content, dict) else None
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise InputError(
            f'{config}: a YOLO config lists its classes under "names". Give a job file with --job.'
        )
    return {str(number): name for number, name in names.items()}


def _part_locations(content: dict[str, Any], key: str, config: Location) -> list[Location]:
    """Find the folders or list files that the config names under `key`, such as "train".

    `path` is often that of another machine, and Roboflow writes ../ before its folders.
    """
    here = Location.of(config.absolute).parent
    root = Location.of(resolve_path(str(content.get("path") or "."), here))
    places = []
    for given in map(str, content[key] if isinstance(content[key], list) else [content[key]]):
        tried = (resolve_path(given, root), resolve_path(given.removeprefix("../"), here))
        found = [place for place in map(Location.of, tried) if place.is_dir() or place.is_file()]
        if not found and key == "train":
            raise FileNotFoundError(f'{config}: "{key}" names {tried[0]}, which is not there.')
        places += found[:1]
    return places


def _picture_paths(place: Location) -> list[str]:
    """List the absolute paths of the pictures in a folder or in a list file."""
    if place.is_dir():
        return [(place / name).absolute for name in list_pictures(place)]
    lines = filter(None, map(str.strip, read_text(place).splitlines()))
    return [resolve_path(line, place.parent) for line in lines]


def _label_file(picture: str) -> Location:
    """Replace the last `images` folder of a path with `labels`, and its ending with .txt."""
    in_labels = Location.of("/labels/".join(picture.rsplit("/images/", 1)))
    return in_labels.parent / f"{in_labels.name.rpartition('.')[0]}.txt"


def _label_folder(pictures: Location) -> Location:
    return _label_file((pictures / "any.jpg").absolute).parent


def _read_classes(file: Location, names: dict[str, str]) -> list[str]:
    """Read the names of a picture's classes from its label file."""
    found = []
    for number, line in enumerate(read_text(file).splitlines() if file.is_file() else (), start=1):
        for first in line.split()[:1]:
            if (name := names.get(first.removesuffix(".0"))) is None:
                raise InputError(f'{file}, line {number}: the config has no class "{first[:20]}".')
            found.append(name)
    return sorted(set(found))
