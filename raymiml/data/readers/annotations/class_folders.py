"""Read a folder of pictures, whose subfolders are their classes if it has nothing else."""

import hashlib
import logging
import posixpath
import re
from collections import defaultdict

from raymiml.core.errors import warn_of_data
from raymiml.data.dataset import LabeledData, Origin
from raymiml.data.label_lists import NameLists, from_lists
from raymiml.data.readers.assembly import assemble
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.picture_paths import list_pictures
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch

log = logging.getLogger(__name__)

_PART = re.compile(r"(?i)(train(ing)?|val(id(ation)?)?|test(ing)?)[-_ ]?(\d*|im\w+|set|data|jpg)")


def is_part_name(name: str) -> bool:
    return _PART.fullmatch(name) is not None


def read_picture_folder(folder: Location, options: ReadOptions) -> LabeledData:
    """Read all pictures in and below a folder, with the first subfolder of each as its label."""
    options.refuse_columns(folder, "a folder of pictures")
    names = list_pictures(folder)
    classes = {name.rpartition("/")[0].partition("/")[0] for name in names}
    parts = sorted(name for name in classes if is_part_name(name))
    has_classes = "" not in classes and (len(classes) > 1 or classes <= {*options.expected_labels})
    lists_beside = [n for n in folder.names() if n.lower().endswith((".csv", ".xlsx", ".jsonl"))]
    if options.samples_only or not has_classes or parts:
        hint = " A folder per class needs two or more, and no picture outside them."
        if parts:
            hint = f" Name one part, such as {folder / parts[0]}, and others with --test."
        if lists_beside:
            hint = f" Name the file that lists them, such as {folder / lists_beside[0]}."
        origin = Origin(str(folder), labels_hint=hint)
        return LabeledData([(folder / name).absolute for name in names], ids=names, origin=origin)
    if lists_beside:
        warn_of_data(f"{folder}: {lists_beside[0]} is not read. If it has the labels, name it.")
    copies = _find_copies(folder, names)
    log.info("%s: each of its %d subfolders is a label.", folder, len(classes))
    if len(copies) < len(names):
        log.info("%s: a picture that several subfolders hold gets the labels of them all.", folder)
    lists: NameLists = [[name.partition("/")[0] for name in own] for own in copies]
    ids = [own[0] for own in copies]
    paths = [(folder / name).absolute for name in ids]
    return assemble(paths, from_lists(lists, folder), Origin(str(folder)), options, ids=ids)


def _find_copies(folder: Location, names: list[str]) -> list[list[str]]:
    """Group the pictures that have the same file name and the same content."""
    sizes = {info.path: info.size for info in folder.entries(recursive=True)}
    keys = {name: (posixpath.basename(name), sizes.get((folder / name).path)) for name in names}
    alike = defaultdict(list)
    for name, key in keys.items():
        alike[key].append(name)
    suspects = [name for name in names if len(alike[keys[name]]) > 1]
    files = zip(suspects, prefetch(folder / name for name in suspects), strict=True)
    digests = {name: hashlib.sha256(file.read_bytes()).digest() for name, file in files}
    copies = defaultdict(list)
    for name in names:
        copies[keys[name], digests.get(name)].append(name)
    return list(copies.values())
