"""`raymiml demo`: real runs on data made from the bundled digits."""

from itertools import count

from raymiml.cluster.connection import connect
from raymiml.config.job import load_job
from raymiml.core.executor import SerialExecutor
from raymiml.data.readers.digits import write_digit_pictures
from raymiml.runs.outputs.directory import RunDirectory
from raymiml.runs.run import Run, RunMetrics
from raymiml.runs.train import train, train_run
from raymiml.storage.location import Location

BAGS = "demo:bags"

# The bags come in ten groups, and an interval needs four in the test part.
_BAGS_JOB = {"task": "train", "data": {"train": BAGS}, "split": {"test": 0.4}}
_PICTURES_JOB = {
    "noise": {"kind": "weak", "rate": 0.5},
    "model": {
        "backbone": "test_efficientnet",
        "pretrained": False,
        "image_size": 64,
        # A turned or half-covered digit is another digit.
        "augment": False,
        "n_epochs": 8,
        "blend": False,
        "batch_size": 32,
        "learning_rate": 0.01,
    },
}


def unused_folder() -> str:
    """Find a name in the working directory that no earlier demo has used."""
    names = ("raymiml-demo" + (f"-{number}" if number > 1 else "") for number in count(1))
    return next(n for n in names if not (Location.of(n).is_dir() or Location.of(n).is_file()))


def run_demo(output: str, ray: str) -> tuple[RunMetrics, RunMetrics]:
    """Train IMIMLC into `output`, and Co-ASL into a folder inside it, beside its pictures."""
    directory = RunDirectory(output)
    with directory.claim(resume=False), connect(ray, start_local=False) as on_ray:
        where = "auto" if on_ray else "off"
        bags_job = load_job(_BAGS_JOB | {"ray": where})
        train_run(Run.read(bags_job, directory, SerialExecutor()))
        bags = RunMetrics.read(directory.location)
        listed = write_digit_pictures(directory / "pictures")
        job = _PICTURES_JOB | {"ray": where, "data": {"train": listed.absolute}}
        return bags, train(load_job(job), (directory / "coasl").absolute)
