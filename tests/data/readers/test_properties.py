"""Seeded round trips, and files that are damaged at random."""

import csv
import json
from contextlib import suppress

import numpy as np
import pytest
import scipy.io.arff

from raymiml import IMIMLC, LabeledData, load_model, read_dataset
from tests.helpers import separable_bags

ODD_NAMES = ["owl", "Käuzchen", "two words", "a,b", 'the "one"', "it's", "=1+1", "50%", "<b>x</b>"]


def random_data(seed):
    rng = np.random.default_rng(seed)
    n_bags, width, n_labels = rng.integers(3, 9), rng.integers(1, 5), rng.integers(1, 5)
    scale = 10.0 ** rng.integers(-8, 8, width)
    bags = [rng.normal(size=(rng.integers(1, 4), width)) * scale for _ in range(n_bags)]
    Y = rng.choice([0, 1, np.nan], (n_bags, n_labels), p=[0.5, 0.4, 0.1])
    Y[0], Y[1] = 0, 1
    names = rng.choice(ODD_NAMES, n_labels, replace=False).tolist()
    return LabeledData(
        bags, Y, names, [f"f{n}" for n in range(width)], [f"0{n}" for n in range(n_bags)]
    )


def marks(row):
    return ["?" if np.isnan(value) else str(int(value)) for value in row]


def as_delimited(data, path, delimiter, mark):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(["bag", *data.feature_names, *data.label_names])
        for place in range(3):
            for name, bag, labels in zip(data.ids, data.X, data.Y, strict=True):
                for instance in bag[place : place + 1].tolist():
                    writer.writerow(
                        [name, *(repr(x).replace(".", mark) for x in instance), *marks(labels)]
                    )


def as_arff(data, form):
    def quote(text):
        return "'" + text.replace("'", "\\'") + "'"

    def row(values):
        if form != "sparse":
            return ",".join(values)
        return (
            "{" + ",".join(f"{n} {value}" for n, value in enumerate(values) if value != "0") + "}"
        )

    features = [f"@attribute {name} numeric" for name in data.feature_names]
    if form == "relational":
        features = ["@attribute bag relational", *features, "@end bag"]
    lines = ["@relation r", f"@attribute id {{{','.join(data.ids)}}}", *features]
    lines += [*(f"@attribute {quote(name)} {{0,1}}" for name in data.label_names), "@data"]
    for name, bag, labels in zip(data.ids, data.X, data.Y, strict=True):
        instances = [list(map(repr, instance)) for instance in bag.tolist()]
        if form == "relational":
            instances = [['"' + "\\n".join(map(",".join, instances)) + '"']]
        lines += [row([name, *instance, *marks(labels)]) for instance in instances]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("form", [",.", ";,", "\t.", "relational", "flat", "sparse"])
def test_bags_come_back_as_they_were_written(form, tmp_path):
    for seed in range(25):
        data, path = random_data(seed), tmp_path / ("d.csv" if len(form) == 2 else "d.arff")
        if len(form) == 2:
            as_delimited(data, path, *form)
        else:
            path.write_text(as_arff(data, form), encoding="utf-8")
        # One feature is no numbered series, which would show where the labels begin.
        is_evident = data.n_features > 1 or form not in ("flat", "sparse")
        found = read_dataset(path, labels=None if is_evident else data.label_names)
        assert [np.atleast_2d(x).tolist() for x in found.X] == [bag.tolist() for bag in data.X]
        assert (found.ids, found.label_names) == (data.ids, data.label_names)
        np.testing.assert_array_equal(found.Y, data.Y)


@pytest.mark.parametrize("form", ["coco", "voc", "yolo"])
def test_pictures_labels_come_back_as_they_were_written(form, tmp_path):
    for seed in range(10):
        data, root = random_data(seed), tmp_path / str(seed)
        names, present = data.label_names, [np.flatnonzero(row == 1).tolist() for row in data.Y]
        files = {f"{'JPEGImages' if form == 'voc' else 'images'}/{n}.jpg": "" for n in data.ids}
        for name, own in zip(data.ids, present, strict=True):
            things = "".join(f"<object><name><![CDATA[{names[n]}]]></name></object>" for n in own)
            files[f"Annotations/{name}.xml"] = f"<annotation>{things}</annotation>"
            files[f"labels/{name}.txt"] = "".join(f"{n} 0 0 1 1\n" for n in own)
        files["d.yaml"] = f"train: images\nnames: {json.dumps(names)}"
        files["d.json"] = json.dumps(
            {
                "images": [{"id": n, "file_name": f"{n}.jpg"} for n in data.ids],
                "categories": [{"id": 3 * n, "name": name} for n, name in enumerate(names)],
                "annotations": [
                    {"image_id": name, "category_id": 3 * n}
                    for name, own in zip(data.ids, present, strict=True)
                    for n in own
                ],
            }
        )
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, encoding="utf-8")
        found = read_dataset(root / {"coco": "d.json", "voc": "", "yolo": "d.yaml"}[form])
        order = [found.label_names.index(name) for name in names]
        np.testing.assert_array_equal(found.Y[:, order], data.Y == 1)


@pytest.mark.parametrize("form", ["relational", "flat"])
def test_scipy_reads_the_same_arff(form, tmp_path):
    for seed in range(15):
        data = random_data(seed)
        data.label_names = [f"tag{n}" for n in range(len(data.label_names))]
        (tmp_path / "d.arff").write_text(as_arff(data, form))
        theirs, ours = (
            scipy.io.arff.loadarff(tmp_path / "d.arff")[0],
            read_dataset(tmp_path / "d.arff"),
        )
        instances = np.concatenate(list(theirs["bag"])) if form == "relational" else theirs
        assert np.vstack(ours.X).tolist() == [
            list(r) for r in instances[ours.feature_names].tolist()
        ]
        for name, *labels in theirs[["id", *ours.label_names]].tolist():
            assert marks(ours.Y[ours.ids.index(name.decode())]) == [x.decode() for x in labels]


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
@pytest.mark.parametrize("form", ["relational", "sparse", "csv", "model"])
def test_a_mutated_file_loads_or_is_a_value_error(form, tmp_path):
    path, rng = tmp_path / ("d.csv" if form == "csv" else "d.arff"), np.random.default_rng(0)
    if form == "model":
        IMIMLC("paper", n_components=1).fit(separable_bags(12)).save(path)
    elif form == "csv":
        as_delimited(random_data(1), path, ",", ".")
    else:
        path.write_text(as_arff(random_data(1), form), encoding="utf-8")
    whole, n_loaded = path.read_bytes(), 0
    for _ in range(400):
        content = bytearray(whole)
        for start in rng.integers(min(len(whole), 2500), size=rng.integers(1, 4)):
            new = rng.choice(list(b"{}'\",;?@% \n\\-e019\0\xff"), rng.integers(3))
            content[start : start + rng.choice([0, 1, 1, 30])] = new.tolist()
        path.write_bytes(content)
        with suppress(ValueError):
            (load_model if form == "model" else read_dataset)(path)
            n_loaded += 1
    assert 0 < n_loaded < 400
