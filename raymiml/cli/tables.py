"""Print results as tables on stdout."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from raymiml.cli.reporter import as_text
from raymiml.core.errors import first_and_last, format_value, listing
from raymiml.estimators.evaluation import Evaluation
from raymiml.evaluation.intervals import format_interval
from raymiml.evaluation.metrics import LOWER_IS_BETTER, Scorer
from raymiml.runs.auditing.findings import ErrorCounts, format_range
from raymiml.runs.comparison.results import ComparisonResults, ComparisonRow
from raymiml.runs.prediction.evaluate import Precisions
from raymiml.runs.run import RunMetrics

_MAX_LABELS, _MAX_CLASSES = 40, 15
_COMPARED = ("f1_micro", "f1_macro", "auc_macro")
_MARKS: dict[str | None, str] = {"worse": " <", "better": " >"}
_SHOWN_APART = ("label_counts", "columns", "warnings")
_PLAIN_WORDS = {
    "n_unchecked_entries": "unchecked labels",
    "carried": "metadata",
    "imbalance_ratio": "imbalance ratio (1 is balanced)",
}
_ACCURACIES = (
    "class_accuracy is the share of samples that get their class. The key `accuracy` in the files "
    "is another metric, which counts a yes or no for each class of each sample."
)


def show_scores(
    columns: Mapping[str, Mapping[str, Any]], scorer: Scorer, names: Sequence[str] = ()
) -> None:
    """Print the metrics that suit the task, by their keys. An older run may lack some."""
    rows = (
        [name + scorer.note(name) + " (lower is better)" * (name in LOWER_IS_BETTER)]
        + [scores[name] for scores in columns.values()]
        for name in names or scorer.shown
        if all(name in scores for scores in columns.values())
    )
    _show_table(["metric", *columns], rows)
    # With two classes, both accuracies are the same.
    if len(scorer.classes) > 2:
        _show_note(_ACCURACIES)


def show_evaluation(scored: Evaluation) -> None:
    """Print each label's scores, and the overall ones with their intervals."""
    show_labels(scored.by_label)
    intervals = {name: own and format_interval(own) for name, own in scored.intervals.items()}
    by = "by group" if scored.jackknife.n_units < scored.jackknife.n_samples else ""
    show_scores({"score": scored.overall, f"95% interval {by}".strip(): intervals}, scored.scorer)
    show_confusion(scored.confusion, "")


def show_precisions(by_label: Precisions) -> None:
    """Print the precision of each label's checked detections, from each score up."""
    rows = (
        [
            *(name * (not place), f"{row['threshold']:.2f}", row["n_checked"], row["n_present"]),
            *(row["precision"], format_interval(row["interval"])),
        ]
        for name, own in by_label.items()
        for place, row in enumerate(own)
    )
    _show_table(["label", "score from", "checked", "present", "precision", "95% interval"], rows)


def show_run(metrics: RunMetrics) -> None:
    """Print the scores of each held-out part, beside the last one's baseline if that is stored."""
    for last in list(metrics.model)[-1:]:
        columns = dict(metrics.model)
        if last in metrics.baseline:
            columns[f"{metrics.scorer.baseline_name} ({last})"] = metrics.baseline[last]
        show_scores(columns, metrics.scorer)
        show_confusion(metrics.confusion.get(last, {}), f" ({last})")


def show_confusion(counts: Mapping[str, Mapping[str, int]], samples: str) -> None:
    """Print a confusion matrix, unless it would be too wide to read."""
    if 0 < len(counts) <= _MAX_CLASSES:
        rows = ([name, *row.values()] for name, row in counts.items())
        _show_table([f"true \\ predicted{samples}", *next(iter(counts.values()))], rows)


def show_comparison(results: ComparisonResults, exclusive: bool) -> None:
    def cell(row: ComparisonRow) -> str | None:
        return row.mean_and_deviation and row.mean_and_deviation + _MARKS.get(row.verdict, "  ")

    rows = ([model, *map(cell, own)] for model, own in results.by_model(_COMPARED).items())
    _show_table(["model", *_COMPARED], rows)
    _show_note(
        f"Mean ± deviation of the test scores. By {results.test_name}, < is worse than "
        f"{results.reference}, and > is better. A score without either cannot be told from it."
    )
    if exclusive:
        _show_note(f"With one class per sample, f1_micro equals class_accuracy. {_ACCURACIES}")


def show_labels(by_label: Mapping[str, Mapping[str, Any]], rest: str = "--json") -> None:
    """Print a row per label, commonest first. Of many, only the two ends are shown."""
    rows: list[list[Any]] = [[name, *row.values()] for name, row in by_label.items()]
    rows.sort(key=lambda row: -row[1])
    if len(rows) > _MAX_LABELS:
        half = _MAX_LABELS // 2
        rows[half:-half] = [[f"({len(rows) - _MAX_LABELS:,} more: see {rest})"]]
    _show_table(["label", *next(iter(by_label.values()))], rows)


def show_error_counts(counts: ErrorCounts) -> None:
    """Print an audit's ranges for each label."""
    rows = {
        name: {"n_given": row["n_given"]}
        | {f"n_{kind}": format_range(row, kind) for kind in ("false", "missing")}
        for name, row in counts.items()
    }
    show_labels(rows, rest="noise.json")


def show_summary(summary: Mapping[str, Any]) -> None:
    facts = {_PLAIN_WORDS.get(k, k): v for k, v in summary.items() if k not in _SHOWN_APART}
    for role, names in summary["columns"].items():
        facts[f"{_PLAIN_WORDS.get(role, role)} read from"] = first_and_last(names)
    facts["feature_names"] = listing(facts["feature_names"] or ["none"], most=4)
    if not facts["n_features"]:
        # Files and texts have features, and recordings their windows, only once they are encoded.
        del facts["n_features"], facts["feature_names"]
    if "bag_sizes" not in facts:
        del facts["n_instances"]
    else:
        facts["bag_sizes"] = "{min:,} to {max:,}, median {median:g}".format(**facts["bag_sizes"])
    rows = ([key.removeprefix("n_").replace("_", " "), value] for key, value in facts.items())
    _show_table(["data", ""], rows)
    if "label_counts" in summary:
        show_labels({name: {"samples": n} for name, n in summary["label_counts"].items()})
    for warning in summary["warnings"]:
        _show_note(f"Warning: {warning}", "yellow")


def _show_note(text: str, style: str = "") -> None:
    Console(soft_wrap=True).print(as_text(f"\n{text}", style))


def _show_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for position, title in enumerate(header):
        table.add_column(as_text(title), justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*(as_text(format_value(value)) for value in row))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print()
    console.print(table)
