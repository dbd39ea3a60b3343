"""Runs each job in its own process. All jobs prepare at once, and are then timed one at a time."""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

# A job does its preparation, and returns the function that does the timed part.
Job = Callable[[], Callable[[], Any]]
EXIT_SECONDS = 10


def run_one_at_a_time(jobs: Mapping[str, Job], limit: float) -> Iterator[Any]:
    """Yields each job's result. A job that fails, or prepares or runs for over `limit` seconds, is skipped."""
    deadline = time.monotonic() + limit
    workers = [Worker(name, job) for name, job in jobs.items()]
    try:
        ready = [worker for worker in workers if worker.receive_result(deadline)]
        for worker in ready:
            if worker.run_timed_part(limit):
                yield worker.result
                worker.stop(EXIT_SECONDS)  # Freeing its memory must not overlap the next job's timing.
    finally:
        for worker in workers:
            worker.stop()


class Worker:
    def __init__(self, name: str, job: Job) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, child_pipe = spawn.Pipe()
        self.process = spawn.Process(target=_run_job, args=(job, child_pipe), name=name)
        self.process.start()
        child_pipe.close()  # With this copy closed, reading gives EOFError once the process ends.
        self.result: Any = None

    def receive_result(self, deadline: float) -> bool:
        try:
            if self.pipe.poll(max(deadline - time.monotonic(), 0)):
                self.result = self.pipe.recv()
                return True
        except (EOFError, OSError):
            return self._stop_and_report("failed")
        return self._stop_and_report("ran out of time")

    def run_timed_part(self, limit: float) -> bool:
        try:
            self.pipe.send(None)
        except OSError:
            return self._stop_and_report("died while waiting")
        return self.receive_result(time.monotonic() + limit)

    def stop(self, wait_seconds: float = 0) -> None:
        self.process.join(wait_seconds)
        self.process.kill()
        self.process.join()

    def _stop_and_report(self, reason: str) -> bool:
        self.stop()
        print(f"{self.process.name} {reason}", file=sys.stderr, flush=True)
        return False


def _run_job(job: Job, pipe: Connection) -> None:
    timed_part = job()
    pipe.send(None)
    pipe.recv()
    pipe.send(timed_part())
