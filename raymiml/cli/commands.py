"""The commands.

Each command imports what it needs when it runs, so that `--help` is quick.
"""

import io
import json
import os
import shlex
import shutil
import sys
from typing import Any

import click

from raymiml.cli import flags
from raymiml.core.credentials import without_credentials
from raymiml.core.errors import InputError, RunError, counted, printable
from raymiml.core.version import VERSION

_HOW_TO_ANSWER = (
    'Answer there and download your answers, or fill in "checked" in the CSV: 1 if the label is '
    "truly present, 0 if it is absent. Then pass that file to train as --trusted."
)


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> None:
        """Show progress while the command runs, and turn a known failure into one message."""
        from raymiml.cli.reporter import ConsoleReporter
        from raymiml.cluster.connection import working_directory_kept

        reporter = ConsoleReporter()
        try:
            own_command = flags.with_own_command(ctx, _program())
            with reporter.attached(), working_directory_kept(), own_command:
                super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (InputError, RunError, OSError, MemoryError) as error:
            reporter.print_message(f"Error: {str(error) or type(error).__name__}", "red")
            # raymiml's own error for a missing input, unlike the system's, has no errno.
            is_missing_input = isinstance(error, FileNotFoundError) and error.errno is None
            sys.exit(2 if isinstance(error, InputError) or is_missing_input else 1)
        except KeyboardInterrupt:
            reporter.print_message("Interrupted.")
            sys.exit(130)


