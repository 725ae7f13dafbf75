from dataclasses import replace

import numpy as np
import pytest

from raymiml import read_dataset
from raymiml.config.job import load_job
from raymiml.labels.noise_rates import noisy_labels
from tests.helpers import ROOT, separable_bags, write_native
from tests.runs.helpers import load_splits


@pytest.mark.parametrize(
    ("kind", "lost", "gained"), [("weak", 0, 1), ("missing", 1, 0), ("wrong", 1, 1)]
)
def test_each_kind_strikes_at_its_rate(kind, lost, gained):
    rng = np.random.default_rng(0)
    Y = rng.choice([1, 0, np.nan], (4000, 30), p=[0.1, 0.8, 0.1])
    noisy = noisy_labels(Y, kind, 0.4, rng)
    np.testing.assert_array_equal(np.isnan(noisy), np.isnan(Y))
    changes = [(noisy < Y).sum() / (Y == 1).sum(), (noisy > Y).sum() / (Y == 1).sum()]
    assert changes == pytest.approx([0.4 * lost, 0.4 * gained], abs=0.015)
    assert (noisy > Y).sum(axis=0).std() <= 0.15 * (noisy > Y).sum(axis=0).mean()


def test_noise_reaches_only_the_training_and_split_validation_labels(bag_file):
    others = {
        name: write_native(bag_file.with_name(f"{name}.parquet"), separable_bags(seed=seed))
        for seed, name in enumerate(["validation", "test"], start=1)
    }

    def parts(**data):
        return load_splits(load_job({"data": {"train": bag_file, **data}, "noise": {"rate": 1}}))

    def is_clean(part):
        return np.array_equal(
            part.Y, read_dataset(part.origin.source).Y[np.array(part.ids, int) - 1]
        )

    assert [is_clean(part) for part in parts().by_name().values()] == [False, False, True]
    np.testing.assert_array_equal(parts().train.Y, parts().train.Y)
    given = parts(**others)
    assert [is_clean(part) for part in given.by_name().values()] == [False, True, True]


def test_the_filter_reaches_every_file_and_the_subsample_only_the_training_one(bag_file):
    n_kept = (read_dataset(bag_file).Y.sum(axis=1) >= 2).sum()
    data = separable_bags()
    shifted = replace(data, X=[bag + 1 for bag in data.X])
    test = write_native(bag_file.with_name("test.parquet"), shifted)
    data = {"train": bag_file, "test": test, "min_labels": 2, "subsample": 0.5}
    parts = load_splits(load_job({"data": data}))
    assert (len(parts.train) + len(parts.validation), len(parts.test)) == (
        round(n_kept / 2),
        n_kept,
    )
    assert parts.train.Y.sum(axis=1).min() == 2


def test_the_papers_job_is_valid():
    job = load_job(ROOT / "jobs/coasl-paper.yaml").resolve("pictures")
    assert (job.model["n_epochs"], job.model["keep"], job.model["pretrained"]) == (80, "last", True)
