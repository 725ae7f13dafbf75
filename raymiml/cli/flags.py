"""The flags that commands share, and the job that they describe."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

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
        help="A file or folder of labels, or the label columns or variables, with commas between.",
    ),
    click.option(
        "--features", multiple=True, metavar="NAMES", help="The feature columns or variable."
    ),
    click.option("--id", metavar="NAME", help="The column or variable that names each sample."),
    click.option(
        "--group",
        metavar="NAME|none",
        help="Samples that share it stay together in a split. By default, their person or site.",
    ),
    click.option("--root", metavar="FOLDER", help="Where the files that a list names are."),
    click.option(
        "--label-columns", multiple=True, metavar="NAMES", help="Those of the file of labels."
    ),
    click.option("--header/--no-header", default=None, help="Whether the first row names columns."),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
    click.option("--separator", metavar="TEXT", help="What separates the labels within a cell."),
    click.option(
        "--no-label", multiple=True, metavar="WORD", help='A word for none, such as "No Finding".'
    ),
    click.option(
        "--minus-one",
        type=click.Choice(["absent", "unchecked", "present"]),
        help="What -1 means as a label's mark.",
    ),
    click.option(
        "--blank",
        type=click.Choice(["absent", "unchecked"]),
        help="What an empty label cell means.",
    ),
    click.option(
        "--gaps",
        type=click.Choice(["refuse", "median", "drop"]),
        help="What to do about missing features.  [default: refuse]",
    ),
    click.option(
        "--annotator", metavar="NAME", help="The column that says who cast each vote, or none."
    ),
    click.option("--text", metavar="NAME", help="The column whose cells are texts to learn from."),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
threshold_option = click.option(
    "--threshold",
    metavar="AIM",
    help="Decide otherwise: precision=0.9, recall=0.9, f1_macro, or a probability such as 0.8.",
)
ray_option = functools.partial(
    click.option, "--ray", metavar="auto|off|local|ADDRESS", help="Where the work runs."
)
_source_options = _combine(
    click.argument("data", required=False),
    click.option("-o", "--output", required=True, metavar="FOLDER", help="A new folder or URI."),
    click.option("--job", metavar="FILE", help="A YAML job file. Flags override it."),
    click.option("--set", "changes", multiple=True, metavar="KEY=VALUE", help="Such as seed=1."),
    ray_option(),
)
embed_options = _combine(_source_options, reader_options)
job_options = _combine(
    _source_options,
    click.option(
        "--method", metavar="imimlc|coasl", help="By default, the one that suits the data."
    ),
    click.option("--validation", metavar="DATA", help="Otherwise it is split from DATA."),
    click.option("--test", metavar="DATA", help="Otherwise it is split from DATA."),
    click.option(
        "--trusted",
        multiple=True,
        metavar="FILE",
        help="Labels that an expert has checked, such as a reviewed suspects.csv. Repeatable.",
    ),
    click.option("--resume", is_flag=True, help="Continue the run in FOLDER."),
    reader_options,
)


def _reader_keys(
    labels: tuple[str, ...],
    features: tuple[str, ...],
    label_columns: tuple[str, ...],
    no_label: tuple[str, ...],
    **rest: Any,
) -> dict[str, Any]:
    """Turn the reader's flags into the keys of a job's `data` section."""
    from raymiml.data.readers.options import is_label_file

    def names(values: tuple[str, ...]) -> list[str] | None:
        # A repeated flag gives one name each time, which is the way to pass a name with a comma.
        parts = values[0].split(",") if len(values) == 1 else values
        return [name.strip() for name in parts] or None

    is_file = len(labels) == 1 and is_label_file(labels[0])
    return {
        "labels": labels[0] if is_file else names(labels),
        "features": names(features),
        "label_columns": names(label_columns),
        "no_label": list(no_label) or None,
        **rest,
    }


def printing_own_command(
    context: click.Context, program: list[str]
) -> AbstractContextManager[None]:
    """Have a reader's messages print the running command, with the flags that they advise."""
    from raymiml.data.readers.ambiguity import called_as
    from raymiml.data.readers.options import KEYWORDS

    if "labels" not in context.params:
        return nullcontext()
    arguments = [*program, str(context.info_name)]
    for parameter in context.command.params:
        name = str(parameter.name)
        if name in KEYWORDS or context.get_parameter_source(name) != ParameterSource.COMMANDLINE:
            continue
        value = context.params[name]
        for item in value if isinstance(value, tuple) else [value]:
            arguments += parameter.opts[:1] if isinstance(parameter, click.Option) else []
            arguments += [] if item is True else [item]
    keywords = _reader_keys(**{name: context.params[name] for name in KEYWORDS})
    return called_as(
        arguments, {key: value for key, value in keywords.items() if value is not None}
    )


def split_reader_options(options: dict[str, Any]) -> tuple["DataSection", dict[str, Any]]:
    """Make a `data` section of the reader's flags, and give the other options beside it."""
    from raymiml.config.data_section import DataSection
    from raymiml.data.readers.options import KEYWORDS

    section = DataSection(**_reader_keys(**{name: options[name] for name in KEYWORDS}))
    return section, {name: value for name, value in options.items() if name not in KEYWORDS}


def make_job(
    data: str | None,
    job: str | None,
    ray: str | None,
    changes: tuple[str, ...],
    method: str | None = None,
    trusted: tuple[str, ...] = (),
    **files: Any,
) -> "Job":
    """Load the job file, if there is one, with the flags and then `--set` on top of it."""
    from raymiml.config.job import load_job, parse_override

    def given(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value is not None}

    flags = {
        "ray": ray,
        "data": given(_reader_keys(train=data, trusted=list(trusted) or None, **files)) or None,
        "model": given({"method": method}) or None,
    }
    return load_job(job or {}, [given(flags), *map(parse_override, changes)])