class _Commands(click.Group):
    command_class = _Command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            # It may quote an argument.
            if (message := without_credentials(error.message)) != error.message:
                raise click.UsageError(message, error.ctx) from None
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="raymiml")
def main() -> None:
    """Multi-label learning from poor labels, on Ray. Start with `raymiml demo`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label's name may hold letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")


def _show_where(output: str, what: str) -> None:
    from raymiml.storage.location import Location

    folder = Location.of(output)
    click.echo(f"\n{what} in {folder}.\nOpen {folder / 'report.html'} in a browser.")


@main.command()
@click.option("-o", "--output", metavar="RUN", help="A new folder.  [default: raymiml-demo]")
@flags.ray_option(default="local", show_default=True)
def demo(output: str | None, ray: str) -> None:
    """Train on handwritten digits. Nothing is downloaded."""
    from raymiml.cli.tables import show_scores
    from raymiml.runs.demo import BAGS, run_demo, unused_folder

    output = output or unused_folder()
    bags, pictures = run_demo(output, ray)
    headline = ("auc_macro", "map", "f1_micro", "f1_macro", "hamming_loss")
    about_bags = "bags of digits, where nine is far rarer than zero"
    about_pictures = "pictures of digits, after training on tags of which a third are false"
    for method, metrics, data in ("IMIMLC", bags, about_bags), ("Co-ASL", pictures, about_pictures):
        click.echo(f"\nTest scores on {data}:")
        baseline = {metrics.scorer.baseline_name: metrics.baseline["test"]}
        show_scores({method: metrics.model["test"]} | baseline, metrics.scorer, headline)
    command = [*_program(), "predict", without_credentials(output), BAGS, "-o", "predictions.csv"]
    _show_where(output, "The two runs, one of them in the folder coasl, are")
    click.echo(f"Try next:\n  {shlex.join(command)}")


def _program() -> list[str]:
    """Give the command that raymiml was called by, since it need not be on the PATH."""
    if sys.argv[0].endswith(os.path.join("raymiml", "__main__.py")):
        return [sys.executable, "-m", "raymiml"]
    is_own_path = sys.argv[0].endswith("raymiml") and shutil.which("raymiml") != sys.argv[0]
    return [sys.argv[0] if is_own_path else "raymiml"]


@main.command()
@click.argument("data")
@flags.json_option
@flags.reader_options
def inspect(data: str, as_json: bool, **reader: Any) -> None:
    """Say what DATA holds."""
    from raymiml.cli.tables import show_summary
    from raymiml.runs.summary import summarise

    summary = summarise(flags.split_reader_options(reader)[0].read(data))
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        show_summary(summary)


@main.command()
@flags.job_options
def train(output: str, resume: bool, **options: Any) -> None:
    """Train a model on DATA and score it on held-out samples."""
    from raymiml.cli.tables import show_run
    from raymiml.runs.train import train

    show_run(train(flags.make_job(**options), output, resume))
    _show_where(output, "The model is")


@main.command()
@flags.job_options
def tune(output: str, resume: bool, **options: Any) -> None:
    """Search settings on the validation part, then train and score the best."""
    from raymiml.cli.tables import show_run
    from raymiml.runs.tuning.tune import tune

    show_run(tune(flags.make_job(**options), output, resume))
    _show_where(output, "The model, its settings (best.yaml) and all trials are")


@main.command()
@flags.job_options
def compare(output: str, resume: bool, **options: Any) -> None:
    """Score the model beside simpler ones, on the same repeated splits."""
    from raymiml.cli.tables import show_comparison, show_confusion
    from raymiml.runs.comparison.compare import compare
    from raymiml.runs.comparison.results import ComparisonResults
    from raymiml.storage.location import Location

    metrics = compare(job := flags.make_job(**options), output, resume)
    exclusive = bool(job.model.get("exclusive") and metrics.scorer.classes)
    show_comparison(ComparisonResults.read(Location.of(output)), exclusive)
    show_confusion(metrics.confusion.get("test", {}), " (all splits)")
    _show_where(output, "All metrics and tests (comparison.csv) are")


@main.command()
@flags.job_options
def audit(output: str, resume: bool, **options: Any) -> None:
    """List the labels in DATA that are probably wrong or missing."""
    from raymiml.cli.tables import show_error_counts
    from raymiml.runs.auditing.audit import audit
    from raymiml.runs.outputs.directory import RunDirectory

    audit(flags.make_job(**options), output, resume)
    show_error_counts(RunDirectory(output).read_json("noise.json"))
    lists = "The likeliest errors (suspects.csv), and the labels that teach most (to_check.csv),"
    _show_where(output, f"{lists} are")
    click.echo(_HOW_TO_ANSWER)


@main.command()
@flags.model_and_data
@flags.json_option
@click.option("--include-training", is_flag=True, help="Also score what MODEL was trained on.")
@flags.threshold_option
@flags.reader_options
def evaluate(model: str, data: str, as_json: bool, **options: Any) -> None:
    """Score MODEL on DATA: labelled samples, or detections that were checked."""
    from raymiml.cli.tables import show_evaluation, show_precisions
    from raymiml.runs.prediction.evaluate import evaluate_file

    section, rest = flags.split_reader_options(options)
    result = evaluate_file(model, data, section, **rest)
    if isinstance(result, dict):
        click.echo(json.dumps({"labels": result}, indent=2)) if as_json else show_precisions(result)
    elif as_json:
        content = {**result.overall, "intervals": result.intervals, "labels": result.by_label}
        confusion = {"confusion": result.confusion} if result.confusion else {}
        click.echo(json.dumps(content | confusion, indent=2))
    else:
        show_evaluation(result)


@main.command()
@flags.model_and_data
@flags.output_option("FILE", "A .csv or .parquet file.")
@click.option("--explain", is_flag=True, help="Also name the instances behind each label.")
@flags.option("--instances", "FILE", "Also write every instance's scores; for QuPath as .geojson.")
@flags.option("--events", "FILE", "Also write timed detections; for Raven as .txt.")
@flags.option("--summary", "FILE", "Also count detections by folder, day and label.")
@flags.repeatable("--label", "NAME", "Keep only this label. Repeatable.")
@click.option("--resume", is_flag=True, help="Continue after the command was stopped.")
@flags.prediction_options
def predict(model: str, data: str, **options: Any) -> None:
    """Write the labels that MODEL gives the samples in DATA."""
    from raymiml.runs.prediction.predict import predict_file

    section, rest = flags.split_reader_options(options)
    files, n_samples, problems = predict_file(model, data, section, **rest)
    predicted = counted(n_samples - len(problems), "sample")
    click.echo(f"Wrote the predictions for {predicted} to {' and '.join(map(str, files))}.")
    _exit_on_problems(problems, f'. The column "problem" of {files[0]} says why')


@main.command()
@flags.model_and_data
@flags.output_option("FOLDER", "A new folder or URI.")
@flags.repeatable("--label", "NAME", "Keep to this label's detections.")
@flags.option("--like", "FILE", "Search for what resembles this example.")
@flags.prediction_options
def suggest(model: str, data: str, **options: Any) -> None:
    """List what is most worth labelling in DATA, with a page to answer on."""
    from raymiml.runs.prediction.suggest import suggest

    section, rest = flags.split_reader_options(options)
    problems = suggest(model, data, section, **rest)
    _show_where(options["output"], "The questions, in the order to answer them (to_check.csv), are")
    click.echo(_HOW_TO_ANSWER)
    _exit_on_problems(problems)


def _exit_on_problems(problems: list[str], where: str = "") -> None:
    """Name the first samples that could not be read, if there are any, and exit with status 3."""
    if problems:
        lead = f"{counted(len(problems), 'sample')} could not be read{where}:"
        more = [f"and {len(problems) - 5:,} more"] if len(problems) > 5 else []
        click.echo("\n  ".join([lead, *map(printable, problems[:5]), *more]), err=True)
        sys.exit(3)


@main.command()
@flags.embed_options
def embed(output: str, **options: Any) -> None:
    """Write the pictures, recordings or texts in DATA as Parquet shards of features."""
    from raymiml.runs.prediction.embed import embed

    n_samples, n_shards = embed(flags.make_job(**options), output)
    written = f"{counted(n_samples, 'sample')} to {counted(n_shards, 'shard')}"
    click.echo(f"Wrote {written} in {without_credentials(output)}.")


@main.command()
@click.argument("model")
@flags.output_option("FILE", "An .onnx file.")
@flags.threshold_option
def export(model: str, output: str, threshold: str | None) -> None:
    """Write a Co-ASL model as ONNX, with its scaling, calibration and thresholds."""
    from raymiml.runs.prediction.predict import export_model

    export_model(model, output, threshold)
    shown = without_credentials(output)
    click.echo(f'Wrote {shown}. Its outputs are "probabilities" and "decisions".')


@main.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8000, show_default=True, type=click.IntRange(1, 65535))
@flags.threshold_option
def serve(model: str, host: str, port: int, threshold: str | None) -> None:
    """Answer HTTP requests with MODEL's predictions, until Ctrl-C."""
    from raymiml.serving.server import serve_model

    serve_model(model, host, port, threshold)


@main.command()
@flags.output_option("FOLDER", "No file in it is replaced.")
def jobs(output: str) -> None:
    """Write the ready jobs, a Dockerfile, a KubeRay RayJob and cluster.yaml."""
    from raymiml.runs.cluster_files import copy_cluster_files

    names = copy_cluster_files(output)
    click.echo("\n  ".join([f"Wrote {counted(len(names), 'file')} in {output}:", *names]))
