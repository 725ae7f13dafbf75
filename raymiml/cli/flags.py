"""The flags that commands share, and the job that they describe."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

if TYPE_CHECKING:
    from raymiml.config.data_section import DataSection
    from raymiml.config.job import Job

Decorator = Callable[[Any], Any]


def _combine(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda f, add: add(f), reversed(decorators), command)


def option(names: str, metavar: str, help: str, **rest: Any) -> Decorator:
    return click.option(*names.split(), metavar=metavar, help=help, **rest)


def _choice(name: str, choices: str, help: str) -> Decorator:
    return click.option(name, type=click.Choice(choices.split("|")), help=help)


repeatable = partial(option, multiple=True)
output_option = partial(option, "-o --output", required=True)
ray_option = partial(option, "--ray", "auto|off|local|ADDRESS", "Where the work runs.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_AIMS = "precision=0.9, recall=0.9, f1_macro, or a probability such as 0.8"
threshold_option = option("--threshold", "AIM", f"Decide otherwise: {_AIMS}.")
_LABELS = "A file or folder of labels, or the label columns or variables, with commas between."
_GROUP = "Samples that share it stay together in a split. By default, their person or site."
_TRUSTED = "Labels that an expert has checked, such as a reviewed suspects.csv. Repeatable."
reader_options = _combine(
    repeatable("--labels", "FILE|NAMES", _LABELS),
    repeatable("--features", "NAMES", "The feature columns or variable."),
    option("--id", "NAME", "The column or variable that names each sample."),
    option("--group", "NAME|none", _GROUP),
    option("--root", "FOLDER", "Where the files that a list names are."),
    repeatable("--label-columns", "NAMES", "Those of the file of labels."),
    click.option("--header/--no-header", default=None, help="Whether the first row names columns."),
    option("--sheet", "NAME", "The sheet of a workbook."),
    option("--separator", "TEXT", "What separates the labels within a cell."),
    repeatable("--no-label", "WORD", 'A word for none, such as "No Finding".'),
    _choice("--minus-one", "absent|unchecked|present", "What -1 means in a label cell."),
    _choice("--blank", "absent|unchecked", "What an empty label cell means."),
    _choice(
        "--gaps", "refuse|median|drop", "What to do about missing features.  [default: refuse]"
    ),
    option("--annotator", "NAME", "The column that says who cast each vote, or none."),
    option("--text", "NAME", "The column whose cells are texts to learn from."),
)
_source_options = _combine(
    click.argument("data", required=False),
    output_option("FOLDER", "A new folder or URI."),
    option("--job", "FILE", "A YAML job file. Flags override it."),
    repeatable("--set changes", "KEY=VALUE", "Such as seed=1."),
    ray_option(),
)
embed_options = _combine(_source_options, reader_options)
job_options = _combine(
    _source_options,
    option("--method", "imimlc|coasl", "By default, the one that suits the data."),
    option("--validation", "DATA", "Otherwise it is split from DATA."),
    option("--test", "DATA", "Otherwise it is split from DATA."),
    repeatable("--trusted", "FILE", _TRUSTED),
    click.option("--resume", is_flag=True, help="Continue the run in FOLDER."),
    reader_options,
)
model_and_data = _combine(click.argument("model"), click.argument("data"))
prediction_options = _combine(threshold_option, ray_option(default="auto"), reader_options)


def _reader_keys(options: dict[str, Any]) -> dict[str, Any]:
    """Turn the reader's flags that were given into the keys of a job's `data` section."""
    from raymiml.data.readers.options import KEYWORDS, is_label_file

    keys = {name: options[name] for name in KEYWORDS if options[name] not in (None, ())}
    for name, values in keys.items():
        if name == "labels" and len(values) == 1 and is_label_file(values[0]):
            keys[name] = values[0]
        elif name == "no_label":
            keys[name] = list(values)
        elif isinstance(values, tuple):
            # A repeated flag gives one name each time, which is the way to pass one with a comma.
            keys[name] = [n.strip() for n in (values[0].split(",") if len(values) == 1 else values)]
    return keys


def with_own_command(context: click.Context, program: list[str]) -> AbstractContextManager[None]:
    """Have a reader's messages print the running command, with the flags that they advise."""
    from raymiml.data.readers.options import KEYWORDS, called_as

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
    return called_as(arguments, _reader_keys(context.params))


def split_reader_options(options: dict[str, Any]) -> tuple["DataSection", dict[str, Any]]:
    """Make a `data` section of the reader's flags, and give the other options beside it."""
    from raymiml.config.data_section import DataSection
    from raymiml.data.readers.options import KEYWORDS

    section = DataSection(**_reader_keys(options))
    return section, {name: value for name, value in options.items() if name not in KEYWORDS}


def make_job(job: str | None, changes: tuple[str, ...], **options: Any) -> "Job":
    """Load the job file, if there is one, with the flags and then `--set` on top of it."""
    from raymiml.config.job import load_job, parse_override

    def given(**values: Any) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value not in (None, [], {})}

    files = {name: options.get(name) for name in ("validation", "test")}
    files |= {"train": options["data"], "trusted": list(options.get("trusted", ()))}
    data, model = given(**files) | _reader_keys(options), given(method=options.get("method"))
    flags = given(ray=options["ray"], data=data, model=model)
    return load_job(job or {}, [flags, *map(parse_override, changes)])
