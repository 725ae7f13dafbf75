"""`run`: do what a job says."""

from collections.abc import Mapping
from typing import Any

from raymiml.config.job import load_job
from raymiml.evaluation import metrics
from raymiml.runs.audit import audit
from raymiml.runs.comparison.compare import compare
from raymiml.runs.train import train
from raymiml.runs.tuning.tune import tune
from raymiml.storage.location import PathLike


def run(
    job: PathLike | Mapping[str, Any], output: PathLike, resume: bool = False
) -> dict[str, metrics.Scores]:
    """Run a job file or mapping into the run directory `output`, and return its metrics.json.

    The job's `task` says what to do. Without one, a `search` section makes it a sweep, and a
    `compare` section a comparison.
    """
    loaded = load_job(job)
    tasks = {"train": train, "tune": tune, "compare": compare, "audit": audit}
    task = tasks[
        loaded.task or ("tune" if loaded.search else "compare" if loaded.compare else "train")
    ]
    return task(loaded, output, resume).scores
