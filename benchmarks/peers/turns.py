"""Runs jobs in processes of their own: all prepare at once, and then they are timed one at a time."""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

Job = Callable[[], Callable[[], Any]]  # prepares, and returns what to call in its turn
EXIT_SECONDS = 10


def take_turns(jobs: Mapping[str, Job], limit: float) -> Iterator[Any]:
    """Yields each job's result. One that fails, or takes over `limit` seconds for either part, is reported and left."""
    deadline = time.monotonic() + limit
    workers = [Worker(name, job) for name, job in jobs.items()]
    try:
        ready = [worker for worker in workers if worker.answers_by(deadline)]
        for worker in ready:
            if worker.takes_turn(limit):
                yield worker.answer
                worker.stop(EXIT_SECONDS)  # or freeing its memory would disturb the next
    finally:
        for worker in workers:
            worker.stop()


class Worker:
    def __init__(self, name: str, job: Job) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=_serve, args=(job, theirs), name=name)
        self.process.start()
        theirs.close()  # so that the pipe ends when the process does
        self.answer: Any = None

    def answers_by(self, deadline: float) -> bool:
        try:
            if self.pipe.poll(max(deadline - time.monotonic(), 0)):
                self.answer = self.pipe.recv()
                return True
        except (EOFError, OSError):
            return self._give_up("failed")
        return self._give_up("ran out of time")

    def takes_turn(self, limit: float) -> bool:
        try:
            self.pipe.send(None)
        except OSError:
            return self._give_up("died while waiting")
        return self.answers_by(time.monotonic() + limit)

    def stop(self, patience: float = 0) -> None:
        self.process.join(patience)
        self.process.kill()
        self.process.join()

    def _give_up(self, reason: str) -> bool:
        self.stop()
        print(f"{self.process.name} {reason}", file=sys.stderr, flush=True)
        return False


def _serve(job: Job, pipe: Connection) -> None:
    turn = job()
    pipe.send(None)
    pipe.recv()
    pipe.send(turn())
