"""Open a folder that has a file per sample: pictures, recordings, texts or files of features."""

import hashlib
import logging
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from raymiml.core.errors import InputError, counted, listing, quoted, warn_of_data
from raymiml.data.label_lists import LabelMatrix, from_lists
from raymiml.data.readers.file_search import (
    BAG_FILES,
    PICTURES,
    RECORDINGS,
    TEXT_FILES,
    FileType,
    file_kinds,
    file_sizes,
    is_array_name,
    list_files,
    without_clam_copies,
)
from raymiml.data.readers.options import Reading, ReadOptions, ambiguity, with_commands
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.table import Samples, Table, listed_samples
from raymiml.storage.location import Location
from raymiml.storage.prefetch import map_on_threads

log = logging.getLogger(__name__)

# The value of `labels` or `group` that stands for the subfolders.
FOLDER = "folder"
_PART = re.compile(r"(?i)(train(ing)?|val(id(ation)?)?|test(ing)?)[-_ ]?(\d*|im\w+|set|data|jpg)")
# Recordings lie as often in a folder per site or day, so any file that may label them counts.
_LIST_OF_PICTURES = re.compile(r"(?i)[^/]*\.(csv|xlsx|jsonl)")
_LIST_OF_OTHERS = re.compile(r"(?i).*\.(csv|tsv|txt|json|xlsx|parquet)", re.DOTALL)
_DOCUMENT = re.compile(r"(?i)\.(csv|tsv|txt|jsonl?|xlsx|parquet|xml|ya?ml|md|pdf|html|docx)\Z")
# Files that lie among samples, and hold neither samples nor labels.
_CLUTTER = re.compile(
    r"(?i)(^|/)((readme|licen[cs]e)[^/]*|(md5|sha\d+)sums?(\.txt)?|[^/]*\.(md5|sha\d+)"
    # The logs of AudioMoth, Song Meter and other recorders.
    r"|config\.txt|[^/]*_summary\.txt|([^/]*[_ -])?log(file)?[\d_-]*\.txt|[^/]*\.log"
    r"|birdnet[._]analy[^/]*params\.csv|birdnet_selectiontable\.list\.txt"
    # What editors of pictures and sound keep beside a file.
    r"|[^/]*\.(xmp|aae|thm|pkf|sfk|asd|reapeaks))\Z"
)
# Such a file is meant as a sample, so it may not be left out.
_UNDECODED = {
    RECORDINGS: re.compile(r"(?i)\.(aac|wma|wv|ape|amr|au|snd|mp2|wac|w4v|sud|m4b|weba)\Z"),
    PICTURES: re.compile(r"(?i)\.(hei[cf]|avif|jxl|cr[23]|nef|arw|dng|orf|rw2|raf|dcm|exr)\Z"),
}
# Beside folders such as `owl,wren`, BirdNET takes these for sounds without a label.
_NON_EVENTS = ("noise", "other", "background", "silence")
_N_FIRST_BYTES, _N_THREADS = 2**16, 16


def sample_files(folder: Location, options: ReadOptions) -> tuple[FileType, list[str]]:
    """List the files of a model's kind, or else annotated recordings, or else the commonest kind.

    Text files are samples only for a model of texts. Tables are bags only where there are no
    arrays, and a model of bags or a label file asks for them.
    """
    names, labels = _files_beside_labels(folder, options), options.label_file
    asked, found, counts = file_kinds(options.schema) if options.schema else [], {}, {}
    for kind in dict.fromkeys([*asked, PICTURES, BAG_FILES, *file_kinds()]):
        found[kind] = list(filter(is_array_name if kind == BAG_FILES else kind.has_name, names))
        if kind in asked and (own := found[kind] or list(filter(kind.has_name, names))):
            return kind, own
        if kind != TEXT_FILES:
            counts[kind] = len(found[kind]) + len(_undecoded(kind, names, found[kind]))
    if counts[RECORDINGS]:
        beside = (list_files(labels) if labels.is_dir() else [labels.name]) if labels else names
        if own_label_files(beside, found[RECORDINGS]):
            return RECORDINGS, found[RECORDINGS]
    if counts[kind := max(counts, key=counts.__getitem__)]:
        return kind, found[kind]
    return BAG_FILES, list(filter(BAG_FILES.has_name, names)) if labels else []


