"""The default encoder on COCO's pictures: scores, where the labels are, speed and memory."""

import json
import resource
import tempfile
import time
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest import mock

import click
import numpy as np
import torch

from benchmarks import output
from benchmarks.scale import in_new_process
from raymiml import LabeledData, load_model, read_dataset, run
from raymiml.core.errors import DataWarning
from raymiml.encoders import torch_network
from raymiml.encoders.devices import has_bfloat16
from raymiml.encoders.names import FROZEN_BACKBONE
from raymiml.encoders.picture_encoder import PictureEncoder, load_pictures
from raymiml.estimators.base import Estimator, as_estimator, fitted_model
from raymiml.evaluation.metrics import mean_average_precision

_N_TIMED, _N_ROUNDS = 64, 3


def share_in_boxes(model: Estimator, folder: Path) -> tuple[float, float, int]:
    """How often a true label's best cell, or the picture's centre, has its middle in a true box."""
    content = json.loads((folder / "annotations/instances_val2017.json").read_text())
    names, boxes = {own["id"]: own["name"] for own in content["categories"]}, defaultdict(list)
    for own in content["annotations"]:
        boxes[own["image_id"], names[own["category_id"]]].append(own["bbox"])
    pictures = {own["id"]: own for own in content["images"]}
    files = [folder / "val2017" / own["file_name"] for own in pictures.values()]
    scores, hits = dict(zip(pictures, model.explain(files), strict=True)), []
    for (number, label), true in boxes.items():
        own = scores[number][:, model.label_names_.index(label)]
        side, size = np.sqrt(len(own)), [pictures[number][key] for key in ("width", "height")]
        places = (np.array(divmod(own.argmax(), side)[::-1]) + 0.5) / side, np.array([0.5, 0.5])
        hits.append(
            [
                any(x <= a <= x + w and y <= b <= y + h for x, y, w, h in true)
                for a, b in (place * size for place in places)
            ]
        )
    best, centre = np.mean(hits, axis=0)
    return best, centre, len(hits)


def train(data: Path, folder: str, **job: object) -> tuple[Estimator, float]:
    files = {name: data / f"pictures/coco/{name}.csv" for name in ("train", "test")}
    run({"data": files, "ray": "off", **job}, folder)
    return load_model(folder), json.loads(Path(folder, "metrics.json").read_text())["test"]["map"]


def measure_scores(data: Path, method: str, seeds: range) -> None:
    output.print_header(["Weak noise", "Test mAP", "Best cell in a box", "The centre", "Labels"])
    for rate in (0, 0.5) if method == "coasl" else (0,):
        rows = []
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                noise = {"kind": "weak", "rate": rate}
                model, score = train(data, folder, seed=seed, noise=noise, model={"method": method})
            *shares, n_labels = share_in_boxes(model, data / "formats/coco")
            rows.append(100 * np.array([score, *shares]))
        cells = (output.mean_and_deviation(column, 1) for column in zip(*rows, strict=True))
        output.print_row([rate, *cells, n_labels])


def measure_speed(files: list[str]) -> None:
    """Time the encoder, from the files, beside transformers' network on pixels that are ready."""
    from transformers import AutoModel

    encoder = PictureEncoder.open({"encoder": "auto", "image_size": "auto", "pretrained": True}, 0)
    mixed = replace(encoder, config=encoder.config | {"precision": "bfloat16"})
    network = AutoModel.from_pretrained(FROZEN_BACKBONE).eval()
    pixels = load_pictures(files, encoder.config).pixels.float().contiguous()
    ways = {
        "A plain loop in float32, without decoding": torch.no_grad()(
            lambda: [network(batch) for batch in pixels.split(32)]
        ),
        "raymiml in float32": lambda: encoder.encode(files),
    }
    if has_bfloat16(mixed.device):
        ways["raymiml in bfloat16"] = lambda: mixed.encode(files)
    seconds = defaultdict(list)
    for name, way in [*ways.items()] * _N_ROUNDS:
        started = time.perf_counter()
        way()
        seconds[name].append(time.perf_counter() - started)
    output.print_header(["Way", "Pictures a second"])
    for name, own in seconds.items():
        output.print_row([name, f"{len(files) / min(own):.1f}"])


def measure_precision(model: Estimator, test: LabeledData) -> None:
    """Predict with one model in both types. A CPU without bfloat16 emulates it, slowly."""
    fitted, found = fitted_model(model), []
    assert fitted.encoder
    for precision in ("float32", "bfloat16"):
        config = {k: v for k, v in fitted.encoder.config.items() if k != "precision"}
        config |= {"precision": precision} if precision == "bfloat16" else {}
        own = replace(fitted, encoder=replace(fitted.encoder, config=config))
        with mock.patch.object(torch_network, "has_bfloat16", return_value=True):
            found.append(as_estimator(own, type(model)).predict_proba(test))
    maps = (f"{100 * (mean_average_precision(test.Y, own) or 0):.2f}" for own in found)
    gaps = abs(found[0] - found[1])
    output.print_header(["Pictures", "mAP in float32", "In bfloat16", "Mean gap", "Largest gap"])
    output.print_row([len(test), *maps, f"{gaps.mean():.4f}", f"{gaps.max():.3f}"])


def peak_of_train(data: Path, share: float) -> int:
    files = {"train": data / "pictures/coco/train.csv", "subsample": share}
    with tempfile.TemporaryDirectory() as folder:
        run({"data": files}, folder)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with pictures/ and formats/.")
@click.option(
    "--part",
    type=click.Choice(["coasl", "imimlc", "speed", "precision", "memory"]),
    default="coasl",
)
@click.option("--seeds", default=1, show_default=True)
@click.option("--model", type=Path, help="For the precision: a run on COCO's training pictures.")
@click.option("--pictures", default=963, show_default=True, help="For the precision.")
def main(data: Path, part: str, seeds: int, model: Path, pictures: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    output.print_machine("torch", "transformers")
    test = read_dataset(data / "pictures/coco/test.csv")
    if part == "speed":
        measure_speed(test.X[:_N_TIMED])
    elif part == "precision":
        measure_precision(load_model(model), test[:pictures])
    elif part == "memory":
        output.print_header(["Share of the pictures", "Peak memory"])
        for share in (0.1, 1):
            output.print_row([share, f"{in_new_process(peak_of_train, data, share) / 1e9:.2f} GB"])
    else:
        measure_scores(data, part, range(seeds))


if __name__ == "__main__":
    main()
