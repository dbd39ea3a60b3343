"""Messages and the progress bar. Both go to standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from rich import progress
from rich.console import Console
from rich.text import Text

from jaxspec.text.terminal import printable


class Counts(Protocol):
    """The counters of one engine, or their sums over a cluster."""

    @property
    def generated_tokens(self) -> int: ...
    @property
    def rounds(self) -> int: ...
    @property
    def accepted_drafts(self) -> int: ...


def print_status(message: str) -> None:
    """Prints a message with its control characters escaped, since it may quote the user's data."""
    print(printable(message), file=sys.stderr)


def print_status_on_terminal(message: str) -> None:
    if sys.stderr.isatty():
        print_status(message)


class Speed(progress.ProgressColumn):
    """Shows the speed. It reads the engine's counters at each refresh, so it updates even while no row finishes."""

    def __init__(self, counters: Counts) -> None:
        super().__init__()
        self._counters = counters
        self._started_at = time.perf_counter()

    def __str__(self) -> str:
        per_second = self._counters.generated_tokens / (time.perf_counter() - self._started_at)
        per_step = 1 + self._counters.accepted_drafts / max(1, self._counters.rounds)
        return f"{per_second:,.0f} tokens/s, {per_step:.2f} tokens/step"

    def render(self, task: progress.Task) -> Text:
        return Text(str(self))


@contextmanager
def progress_bar(speed: Speed, done: int, total: int) -> Iterator[Callable[[int], None]]:
    """Shows the bar, and yields a function that updates it with the number of rows done."""
    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        speed,
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=2,  # Drawing holds the interpreter lock, which the engine's loop also needs.
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda rows: bar.update(task, completed=rows)
