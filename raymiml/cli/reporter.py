"""Show progress, notes and warnings on stderr: bars on a terminal, plain lines in a log."""

import logging
import math
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rich.progress
from rich.console import Console
from rich.text import Text

from raymiml.core import progress
from raymiml.core.credentials import without_credentials
from raymiml.core.errors import format_duration, printable

_LOG_EVERY_SECONDS = 30
_MAX_EPOCH_LINES = 20


def as_text(value: object, style: str = "") -> Text:
    """Make rich text that is never read as markup, with control characters escaped."""
    return Text(printable(without_credentials(str(value))), style)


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
            rich.progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=math.inf,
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
        if stage not in self._bar_of:
            self._bar_of[stage] = self._bars.add_task(stage.name, total=stage.total)
        # In a log, the bars are not drawn, and only measure the time that is left.
        if self._console.is_terminal:
            self._bars.start()
        title = _format_progress(stage, None) if stage.unit else _title(stage)
        self._bars.update(self._bar_of[stage], completed=stage.done, description=title)
        if stage.seconds is not None:
            self._bars.remove_task(self._bar_of.pop(stage))
            if not self._bar_of:
                self._stop_bars()
            if _is_worth_a_line(stage):
                self.print_message(_format_summary(stage), "dim")

    def _stop_bars(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def _log_while_silent(self, has_ended: threading.Event) -> None:
        """Say what is running whenever a log has long been silent, also within one slow step."""
        while not has_ended.wait(_LOG_EVERY_SECONDS / 10):
            if time.monotonic() - self._logged_at >= _LOG_EVERY_SECONDS:
                tasks = {task.id: task for task in self._bars.tasks}
                for stage, bar in list(self._bar_of.items())[-1:]:
                    if task := tasks.get(bar):
                        so_far = f"{format_duration(task.elapsed or 0)} so far"
                        self.print_message(_format_progress(stage, task.time_remaining, so_far))

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Receive raymiml's log records, all warnings and all progress within the block."""
        logger = logging.getLogger("raymiml")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        has_ended = threading.Event()
        if not self._console.is_terminal:
            threading.Thread(target=self._log_while_silent, args=[has_ended], daemon=True).start()
        try:
            with warnings.catch_warnings(), progress.listening(self.on_stage):
                warnings.showwarning = self.warn
                # Pillow warns of real photos. raymiml has its own limits on a picture's size.
                warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
                yield
        finally:
            has_ended.set()
            logger.removeHandler(self)
            self._stop_bars()


def _title(stage: progress.Stage) -> str:
    """Name a running stage, with its epoch if it has any."""
    if not (stage.total and (n_epochs := stage.details.get("n_epochs"))):
        return stage.name
    epoch = min(n_epochs, 1 + stage.done * n_epochs // stage.total)
    return f"{stage.name}, epoch {epoch} of {n_epochs}"


def _format_progress(stage: progress.Stage, seconds_left: float | None, so_far: str = "") -> str:
    unit = "step " if "n_epochs" in stage.details else ""
    count = f"{unit}{stage.done:,} of {stage.total:,}" if stage.total else so_far or "running"
    count += f" {stage.unit}" if stage.total and stage.unit else ""
    rest = f", about {format_duration(seconds_left)} left" if seconds_left else ""
    return f"{_title(stage)}: {count}{rest}"


def _is_worth_a_line(stage: progress.Stage) -> bool:
    """Leave the path's estimates, and most of many quick epochs, to the run's history."""
    if (epoch := stage.details.get("epoch")) and stage.total and (stage.seconds or 0) < 1:
        step = -(-stage.total // _MAX_EPOCH_LINES)
        return epoch in (1, stage.total) or epoch % step == 0
    return stage.name != "Choosing the path"


def _format_summary(stage: progress.Stage) -> str:
    """Format a finished stage's name, duration and details as one line."""
    details = {name: value for name, value in stage.details.items() if value is not None}
    title = stage.name
    if (number := details.pop(stage.name.lower(), None)) is not None:
        title += f" {number} of {stage.total}" if stage.total else f" {number}"
    listed = ", ".join(_format_detail(*item) for item in details.items())
    return f"{title}: {stage.seconds:.1f} s" + (f" ({listed})" if listed else "")


def _format_detail(name: str, value: Any) -> str:
    if name.endswith("_by_node"):
        return f"{name.partition('_')[0]} {' + '.join(map(str, value.values()))}"
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
