"""Both methods on generated shards, each fit in a driver of its own on a local Ray.

A fit's time includes checking the shards. Its score is on 5,000 other samples. What does not
spread is the time outside the stages that run as tasks. The driver's CPU time also has what it does
while they run.
"""

import hashlib
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import output, synthetic
from benchmarks.measure import measured
from raymiml import IMIMLC, CoASL, LabeledData, Resources, evaluate, read_dataset
from raymiml.cluster.connection import connect
from raymiml.core import progress

SAMPLES_PER_SHARD = 10_000
_IN_THE_DRIVER = ("Choosing the path", "Fisher vectors", "Landmarks", "Meta-classifier", "Epoch")


def generate(method: str, n_samples: int, seed: int) -> LabeledData:
    """Make bags, or for Co-ASL vectors that are those bags' sums."""
    data = synthetic.long_tailed(synthetic.WIDE, n_samples, seed)
    X = [bag.astype(np.float32) for bag in data.X]
    return LabeledData(X if method == "imimlc" else np.array([x.sum(axis=0) for x in X]), data.Y)


def write_shards(folder: Path, method: str, n_samples: int) -> None:
    """Write shards in the native layout, unless they are there. Shard 7 is the same in any set."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(n_samples // SAMPLES_PER_SHARD):
        if (file := folder / f"part-{number:05}.parquet").exists():
            continue
        data = generate(method, SAMPLES_PER_SHARD, seed=2 + number)
        values = pa.FixedSizeListArray.from_arrays(np.vstack(data.X).ravel(), data.n_features)
        samples = {"features": values}
        if data.kind == "bags":
            offsets = np.cumsum([0, *map(len, data.X)], dtype=np.int32)
            samples = {"instances": pa.ListArray.from_arrays(offsets, values)}
        labels = [[data.label_names[n] for n in np.flatnonzero(row)] for row in data.Y]
        ids = [f"{number}-{name}" for name in data.ids]
        metadata = {"label_names": json.dumps(data.label_names)}
        table = pa.table({"id": ids, **samples, "labels": labels}, metadata=metadata)
        pq.write_table(table, file, use_dictionary=["labels"])


def fit(method: str, folder: Path, n_workers: int) -> dict[str, Any]:
    """Read and fit in this process, which must be a new one for its peak memory to count."""
    resources = Resources(n_workers)
    model = IMIMLC() if method == "imimlc" else CoASL(n_epochs=1, batch_size=512, blend=False)
    model.set_params(random_state=0, resources=resources)
    with connect("local", start_local=True), measured() as cost:
        started = time.process_time()
        model.fit(read_dataset(folder, resources=resources))
        driver_seconds = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    test = generate(method, 5000, seed=1)
    model.set_params(resources=None)
    return {
        "seconds": cost.seconds,
        "serial": cost.seconds - sum(s for n, s in cost.stages.items() if n not in _IN_THE_DRIVER),
        "driver": driver_seconds,
        "peak": peak,
        "auc": evaluate(model, test)["auc_macro"],
        "model": digest_of(model),
        "stages": cost.stage_times,
    }


def fit_losing_a_node(folder: Path) -> str:
    """Fit IMIMLC on three simulated nodes, kill one during the main pass, and digest the model."""
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False}
    )
    doomed = [cluster.add_node(num_cpus=1) for _ in range(2)][1:]

    def disturb(stage: progress.Stage) -> None:
        if stage.name == "Kernel features" and stage.done == 3 and doomed:
            cluster.remove_node(doomed.pop(), allow_graceful=False)

    try:
        ray.init(address=cluster.address, log_to_driver=False)
        model = IMIMLC(random_state=0, resources=Resources(3))
        with progress.listening(disturb):
            model.fit(read_dataset(folder, resources=model.resources))
    finally:
        ray.shutdown()
        cluster.shutdown()
    assert not doomed
    return digest_of(model)


def digest_of(model: IMIMLC | CoASL) -> str:
    with tempfile.TemporaryDirectory() as folder:
        model.save(file := Path(folder) / "model")
        return hashlib.sha256(file.read_bytes()).hexdigest()[:8]


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@click.command(help=__doc__)
@click.option("--method", type=click.Choice(["imimlc", "coasl"]), default="imimlc")
@click.option("--samples", "sizes", multiple=True, type=int, default=[100_000, 1_000_000])
@click.option("--one-worker", is_flag=True, help="Also fit the last size on one worker.")
@click.option("--lose-node", is_flag=True, help="Also fit the first size on three nodes.")
@click.option("--keep", type=Path, help="A folder in which the shards stay for the next time.")
def main(
    method: str, sizes: tuple[int, ...], one_worker: bool, lose_node: bool, keep: Path | None
) -> None:
    output.print_machine("scikit-learn", "ray", "torch")
    titles = [
        "Samples",
        "Workers",
        "Time",
        "Does not spread",
        "Driver's CPU",
        "Driver's peak",
        "Macro AUC",
        "Model",
    ]
    output.print_header([*titles, "Seconds per stage"])
    seconds = {}
    with tempfile.TemporaryDirectory() as temporary:
        for n_samples, n_workers in [*((n, 2) for n in sizes), *[(sizes[-1], 1)] * one_worker]:
            folder = (keep or Path(temporary)) / f"{method}-{n_samples}"
            in_new_process(write_shards, folder, method, n_samples)
            found = in_new_process(fit, method, folder, n_workers)
            seconds[n_workers] = found["seconds"]
            shares = (
                f"{found[k]:.0f} s, {found[k] / found['seconds']:.1%}" for k in ("serial", "driver")
            )
            times = f"{found['seconds']:.0f} s", *shares
            rest = (
                f"{found['peak'] / 1e9:.2f} GB",
                f"{found['auc']:.3f}",
                found["model"],
                found["stages"],
            )
            output.print_row([f"{n_samples:,}", n_workers, *times, *rest])
        if lose_node:
            folder = (keep or Path(temporary)) / f"{method}-{sizes[0]}"
            model = in_new_process(fit_losing_a_node, folder)
            print(f"\n{sizes[0]:,} on three nodes, of which one is lost: model {model}.")
    if one_worker:
        print(f"\nTwo workers are {seconds[1] / seconds[2]:.2f} times as fast as one.")


if __name__ == "__main__":
    main()
