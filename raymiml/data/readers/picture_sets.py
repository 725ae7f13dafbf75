"""Open the sets of pictures that have a format of their own: COCO, CVAT, FiftyOne, VOC and YOLO."""

import logging
import posixpath
import re
from collections import Counter
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError, quoted
from raymiml.data.label_lists import LabelMatrix, NameLists, from_lists, in_natural_order
from raymiml.data.readers.bag_rows import factorize
from raymiml.data.readers.file_search import PICTURES, FileSearch, list_files, resolve_path
from raymiml.data.readers.folders import name_left_out
from raymiml.data.readers.labels.label_cells import names_in
from raymiml.data.readers.options import Reading, ReadOptions, ambiguity, require_names
from raymiml.data.readers.tables.table import Samples, Table, listed_samples
from raymiml.storage.documents import parse_yaml, read_text, read_xml
from raymiml.storage.location import Location, is_uri
from raymiml.storage.prefetch import prefetch

log = logging.getLogger(__name__)

_PARTS = {"val": "validation", "test": "test"}
_LABEL_FOLDERS = ("labels", "Labels", "LABELS")
# Ends the config's path to stand for one of its other parts, as in data.yaml#val.
PART_SUFFIX = re.compile(r"(?i)(?<=\.yaml)#(train|val|test)$|(?<=\.yml)#(train|val|test)$")


def is_coco(content: Any) -> bool:
    """Tell a COCO file by its keys, or a list of its pictures alone by theirs."""
    if not isinstance(content, dict) or not content.keys() & {"images", "annotations"}:
        return False
    images = content.get("images")
    first = images[0] if isinstance(images, list) and images else {}
    is_bare = isinstance(first, dict) and {"id", "file_name"} <= first.keys()
    return is_bare or len(content.keys() & {"images", "annotations", "categories"}) > 1


def open_coco(content: dict[str, Any], source: Location, options: ReadOptions) -> Table:
    """Read a COCO instances file, also as LVIS and Roboflow write it."""
    for image in _checked_items(content, "images", ("id",), source):
        # LVIS gives only a URL, which ends in the picture's folder and name.
        if "file_name" not in image and isinstance(url := image.get("coco_url"), str):
            image["file_name"] = "/".join(url.split("/")[-2:])
    if not (images := _checked_items(content, "images", ("file_name",), source)):
        raise InputError(f'{source}: there are no "images", so this is not a COCO instances file.')
    labels = _coco_labels(content, source, options)
    columns = {key: [image.get(key) for image in images] for key in images[0]}
    require_names(keys := options.features or ["file_name"], columns, source, "image key")
    files, here = list(map(str, columns[keys[0]])), Location.of(source.absolute).parent
    # The file does not name the pictures' folder, so the usual layouts are tried.
    part = source.name.partition(".")[0].rpartition("_")[2]
    subfolders = part, f"images/{part}", "images", "data"
    nearby = (root / name for root in (here, here.parent) for name in subfolders)
    folder = _folder_with(files[:5], here, *nearby, here.parent)
    paths = FileSearch(folder, options).resolve(files, source, PICTURES)
    samples = Samples(paths, ids=[_normalize_id(image["id"]) for image in images])
    return listed_samples(source, samples, labels, replace(options, features=None), columns)


def _folder_with(names: list[str], *folders: Location) -> Location:
    """Find the first of these folders that has any of these files, or else give the first."""
    for folder in folders:
        if any(Location.of(resolve_path(name, folder)).is_file() for name in names):
            return folder
    return folders[0]


