"""Keeps the whole run within its time."""

import time
from collections.abc import Iterator


class Clock:
    def __init__(self, deadline: float) -> None:
        self._started, self._deadline = time.monotonic(), deadline

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def say(self, message: str) -> None:
        print(f"{self.elapsed:6.1f} s  {message}", flush=True)

    def pace(self, steps: int, share: float) -> Iterator[float]:
        """Yields the progress, from 0 to 1, until the steps or this share of the time that is left are used up."""
        yield 0.0  # the first step loads the program, and says nothing of the pace
        start = self.elapsed
        seconds = max(1.0, share * (self._deadline - start))
        for step in range(1, steps):
            if (progress := max(step / steps, (self.elapsed - start) / seconds)) >= 1:
                return
            yield progress
