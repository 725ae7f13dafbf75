"""Render a report's sections as HTML. Every text is escaped, and every plot is an image.

The markup and the wording are in `assets/sections.html`.
"""

import shlex
from collections.abc import Callable, Sequence
from typing import Any

from raymiml.core.errors import counted, format_value, listing, printable
from raymiml.evaluation.intervals import format_interval
from raymiml.evaluation.metrics import LOWER_IS_BETTER

METRIC_TITLES = {
    "precision": "Precision",
    "recall": "Recall",
    "class_accuracy": "Class accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "f1_micro": "Micro F1",
    "f1_macro": "Macro F1",
    "map": "mAP",
    "auc_macro": "Macro AUC",
    "f1_samples": "Sample F1",
    "auc_micro": "Micro AUC",
    "accuracy": "1 - Hamming loss",
    "hamming_loss": "Hamming loss",
    "one_error": "One-error",
    "ranking_loss": "Ranking loss",
}


class Section:
    """A titled part of the page. The macro with the name `key` shows its `content`."""

    def __init__(self, key: str, title: str, **content: Any) -> None:
        self.key, self.title, self.content = key, title, content


def render(
    title: str, lead: str, sections: Sequence[Section], hide: Callable[[str], str] = str
) -> str:
    """Render the report as one self-contained HTML page. Every text goes through `hide`."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(hide(value)) if type(value) is str else value,
    )
    numbers: dict[bytes | str, int] = {}

    def once(content: bytes | str) -> tuple[int, bool]:
        """Number some content, and tell whether the page meets it for the first time."""
        is_first = content not in numbers
        return numbers.setdefault(content, len(numbers)), is_first

    environment.globals.update(once=once, LOSSES=LOWER_IS_BETTER)
    environment.filters.update(shown=format_value, interval=format_interval)
    environment.filters.update(counted=counted, listing=listing, metric_title=METRIC_TITLES.get)
    environment.filters["command"] = lambda arguments: shlex.join(map(hide, arguments))
    return environment.get_template("page.html").render(title=title, lead=lead, sections=sections)
