"""Measures elapsed time, and ends each phase early enough for the whole run to meet its time limit."""

import time
from collections.abc import Iterator


class Clock:
    def __init__(self, deadline: float) -> None:
        self._started, self._deadline = time.monotonic(), deadline

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def log(self, message: str) -> None:
        print(f"{self.elapsed:6.1f} s  {message}", flush=True)

    def progress(self, steps: int, share: float) -> Iterator[float]:
        """Yields the progress, from 0 to 1, until the steps or this share of the time that is left are used up."""
        yield 0.0  # The first step is not timed, because it also loads the program.
        start = self.elapsed
        seconds = max(1.0, share * (self._deadline - start))
        for step in range(1, steps):
            if (progress := max(step / steps, (self.elapsed - start) / seconds)) >= 1:
                return
            yield progress
