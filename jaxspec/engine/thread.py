"""The engine's thread, which owns the loop, the device and every submitted request."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import jax

from jaxspec.engine.loop import Loop
from jaxspec.engine.request import Request, Sink

T = TypeVar("T")

CLOSED = "this LLM is closed"
# The garbage collector may run a finaliser in a thread that the engine is waiting for, such as a compiler thread.
# A finaliser therefore waits only this long for the device's memory to be freed.
FINALISER_WAIT_SECONDS = 5.0
# XLA's own threads can still take the GIL just after a step's results are ready, and JAX cannot wait for that. If the
# interpreter has begun to shut down by then, the process aborts.
EXIT_GRACE_SECONDS = 0.2


class Engine:
    """Runs a `Loop` on its own thread. Any thread may call the methods, which only put a message on a queue.

    The engine closes when it is garbage collected. When the interpreter exits, it waits for the device.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop = loop  # Other threads may read its settings and counters. Anything else goes through `call`.
        self._thread = _EngineThread(loop)
        self._thread.start()
        weakref.finalize(self, self._thread.stop, FINALISER_WAIT_SECONDS).atexit = False

    def submit(self, requests: Iterable[Request], sink: Sink) -> None:
        """Queues the requests together. The caller must not read their results, which arrive through `sink`."""
        listed, now = list(requests), time.perf_counter()
        for request in listed:
            request.submitted_at = now
        self._send(partial(self.loop.add, listed, sink))

    def abort(self, requests: Iterable[Request]) -> None:
        """Ends the requests without a last update. This is safe in a finaliser, since it takes no lock."""
        self._thread.messages.put(partial(self.loop.abort, list(requests)))

    def end(self, requests: Iterable[Request]) -> None:
        """Ends the requests with a last update, whose finish reason is "abort"."""
        self._thread.messages.put(partial(self.loop.end, list(requests)))

    def check_health(self) -> None:
        """Raises if the engine is closed, or if it could not start again after its last error."""
        if self._thread.failure is not None:
            raise RuntimeError(f"the engine has failed: {self._thread.failure}")
        if self._thread.stopping or not self._thread.is_alive():
            raise RuntimeError(CLOSED)

    def call(self, job: Callable[[], T]) -> Future[T]:
        """Runs `job` on the engine's thread with no step in flight. If it raises, that counts as an engine error."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # The job cannot be cancelled once it is queued.
        self._send(partial(_run_job, self.loop, job, future))
        return future

    def close(self) -> None:
        """Fails the open requests, waits for the steps on the device, and frees its memory."""
        self._thread.stop()

    def _send(self, message: Callable[[], None]) -> None:
        if self._thread.exiting and threading.current_thread() is not threading.main_thread():
            raise ValueError(CLOSED)
        self._thread.messages.put(message)
        # Check after the put: if the flag is still clear, the message is ahead of the one that stops the thread.
        if self._thread.stopping:
            raise ValueError(CLOSED)
        if self._thread.exiting:
            self._thread.work_on_callers_thread()


class _EngineThread(threading.Thread):
    """Holds no reference to its `Engine`, so that an engine that nobody uses can be collected."""

    def __init__(self, loop: Loop) -> None:
        # It must be a daemon, because Python would otherwise wait for it forever at exit.
        super().__init__(name="jaxspec-engine", daemon=True)
        self.messages: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None stops the thread.
        self.stopping = self.exiting = False
        self.failure: str | None = None  # Why the last reset after an error failed, if it did.
        # This replaces `join`, which in Python 3.12 reports the thread as ended once a Ctrl-C has interrupted it.
        self._stopped = threading.Event()
        self._loop = loop
        self._device = jax.config.jax_default_device  # The setting is thread-local, and the weights were put there.

    def run(self) -> None:
        try:
            with jax.default_device(self._device):
                while self._handle_message_or_step():
                    pass
                end = self._loop.close if self.stopping else self._loop.abort_all
                end(ValueError(CLOSED))
        finally:
            self._stopped.set()

    def stop(self, timeout: float | None = None) -> None:
        self.stopping = True
        self.messages.put(None)
        if threading.current_thread() is not self:  # The garbage collector can call this on the engine's thread.
            self._stopped.wait(timeout)

    def prepare_for_exit(self) -> None:
        """Fails the open requests, waits for the device and ends the thread, but leaves the loop usable.

        Python ends a daemon thread wherever it is. That aborts the process if the thread is in JAX's code, which even
        a garbage collection enters.
        """
        self.exiting = True
        self.messages.put(None)
        self._stopped.wait()
        self.join()

    def work_on_callers_thread(self) -> None:
        """Takes the place of the ended thread, so that exit handlers that run later can still generate."""
        with jax.default_device(self._device):
            while self._loop.has_work or not self.messages.empty():
                self._handle_message_or_step()
            self._loop.discard_pending_steps()
        time.sleep(EXIT_GRACE_SECONDS)

    def _handle_message_or_step(self) -> bool:
        """Returns False when the thread should stop. Messages come first, so aborted requests run no further step."""
        action = self._loop.step if self._loop.has_work and self.messages.empty() else self.messages.get()
        if action is None:
            return False
        try:
            action()
        except BaseException as error:
            # If the reset fails as well, the next step raises; its requests get that error, and the reset is retried.
            try:
                self._loop.reset_after_error(error)
                self.failure = None
            except Exception as reset_error:
                self.failure = str(reset_error)
        return True


def _run_job(loop: Loop, job: Callable[[], T], future: Future[T]) -> None:
    try:
        loop.finish_pending_steps()
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)
        raise


# The first finaliser registers an exit hook that runs all finalisers, and that breaks a trace in progress. Hooks run in
# reverse order, so this makes it run after ours has waited for the threads that trace.
weakref.finalize(lambda: None, lambda: None)


@atexit.register
def _prepare_engines_for_exit() -> None:
    """XLA aborts the process if a step is still running when JAX shuts down. This hook runs before JAX's own."""
    threads = [thread for thread in threading.enumerate() if isinstance(thread, _EngineThread)]
    for thread in threads:
        thread.prepare_for_exit()
    if threads:
        time.sleep(EXIT_GRACE_SECONDS)
