"""Read pictures and their labels from PASCAL VOC: a year's folder, or a list in ImageSets."""

import logging

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.label_lists import LabelMatrix, in_natural_order
from raymiml.data.readers.file_kinds import PICTURES
from raymiml.data.readers.listed import listed_samples
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.samples import Samples
from raymiml.data.readers.tables.table import Table
from raymiml.storage.documents import read_text, read_xml
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch

log = logging.getLogger(__name__)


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
