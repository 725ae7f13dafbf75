"""`IMIMLC()` beside the first release's: test scores and CPU time on one thread.

Each fit runs in a process of its own, two at a time, and the two versions' take turns.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks import output, protocol
from benchmarks.release import RELEASE, ROOT, unpack_release

REAL = (*protocol.SETS, "protein_ecoli")
# The slow sets get one split, and the binary ones ten folds.
N_SPLITS = {"protein_ecoli": 1, "generated": 1, "musk1": 1, "elephant": 1, "fox": 1}


def measure(data: Path, n_splits: int, job: tuple[str, Path]) -> np.ndarray:
    """Give a set's mean macro AUC, micro F1, accuracy and seconds with the raymiml in a folder."""
    (name, code), script = job, Path(__file__).with_name("imimlc_release_client.py")
    command = [
        sys.executable,
        "-P",
        str(script),
        str(data),
        name,
        str(N_SPLITS.get(name, n_splits)),
    ]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    environment = os.environ | threads | {"PYTHONPATH": os.pathsep.join(map(str, (code, ROOT)))}
    found = json.loads(subprocess.check_output(command, env=environment))
    assert Path(found["code"]).is_relative_to(code)
    return np.asarray(np.mean(found["rows"], axis=0))


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with bags/ and binary_bags/.")
@click.option("--set", "names", multiple=True, default=list(dict.fromkeys([*N_SPLITS, *REAL])))
@click.option("--splits", default=4, show_default=True)
def main(data: Path, names: tuple[str, ...], splits: int) -> None:
    output.print_machine("scikit-learn")
    with tempfile.TemporaryDirectory() as old, ThreadPoolExecutor(2) as pool:
        unpack_release(Path(old))
        jobs = [(name, code) for name in names for code in (Path(old), ROOT)]
        results = np.array(list(pool.map(partial(measure, data, splits), jobs)))
    rows = dict(zip(names, results.reshape(len(names), 2, -1), strict=True))
    if rows.keys() >= set(REAL):
        rows["Mean of the six"] = np.mean([rows[name] for name in REAL], axis=0)
    titles = ("Macro AUC", "Micro F1", "Accuracy", "Seconds")
    output.print_header(["Set", *(f"{title}, {RELEASE} and now" for title in titles), "Speed-up"])
    for name, (before, now) in rows.items():
        cells = (f"{a:.{n}f}, {b:.{n}f}" for a, b, n in zip(before, now, (4, 4, 3, 1), strict=True))
        output.print_row([name, *cells, f"{before[-1] / now[-1]:.1f}"])


if __name__ == "__main__":
    main()
