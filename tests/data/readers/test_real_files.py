import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import f1_score

from raymiml import read_dataset
from raymiml.data.kinds.pictures import Pictures
from raymiml.evaluation.metrics import imbalance_ratio


@pytest.mark.parametrize(
    ("other", "native", "options"),
    [
        ("scene/miml-image-data.mat", "scene", {}),
        ("scene/miml_03_data.arff", "scene", {}),
        ("reuters/miml-text-data.mat", "reuters", {}),
        ("msrcv2/MSCV2.mat", "msrc", {}),
        ("letter_carroll/letter_carroll.mat", "letter_carroll", {"id": "XtB"}),
        (
            "hja_birdsong/hja_birdsong_features.txt",
            "hja_birdsong",
            {"labels": "hja_birdsong/hja_birdsong_bag_labels.txt"},
        ),
    ],
)
def test_a_set_is_the_same_in_each_format(real_data, other, native, options, monkeypatch):
    monkeypatch.chdir(real_data / "formats")
    found = read_dataset(other, **options)
    expected = read_dataset(real_data / "bags" / f"{native}.parquet")
    assert found.label_names == expected.label_names
    assert list(map(len, found.X)) == list(map(len, expected.X))
    np.testing.assert_array_equal(found.Y, expected.Y)
    np.testing.assert_array_equal(np.concatenate(found.X), np.concatenate(expected.X))


def test_birds_and_its_split_without_xml_agree(real_data):
    whole = read_dataset(real_data / "formats/birds/miml_birds.arff")
    part = read_dataset(real_data / "formats/birds/miml_birds_random_20test.arff")
    assert (len(whole), sum(map(len, whole.X)), whole.n_features) == (257, 2062, 38)
    assert part.label_names == whole.label_names
    np.testing.assert_array_equal(part.Y, whole.Y[[whole.ids.index(name) for name in part.ids]])


@pytest.mark.parametrize(("name", "printed"), [("scene", 0.3309), ("msrc", 0.1368)])
def test_the_imbalance_ratio_is_the_papers(real_data, name, printed):
    Y = read_dataset(real_data / "bags" / f"{name}.parquet").Y
    assert imbalance_ratio(Y) == pytest.approx(printed, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "counts", "a_label"),
    [
        ("scene/miml_04_data.arff", (11, 15, 5), "trees"),
        ("birds/miml_birds.csv", (257, 38, 19), "BRCR"),
        ("emotions/emotions.arff", (593, 72, 6), "angry-aggresive"),
        ("medical/medical.arff", (978, 1449, 45), "Class-44-786_07"),
        ("meka/Music.arff", (592, 71, 6), "happy-pleased"),
        ("meka/Music_missing_classes.arff", (592, 71, 6), "happy-pleased"),
        ("meka/Enron.arff.bz2", (1702, 1001, 53), "A.A8"),
        ("coco/annotations/instances_val2017.json", (50, 0, 80), "toothbrush"),
        ("VOCdevkit", (60, 0, 20), "train"),
        ("VOCdevkit/VOC2007/ImageSets/Main/trainval.txt", (29, 0, 20), "tvmonitor"),
        ("VOCdevkit/VOC2007/ImageSets/Main/test.txt", (31, 0, 20), "tvmonitor"),
        ("yolo/config.yaml", (12, 0, 80), "traffic light"),
        ("yolo/images/val2017", (12, 0, 80), "person"),
    ],
)
def test_each_file_has_its_published_counts(real_data, name, counts, a_label):
    data = read_dataset(real_data / "formats" / name)
    assert (len(data), data.n_features, len(data.label_names)) == counts
    assert a_label in data.label_names
    assert np.isnan(data.Y).all() if "missing" in name else (data.Y == 1).any()
    assert data.kind != "pictures" or not Pictures().check_loading(data.X).errors


def test_birds_as_csv_equals_birds_as_arff(real_data):
    table, arff = (
        read_dataset(real_data / f"formats/birds/miml_birds.{e}") for e in ("csv", "arff")
    )
    table = table[[table.ids.index(name) for name in arff.ids]]
    assert (table.label_names, table.feature_names) == (arff.label_names, arff.feature_names)
    np.testing.assert_array_equal(table.Y, arff.Y)
    np.testing.assert_array_equal(np.concatenate(table.X), np.concatenate(arff.X))


def test_a_nested_struct_is_read_once_its_variables_are_named(real_data):
    path = real_data / "formats/protein_haloarcula/MIMLprotein_test.mat"
    with pytest.raises(ValueError, match=r'"train_bags", "test_bags".*--features'):
        read_dataset(path)
    data = read_dataset(path, "test_target", "test_bags")
    assert (len(data), data.n_features, data.Y.shape[1]) == (152, 216, 234)


def test_the_consensus_of_ebm_picos_crowd_is_near_its_experts(real_data):
    folder = real_data / "text" / "ebm_pico"
    samples = {"id": np.arange(52_579), "x": np.arange(52_579) + 0.5}
    data = read_dataset(samples, labels=folder / "votes.parquet", annotator="annotator")
    expert = pq.read_table(folder / "expert.parquet").to_pydict()
    truth = ["participants" in names for names in expert["labels"]]
    assert f1_score(truth, data.Y[expert["id"], 0]) > 0.765
