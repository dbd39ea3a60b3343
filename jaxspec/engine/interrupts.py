"""Ctrl-C can land between any two calls. The engine's books serve every caller, so it must not tear them."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self


class HeldInterrupts:
    """Holds one Ctrl-C back until the block ends. A second one gets through, in case the block never does."""

    def __enter__(self) -> Self:
        self._holds, self._pending = True, False
        # Only the main thread hears signals, and only a handler written in Python raises.
        is_main = threading.current_thread() is threading.main_thread()
        self._handler: Any = signal.getsignal(signal.SIGINT) if is_main else None
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._hear)
        return self

    def __exit__(self, *exception: object) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
            self._deliver()

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """For work that may take long, and that can be given up at any point."""
        try:
            self._holds = False
            self._deliver()
            yield
        finally:
            self._holds = True

    def _hear(self, number: int, frame: FrameType | None) -> None:
        if self._holds and not self._pending:
            self._pending = True
        else:
            self._pending = False
            self._handler(number, frame)

    def _deliver(self) -> None:
        if self._pending:
            self._pending = False
            signal.raise_signal(signal.SIGINT)
