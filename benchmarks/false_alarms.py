"""`IMIMLC()` on NIPS4B: its false alarms on sounds without birds, and its events' F1."""

import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow.csv
import soundfile
from scipy.signal import resample_poly

from benchmarks import output, protocol
from benchmarks.foreign_sounds import KINDS, RATE, foreign_sound
from raymiml import IMIMLC, LabeledData, read_dataset
from raymiml.cli import main as raymiml_command
from raymiml.core.errors import DataWarning
from raymiml.evaluation import metrics

_CLIP_SECONDS, _CLIPS_PER_KIND, _N_COMMONEST = 5, 12, 15
_SECONDS_PER_SCENE, _MAX_CLIPS_PER_FILE = 30, 6


def write_generated(folder: Path, seed: int) -> tuple[list[Path], list[Path]]:
    """Write clips of each foreign kind, and an hour in which the sound changes every so often."""
    rng, clips, hour = np.random.default_rng([1, seed]), [], folder / "hour.flac"
    for number, kind in enumerate(KINDS * _CLIPS_PER_KIND):
        clips.append(folder / f"clip{number}.wav")
        soundfile.write(clips[-1], foreign_sound(kind, _CLIP_SECONDS, rng), RATE)
    with soundfile.SoundFile(hour, "w", RATE, 1) as sound:
        for number in range(3600 // _SECONDS_PER_SCENE):
            sound.write(foreign_sound(KINDS[number % len(KINDS)], _SECONDS_PER_SCENE, rng))
    return clips, [hour]


def write_recorded(source: Path, folder: Path) -> tuple[list[Path], list[Path]]:
    """Cut some clips from each recording in a folder, and list the whole ones beside them."""
    clips, size = list[Path](), _CLIP_SECONDS * RATE
    for file in (files := sorted(source.iterdir())):
        samples, rate = soundfile.read(file, always_2d=True)
        samples = resample_poly(samples.mean(axis=1), RATE, rate)
        for start in range(0, len(samples) - size, size)[:_MAX_CLIPS_PER_FILE]:
            clips.append(folder / f"recorded{len(clips)}.wav")
            soundfile.write(clips[-1], samples[start : start + size], RATE, "FLOAT")
    return clips, files


def find_events(model: IMIMLC, files: list[Any]) -> list[dict[str, Any]]:
    """Run `raymiml predict --events`. Each event's id is its file's path."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(saved := f"{folder}/model.safetensors")
        (listed := Path(folder, "files.csv")).write_text("\n".join(["file", *map(str, files)]))
        outputs = ["-o", f"{folder}/found.csv", "--events", events := f"{folder}/events.csv"]
        raymiml_command(["predict", saved, str(listed), *outputs], standalone_mode=False)
        return list(pyarrow.csv.read_csv(events).to_pylist())


def event_f1(found: list[dict[str, Any]], true: list[dict[str, Any]]) -> float:
    """An event of either list counts if it overlaps one of the other's with the same label."""

    def share_met(events: list[dict[str, Any]], others: list[dict[str, Any]]) -> float:
        spans = defaultdict(list)
        for other in others:
            spans[other["id"], other["label"]].append((other["start"], other["end"]))
        is_met = [
            any(
                a < event["end"] and event["start"] < b
                for a, b in spans[event["id"], event["label"]]
            )
            for event in events
        ]
        return float(np.mean(is_met))

    precision, recall = share_met(found, true), share_met(true, found)
    return 2 * precision * recall / (precision + recall)


def few_labels(data: LabeledData, seed: int) -> LabeledData:
    """Draw two to four of the commonest labels, and keep the clips that have one of them."""
    commonest = np.argsort(-data.Y.sum(axis=0), kind="stable")[:_N_COMMONEST]
    labels = np.random.default_rng(seed).choice(commonest, 2 + seed % 3, replace=False)
    own = data[data.Y[:, labels].any(axis=1)]
    return LabeledData(own.X, own.Y[:, labels])


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="NIPS4B's folder.")
@click.option("--labels", type=click.Choice(["all", "few"]), default="all")
@click.option("--recorded", type=Path, help="A folder of real recordings without birds.")
@click.option("--splits", default=5, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
def main(data: Path, labels: str, recorded: Path | None, splits: int, first_seed: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    nips4b, results = read_dataset(data / "labels.csv"), defaultdict[str, list[Any]](list)
    path_of = dict(zip(nips4b.ids, nips4b.X, strict=True))
    timed = [
        e | {"id": path_of[e["file"]]}
        for e in pyarrow.csv.read_csv(data / "events.csv").to_pylist()
    ]
    with tempfile.TemporaryDirectory() as folder:
        foreign = {"generated": write_generated(Path(folder), first_seed)}
        foreign |= {"recorded": write_recorded(recorded, Path(folder))} if recorded else {}
        for seed in range(first_seed, first_seed + splits):
            own = nips4b if labels == "all" else few_labels(nips4b, seed)
            train, test = protocol.fit_and_test(own, seed, 0.8)
            predicted = (model := IMIMLC(random_state=seed).fit(train)).predict(test)
            results["mAP"].append(metrics.mean_average_precision(test.Y, model.predict_proba(test)))
            results["Micro F1"].append(metrics.f1(test.Y, predicted))
            for name, (clips, whole) in foreign.items():
                results[f"Clips with a label: {name}"].append(model.predict(clips).any(1).mean())
                if labels == "all":
                    hours = sum(soundfile.info(file).duration for file in whole) / 3600
                    results[f"Events an hour: {name}"].append(
                        len(find_events(model, whole)) / hours
                    )
            if labels == "all":
                is_empty, has_times = ~test.Y.any(axis=1), {event["id"] for event in timed}
                results["Clips with a label: NIPS4B's empty"].append(
                    predicted[is_empty].any(1).mean()
                )
                files = [
                    f for f, empty in zip(test.X, is_empty, strict=True) if empty or f in has_times
                ]
                true = [e for e in timed if e["id"] in files and e["label"] in test.label_names]
                results["Event F1"].append(event_f1(find_events(model, files), true))
    output.print_machine("torch", "timm")
    output.print_header(["Measure", "Mean"])
    for name, values in results.items():
        output.print_row([name, output.mean_and_deviation(values)])


if __name__ == "__main__":
    main()
