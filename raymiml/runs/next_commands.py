"""The commands that a run suggests to its user."""

from dataclasses import replace

from raymiml.config.job import SplitSection
from raymiml.config.job_arguments import as_arguments
from raymiml.runs.run import Run

_N_FOLDS = 5


def cross_validation_command(run: Run) -> list[str]:
    """Give the command that scores the run's settings on every sample of its training file."""
    data = replace(run.job.data, test=None)
    job = replace(
        run.job, data=data, split=SplitSection(run.job.split.validation, n_folds=_N_FOLDS)
    )
    output = f"{run.directory.location.name}-cv"
    rivals = "--set", "compare.rivals=[frequency]"
    return ["raymiml", "compare", *as_arguments(job, job.spec.name), *rivals, "-o", output]
