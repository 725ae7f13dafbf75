"""The files that each task writes, and the check that a finished run's are whole."""

import hashlib
from collections.abc import Iterable

from raymiml.core.errors import InputError
from raymiml.storage import model_file
from raymiml.storage.documents import parse_json, parse_yaml, read_text
from raymiml.storage.location import Location
from raymiml.storage.parquet import parquet_table

_COMMON = ("split.parquet", "metrics.json", "labels.json", "report.html")
RESULTS = {
    "train": (*_COMMON, model_file.FILE_NAME),
    "tune": (*_COMMON, model_file.FILE_NAME, "trials.parquet", "best.yaml"),
    "compare": (*_COMMON, "comparison.csv", "scores.parquet", "draws.parquet"),
    "audit": (*_COMMON, "suspects.csv", "noise.json"),
}
# Only a run on votes writes it.
ANNOTATORS = "annotators.csv"
# Runs of the first release lack these, and a user's own file may have such a name there.
PREDICTIONS, CONFUSION = "predictions.parquet", "confusion.json"
LATER_RESULTS = (PREDICTIONS, CONFUSION)


def file_names(task: object) -> set[str]:
    """Name the files that a run of `task` writes."""
    return {"run.json", "job.yaml", "history.jsonl", ANNOTATORS, *RESULTS[str(task)]}


def checksums(folder: Location, names: Iterable[str]) -> dict[str, str]:
    """Compute the SHA-256 of each of these files that is in the folder."""
    files = filter(Location.is_file, (folder / name for name in names))
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def is_well_formed(file: Location) -> bool:
    """Tell whether a result can be read to its end. It stands in where a run has no checksums."""
    try:
        match file.name.rpartition(".")[2]:
            case "safetensors":
                return bool(model_file.read_model(file))
            case "parquet":
                return bool(parquet_table(file))
            case "json":
                content = parse_json(read_text(file), file)
                return isinstance(content, dict) and all(type(v) is dict for v in content.values())
            case "yaml":
                job = parse_yaml(text := read_text(file), file)
                return isinstance(job, dict) and "resources" in job and text.endswith("\n")
            case "html":
                return read_text(file).rstrip().endswith("</html>")
            case _:
                return read_text(file).endswith("\n")
    except InputError:
        return False
