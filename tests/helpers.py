"""Data that tests build for themselves, and ways to call the command line."""

import json
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner
from PIL import Image

from raymiml import LabeledData
from raymiml.cli import main

ROOT = Path(__file__).parents[1]
# Co-ASL settings that learn `write_pictures` in a second or two.
TINY = {
    "backbone": "test_resnet",
    "pretrained": False,
    "image_size": 16,
    "n_epochs": 8,
    "learning_rate": 0.01,
    "augment": False,
    "blend": False,
}


def separable_bags(n_bags=120, n_labels=4, seed=0, label_free=0.0, width=6):
    """Each label of a bag contributes one instance near that label's own centre."""
    centres = np.random.default_rng(99).normal(size=(n_labels + 1, width)) * 4
    rng = np.random.default_rng(seed)
    Y = rng.random((n_bags, n_labels)) < 0.25
    Y[np.arange(n_bags), rng.integers(n_labels, size=n_bags)] = True
    Y[rng.random(n_bags) < label_free] = False
    bags = [centres[[*np.flatnonzero(row), n_labels]] for row in Y]
    bags = [bag + rng.normal(size=bag.shape) * 0.3 for bag in bags]
    names = [f"species{number}" for number in range(n_labels)]
    return LabeledData(bags, Y, names, [f"f{number}" for number in range(width)])


def separable_vectors(**shape):
    data = separable_bags(**shape)
    return replace(data, X=np.array([bag.sum(axis=0) for bag in data.X]))


def write_pictures(folder, n_pictures=48, seed=0):
    """Each of three labels lights one colour. Returns the CSV that lists the pictures."""
    rng = np.random.default_rng(seed)
    folder.mkdir(exist_ok=True)
    lines = ["path,red,green,blue"]
    for number in range(n_pictures):
        lit = rng.random(3) < 0.5
        pixels = rng.integers(80, size=(20, 24, 3)) + 150 * lit
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        lines.append(",".join([f"{number}.png", *map(str, lit.astype(int))]))
    (folder / "list.csv").write_text("\n".join(lines))
    return folder / "list.csv"


def write_native(path, data, **columns):
    samples = {"bags": "instances", "vectors": "features"}[data.kind]
    content = {"id": data.ids, samples: [sample.tolist() for sample in data.X]}
    metadata = {"feature_names": json.dumps(data.feature_names)} if data.feature_names else {}
    if data.Y is not None:
        names = np.array(data.label_names)
        content["labels"] = [names[row == 1].tolist() for row in data.Y]
        metadata["label_names"] = json.dumps(data.label_names)
    pq.write_table(pa.table(content | columns, metadata=metadata), path)
    return path


def cli(*arguments, status=0):
    """Run a command in this process."""
    result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def refused(*arguments):
    """The one message of a command that must exit with status 2."""
    result = cli(*arguments, status=2)
    assert result.stderr.count("Error:") == 1
    assert result.stdout == ""
    return result.stderr[result.stderr.index("Error:") :]


def python(*arguments, **options):
    """Run Python in a fresh process, which must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def read_json(path):
    return json.loads(Path(path).read_text())


def history(run):
    return [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]


def replace_second_node(cluster):
    """Kill the node that is not the head, without warning, and start another."""
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    return cluster.add_node(num_cpus=1)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def trials(run):
    """The rows of trials.parquet, without their timings."""
    # Read in one piece, since a running sweep replaces the file.
    content = pa.BufferReader((run / "trials.parquet").read_bytes())
    return pq.read_table(content).drop_columns(["seconds", "ended"]).to_pylist()


def write_shards(folder, data, n_shards=3, **columns):
    """Cut a data set into shards of the native layout."""
    folder.mkdir()
    table = pq.read_table(write_native(folder / "whole", data, **columns))
    (folder / "whole").unlink()
    return cut_into_shards(folder, table, n_shards)


def cut_into_shards(folder, table, n_shards=3):
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(np.array_split(np.arange(len(table)), n_shards)):
        pq.write_table(table.take(rows), folder / f"part-{number:03}.parquet")
    return folder


def instance_table(data, **columns):
    """A row per instance, with a 0/1 column per label. `columns` have a value per instance."""
    bag_of = np.repeat(np.arange(len(data)), [len(bag) for bag in data.X])
    features = dict(zip(data.feature_names, np.concatenate(data.X).T, strict=True))
    marks = dict(zip(data.label_names, data.Y[bag_of].astype(int).T, strict=True))
    return pa.table({"bag": [f"b{number}" for number in bag_of], **columns, **features, **marks})
