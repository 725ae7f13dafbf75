import json

import numpy as np
import openpyxl
import pytest

from raymiml import IMIMLC, read_dataset
from raymiml.core import limits
from tests.data.readers.helpers import follow, paths, quietly, tags

NAMES = ["a.jpg", "b.jpg", "c.jpg"]
LISTS = [["cat", "dog, big"], ["dog, big"], []]
EXPECTED = ["cat dog, big", "dog, big", ""]
PAIRS = list(zip(NAMES, LISTS, strict=True))


def label_studio_task(name, labels):
    result = [{"type": "choices", "value": {"choices": labels}}]
    skipped = {"was_cancelled": True, "result": [{"value": {"choices": ["fox"]}}]}
    data = {"image": f"/data/local-files/?d=project/{name}"}
    return {"id": name, "data": data, "annotations": [{"id": 1, "result": result}, skipped]}


CVAT = """<annotations><meta><task><labels>
<label><name>cat</name></label><label><name>dog, big</name></label>
</labels></task></meta>
<image name="a.jpg"><tag label="cat"/><box label="dog, big"><attribute name="x"/></box></image>
<image name="b.jpg"><polygon label="dog, big"/></image><image name="c.jpg"/></annotations>"""
LABEL_STUDIO_CSV = """annotation_id,annotator,choice,id,image,lead_time
5,1,"{""choices"": [""cat"", ""dog, big""]}",1,/data/upload/3/a.jpg,2.5
6,1,"dog, big",2,/data/upload/3/b.jpg,3.5
7,1,,3,/data/upload/3/c.jpg,1.5"""
ROBOFLOW = {
    "images": [{"id": n, "file_name": name} for n, name in enumerate(NAMES)],
    "categories": [
        {"id": n, "name": name, "supercategory": "pets" if n else "none"}
        for n, name in enumerate(["pets", "cat", "dog, big"])
    ],
    "annotations": [{"image_id": n, "category_id": c} for n, c in [(0, 1), (0, 2), (1, 2)]],
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.jsonl", "\n".join(json.dumps({"file_name": n, "labels": x}) for n, x in PAIRS)),
        ("annotations.json", [{"image": n, "annotations": x} for n, x in PAIRS]),
        (
            "annotations.json",
            [
                {"image": n, "annotations": [{"label": y, "box": {"x": 1.5}} for y in x]}
                for n, x in PAIRS
            ],
        ),
        (
            "annotations.json",
            {
                "samples": [
                    {
                        "filepath": n,
                        "tags": ["train"],
                        "truth": {"classifications": [{"label": y} for y in x]},
                    }
                    for n, x in PAIRS
                ]
            },
        ),
        ("annotations.json", [label_studio_task(*pair) for pair in PAIRS]),
        ("labels.json", dict(PAIRS)),
        (
            "labels.json",
            {"classes": ["cat", "dog, big"], "labels": {"a": [0, 1], "b": "dog, big", "c": []}},
        ),
        ("annotations.xml", CVAT),
        ("metadata.csv", LABEL_STUDIO_CSV),
        ("_annotations.coco.json", ROBOFLOW),
    ],
)
@pytest.mark.parametrize("folder", ["set", "set/images"])
def test_an_export_is_read_by_its_file_or_its_folder(write, name, content, folder):
    pictures = [f"{folder}/{picture}" for picture in NAMES]
    write(
        *pictures, files={f"set/{name}": content if type(content) is str else json.dumps(content)}
    )
    for data in quietly(f"set/{name}"), quietly("set"):
        assert (paths(data), tags(data), len(data.label_names)) == (pictures, EXPECTED, 2)


