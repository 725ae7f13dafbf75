"""Progress, notes and warnings on stderr: bars on a terminal, plain lines in a log."""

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
    """Text that is never read as markup, with control characters shown and not obeyed."""
    return Text(printable(str(value)), style)


class Reporter(logging.Handler):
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

    def say(self, message: object, style: str = "") -> None:
        self._console.print(as_text(message, style))
        self._logged_at = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage())

    def warn(self, message: Warning | str, *_: Any, **__: Any) -> None:
        self.say(f"Warning: {message}", "yellow")

    def on_stage(self, stage: progress.Stage) -> None:
        if self._console.is_terminal:
            self._draw(stage)
        is_due = time.monotonic() - self._logged_at >= _LOG_EVERY_SECONDS
        if stage.seconds is not None:
            self.say(_summary(stage), "dim")
        elif stage.done and stage.total and not self._console.is_terminal and is_due:
            self.say(f"{stage.name}: {stage.done:,} of {stage.total:,}")

    def _draw(self, stage: progress.Stage) -> None:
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


def _summary(stage: progress.Stage) -> str:
    facts = {name: value for name, value in stage.details.items() if value is not None}
    title = f"{stage.name} {facts.pop(stage.name.lower(), '')}".strip()
    listed = ", ".join(_fact(*item) for item in facts.items())
    return f"{title}: {stage.seconds:.1f} s" + (f" ({listed})" if listed else "")


def _fact(name: str, value: Any) -> str:
    if name.endswith("_by_node"):
        return f"{name.partition('_')[0]} {' + '.join(map(str, value.values()))}"
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
