"""Load pictures and label files from the S3 mock, and count the time and the requests."""

import argparse
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.output import print_header, print_machine, print_row
from tests.s3_mock import StrictS3

TASKS = {
    "training": "Batches of 32 for training",
    "prediction": "Batches of 32 for prediction",
    "check": "The check before training",
    "labels": "YOLO label files",
}


def put_yolo_set(s3: StrictS3, n_pictures: int) -> None:
    """Store JPEGs of 256 px, each with a label file."""
    rng = np.random.default_rng(0)
    s3.put("data.yaml", f"train: {s3.uri('images')}\nnames: [owl, wren]\n")
    for number in range(n_pictures):
        picture = Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8))
        picture.resize((256, 256)).save(content := io.BytesIO(), "JPEG")
        s3.put(f"images/{number}.jpg", content.getvalue())
        s3.put(f"labels/{number}.txt", f"{number % 2} 0.5 0.5 0.1 0.1\n")


def measure(s3: StrictS3, n_pictures: int) -> dict[str, tuple[float, float]]:
    """Time each task in a process of its own. Gives the milliseconds and requests per file."""
    script = Path(__file__).with_name("object_storage_client.py")
    paths = [s3.uri(f"images/{number}.jpg") for number in range(n_pictures)]
    command = [sys.executable, "-P", str(script), s3.uri("data.yaml"), *paths]
    environment = os.environ | s3.environment
    found, pipe = {}, subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True) as client:
        assert client.stdout
        client.stdout.readline()
        for task in TASKS:
            s3.log.clear()
            print(task, file=client.stdin, flush=True)
            seconds = float(client.stdout.readline())
            found[task] = 1000 * seconds / n_pictures, len(s3.log) / n_pictures
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=128)
    parser.add_argument("--latency", type=float, default=0.02, help="seconds per request")
    options = parser.parse_args()
    print_machine("pyarrow", "boto3", "moto")
    with StrictS3(latency=options.latency).serving() as s3:
        put_yolo_set(s3, options.pictures)
        found = measure(s3, options.pictures)
    print_header(["Per file", "Requests", "ms"])
    for task, (ms, n_requests) in found.items():
        print_row([TASKS[task], f"{n_requests:.1f}", f"{ms:.1f}"])


if __name__ == "__main__":
    main()
