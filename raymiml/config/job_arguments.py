"""Write a job as the arguments of a command."""

import json
import re
from dataclasses import asdict
from typing import Any

from raymiml.config.job import Job
from raymiml.config.job_paths import with_absolute_paths
from raymiml.estimators.registry import METHODS
from raymiml.estimators.settings import default_settings

_DATA_FLAGS = ("validation", "test", "id", "group", "root", "annotator")
_FLAGS = {
    **{f"data.{key}": f"--{key}" for key in _DATA_FLAGS},
    "model.method": "--method",
    "ray": "--ray",
}
_PLAIN = re.compile(r"(?!null$)[\w./][\w./:-]*")


def as_arguments(job: Job, method: str) -> list[str]:
    """List the data and the flags for what `job` does not leave at its default.

    method: the one that the job runs, whose defaults its `model` section is compared with.
    """
    given = _flatten(with_absolute_paths(asdict(job)))
    defaults = _flatten(asdict(Job(model=default_settings(METHODS[method].estimator))))
    arguments = [given.pop("data.train")]
    for key, value in given.items():
        if value == defaults.get(key) or key == "data.trusted":
            continue
        if key in _FLAGS:
            arguments += [_FLAGS[key], value]
        else:
            is_plain = isinstance(value, str) and _PLAIN.fullmatch(value)
            arguments += ["--set", f"{key}={value if is_plain else json.dumps(value)}"]
    paths = given["data.trusted"] or []
    for path in [paths] if isinstance(paths, str) else paths:
        arguments += ["--trusted", path]
    return arguments


def _flatten(content: dict[str, Any]) -> dict[str, Any]:
    sections = ("data", "split", "noise", "model", "resources")
    flat = {f"{name}.{key}": value for name in sections for key, value in content[name].items()}
    return flat | {key: content[key] for key in ("seed", "ray", "report_details")}