def _coco_labels(content: Any, source: Location, options: ReadOptions) -> LabelMatrix | None:
    """Mark each category that any annotation has. Those that share a name are one label.

    A picture that lists the categories known to be absent, as in LVIS, was not checked for others.
    """
    categories = _checked_items(content, "categories", ("id", "name"), source)
    annotations = _checked_items(content, "annotations", ("image_id", "category_id"), source)
    if not ("annotations" in content and (annotations or categories)):
        return None
    pairs = [(_normalize_id(a["image_id"]), _normalize_id(a["category_id"])) for a in annotations]
    # Roboflow's first category only heads the others. A model or a keyword may still name it.
    if {other.get("supercategory") == categories[0]["name"] for other in categories[1:]} == {True}:
        root, key = categories[0]["name"], _normalize_id(categories[0]["id"])
        is_wanted = root in (*options.expected_labels, *(options.labels or ()))
        if not (is_wanted or any(category == key for _, category in pairs)):
            log.info('%s: "%s" only heads the other categories, and is no label.', source, root)
            categories = categories[1:]
    columns, names = factorize([str(category["name"]).strip() for category in categories])
    limits.require_numbers(len(images := content["images"]) * len(names), source)
    row_of = _positions(images, "image", source)
    column_of = {key: columns[n] for key, n in _positions(categories, "category", source).items()}
    Y = np.zeros((len(images), len(names)), dtype=np.float32)
    for row, image in zip(Y, images, strict=True):
        for key, mark in ("neg_category_ids", 0), ("not_exhaustive_category_ids", 1):
            if isinstance(ids := image.get(key), list):
                row[:] = row if mark else np.nan
                row[[column_of[n] for n in map(_normalize_id, ids) if n in column_of]] = mark
    for number, (image, category) in enumerate(pairs, start=1):
        if image not in row_of or category not in column_of:
            noun, key = ("category", category) if image in row_of else ("image", image)
            problem = f"annotation {number} has the {noun}_id {key}, and there is no such {noun}."
            raise InputError(f"{source}: {problem}")
        Y[row_of[image], column_of[category]] = 1
    return LabelMatrix(Y, names)


def _positions(items: list[dict[str, Any]], noun: str, source: Location) -> dict[str, int]:
    known: dict[str, int] = {}
    for position, item in enumerate(items):
        if known.setdefault(_normalize_id(item["id"]), position) != position:
            raise InputError(f"{source}: more than one {noun} has the id {item['id']}.")
    return known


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


def _normalize_id(value: str | float) -> str:
    """Give an id one spelling, since tools write 7 as 7, 7.0 or "7"."""
    return str(value).removesuffix(".0")


def open_cvat(source: Location, options: ReadOptions) -> Table:
    """Read "CVAT for images". A label is present if a picture has it as a tag or on any shape."""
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
    paths = FileSearch(source.parent, options).resolve(names, source, PICTURES)
    return listed_samples(source, Samples(paths, ids=names), marks, options)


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
    folder = source.parent / "data" if (source.parent / "data").is_dir() else source.parent
    names = list(content["labels"])
    samples = Samples(FileSearch(folder, options).resolve(names, source, PICTURES), ids=names)
    return listed_samples(source, samples, from_lists(lists, source, classes), options)


def voc_root(source: Location) -> Location | None:
    """Find the VOC folder that `source` is, holds or is an image list of, if there is one."""

    def is_root(folder: Location) -> bool:
        return (folder / "Annotations").is_dir() and (folder / "JPEGImages").is_dir()

    if not source.is_dir():
        lists = Location.of(source.absolute).parent.parent
        return root if lists.name == "ImageSets" and is_root(root := lists.parent) else None
    years = [name for name in source.names() if name.startswith("VOC") and is_root(source / name)]
    if len(years) > 1:
        raise InputError(f"{source}: this folder holds {quoted(years)}. Name one of them.")
    return source / years[0] if years else source if is_root(source) else None


