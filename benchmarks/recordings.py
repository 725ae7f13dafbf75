"""`IMIMLC()` on recordings: NIPS4B's scores and events, generated sounds, and an hour's cost."""

import os
import resource
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow.csv
import soundfile
import torch

from benchmarks import output, protocol
from benchmarks.scale import in_new_process
from raymiml import IMIMLC, LabeledData, read_dataset
from raymiml.cli import main as raymiml_command
from raymiml.core.errors import DataWarning
from raymiml.estimators.base import fitted_model
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import encode
from raymiml.estimators.fitted import FittedModel
from raymiml.evaluation import metrics
from raymiml.runs.prediction.events import events_table
from raymiml.runs.prediction.places import instance_spans

# For a recording and a label, the starts and ends of its true events.
Events = dict[tuple[str, str], list[tuple[float, float]]]
RATE = 22_050


def top_window_share(model: FittedModel, bags: LabeledData, true: Events) -> float:
    """Over the labels that have true events, how often the best window overlaps one of them."""
    scores, spans = model.score_instances(bags).probabilities, instance_spans(bags)
    hits = [
        any(a < end and start < b for a, b in events)
        for name, own, own_spans in zip(bags.ids, scores, spans, strict=True)
        for label, (start, end) in zip(bags.label_names, own_spans[own.argmax(axis=0)], strict=True)
        if (events := true.get((name, label)))
    ]
    return float(np.mean(hits))


def joined_f1(model: FittedModel, test: LabeledData) -> float:
    """Join the recordings into one, and count a label in each clip that its events overlap."""
    sounds = [soundfile.read(path) for path in test.X]
    edges = np.cumsum([0, *(len(samples) / rate for samples, rate in sounds)])
    with tempfile.TemporaryDirectory() as folder:
        soundfile.write(
            path := f"{folder}/all.wav",
            np.concatenate([s for s, _ in sounds]),
            sounds[0][1],
            "FLOAT",
        )
        bags = model.encode(LabeledData([path]))
    found = np.zeros(test.Y.shape, dtype=bool)
    for event in events_table(model, bags, model.score_instances(bags).probabilities).to_pylist():
        overlaps = (event["start"] < edges[1:]) & (edges[:-1] < event["end"])
        found[overlaps, test.label_names.index(event["label"])] = True
    return float(metrics.f1(test.Y, found))


def score_splits(
    data: LabeledData, true: Events, seeds: range, joins: bool, **settings: Any
) -> list[str]:
    rows = []
    for seed in seeds:
        train, test = protocol.fit_and_test(data, seed, 0.8)
        model = fitted_model(IMIMLC(random_state=seed, **settings).fit(train))
        assert model.encoder
        bags = encode(model.encoder, test, FitContext())
        scores = model.predict(bags).metrics(test.Y)
        row = [scores[key] for key in ("auc_macro", "map", "f1_micro")]
        rows.append(
            [*row, joined_f1(model, test) if joins else None, top_window_share(model, bags, true)]
        )
    return [output.mean_and_deviation(column) for column in zip(*rows, strict=True)]


def low_call(seconds: np.ndarray, number: int, rng: np.random.Generator) -> np.ndarray:
    """A steady hum, a rising moan, or a throbbing rumble, between 40 and 250 Hz."""
    pitch = (60, 110, 170)[number] * rng.uniform(0.85, 1.15)
    phase = 2 * np.pi * pitch * (seconds + (number == 1) * seconds**2 / 2)
    return np.asarray(np.sin(phase) * (1 + (number == 2) * np.sin(2 * np.pi * 12 * seconds)))


def broadband_call(seconds: np.ndarray, number: int, rng: np.random.Generator) -> np.ndarray:
    """A bang that dies away, a train of clicks, or a hiss that swells."""
    envelopes = np.exp(-12 * seconds), seconds * rng.uniform(15, 25) % 1 < 0.04, seconds
    return np.asarray(rng.normal(size=len(seconds)) * envelopes[number])


