"""What the tests of runs share."""

from raymiml.config.job import Job
from raymiml.core.executor import SerialExecutor
from raymiml.runs.inputs.data_splits import DataSplits, read_files, split_files


def load_splits(job: Job) -> DataSplits:
    """Read and split a job's files in this process."""
    return split_files(job, read_files(job), SerialExecutor())
