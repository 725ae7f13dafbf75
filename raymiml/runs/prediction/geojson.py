"""Write patches and their probabilities as GeoJSON, which QuPath lays over a slide."""

import json
from itertools import groupby
from operator import itemgetter
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData
from raymiml.runs.prediction.places import instance_boxes
from raymiml.storage.location import Location
from raymiml.storage.outputs import Output


def is_geojson_name(target: Location) -> bool:
    return target.name.lower().endswith(".geojson")


def tiles_table(
    bags: LabeledData, scores: list[np.ndarray], names: list[str], thresholds: np.ndarray
) -> pa.Table:
    """Tabulate each instance's box, its probabilities, and its likeliest label if it has any."""
    if (boxes := instance_boxes(bags)) is None:
        raise InputError(
            f'{bags.origin.source}: GeoJSON needs a number in "x" and in "y" for each instance, '
            "or the coordinates in each file. Without those, name a .csv or .parquet file."
        )
    # A picture's last instance is no cell.
    edges = np.concatenate([own[: len(p)] for own, p in zip(boxes, scores, strict=True)])
    probabilities = np.concatenate(scores)
    reached = probabilities * (probabilities >= thresholds)
    columns = {
        "id": pa.array(bags.ids).take(np.repeat(range(len(bags)), list(map(len, scores)))),
        "box": pa.FixedSizeListArray.from_arrays(edges.ravel(), 4),
        "label": pa.array(np.array(names)[reached.argmax(axis=1)], mask=~reached.any(axis=1)),
    }
    measured = dict(zip((f"p_{name}" for name in names), probabilities.round(4).T, strict=True))
    return pa.table(columns | measured)


def file_for(target: Location, name: str) -> Location:
    """Name the file of one of several slides. QuPath would draw all of one file on one slide."""
    stem, _, ending = target.name.rpartition(".")
    return target.parent / f"{stem}.{quote(name, safe=' ')}.{ending}"


def write_tiles(target: Location, tiles: pa.Table, is_only_sample: bool) -> None:
    """Write a file for each sample of a `tiles_table`."""
    rows = (row for batch in tiles.to_batches(4096) for row in batch.to_pylist())
    for name, own in groupby(rows, itemgetter("id")):
        content = {"type": "FeatureCollection", "features": list(map(_feature, own))}
        file = target if is_only_sample else file_for(target, name)
        Output.checked(file, "predict").write(json.dumps(content))


def _feature(tile: dict[str, Any]) -> dict[str, Any]:
    left, top, right, bottom = tile["box"]
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    measurements = {key: value for key, value in tile.items() if key.startswith("p_")}
    properties = {"objectType": "tile", "measurements": measurements}
    properties |= {"classification": {"name": tile["label"]}} if tile["label"] else {}
    geometry = {"type": "Polygon", "coordinates": [ring]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}
