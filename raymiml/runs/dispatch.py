"""`run`: do the task that a job names."""

from collections.abc import Mapping
from typing import Any

from raymiml.config.job import load_job
from raymiml.config.job_paths import with_placeholders
from raymiml.data.readers.in_memory import holding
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
    job, in_memory = with_placeholders(job) if isinstance(job, Mapping) else (job, {})
    loaded = load_job(job)
    task = loaded.task or ("tune" if loaded.search else "compare" if loaded.compare else "train")
    with holding(in_memory):
        return _TASKS[task](loaded, output, resume).model
