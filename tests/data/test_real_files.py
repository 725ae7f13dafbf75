import numpy as np
import pytest

from raymiml import read_dataset
from raymiml.metrics import imbalance_ratio


@pytest.mark.parametrize(
    ("other", "native"),
    [
        ("scene/miml-image-data.mat", "scene"),
        ("scene/miml_03_data.arff", "scene"),
        ("reuters/miml-text-data.mat", "reuters"),
        ("msrcv2/MSCV2.mat", "msrc"),
    ],
)
def test_a_set_is_the_same_in_each_format(real_data, other, native):
    found = read_dataset(real_data / "formats" / other)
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
