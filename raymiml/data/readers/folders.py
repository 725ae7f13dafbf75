"""Open a folder that has a file per sample: pictures, recordings, texts or files of features."""

import hashlib
import logging
import posixpath
import re
from collections import Counter, defaultdict
from dataclasses import replace

from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.data.label_lists import from_lists
from raymiml.data.readers.ambiguity import Reading, with_commands
from raymiml.data.readers.file_kinds import (
    BAG_FILES,
    PICTURES,
    TEXT_FILES,
    FileKind,
    file_kinds,
    is_array_name,
    list_files,
    without_clam_copies,
)
from raymiml.data.readers.listed import listed_samples
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.samples import Samples
from raymiml.data.readers.tables.table import Table
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch

log = logging.getLogger(__name__)

# The value of `labels` or `group` that stands for the subfolders.
FOLDER = "folder"
_PART = re.compile(r"(?i)(train(ing)?|val(id(ation)?)?|test(ing)?)[-_ ]?(\d*|im\w+|set|data|jpg)")
# Recordings lie as often in a folder per site or day, so any file that may label them counts.
_LIST_OF_PICTURES = re.compile(r"(?i)[^/]*\.(csv|xlsx|jsonl)")
_LIST_OF_OTHERS = re.compile(r"(?i)(.*/)?(?!readme|licen)[^/]*\.(csv|tsv|txt|json|xlsx|parquet)")


def sample_files(folder: Location, options: ReadOptions) -> tuple[FileKind, list[str]]:
    """List the files of a model's kind, or else the pictures, the arrays or the recordings.

    Text files are samples only for a model of texts. Tables are bags only where there are no
    arrays, and a model of bags or a label file asks for them.
    """
    names, labels = without_clam_copies(list_files(folder)), options.label_file
    names = [name for name in names if not (labels and _is_file(folder, name, labels))]
    asked = file_kinds(options.schema) if options.schema else []
    for kind in dict.fromkeys([*asked, PICTURES, BAG_FILES, *file_kinds()]):
        found = list(filter(is_array_name if kind == BAG_FILES else kind.has_name, names))
        if kind in asked:
            found = found or list(filter(kind.has_name, names))
        if found and (kind in asked or kind != TEXT_FILES):
            return kind, found
    return BAG_FILES, list(filter(BAG_FILES.has_name, names)) if labels else []


def _is_file(folder: Location, name: str, file: Location) -> bool:
    return name.endswith(file.name) and file.is_same(folder / name)


def open_files(folder: Location, kind: FileKind, names: list[str], options: ReadOptions) -> Table:
    """Make a sample of each file. The subfolders are its labels, if nothing else may hold those."""
    if not names:
        raise InputError(f"{folder}: this folder holds no pictures or other samples. Name a file.")
    if kind == BAG_FILES:
        return _open_bag_files(folder, names, options)
    classes, labels, hint = {_first_folder(name) for name in names}, None, ""
    parts = sorted(filter(_PART.fullmatch, classes))
    pattern = _LIST_OF_PICTURES if kind == PICTURES else _LIST_OF_OTHERS
    lists = [] if options.samples_only else list(filter(pattern.fullmatch, list_files(folder)))
    is_asked = options.labels == [FOLDER] or classes <= {*options.expected_labels}
    may_be_classes = "" not in classes and not parts and (is_asked or len(classes) > 1)
    is_free = not (options.samples_only or options.label_file or options.group == FOLDER)
    if is_free and may_be_classes and (is_asked or not lists):
        copies = _find_copies(folder, names) if kind == PICTURES else [[name] for name in names]
        log.info("%s: each of its %d subfolders is a label.", folder, len(classes))
        labels = from_lists([list(map(_first_folder, own)) for own in copies], folder)
        names = [own[0] for own in copies]
        options = replace(options, labels=None) if options.labels == [FOLDER] else options
    elif lists:
        hint = f" Name the file that lists them, such as {folder / lists[0]}."
        readings = [Reading("a label per subfolder", {"labels": [FOLDER]})] * may_be_classes
        hint = with_commands(hint, readings, options)
    elif parts:
        hint = f" Name one part, such as {folder / parts[0]}, and others with --test."
    else:
        hint = " A folder per class needs two or more, and no sample outside them."
    samples = Samples([(folder / name).absolute for name in names], ids=names)
    columns = subfolder_column(names, options)
    return listed_samples(folder, samples.with_origin(labels_hint=hint), labels, options, columns)


def subfolder_column(names: list[str], options: ReadOptions) -> dict[str, list[str]]:
    """Give the files' subfolders as a column, if they are to be the groups."""
    return {FOLDER: [posixpath.dirname(n) or "." for n in names]} if options.group == FOLDER else {}


def _first_folder(name: str) -> str:
    return name.rpartition("/")[0].partition("/")[0]


def _open_bag_files(folder: Location, names: list[str], options: ReadOptions) -> Table:
    """Name each bag after its file, without the ending and the folders that all share."""
    n_shared = posixpath.commonprefix(names).rfind("/") + 1
    ids = [name[n_shared:].rpartition(".")[0] for name in names]
    if repeated := next((id for id, count in Counter(ids).items() if count > 1), None):
        files = listing(name for name, id in zip(names, ids, strict=True) if id == repeated)
        raise InputError(f'{folder}: "{repeated}" could be any of {files}. List the files to read.')
    hint = " A folder with a file per bag takes them from a table with the files' names."
    samples = Samples([(folder / name).absolute for name in names], are_bag_files=True)
    columns = {"id": ids} | subfolder_column(names, options)
    table = listed_samples(folder, samples.with_origin(labels_hint=hint), None, options, columns)
    return table.with_known({"id": "id", "file": "path"})


def _find_copies(folder: Location, names: list[str]) -> list[list[str]]:
    """Group the pictures that have the same file name and the same content."""
    sizes = {info.path: info.size for info in folder.entries(recursive=True)}
    keys = {name: (posixpath.basename(name), sizes.get((folder / name).path)) for name in names}
    counts = Counter(keys.values())
    suspects = [name for name in names if counts[keys[name]] > 1]
    files = zip(suspects, prefetch(folder / name for name in suspects), strict=True)
    digests = {name: hashlib.sha256(file.read_bytes()).digest() for name, file in files}
    copies = defaultdict(list)
    for name in names:
        copies[keys[name], digests.get(name)].append(name)
    if len(copies) < len(names):
        log.info("%s: a picture that several subfolders hold gets the labels of them all.", folder)
    return list(copies.values())