def own_label_files(names: list[str], recordings: list[str]) -> list[str]:
    """List the label files among these names: by their form, or as called after a recording."""
    stems = {_stem(name) for name in recordings} | set(recordings)
    tracks = (name for name in names if name.lower().endswith(".txt") and _stem(name) in stems)
    return raven.label_files(names, tracks)


def name_left_out(folder: Location, kind: FileType, names: list[str], options: ReadOptions) -> None:
    """Name the files that are neither these samples, nor their label files, nor known clutter."""
    files = _files_beside_labels(folder, options)
    if undecoded := _undecoded(kind, files, names):
        raise InputError(
            f"{folder}: raymiml cannot decode {counted(len(undecoded), 'file')} among its "
            f"{kind.plural}: {quoted(undecoded)}. Convert them, or move them out of the folder."
        )
    used = {*names, *own_label_files(files, names)}
    left = [name for name in files if name not in used and not _CLUTTER.search(name)]
    # Rare endings come first, so that a message which is cut short still shows them.
    counts = Counter(posixpath.splitext(name)[1] for name in left)
    left.sort(key=lambda name: counts[posixpath.splitext(name)[1]])
    note = f"{folder}: its samples are {kind.plural}, so these files are not:"
    if documents := list(filter(_DOCUMENT.search, left)):
        log.info("%s %s.", note, quoted(documents))
    if others := [name for name in left if not _DOCUMENT.search(name)]:
        warn_of_data(f"{note} {quoted(others)}. They are left out.")


def _undecoded(kind: FileType, files: list[str], names: list[str]) -> list[str]:
    """List the samples in a format that is not read, unless `names` has them in another."""
    found = list(filter(_UNDECODED[kind].search, files)) if kind in _UNDECODED else []
    stems = set(map(_stem, names if found else ()))
    return [name for name in found if _stem(name) not in stems]


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _files_beside_labels(folder: Location, options: ReadOptions) -> list[str]:
    names, file = without_clam_copies(list_files(folder)), options.label_file
    return [n for n in names if not (file and n.endswith(file.name) and file.is_same(folder / n))]


def open_files(folder: Location, kind: FileType, names: list[str], options: ReadOptions) -> Table:
    """Make a sample of each file. The subfolders are its labels, if nothing else may hold those."""
    if not names and kind not in _UNDECODED:
        raise InputError(f"{folder}: this folder holds no pictures or other samples. Name a file.")
    if options.samples_only and names:
        # Each gets a row that says why it cannot be read.
        names = names + _undecoded(kind, _files_beside_labels(folder, options), names)
    name_left_out(folder, kind, names, options)
    if kind == BAG_FILES:
        return _open_bag_files(folder, names, options)
    classes, labels, hint = {_first_folder(name) for name in names}, None, ""
    parts = sorted(filter(_PART.fullmatch, classes))
    pattern = _LIST_OF_PICTURES if kind == PICTURES else _LIST_OF_OTHERS
    lists = [] if options.samples_only else list(filter(pattern.fullmatch, list_files(folder)))
    lists = [name for name in lists if not _CLUTTER.search(name)]
    known = {*options.expected_labels}
    is_known = (name in known or {*name.lstrip("-").split(",")} <= known for name in classes)
    is_asked = options.labels == [FOLDER] or all(is_known)
    may_be_classes = "" not in classes and not parts and (is_asked or len(classes) > 1)
    is_free = not (options.samples_only or options.label_file or options.group == FOLDER)
    if is_free and may_be_classes and (is_asked or not lists):
        log.info("%s: its %d subfolders name the labels.", folder, len(classes))
        copies = _find_copies(folder, names)
        labels = _subfolder_labels(folder, kind, copies, options)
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
    ids = [_stem(name[n_shared:]) for name in names]
    if repeated := next((id for id, count in Counter(ids).items() if count > 1), None):
        files = listing(name for name, id in zip(names, ids, strict=True) if id == repeated)
        raise InputError(f'{folder}: "{repeated}" could be any of {files}. List the files to read.')
    hint = " A folder with a file per bag takes them from a table with the files' names."
    samples = Samples([(folder / name).absolute for name in names], are_bag_files=True)
    columns = {"id": ids} | subfolder_column(names, options)
    table = listed_samples(folder, samples.with_origin(labels_hint=hint), None, options, columns)
    return table.with_known({"id": "id", "file": "path"})


