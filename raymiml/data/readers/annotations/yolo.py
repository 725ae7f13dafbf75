"""Read pictures and their labels from a YOLO data set: its config, or one of its folders."""

import logging
import posixpath
import re
from typing import Any
from urllib.parse import unquote

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.label_lists import NameLists, from_lists
from raymiml.data.readers.file_kinds import PICTURES, list_pictures, resolve_path
from raymiml.data.readers.folders import name_left_out
from raymiml.data.readers.listed import listed_samples
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.samples import Samples
from raymiml.data.readers.tables.table import Table
from raymiml.storage.documents import parse_yaml, read_text
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch
from raymiml.storage.uri import is_uri

log = logging.getLogger(__name__)

_PARTS = {"val": "validation", "test": "test"}
_LABEL_FOLDERS = ("labels", "Labels", "LABELS")
# Ends the config's path to stand for one of its other parts, as in data.yaml#val.
PART_SUFFIX = re.compile(r"(?i)(?<=\.yaml)#(train|val|test)$|(?<=\.yml)#(train|val|test)$")


def yolo_config(folder: Location) -> Location | None:
    """Find the config in this folder, or above it if it is a part of a YOLO set with labels."""
    folder = Location.of(folder.absolute)
    pictures = (folder / "any.jpg").absolute
    has_labels = any(
        _label_file(pictures, name).parent.is_dir()
        for name in _LABEL_FOLDERS
        if "/images/" in pictures.lower()
    )
    own = [name.lower() for name in folder.names()]
    has_labels |= {"images", "labels"} <= set(own) or _has_labels_beside(own)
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


def _has_labels_beside(names: list[str]) -> bool:
    known = set(names)
    return any(f"{n.rpartition('.')[0]}.txt" in known for n in names if PICTURES.has_name(n))


def open_yolo(
    config: Location, options: ReadOptions, folder: Location | None = None, key: str = ""
) -> Table:
    """Read the pictures in `folder`, or the part under `key`, or "train" with its other parts.

    A picture without a label file has no labels, as in YOLO. Some picture must have one.
    """
    content = parse_yaml(read_text(config), config)
    names = _class_names(content, config)
    other_parts = {}
    if folder is None or folder.is_same(config.parent):
        if not content.get(own := key or "train"):
            raise InputError(f'{config}: there is no "{own}" key to say where the pictures are.')
        places = _part_locations(content, own, config, options)
        others = () if key or options.samples_only else filter(content.get, ("val", "test"))
        for part in others:
            found = _part_locations(content, part, config, options, is_needed=part == "val")
            # Roboflow names a test part even where there is none, and many have no labels.
            if part == "test" and _lacks_labels(found, names, config):
                log.info('%s: its "test" part has no label files, and is not used.', config)
            elif not any(a.is_same(b) for a in found for b in places):
                other_parts[_PARTS[part]] = f"{config.absolute}#{part}"
        log.info('%s: its "%s" part is read. Add #val or #test to its name for those.', config, own)
    else:
        places = [folder]
    paths = [path for place in places for path in _picture_paths(place, config)]
    lists = None if options.samples_only else _read_label_files(paths, names)
    if lists is None and not options.samples_only:
        raise InputError(
            f"{folder or config}: no picture has a label file. That of images/train/1.jpg is "
            "labels/train/1.txt, or 1.txt beside the picture."
        )
    labels = from_lists(lists, config, list(names.values())) if lists else None
    root = posixpath.commonpath([posixpath.dirname(path) for path in paths]) if paths else ""
    ids = [(unquote if is_uri(path) else str)(posixpath.relpath(path, root)) for path in paths]
    samples = Samples(paths, ids=ids).with_origin(other_parts=other_parts)
    return listed_samples(folder or config, samples, labels, options)


def _class_names(content: Any, config: Location) -> dict[str, str]:
    """Map each class number, as text, to its name in the config."""
    names = content.get("names") if isinstance(content, dict) else None
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise InputError(
            f'{config}: a YOLO config lists its classes under "names". Give a job file with --job.'
        )
    return {str(number): name for number, name in names.items()}


def _part_locations(
    content: dict[str, Any],
    key: str,
    config: Location,
    options: ReadOptions,
    is_needed: bool = True,
) -> list[Location]:
    """Find the folders or list files that the config names under `key`, such as "train".

    `path` is often that of another machine, and Roboflow writes ../ before its folders.
    """
    here = Location.of(config.absolute).parent
    root = options.root or Location.of(resolve_path(str(content.get("path") or "."), here))
    places = []
    for given in map(str, content[key] if isinstance(content[key], list) else [content[key]]):
        tried = (resolve_path(given, root), resolve_path(given.removeprefix("../"), here))
        found = [place for place in map(Location.of, tried) if place.is_dir() or place.is_file()]
        if not found and is_needed:
            hint = f' To read only the training part, name "{config}#train".' * (key != "train")
            problem = f'{config}: "{key}" names {tried[0]}, which is not there.'
            raise FileNotFoundError(problem + hint)
        places += found[:1]
    return places


def _picture_paths(place: Location, config: Location) -> list[str]:
    """List the absolute paths of the pictures in a folder or in a list file.

    A list's paths start at its own folder, or else at the config's or the one above that.
    """
    if place.is_dir():
        name_left_out(place, PICTURES, names := list_pictures(place), ReadOptions())
        return [(place / name).absolute for name in names]
    lines = list(filter(None, map(str.strip, read_text(place).splitlines())))
    here = Location.of(config.absolute).parent
    for folder in place.parent, here, here.parent:
        if any(Location.of(resolve_path(line, folder)).is_file() for line in lines[:3]):
            return [resolve_path(line, folder) for line in lines]
    return [resolve_path(line, place.parent) for line in lines]


def _label_file(picture: str, folder: str | None) -> Location:
    """Give a path the ending .txt, and replace its last `images` folder with `folder`, if any."""
    moved = re.sub(r"(?is)^(.*)/images/", rf"\1/{folder}/", picture) if folder else picture
    file = Location.of(moved)
    return file.parent / f"{file.name.rpartition('.')[0]}.txt"


def _read_label_files(paths: list[str], names: dict[str, str]) -> NameLists | None:
    """Read each picture's classes, from the first of the usual places that has any label file."""
    for folder in (*_LABEL_FOLDERS, None):
        files = [_label_file(path, folder) for path in paths]
        if any(map(Location.is_dir, {file.parent.shown: file.parent for file in files}.values())):
            found = [_read_classes(f, names) if f.is_file() else None for f in prefetch(files)]
            if any(classes is not None for classes in found):
                return [classes or [] for classes in found]
    return None


def _lacks_labels(places: list[Location], names: dict[str, str], config: Location) -> bool:
    paths = [path for place in places for path in _picture_paths(place, config)]
    return _read_label_files(paths, names) is None


def _read_classes(file: Location, names: dict[str, str]) -> list[str]:
    """Read the names of a picture's classes from its label file."""
    found = []
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        for first in line.split()[:1]:
            if (name := names.get(first.removesuffix(".0"))) is None:
                raise InputError(f'{file}, line {number}: the config has no class "{first[:20]}".')
            found.append(name)
    return sorted(set(found))