def test_lvis_says_what_was_checked(write):
    images = [
        {"id": n, "coco_url": f"http://x.invalid/val/{name}", "neg_category_ids": absent}
        for n, (name, absent) in enumerate(zip(NAMES, [[], [1], [1, 2]], strict=True))
    ]
    content = ROBOFLOW | {"images": images, "annotations": [{"image_id": 0, "category_id": 1}]}
    write(*(f"val/{name}" for name in NAMES), files={"lvis/v1.json": json.dumps(content)})
    data = quietly("lvis/v1.json")
    assert (paths(data)[0], tags(data)) == ("val/a.jpg", ["cat dog, big?", "dog, big?", ""])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.json", "[1, 2]", "no list of objects"),
        ("d.jsonl", '{"path": "a.jpg"}\n{"path": ', "line 2: this is not valid JSON"),
        ("d.json", '{"classes": ["cat"], "labels": {"a": 1}}', "no class 1"),
        ("d.xml", "<annotation/>", "For PASCAL VOC"),
        ("d.xml", CVAT.replace('tag label="cat"', 'tag label="cta"'), "not a declared label"),
        ("d.xlsx", "path,cat", "not a readable Excel workbook"),
        ("d.svm", "1 3:1 2:1", "not LIBSVM's format"),
        ("d.svm", "3 2 2\n1 0:1\n", "counts 3 rows, but 1"),
        ("d.svm", "1 2000000000:1\n", "past the limit"),
    ],
)
def test_a_broken_export_is_named(write, name, content, message):
    write(files={name: content})
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_dataset(name)


def test_a_folder_per_class(write):
    write(files={"cat/1.jpg": "both", "dog/1.jpg": "both", "cat/2.jpg": "one", "dog/2.jpg": "two"})
    data = quietly(".")
    assert (data.ids, tags(data)) == (
        ["cat/1.jpg", "cat/2.jpg", "dog/2.jpg"],
        ["cat dog", "cat", "dog"],
    )
    write("parts/train_images/1.jpg", "parts/test_images/1.jpg")
    assert quietly("parts").Y is None


def test_subfolders_beside_a_list_are_labels_only_if_asked(write):
    write(
        "set/cat/1.jpg",
        "set/dog/2.jpg",
        files={"set/tags.csv": "file,tags\ncat/1.jpg,fox\ndog/2.jpg,"},
    )
    assert (data := quietly("set")).Y is None
    assert list(map(tags, follow(data.origin.labels_hint))) == [["cat", "dog"]]
    assert tags(quietly("set", labels="set/tags.csv", blank="absent")) == ["fox", ""]


def test_cvat_tags_whose_attributes_vary_are_refused(write):
    tag = '<tag label="cat"><attribute name="coat">{}</attribute></tag>'.format
    alike = CVAT.replace('<tag label="cat"/>', tag("red"))
    varying = alike.replace('"c.jpg"/>', f'"c.jpg">{tag("grey")}</image>')
    write(*NAMES, files={"alike.xml": alike, "varying.xml": varying})
    assert tags(quietly("alike.xml")) == EXPECTED
    with pytest.raises(ValueError, match='"coat" may be labels') as caught:
        read_dataset("varying.xml")
    assert list(map(tags, follow(caught.value))) == [[*EXPECTED[:2], "cat"]]


def test_a_yolo_set_that_lacks_its_validation_pictures_is_refused(write):
    config = "train: images\nnames: [cat, dog]\n{}: lost".format
    write("images/a.jpg", files={"labels/a.txt": "0 0 0 1 1", "d.yaml": config("val")})
    with pytest.raises(FileNotFoundError, match=r'"val" names .*lost') as caught:
        read_dataset("d.yaml")
    assert tags(quietly(str(caught.value).split('"')[-2])) == ["cat"]
    write(files={"d.yaml": config("test")})
    assert quietly("d.yaml", labels="dog").label_names == ["dog"]


