import json

import pytest

from raymiml import read_dataset

COCO = {
    "images": [{"id": 9, "file_name": "a.jpg"}, {"id": 4, "file_name": "b.jpg"}],
    "categories": [{"id": 17, "name": "cat"}, {"id": 3, "name": "car"}, {"id": 5, "name": "cow"}],
    "annotations": [
        {"image_id": 4, "category_id": 3, "iscrowd": 1},
        {"image_id": "4", "category_id": 17.0},
    ],
}


def write(root, content):
    (root / "annotations").mkdir(exist_ok=True)
    (root / "annotations/instances_val.json").write_text(json.dumps(content))
    return root / "annotations/instances_val.json"


@pytest.mark.parametrize("folder", ["val", "images", "images/val", "annotations"])
def test_gaps_crowds_and_pictures_without_annotations(folder, tmp_path):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "a.jpg").touch()
    data = read_dataset(write(tmp_path, COCO))
    assert (data.ids, data.label_names) == (["9", "4"], ["cat", "car", "cow"])
    assert data.Y.tolist() == [[0, 0, 0], [1, 1, 0]]
    assert data.X[1] == str(tmp_path / folder / "b.jpg")


def test_labels_picks_categories_and_a_test_file_has_none(tmp_path):
    assert read_dataset(write(tmp_path, COCO), labels=["cow", "car"]).Y.tolist() == [[0, 0], [0, 1]]
    assert read_dataset(write(tmp_path, {k: COCO[k] for k in ("images", "categories")})).Y is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"annotations": [{"image_id": 1, "category_id": 3}]}, "image_id 1, and there is no such"),
        ({"annotations": [{"image_id": 4, "caption": "A cat"}]}, 'has no "category_id"'),
        ({"images": COCO["images"] * 2}, "more than one image has the id 9"),
        ({"images": []}, "not a COCO instances file"),
    ],
)
def test_faults_are_named(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_dataset(write(tmp_path, COCO | change))
