"""`run`: do the task that a job names."""

import os
from collections.abc import Mapping
from typing import Any

from raymiml.config.job import load_job
from raymiml.data.groups import SPLIT_NAMES
from raymiml.data.readers.in_memory import MEMORY_PREFIX, holding
from raymiml.evaluation import metrics
from raymiml.runs.auditing.audit import audit
from raymiml.runs.comparison.compare import compare
from raymiml.runs.train import train
from raymiml.runs.tuning.tune import tune
from raymiml.storage.location import PathLike

_TASKS = {"train": train, "tune": tune, "compare": compare, "audit": audit}


def run(
    job: PathLike | Mapping[str, Any], output: PathLike, resume: bool = False
) -> dict[str, metrics.Scores]:
    """Run a job into a run directory, as the command line does.

    Parameters
    ----------
    job : path or mapping
        A YAML job file, or its content. Its `task` says what to do. Without one, a `search`
        section makes it a sweep, a `compare` section a comparison, and otherwise it trains.
        In a mapping, `data.train`, `.validation`, `.test` and `.trusted` may each be a
        `LabeledData`, or any table that `read_dataset` takes. The run does not store those.
    output : str or path
        A new folder or URI for the run.
    resume : bool, default=False
        Continue the run that is already in `output`. Data that was in memory is given again.

    Returns
    -------
    dict
        The content of the run's metrics.json: for each held-out split, each metric by its name.

    Examples
    --------
    >>> from raymiml import run
    >>> data = {"train": "demo:bags", "subsample": 0.2}
    >>> scores = run({"data": data, "model": {"recipe": "paper"}, "ray": "off"}, "first-run")
    >>> list(scores)
    ['validation', 'test']
    """
    in_memory: dict[str, Any] = {}

    def placeholder(name: str, value: Any) -> Any:
        if name == "trusted" and isinstance(value, list | tuple):
            return [placeholder(f"{name}-{n}", own) for n, own in enumerate(value, start=1)]
        if isinstance(value, str | os.PathLike | list | tuple | int | float | None):
            return value
        in_memory[MEMORY_PREFIX + name] = value
        return MEMORY_PREFIX + name

    if isinstance(job, Mapping) and isinstance(data := job.get("data"), Mapping):
        keys = data.keys() & {*SPLIT_NAMES, "trusted"}
        job = {**job, "data": {**data, **{key: placeholder(key, data[key]) for key in keys}}}
    loaded = load_job(job)
    task = loaded.task or ("tune" if loaded.search else "compare" if loaded.compare else "train")
    with holding(in_memory):
        return _TASKS[task](loaded, output, resume).model
