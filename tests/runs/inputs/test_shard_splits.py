"""Shards are split as one table is: by people and by a file's own parts, with gaps filled last."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from raymiml import load_model, read_dataset, run
from tests.helpers import cut_into_shards


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    features = {name: rng.normal(size=90) for name in ("a", "b")}
    return pd.DataFrame(features | {"labels": np.where(features["a"] > 0, "owl", "wren")})


def train(folder, output, **reader):
    job = {"data": {"train": folder, **reader}, "model": {"method": "imimlc", "recipe": "paper"}}
    run(job | {"ray": "off"}, output)
    return pd.read_parquet(output / "split.parquet").astype({"id": int}).sort_values("id").split


def test_a_column_of_people_is_the_group(table, tmp_path):
    table["patient"] = [f"p{row // 3}" for row in range(90)]
    cut_into_shards(tmp_path / "shards", pa.table(table))
    splits = train(tmp_path / "shards", tmp_path / "run").to_numpy()
    assert set(splits) == {"train", "validation", "test"}
    assert (table.assign(split=splits).groupby("patient").split.nunique() == 1).all()


def test_folders_of_sites_are_the_groups(table, tmp_path):
    table["site"] = [f"s{row // 15}" for row in range(90)]
    table.to_parquet(tmp_path / "shards", partition_cols=["site"], index=False)
    assert read_dataset(tmp_path / "shards").groups == table.site.tolist()


def test_gaps_get_the_medians_of_the_rows_marked_for_training(table, tmp_path):
    table["split"] = ["train"] * 40 + ["val"] * 10 + ["test"] * 40
    table.loc[40:, "b"] += 100
    table.loc[:24, "b"] = np.nan
    cut_into_shards(tmp_path / "shards", pa.table(table))
    splits = train(tmp_path / "shards", tmp_path / "run", gaps="median")
    assert splits.tolist() == table.split.replace("val", "validation").tolist()
    median = load_model(tmp_path / "run")._model.medians[1]
    assert median == pytest.approx(table.b[25:40].median())
