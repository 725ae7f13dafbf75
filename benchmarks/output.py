"""Benchmark results as Markdown, ready for the docs."""

import os
import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version

import numpy as np


def print_machine(*packages: str) -> None:
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    print(f"{cores}, Python {platform.python_version()}, {versions}\n")


def print_header(titles: Sequence[str]) -> None:
    print_row(titles)
    print("|" + "---|" * len(titles))


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def mean_and_deviation(values: Sequence[float | None], digits: int = 3) -> str:
    defined = [value for value in values if value is not None and not np.isnan(value)]
    if len(defined) < 2:
        return f"{defined[0]:.{digits}f}" if defined else "undefined"
    return f"{np.mean(defined):.{digits}f} ± {np.std(defined, ddof=1):.{digits}f}"