def _subfolder_labels(
    folder: Location, kind: FileType, copies: list[list[str]], options: ReadOptions
) -> LabelMatrix:
    """Give each sample the labels of all the subfolders that hold it."""
    classes = {_first_folder(name) for own in copies for name in own}
    known = classes | {*options.expected_labels}
    named = {name: _labels_named(name, known, folder, kind, options) for name in sorted(classes)}
    if kind == RECORDINGS and not options.no_label and any(v != [k] for k, v in named.items()):
        nones = {n for own in named.values() for n in own if n.lower() in _NON_EVENTS}
        if nones := nones.difference(options.expected_labels):
            log.info("%s: as for BirdNET, %s means no label.", folder, quoted(sorted(nones)))
            named = {name: [n for n in own if n not in nones] for name, own in named.items()}
    lists = [[label for name in own for label in named[_first_folder(name)]] for own in copies]
    return from_lists([*lists], folder)


def _labels_named(
    name: str, known: Collection[str], folder: Location, kind: FileType, options: ReadOptions
) -> list[str]:
    """Read a subfolder's name as BirdNET does: `owl,wren` has both, and `-owl` has look-alikes.

    "Owl, Tawny" and "-12dB" are names. Other samples than recordings have no such convention, so
    theirs counts only where the parts are `known` labels.
    """
    if name in options.expected_labels:
        return [name]
    parts = [part.strip() for part in name.split(options.separator or ",") if part.strip()]
    are_known = [part.removeprefix("-") in known for part in parts]
    if not (options.separator or all(are_known) or (kind == RECORDINGS and ", " not in name)):
        if any(are_known):
            split = Reading("a label per part", {"separator": ","})
            readings = [split, Reading("one label", {"separator": ";"})]
            raise ambiguity(f'{folder}: "{name}" could be one label or several.', readings, options)
        parts = [name]

    def is_negative(part: str) -> bool:
        is_label = part[1:] in known or kind == RECORDINGS
        return is_label and part.startswith("-") and part[1:2].isalpha()

    return [part for part in parts if not is_negative(part)]


def _find_copies(folder: Location, names: list[str]) -> list[list[str]]:
    """Group the files that have the same content and lie in several subfolders.

    Recordings often have equal sizes, so their first bytes are compared before all are.
    """
    sizes = file_sizes(folder)
    # An empty file is damaged, and no copy of another.
    keys: dict[str, object] = {name: sizes.get(name) or name for name in names}
    for n_bytes in _N_FIRST_BYTES, None:
        suspects = _in_several_folders(keys)
        digests = map_on_threads(partial(_digest, folder, n_bytes), suspects, _N_THREADS)
        keys = {name: (keys[name], digest) for name, digest in zip(suspects, digests, strict=True)}
    copies, copied = defaultdict(list), set(_in_several_folders(keys))
    for name in names:
        copies[keys[name] if name in copied else name].append(name)
    if copied:
        note = "%s: a file that several subfolders hold is one sample with all their labels: %s."
        log.info(note, folder, quoted((own[0] for own in copies.values() if own[1:]), 5))
    return list(copies.values())


def _in_several_folders(keys: dict[str, object]) -> list[str]:
    folders = defaultdict(set)
    for name, key in keys.items():
        folders[key].add(_first_folder(name))
    return [name for name, key in keys.items() if len(folders[key]) > 1]


def _digest(folder: Location, n_bytes: int | None, name: str) -> bytes:
    with (folder / name).open() as file:
        digest = hashlib.sha256(file.read(n_bytes or 0))
        while not n_bytes and (block := file.read(2**22)):
            digest.update(block)
    return digest.digest()
