"""`raymiml demo`: real runs on data made from the bundled digits."""

from itertools import count

from raymiml.runs.job import load_job
from raymiml.runs.train import Outcome, train
from raymiml.storage.location import Location

BAGS = "demo:bags"


def free_folder() -> str:
    """A name in the working directory that no earlier demo has used."""
    names = ("raymiml-demo" + (f"-{number}" if number > 1 else "") for number in count(1))
    return next(n for n in names if not (Location.of(n).is_dir() or Location.of(n).is_file()))


def bags_demo(output: str, ray: str) -> Outcome:
    return train(load_job({"ray": ray, "data": {"train": BAGS}}), output)
