"""Pictures and label files cost one GET each, and those of a batch are in flight together."""

import itertools
import threading
from collections import Counter

import numpy as np
import pytest

from raymiml import CoASL, read_dataset
from raymiml.data.kinds.pictures import Pictures
from raymiml.encoders.picture_encoder import load_pictures
from raymiml.storage.prefetch import N_IN_FLIGHT, prefetch
from tests.coasl.helpers import assert_close, inputs_for, train
from tests.helpers import TINY, write_pictures

N_FILES = 8


def answer_only_together(s3, ending):
    """Hold each GET of such a file until `N_FILES` are open. If they come one by one, all fail."""
    barrier = threading.Barrier(N_FILES, timeout=30)

    def fails(action, key):
        try:
            return action == "GET" and key.endswith(ending) and barrier.wait() < 0
        except threading.BrokenBarrierError:
            return True

    s3.fails = fails


def requests_for(s3, ending):
    return Counter(request.action for request in s3.log if request.key.rstrip("/").endswith(ending))


@pytest.fixture
def pictures(strict_s3, tmp_path):
    """The same pictures, on the disk and on the mock."""
    listed = write_pictures(tmp_path, N_FILES)
    strict_s3.put_folder("pictures", tmp_path)
    remote = read_dataset(strict_s3.uri("pictures/list.csv"))
    # Reading the list asks for its first picture, to see that the paths are right.
    assert requests_for(strict_s3, ".png") == {"HEAD": 1}
    strict_s3.log.clear()
    return read_dataset(listed), remote


@pytest.mark.parametrize("seeds", [None, range(N_FILES)])
def test_a_batch_is_loaded_in_order(seeds, pictures, strict_s3):
    answer_only_together(strict_s3, ".png")
    local, remote = (load_pictures(data.X, {"image_size": 16}, seeds) for data in pictures)
    assert local.pixels.equal(remote.pixels)
    assert requests_for(strict_s3, ".png") == {"GET": N_FILES}


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
def test_the_check_the_range_each_epoch_and_a_prediction_get_a_picture_once(
    pictures, strict_s3, monkeypatch
):
    # This guard reads the first two pictures one after the other.
    monkeypatch.setattr("raymiml.estimators.encoding.require_distinct", lambda *_: None)
    answer_only_together(strict_s3, ".png")
    settings = {"n_epochs": 2, "batch_size": N_FILES, "validation_fraction": 0}
    model = CoASL(**TINY | settings, selection="none").fit(pictures[1])
    assert requests_for(strict_s3, ".png") == {"GET": 4 * N_FILES}
    model.predict(pictures[1])
    assert requests_for(strict_s3, ".png") == {"GET": 5 * N_FILES}


@pytest.mark.parametrize("hides_missing", [False, True])
def test_yolo_label_files(hides_missing, strict_s3):
    strict_s3.put("data.yaml", "train: images\nnames: [owl, wren]\n")
    for number in range(N_FILES):
        strict_s3.put(f"images/{number}%20.png", "")
        if number:
            strict_s3.put(f"labels/{number}%20.txt", f"{number % 2} 0 0 1 1\n")
    strict_s3.hides_missing = hides_missing
    answer_only_together(strict_s3, ".txt")
    data = read_dataset(strict_s3.uri("data.yaml"))
    assert data.Y[:3].tolist() == [[0, 0], [0, 1], [1, 0]]
    assert data.ids[0].startswith("0%20.png")
    assert requests_for(strict_s3, ".txt") == {"GET": N_FILES}


def test_a_label_file_that_cannot_be_fetched_does_not_mean_no_labels(strict_s3):
    strict_s3.put("data.yaml", "train: images\nnames: [owl]\n")
    strict_s3.put("images/a.png", "")
    strict_s3.fails = lambda action, key: key.endswith(".txt")
    with pytest.raises(ValueError, match=r"a\.txt.*cannot be opened"):
        read_dataset(strict_s3.uri("data.yaml"))


def test_voc_label_files(strict_s3):
    for number in range(N_FILES):
        strict_s3.put(f"JPEGImages/{number}.jpg", "")
        strict_s3.put(
            f"Annotations/{number}.xml", f"<a><object><name>c{number}</name></object></a>"
        )
    answer_only_together(strict_s3, ".xml")
    np.testing.assert_array_equal(read_dataset(strict_s3.uri()).Y, np.eye(N_FILES))
    assert requests_for(strict_s3, ".xml") == {"GET": N_FILES}


def test_the_check_names_each_failure_with_its_cause(pictures, strict_s3):
    strict_s3.put("text.png", "owl")
    strict_s3.hides_missing = True
    bad = [*map(strict_s3.uri, ("gone.png", "../other/a.png", "text.png")), "unknown://a/b.png"]
    causes = ["no such file", "AccessDenied", "not a picture", "URI cannot be opened"]
    errors = Pictures().check_loading([*pictures[1].X, *bad, *pictures[0].X]).errors
    for error, path, cause in zip(errors, bad, causes, strict=True):
        assert error.startswith(path)
        assert cause in error


def test_only_so_many_files_are_requested_ahead(strict_s3):
    strict_s3.put("a", "owl")
    files = prefetch(itertools.repeat(strict_s3.uri("a")))
    assert next(files).read_bytes() == b"owl"
    files.close()
    assert len(strict_s3.log) <= N_IN_FLIGHT + 1


def test_a_forked_loader_makes_its_own_connections(pictures):
    local, remote = (inputs_for(data, **TINY | {"n_epochs": 1}) for data in pictures)
    assert_close(train(local).last, train(remote, n_loaders=1).last)