def open_voc(source: Location, root: Location, options: ReadOptions) -> Table:
    """Read the pictures of a VOC folder or image list.

    A class whose only objects in a picture are "difficult" is not checked there, as in VOC.
    """
    if source.is_dir():
        ids = [n[:-4] for n in (root / "Annotations").names() if n.lower().endswith(".xml")]
        log.info("%s: all its pictures are read. For one part, name a list in ImageSets.", source)
    else:
        ids = [line.split()[0] for line in read_text(source).splitlines() if line.strip()]
    files = {n.rpartition(".")[0]: n for n in (root / "JPEGImages").names() if PICTURES.has_name(n)}
    annotations = prefetch(root / "Annotations" / f"{name}.xml" for name in ids)
    labels = [_read_annotation(file) for file in annotations]
    declared = _declared_classes(root / "ImageSets" / "Main")
    names = in_natural_order(declared.union(*labels))
    Y = np.array([[found.get(name, 0) for name in names] for found in labels], np.float32)
    paths = [(root / "JPEGImages" / files.get(name, f"{name}.jpg")).absolute for name in ids]
    marks = LabelMatrix(Y, names, is_open=not declared)
    return listed_samples(source, Samples(paths, ids=ids), marks, options)


def _read_annotation(source: Location) -> dict[str, float]:
    """Map each class in a picture's XML file to 1, or to NaN if all its objects are difficult."""
    labels: dict[str, float] = {}
    for found in read_xml(source).findall("object"):
        if not (name := (found.findtext("name") or "").strip()):
            raise InputError(f"{source}: an <object> has no <name>.")
        if (found.findtext("difficult") or "").strip().lower() in ("1", "true"):
            labels.setdefault(name, np.nan)
        else:
            labels[name] = 1
    return labels


def _declared_classes(folder: Location) -> set[str]:
    """Find the class names from their image lists, such as cat_trainval.txt."""
    stems = (name.rpartition("_") for name in folder.names())
    return {name for name, _, part in stems if name and part == "trainval.txt"}


def yolo_config(folder: Location) -> Location | None:
    """Find the config in this folder, or above it if it is a part of a YOLO set with labels."""
    folder = Location.of(folder.absolute)
    pictures = (folder / "any.jpg").absolute
    twins = (_label_file(pictures, name).parent for name in _LABEL_FOLDERS)
    own = {name.lower() for name in folder.names()}
    has_labels = "/images/" in pictures.lower() and any(map(Location.is_dir, twins))
    has_labels |= {"images", "labels"} <= own
    has_labels |= any(f"{n.rpartition('.')[0]}.txt" in own for n in own if PICTURES.has_name(n))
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
            if part == "test" and _read_label_files(_picture_paths(found, config), names) is None:
                log.info('%s: its "test" part has no label files, and is not used.', config)
            elif not any(a.is_same(b) for a in found for b in places):
                other_parts[_PARTS[part]] = f"{config.absolute}#{part}"
        log.info('%s: its "%s" part is read. Add #val or #test to its name for those.', config, own)
    else:
        places = [folder]
    paths = _picture_paths(places, config)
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
    content: Any, key: str, config: Location, options: ReadOptions, is_needed: bool = True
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


def _picture_paths(places: list[Location], config: Location) -> list[str]:
    """List the absolute paths of the pictures in some folders or list files.

    A list's paths start at its own folder, or else at the config's or the one above that.
    """
    paths, here = [], Location.of(config.absolute).parent
    for place in places:
        if not place.is_dir():
            lines = list(filter(None, map(str.strip, read_text(place).splitlines())))
            folder = _folder_with(lines[:3], place.parent, here, here.parent)
            paths += [resolve_path(line, folder) for line in lines]
        elif names := list(filter(PICTURES.has_name, list_files(place))):
            name_left_out(place, PICTURES, names, ReadOptions())
            paths += [(place / name).absolute for name in names]
        else:
            raise InputError(f"{place}: this folder holds no pictures. Name a file.")
    return paths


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


def _read_classes(file: Location, names: dict[str, str]) -> list[str]:
    """Read the names of a picture's classes from its label file."""
    found = []
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        for first in line.split()[:1]:
            if (name := names.get(first.removesuffix(".0"))) is None:
                raise InputError(f'{file}, line {number}: the config has no class "{first[:20]}".')
            found.append(name)
    return sorted(set(found))
