"""The command line: parse, call `runs`, print.

Each command imports what it needs when it runs, so that `--help` is quick.
"""

import functools
import io
import json
import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from raymiml.core.errors import InputError, RunError
from raymiml.core.version import VERSION

if TYPE_CHECKING:
    from raymiml.config.data_section import DataSection
    from raymiml.config.job import Job
    from raymiml.runs.run import Outcome

Command = Callable[..., None]

_BASELINE = "commonest labels"


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="raymiml")
def main() -> None:
    """Multi-label learning from poor labels, on Ray. Start with `raymiml demo`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label's name may hold letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")


def _reported(command: Command) -> Command:
    """Show progress while the command runs, and turn a known failure into one message."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        from raymiml.cli.reporter import Reporter

        reporter = Reporter()
        try:
            with reporter.attached():
                command(**options)
        except BrokenPipeError:
            raise
        except (InputError, RunError, OSError, MemoryError) as error:
            reporter.say(f"Error: {str(error) or type(error).__name__}", "red")
            sys.exit(2 if isinstance(error, InputError | FileNotFoundError) else 1)
        except KeyboardInterrupt:
            reporter.say("Interrupted.")
            sys.exit(130)

    return wrapper


def _options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(decorators), command)


_reader_options = _options(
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
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_RAY = {"metavar": "auto|off|local|ADDRESS", "help": "Where the work runs."}
_job_options = _options(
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
    click.option("--ray", **_RAY),  # type: ignore[arg-type]
    _reader_options,
)


def _reader_keys(labels: tuple[str, ...], features: tuple[str, ...], **rest: Any) -> dict[str, Any]:
    from raymiml.data.readers.dispatch import is_label_file

    def names(values: tuple[str, ...]) -> list[str] | None:
        # A repeated flag gives one name each time, which is the way to pass a name with a comma.
        parts = values[0].split(",") if len(values) == 1 else values
        return [name.strip() for name in parts] or None

    is_file = len(labels) == 1 and is_label_file(labels[0])
    return {"labels": labels[0] if is_file else names(labels), "features": names(features), **rest}


def _reader(options: dict[str, Any]) -> "DataSection":
    from raymiml.config.data_section import DataSection

    return DataSection(**_reader_keys(**options))


def _job(
    data: str | None,
    job: str | None,
    method: str | None,
    ray: str | None,
    changes: tuple[str, ...],
    **files: Any,
) -> "Job":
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


def _show_outcome(outcome: "Outcome") -> None:
    from raymiml.cli.tables import show_scores

    if outcome.scores:
        last = list(outcome.scores)[-1]
        show_scores(outcome.scores | {f"{_BASELINE} ({last})": outcome.baseline[last]})


def _point_to(output: str, what: str) -> None:
    from raymiml.storage.location import Location

    click.echo(f"\n{what} in {output}.\nOpen {Location.of(output) / 'report.html'} in a browser.")


@main.command()
@click.option("-o", "--output", metavar="RUN", help="A new folder.  [default: raymiml-demo]")
@click.option("--ray", default="local", show_default=True, **_RAY)  # type: ignore[arg-type]
@_reported
def demo(output: str | None, ray: str) -> None:
    """Train on handwritten digits. Nothing is downloaded."""
    from raymiml.cli.tables import show_scores
    from raymiml.runs.demo import BAGS, free_folder, run_demo

    output = output or free_folder()
    bags, pictures = run_demo(output, ray)
    headline = ("auc_macro", "map", "f1_micro", "f1_macro", "hamming_loss")
    for method, outcome, data in (
        ("IMIMLC", bags, "bags of digits, where nine is far rarer than zero"),
        (
            "Co-ASL",
            pictures,
            "pictures of digits, after training on tags of which a third are false",
        ),
    ):
        click.echo(f"\nTest scores on {data}:")
        show_scores({method: outcome.scores["test"], _BASELINE: outcome.baseline["test"]}, headline)
    command = shlex.join([*_program(), "predict", output, BAGS, "-o", "predictions.csv"])
    _point_to(output, "The two runs, one of them in the folder coasl, are")
    click.echo(f"Try next:\n  {command}")


def _program() -> list[str]:
    """How to call raymiml again: as it was called now, which need not be on the PATH."""
    import shutil

    if sys.argv[0].endswith("__main__.py"):
        return [sys.executable, "-m", "raymiml"]
    return ["raymiml" if shutil.which("raymiml") == sys.argv[0] else sys.argv[0]]


@main.command()
@click.argument("data")
@_json_option
@_reader_options
@_reported
def inspect(data: str, as_json: bool, **reader: Any) -> None:
    """Say what DATA holds."""
    from raymiml.cli.tables import show_summary
    from raymiml.runs.summary import summarise

    summary = summarise(_reader(reader).read(data))
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        show_summary(summary)


@main.command()
@_job_options
@_reported
def train(output: str, resume: bool, **options: Any) -> None:
    """Train a model on DATA and score it on held-out samples."""
    from raymiml.runs.train import train

    _show_outcome(train(_job(**options), output, resume))
    _point_to(output, "The model is")


@main.command()
@_job_options
@_reported
def tune(output: str, resume: bool, **options: Any) -> None:
    """Search settings on the validation part, then train and score the best."""
    from raymiml.runs.tuning.tune import tune

    _show_outcome(tune(_job(**options), output, resume))
    _point_to(output, "The model, its settings (best.yaml) and all trials are")


@main.command()
@_job_options
@_reported
def compare(output: str, resume: bool, **options: Any) -> None:
    """Score the model beside simpler ones, on the same repeated splits."""
    from raymiml.cli.tables import show_standings
    from raymiml.runs.comparison.compare import compare
    from raymiml.runs.comparison.results import ComparisonResults
    from raymiml.storage.location import Location

    compare(_job(**options), output, resume)
    show_standings(ComparisonResults.read(Location.of(output)))
    _point_to(output, "All metrics and tests (comparison.csv) are")


@main.command()
@_job_options
@_reported
def audit(output: str, resume: bool, **options: Any) -> None:
    """List the labels in DATA that are probably wrong or missing."""
    from raymiml.cli.tables import show_labels
    from raymiml.runs.audit import audit
    from raymiml.runs.directory import RunDirectory

    audit(_job(**options), output, resume)
    show_labels(RunDirectory(output).read_json("noise.json"), rest="noise.json")
    _point_to(output, "The entries to look at, most suspect first (suspects.csv), are")


@main.command()
@click.argument("model")
@click.argument("data")
@_json_option
@_reader_options
@_reported
def evaluate(model: str, data: str, as_json: bool, **reader: Any) -> None:
    """Score MODEL, a model file or a run directory, on DATA."""
    from raymiml.cli.tables import show_labels, show_scores
    from raymiml.runs.predict import evaluate_file

    assessment = evaluate_file(model, data, _reader(reader))
    if as_json:
        click.echo(json.dumps({**assessment.overall, "labels": assessment.by_label}, indent=2))
    else:
        show_labels(assessment.by_label)
        show_scores({"score": assessment.overall})


@main.command()
@click.argument("model")
@click.argument("data")
@click.option("-o", "--output", required=True, metavar="FILE", help="A .csv or .parquet file.")
@click.option("--explain", is_flag=True, help="Also name the instances behind each label.")
@click.option("--ray", default="auto", **_RAY)  # type: ignore[arg-type]
@_reader_options
@_reported
def predict(model: str, data: str, output: str, explain: bool, ray: str, **reader: Any) -> None:
    """Write the labels that MODEL gives the samples in DATA."""
    from raymiml.runs.predict import predict_file

    n_samples, files = predict_file(model, data, _reader(reader), output, explain, ray)
    click.echo(
        f"Wrote the predictions for {n_samples:,} samples to {' and '.join(map(str, files))}."
    )
