"""The flags that commands share, and the job that they describe."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from raymiml.config.data_section import DataSection
    from raymiml.config.job import Job

Command = Callable[..., None]


def _combine(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(decorators), command)


reader_options = _combine(
    click.option(
        "--labels",
        multiple=True,
        metavar="FILE|NAMES",
        help="A file of labels, or the label columns or variables, with commas between.",
    ),
    click.option(
        "--features", multiple=True, metavar="NAMES", help="The feature columns or variable."
    ),
    click.option("--id", metavar="NAME", help="The column or variable that names each sample."),
    click.option("--group", metavar="NAME", help="Samples that share it stay together in a split."),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
ray_option = functools.partial(
    click.option, "--ray", metavar="auto|off|local|ADDRESS", help="Where the work runs."
)
job_options = _combine(
    click.argument("data", required=False),
    click.option("-o", "--output", required=True, metavar="RUN", help="A new folder or URI."),
    click.option(
        "--method", metavar="imimlc|coasl", help="By default, the one that suits the data."
    ),
    click.option("--job", metavar="FILE", help="A YAML job file. Flags override it."),
    click.option("--set", "changes", multiple=True, metavar="KEY=VALUE", help="Such as model.k=4."),
    click.option("--validation", metavar="DATA", help="Otherwise it is split from DATA."),
    click.option("--test", metavar="DATA", help="Otherwise it is split from DATA."),
    click.option("--resume", is_flag=True, help="Continue the run in RUN."),
    ray_option(),
    reader_options,
)


def _reader_keys(labels: tuple[str, ...], features: tuple[str, ...], **rest: Any) -> dict[str, Any]:
    """Turn the reader's flags into the keys of a job's `data` section."""
    from raymiml.data.readers.dispatch import is_label_file

    def names(values: tuple[str, ...]) -> list[str] | None:
        # A repeated flag gives one name each time, which is the way to pass a name with a comma.
        parts = values[0].split(",") if len(values) == 1 else values
        return [name.strip() for name in parts] or None

    is_file = len(labels) == 1 and is_label_file(labels[0])
    return {"labels": labels[0] if is_file else names(labels), "features": names(features), **rest}


def make_data_section(options: dict[str, Any]) -> "DataSection":
    from raymiml.config.data_section import DataSection

    return DataSection(**_reader_keys(**options))


def make_job(
    data: str | None,
    job: str | None,
    method: str | None,
    ray: str | None,
    changes: tuple[str, ...],
    **files: Any,
) -> "Job":
    """Load the job file, if there is one, with the flags and then `--set` on top of it."""
    from raymiml.config.job import load_job
    from raymiml.config.job_file import parse_override

    def given(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value is not None}

    flags = {
        "ray": ray,
        "data": given(_reader_keys(train=data, **files)) or None,
        "model": given({"method": method}) or None,
    }
    return load_job(job or {}, [given(flags), *map(parse_override, changes)])
