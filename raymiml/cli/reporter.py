"""Show progress, notes and warnings on stderr: bars on a terminal, plain lines in a log."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rich.progress
from rich.console import Console
from rich.text import Text

from raymiml.core import progress
from raymiml.core.messages import printable

_LOG_EVERY_SECONDS = 30


def as_text(value: object, style: str = "") -> Text:
    """Make rich text that is never read as markup, with control characters escaped."""
    return Text(printable(str(value)), style)


class ConsoleReporter(logging.Handler):
    """A logging handler that prints log records, warnings and progress to stderr."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, soft_wrap=True)
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
        )
        self._bar_of: dict[progress.Stage, rich.progress.TaskID] = {}
        self._logged_at = time.monotonic()

    def print_message(self, message: object, style: str = "") -> None:
        """Print one message above any progress bars."""
        self._console.print(as_text(message, style))
        self._logged_at = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.print_message(record.getMessage())

    def warn(self, message: Warning | str, *_: Any, **__: Any) -> None:
        """Print a warning, in the place of `warnings.showwarning`."""
        self.print_message(f"Warning: {message}", "yellow")

    def on_stage(self, stage: progress.Stage) -> None:
        """Show a stage's progress, and its summary once it has ended."""
        if self._console.is_terminal:
            self._update_bar(stage)
        is_due = time.monotonic() - self._logged_at >= _LOG_EVERY_SECONDS
        if stage.seconds is not None:
            self.print_message(_format_summary(stage), "dim")
        elif stage.done and stage.total and not self._console.is_terminal and is_due:
            self.print_message(f"{stage.name}: {stage.done:,} of {stage.total:,}")

    def _update_bar(self, stage: progress.Stage) -> None:
        """Add, advance or remove a stage's progress bar."""
        if stage not in self._bar_of:
            self._bars.start()
            self._bar_of[stage] = self._bars.add_task(stage.name, total=stage.total)
        self._bars.update(self._bar_of[stage], completed=stage.done)
        if stage.seconds is not None:
            self._bars.remove_task(self._bar_of.pop(stage))
        if not self._bar_of:
            self._bars.stop()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Receive raymiml's log records, all warnings and all progress within the block."""
        logger = logging.getLogger("raymiml")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        try:
            with warnings.catch_warnings(), progress.listening(self.on_stage):
                warnings.showwarning = self.warn
                yield
        finally:
            logger.removeHandler(self)
            if self._bar_of:
                self._bars.stop()


def _format_summary(stage: progress.Stage) -> str:
    """Format a finished stage's name, duration and details as one line."""
    details = {name: value for name, value in stage.details.items() if value is not None}
    title = f"{stage.name} {details.pop(stage.name.lower(), '')}".strip()
    listed = ", ".join(_format_detail(*item) for item in details.items())
    return f"{title}: {stage.seconds:.1f} s" + (f" ({listed})" if listed else "")


def _format_detail(name: str, value: Any) -> str:
    if name.endswith("_by_node"):
        return f"{name.partition('_')[0]} {' + '.join(map(str, value.values()))}"
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
