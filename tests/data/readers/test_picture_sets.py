import numpy as np
import pyarrow.parquet as pq
import pytest

from raymiml import read_dataset, run
from tests.helpers import TINY, write_pictures


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_voc_leaves_difficult_objects_unchecked_and_ignores_parts(tmp_path):
    def thing(name, difficult, inner=""):
        return f"<object><name>{name}</name><difficult>{difficult}</difficult>{inner}</object>"

    root = tmp_path / "VOC2012"
    for name, things in {
        "01": thing("cat", 1) + thing("dog", 0, "<part><name>foot</name></part>") + thing("dog", 1),
        "02": "",
    }.items():
        write(root / f"Annotations/{name}.xml", f"<annotation>{things}</annotation>")
        write(root / f"JPEGImages/{name}.png")
    write(root / "ImageSets/Main/val.txt", "02\n")
    data = read_dataset(tmp_path)
    assert (data.label_names, data.X[0]) == (["cat", "dog"], str(root / "JPEGImages/01.png"))
    np.testing.assert_array_equal(data.Y, [[np.nan, 1], [0, 0]])
    assert read_dataset(root / "ImageSets/Main/val.txt").ids == ["02"]


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
def test_yolo_needs_no_label_file_and_brings_its_validation_part(tmp_path):
    (tmp_path / "images").mkdir()
    for part, n_pictures in (("train", 10), ("val", 3)):
        write_pictures(tmp_path / "images" / part, n_pictures, seed=n_pictures)
        for number in (0, 1):
            write(tmp_path / f"labels/{part}/{number}.txt", "1 0.5 0.5 0.1 0.1\n\n1 0 0 1 1\n")
    config = tmp_path / "data.yaml"
    write(config, "path: /elsewhere\ntrain: ../images/train\nval: images/val\nnames: [no, yes]\n")
    data = read_dataset(tmp_path / "images/val")
    assert (data.label_names, data.Y.tolist()) == (["no", "yes"], [[0, 1], [0, 1], [0, 0]])
    run(
        {"data": {"train": config}, "model": TINY | {"n_epochs": 1}, "ray": "off"}, tmp_path / "run"
    )
    parts = pq.read_table(tmp_path / "run/split.parquet")["split"].to_pylist()
    assert (len(parts), parts.count("validation")) == (13, 3)
    write(tmp_path / "labels/train/2.txt", "7 0 0 1 1")
    with pytest.raises(ValueError, match=r'2\.txt, line 1: the config has no class "7"'):
        read_dataset(config)
