from dataclasses import replace

import pandas as pd
import pytest

from raymiml import IMIMLC
from raymiml.data.readers import dispatch
from tests.helpers import cli, refused, separable_bags, write_native


@pytest.fixture
def rows(tmp_path):
    data = separable_bags(60)
    IMIMLC("paper", random_state=0).fit(data).save(tmp_path / "model")
    pd.read_parquet(write_native(tmp_path / "native.parquet", replace(data, Y=None))).drop(
        columns="id"
    ).to_parquet(tmp_path / "native.parquet")
    return pd.DataFrame(
        {"bag": f"b{name}", "start": f"0:0{place}"} | dict(zip(data.feature_names, x, strict=True))
        for name, bag in zip(data.ids, data.X, strict=True)
        for place, x in enumerate(bag)
    )


def in_small_pieces(monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_BYTES", 0)
    monkeypatch.setattr(dispatch, "_NUMBERS_PER_CHUNK", 100)


@pytest.mark.parametrize("name", ["d.csv", "d.parquet", "native.parquet", "scattered.csv"])
def test_pieces_give_what_the_whole_file_does(name, rows, tmp_path, monkeypatch):
    rows.to_csv(tmp_path / "d.csv", index=False)
    rows.to_parquet(tmp_path / "d.parquet")
    rows.sample(frac=1, random_state=0).to_csv(tmp_path / "scattered.csv", index=False)
    command = "predict", tmp_path / "model", tmp_path / name, "--explain", "-o"
    cli(*command, tmp_path / "whole.csv")
    in_small_pieces(monkeypatch)
    if name != "scattered.csv":
        monkeypatch.setattr(dispatch, "read_with", None)
    assert ("read whole" in cli(*command, tmp_path / "cut.csv").stderr) == ("scattered" in name)
    for ending in ("csv", "explained.csv"):
        assert (tmp_path / f"cut.{ending}").read_text() == (
            tmp_path / f"whole.{ending}"
        ).read_text()


def test_a_fault_in_a_late_piece_names_its_line_and_leaves_the_old_output(
    rows, tmp_path, monkeypatch
):
    in_small_pieces(monkeypatch)
    out = tmp_path / "out"
    command = (
        "predict",
        tmp_path / "model",
        tmp_path / "d.csv",
        "--explain",
        "-o",
        out / "p.parquet",
    )
    rows[:50].to_csv(tmp_path / "d.csv", index=False)
    cli(*command)
    earlier = {file: file.read_bytes() for file in out.iterdir()}
    rows.loc[150, "f2"] = None
    rows.to_csv(tmp_path / "d.csv", index=False)
    assert "line 152" in refused(*command)
    assert {file: file.read_bytes() for file in out.iterdir()} == earlier