@pytest.mark.filterwarnings("ignore:With . labels?")
@pytest.mark.parametrize(("name", "top"), [("d.svm", ""), ("d.txt", ""), ("d", "# made today\n")])
def test_libsvm(write, name, top):
    write(files={name: f"{top}0,2 1:1.5 3:2\n 2:4\n2 1:-1\n", "new.svm": "0 2:4\n"})
    data = quietly(name)
    assert (data.X.tolist(), tags(data)) == ([[1.5, 0, 2], [0, 4, 0], [-1, 0, 0]], ["0 2", "", "2"])
    model = IMIMLC("paper").fit(data[[0, 1, 2] * 4])
    np.testing.assert_allclose(
        model.predict_proba(quietly("new.svm")), model.predict_proba([[0, 4, 0]])
    )


def test_libsvm_with_counts_or_with_signs(write):
    write(files={"d.txt": "2 4 3\n1 0:1\n0,1 2:5\n", "d.svm": "+1 1:1\n-1 2:1\n"})
    assert (quietly("d.txt").X.shape, quietly("d.txt").label_names) == ((2, 4), ["0", "1", "2"])
    assert quietly("d.svm").Y.tolist() == [[1], [0]]


def save_workbook(name, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return book


def test_a_workbook(write):
    rows = [["Survey"], [], [None, "clip", "low", "owl"], [None, "007", 0.5, True]]
    book = save_workbook("d.xlsx", calls=[*rows, [None, None, 2, None], [None, 8, 1e-9, False]])
    for cells in "B4:B5", "D4:D5":
        book["calls"].merge_cells(cells)
    book.save("d.xlsx")
    data = quietly("d.xlsx")
    assert (data.ids, tags(data)) == (["007", "8"], ["owl", ""])
    assert [bag.tolist() for bag in data.X] == [[[0.5], [2]], [[1e-9]]]


def test_a_workbook_that_leaves_a_doubt_is_refused(write, monkeypatch):
    save_workbook("d.xlsx", **{name: [["path", name], ["a.jpg", 1]] for name in ("cat", "dog")})
    with pytest.raises(ValueError, match="several sheets") as caught:
        read_dataset("d.xlsx")
    assert list(map(tags, follow(caught.value))) == [["cat"], ["dog"]]
    save_workbook("d.xlsx", one=[["path", "cat"], ["a.jpg", "=1*1"]])
    with pytest.raises(ValueError, match="results were not saved"):
        read_dataset("d.xlsx")
    monkeypatch.setattr(limits, "MAX_SHEET_CELLS", 100)
    save_workbook("d.xlsx", one=[["path", "cat"], *[[]] * 100, ["a.jpg", 1]])
    with pytest.raises(ValueError, match="100 cells in a sheet"):
        read_dataset("d.xlsx")


@pytest.mark.parametrize(
    ("pictures", "labels", "config"),
    [
        ("Images/{}", "Labels/{}", "train: Images/train\nval: Images/val"),
        ("images/{}", "images/{}", "train: images/train\nval: [images/val]"),
        ("{}", "{}", "train: train\nval: val"),
        ("{}/images", "{}/labels", "train: train\nval: val"),
        ("images/{}", "labels/{}", "train: lists/train.txt\nval: lists/val.txt"),
    ],
)
def test_yolos_layouts(write, pictures, labels, config):
    files = {"data.yaml": f"{config}\nnames: [cat, dog]"}
    for number, part in enumerate(["train", "val"]):
        names = [f"{pictures.format(part)}/{name}" for name in NAMES[:2]]
        files |= dict.fromkeys(names, "") | {f"lists/{part}.txt": "\n".join(names)}
        files[f"{labels.format(part)}/a.txt"] = f"{number} .5 .5 .1 .1\n"
    write(files=files)
    data = quietly("data.yaml")
    validation = quietly(data.origin.other_parts["validation"])
    assert (tags(data), tags(validation)) == (["cat", ""], ["dog", ""])
    assert tags(quietly(pictures.format("val"))) == ["dog", ""]


def test_a_yolo_set_without_any_label_file_is_refused(write):
    write("images/a.jpg", "notes/a.txt", files={"data.yaml": "train: images\nnames: [cat]"})
    with pytest.raises(ValueError, match="no picture has a label file"):
        read_dataset("data.yaml")
