"""The run-ahead loop: keep the device's queue full, and take results as they come."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jaxspec.engine.batches import Decode, Prefill
from jaxspec.engine.depth import AdaptiveDepth, FixedDepth
from jaxspec.engine.interrupts import HeldInterrupts
from jaxspec.engine.programs import Kind, Shape
from jaxspec.engine.receipt import Receipt
from jaxspec.engine.request import Request
from jaxspec.engine.results import Counters, Results
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import DrafterNeeds, Scheduler


@dataclass(frozen=True)
class Policy:
    max_depth: int
    adapts_depth: bool
    drafter: DrafterNeeds
    caches_prefixes: bool
    steps_in_flight: int


@dataclass
class _Flight:
    batch: Prefill | Decode
    receipt: Receipt
    launched_at: float
    is_typical: bool  # whether its duration says what such a step costs


class Engine:
    def __init__(self, runner: Runner, policy: Policy) -> None:
        self.runner, self.policy, self.limits = runner, policy, runner.limits
        self.depth = self._depth_policy()
        self.scheduler = self._new_scheduler()
        self.counters = Counters()
        self._in_flight: deque[_Flight] = deque()
        self._last_result_at = 0.0
        self._lock = threading.Lock()
        self._aborted: deque[Request] = deque()
        self._closed = False

    def add(self, requests: Iterable[Request]) -> None:
        with HeldInterrupts(), self._exclusive():
            self.scheduler.waiting.extend(requests)

    def abort(self, requests: Iterable[Request]) -> None:
        """Safe at any moment: the garbage collector may close a dropped stream in the middle of a step."""
        self._aborted.extend(requests)
        with HeldInterrupts():
            if self._lock.acquire(blocking=False):
                try:
                    self._drop_aborted()
                finally:
                    self._lock.release()

    def step(self) -> None:
        """Tops up the steps in flight, then waits for the oldest and delivers its results."""
        with HeldInterrupts() as interrupts, self._exclusive():
            while len(self._in_flight) < self.policy.steps_in_flight and (batch := self.scheduler.schedule()):
                with interrupts.allowed():  # it may compile
                    self._launch(batch)
            if self._in_flight:
                self._collect(self._in_flight.popleft())

    def shapes(self) -> list[Shape]:
        """Every program that this engine may use."""
        limits = self.limits
        kinds: list[Kind] = ["prefill", "score_prompts"]
        kinds += ["prefill_drafter"] if self.policy.drafter.has_cache else []
        shapes = []
        for width in limits.page_buckets:
            shapes += [Shape(kind, size, width) for kind in kinds for size in limits.segment_buckets]
            shapes += [Shape("decode", rows, width, k) for rows in limits.row_buckets for k in self.depth.depths(rows)]
        return shapes

    def warm_up(self) -> None:
        with HeldInterrupts() as interrupts, self._exclusive(), interrupts.allowed():
            self.runner.warm_up(self.shapes())

    def paused(self) -> contextlib.AbstractContextManager:
        """Keeps other threads from stepping, for a consistent look at requests that are still running."""
        return self._lock

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._in_flight.clear()
            self.runner.close()

    def _launch(self, batch: Prefill | Decode) -> None:
        programs = self.runner.programs.compiled
        num_programs, now = len(programs), time.perf_counter()
        receipt = self.runner.launch(batch, self.scheduler.page_table)
        self._in_flight.append(_Flight(batch, receipt, now, isinstance(batch, Decode) and not batch.catch_up))
        if len(programs) > num_programs:
            for flight in self._in_flight:
                flight.is_typical = False

    def _collect(self, flight: _Flight) -> None:
        batch, results = flight.batch, Results(flight.receipt, self.scheduler, self.counters)
        started, self._last_result_at = max(flight.launched_at, self._last_result_at), time.perf_counter()
        if isinstance(batch, Prefill):
            results.deliver_prefill(batch)
            if self._in_flight and self.policy.drafter.has_cache:
                self._in_flight[0].is_typical = False  # it waits for the drafter's prefill
        else:
            results.deliver_decode(batch, self.policy.max_depth if self.runner.setup.drafter else None)
            # Without results, the step may have been inert, or done long before anyone asked.
            seconds = self._last_result_at - started if flight.is_typical and results.accepted else None
            self.depth.record(len(batch.leases), batch.context, batch.depth, results.accepted, seconds)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            if self._closed:  # by another thread, while this one waited
                raise ValueError("this LLM is closed")
            try:
                self._drop_aborted()
                yield
            except BaseException:
                self._start_afresh()
                raise

    def _drop_aborted(self) -> None:
        while self._aborted:
            request = self._aborted[0]
            if not request.finished:
                request.finish("abort")
            self.scheduler.release(request)
            self._aborted.popleft()

    def _start_afresh(self) -> None:
        """A launch that was cut short leaves the device in doubt, so every unfinished request is recomputed."""
        old, self.scheduler = self.scheduler, self._new_scheduler()
        self.scheduler.waiting.extend(dict.fromkeys([*old.running, *old.waiting]))
        self.scheduler.num_preemptions = old.num_preemptions
        self._in_flight.clear()
        self.runner.reset()

    def _new_scheduler(self) -> Scheduler:
        return Scheduler(self.limits, self.policy.drafter, self.depth.choose, self.policy.caches_prefixes)

    def _depth_policy(self) -> FixedDepth:
        runner, programs = self.runner, self.runner.programs

        def is_compiled(rows: int, depth: int, context: int) -> bool:
            return runner.decode_shape(rows, depth, context + depth) in programs.compiled

        def compile_seconds() -> float:
            return programs.compile_seconds / max(1, len(programs.compiled) - 1)  # admission takes no time

        if self.policy.adapts_depth:
            return AdaptiveDepth(self.policy.max_depth, is_compiled, self.limits, compile_seconds)
        return FixedDepth(self.policy.max_depth, is_compiled)
