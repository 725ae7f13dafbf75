"""Time, time per stage, and peak memory over this process and all that it has started."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import psutil

from raymiml.core import progress


@dataclass
class Cost:
    seconds: float = 0.0
    peak_bytes: int = 0
    stages: Counter[str] = field(default_factory=Counter)

    @property
    def stage_times(self) -> str:
        return ", ".join(f"{name} {seconds:.0f}" for name, seconds in self.stages.items())


def family_bytes() -> int:
    """Proportional set sizes, so that Ray's shared memory counts once."""
    total, me = 0, psutil.Process()
    for process in [me, *me.children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


@contextmanager
def measured(every: float | None = None) -> Iterator[Cost]:
    """every: the seconds between two readings of the memory, if it is wanted."""
    cost, done = Cost(), threading.Event()

    def watch() -> None:
        while every and not done.wait(every):
            cost.peak_bytes = max(cost.peak_bytes, family_bytes())

    def note(stage: progress.Stage) -> None:
        if stage.seconds is not None:
            cost.stages[stage.name] += stage.seconds  # type: ignore[assignment]

    watcher, started = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    try:
        with progress.listening(note):
            yield cost
    finally:
        cost.seconds = time.perf_counter() - started
        done.set()
        watcher.join()
