"""The process that `object_storage` times, apart from that of the mock.

It takes a YOLO config and its pictures as arguments, and answers each task on stdin with seconds.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from raymiml import read_dataset
from raymiml.data.kinds.pictures import Pictures
from raymiml.encoders.picture_encoder import load_pictures

SIZE, BATCH_SIZE = 224, 32


def for_training(paths: list[str]) -> Any:
    return load_pictures(paths, {"image_size": SIZE}, range(len(paths))).pixels


def for_prediction(paths: list[str]) -> Any:
    return load_pictures(paths, {"image_size": SIZE}, n_threads=torch.get_num_threads()).pixels


def main() -> None:
    config, *paths = sys.argv[1:]
    batches = [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]
    tasks: dict[str, Callable[[], Any]] = {
        "training": lambda: list(map(for_training, batches)),
        "prediction": lambda: list(map(for_prediction, batches)),
        "check": lambda: Pictures().check_loading(paths),
        "labels": lambda: read_dataset(config),
    }
    # The first load makes the client.
    for_training(paths[:1])
    print("ready", flush=True)
    for line in sys.stdin:
        started = time.perf_counter()
        tasks[line.strip()]()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