def generate(folder: Path, sound: str, n_recordings: int = 150) -> tuple[LabeledData, Events]:
    """Write clips of 4 s with noise of a random slope, each of three sounds 6 to 12 dB below it."""
    rng, true = np.random.default_rng(0), defaultdict(list)
    call, names = {"low": low_call, "broadband": broadband_call}[sound], ["a", "b", "c"]
    Y, paths = rng.random((n_recordings, 3)) < 0.35, []
    for row, marks in enumerate(Y):
        spectrum = np.fft.rfft(rng.normal(size=4 * RATE))
        samples = np.fft.irfft(spectrum / (400 + np.arange(len(spectrum))) ** rng.uniform(0.3, 0.7))
        samples /= samples.std()
        for number in np.flatnonzero(marks):
            own, start = call(np.arange(RATE // 2) / RATE, int(number), rng), rng.uniform(0, 3.5)
            samples[int(start * RATE) :][: len(own)] += (
                own / own.std() * 10 ** -rng.uniform(0.3, 0.6)
            )
            true[str(row + 1), names[number]].append((start, start + 0.5))
        paths.append(folder / f"{sound}{row}.wav")
        soundfile.write(paths[-1], samples * 10 ** -rng.uniform(1, 2.5), RATE)
    return LabeledData(paths, Y, names), true


def predict_alone(model: Path, recording: Path) -> tuple[float, int]:
    """Run `raymiml predict --events` on one thread, and give its CPU seconds and its peak bytes."""
    torch.set_num_threads(1)
    os.environ["XDG_CACHE_HOME"] = str(recording.with_suffix(".cache"))
    outputs = [
        "-o",
        str(recording.with_suffix(".csv")),
        "--events",
        str(recording.with_suffix(".txt")),
    ]
    started = time.process_time()
    raymiml_command(["predict", str(model), str(recording), *outputs], standalone_mode=False)
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_an_hour(data: LabeledData, folder: Path) -> None:
    in_new_process(fit_and_save, data, model := folder / "model.safetensors")
    output.print_header(["Minutes", "Times real time", "Peak memory"])
    for minutes in (6, 60):
        with soundfile.SoundFile(path := folder / f"{minutes}.flac", "w", 44_100, 1) as sound:
            for number in range(10**6):
                samples = soundfile.read(data.X[number % len(data)])[0]
                sound.write(samples[: minutes * 60 * 44_100 - sound.frames])
                if sound.frames == minutes * 60 * 44_100:
                    break
        seconds, peak = in_new_process(predict_alone, model, path)
        output.print_row([minutes, f"{60 * minutes / seconds:.0f}", f"{peak / 1e9:.2f} GB"])


def fit_and_save(data: LabeledData, file: Path) -> None:
    IMIMLC(random_state=0).fit(data).save(file)


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="NIPS4B's folder.")
@click.option("--part", type=click.Choice(["nips4b", "generated", "hour"]), default="nips4b")
@click.option("--splits", default=5, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
@click.option("--encoder", default="auto", show_default=True)
@click.option("--hop", default="auto", show_default=True)
@click.option("--joins/--no-joins", default=True, help="Also score the clips joined into one file.")
def main(
    data: Path, part: str, splits: int, first_seed: int, encoder: str, hop: str, joins: bool
) -> None:
    warnings.simplefilter("ignore", DataWarning)
    output.print_machine("torch", "timm")
    seeds, nips4b = range(first_seed, first_seed + splits), read_dataset(data / "labels.csv")
    with tempfile.TemporaryDirectory() as folder:
        if part == "hour":
            return measure_an_hour(nips4b, Path(folder))
        output.print_header(["Set", "Macro AUC", "mAP", "Micro F1", "Joined", "Top window"])
        for sound in ("low", "broadband") if part == "generated" else ():
            output.print_row(
                [sound, *score_splits(*generate(Path(folder), sound), seeds, False, hop=hop)]
            )
        if part == "nips4b":
            true: Events = defaultdict(list)
            for event in pyarrow.csv.read_csv(data / "events.csv").to_pylist():
                true[event["file"], event["label"]].append((event["start"], event["end"]))
            row = score_splits(nips4b, true, seeds, joins, encoder=encoder, hop=hop)
            output.print_row(["NIPS4B", *row])


if __name__ == "__main__":
    main()
