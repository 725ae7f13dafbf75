"""The process that `object_storage` times. It runs with either version of raymiml.

It takes a YOLO config and its pictures as arguments, and answers each task on stdin with seconds.
"""

import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

import raymiml

SIZE, BATCH_SIZE = 224, 32


def loaders() -> tuple[Callable[[list[str]], Any], ...]:
    """Give the calls with which this version loads for training, for prediction, and to check."""
    if find_spec("raymiml.encoders"):
        load = import_module("raymiml.encoders.picture_transforms").load_pictures
        return (
            lambda paths: load(paths, SIZE, range(len(paths))),
            lambda paths: load(paths, SIZE, n_threads=torch.get_num_threads()),
            import_module("raymiml.data.kinds.pictures").Pictures().check_loading,
        )
    old = import_module("raymiml.coasl.pictures")
    return (
        lambda paths: old.as_batch([old.load(path, SIZE, n) for n, path in enumerate(paths)]),
        lambda paths: old.load_batch(paths, SIZE),
        import_module("raymiml.data.pictures").picture_faults,
    )


def main() -> None:
    config, *paths = sys.argv[1:]
    batches = [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]
    for_training, for_prediction, check = loaders()
    read_dataset = raymiml.read_dataset
    tasks: dict[str, Callable[[], Any]] = {
        "training": lambda: list(map(for_training, batches)),
        "prediction": lambda: list(map(for_prediction, batches)),
        "check": lambda: check(paths),
        "labels": lambda: read_dataset(config),
    }
    # The first load makes the client.
    for_training(paths[:1])
    print(raymiml.__file__, flush=True)
    for line in sys.stdin:
        started = time.perf_counter()
        tasks[line.strip()]()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
