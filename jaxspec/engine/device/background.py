"""Compiles programs on another thread, while the engine's thread goes on launching steps."""

import logging
import threading
from collections import deque

import jax

from jaxspec.engine.device.programs import Programs, Shape

logger = logging.getLogger("jaxspec")


class BackgroundCompiler:
    """Compiles one program at a time, in the order of asking. Its thread exists only while there is work."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._asked: set[Shape] = set()
        self._queue: deque[Shape] = deque()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()  # Guards the queue and `_thread`.

    @property
    def is_busy(self) -> bool:
        return self._thread is not None

    def ask(self, shape: Shape) -> None:
        if shape in self._asked or shape in self._programs.compiled:
            return
        self._asked.add(shape)
        with self._lock:
            self._queue.append(shape)
            if self._thread is None:
                # The device is a thread-local setting. As a daemon, the thread does not finish its queue at exit.
                device = jax.config.jax_default_device
                self._thread = threading.Thread(target=self._run, args=[device], name="jaxspec-compiler", daemon=True)
                self._thread.start()

    def wait(self) -> None:
        if thread := self._thread:
            thread.join()

    def cancel(self) -> None:
        """Drops the queue, and waits for the program in progress, since XLA cannot be interrupted."""
        with self._lock:
            self._queue.clear()
        self.wait()
        self._asked.clear()

    def _run(self, device: jax.Device | None) -> None:
        with jax.default_device(device):
            while shape := self._take():
                try:
                    self._programs[shape]
                except Exception as error:  # A step that cannot do without the program will try again, and raise.
                    logger.warning("could not compile %s in the background: %s", shape, error)

    def _take(self) -> Shape | None:
        with self._lock:
            if self._queue:
                return self._queue.popleft()
            self._thread = None
            return None
