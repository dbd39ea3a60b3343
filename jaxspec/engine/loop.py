"""The run-ahead loop. It launches steps before earlier results arrive, so that the device never waits for the host."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import jax

from jaxspec.drafters.needs import MAX_MATCH, DrafterNeeds
from jaxspec.engine.device.programs import EMITTING_KINDS, RESTORE_SNAPSHOT, SAVE_SNAPSHOT, STORE_OUTPUTS, Kind, Shape
from jaxspec.engine.device.runner import Runner
from jaxspec.engine.device.transfer import StepOutput
from jaxspec.engine.pacing import Pacer
from jaxspec.engine.request import Request, Sink
from jaxspec.engine.results import Counters, Results
from jaxspec.engine.scheduling.batches import Decode, Prefill
from jaxspec.engine.scheduling.depth import AdaptiveDepth, FixedDepth
from jaxspec.engine.scheduling.scheduler import Scheduler
from jaxspec.engine.stand_ins import StandIns

MAX_REPEATED_ROWS = 32  # The step of a larger batch is long enough for any host.
MIN_TOKENS_LEFT_TO_COMPILE = 128  # Shorter answers end long before a program of several rounds would be ready.


@dataclass(frozen=True)
class Policy:
    """The settings of the loop that are fixed when the engine is built."""

    max_depth: int
    adapts_depth: bool
    drafter: DrafterNeeds
    caches_prefixes: bool
    steps_in_flight: int
    rounds_per_launch: int = 1  # for a small batch


@dataclass
class _PendingStep:
    """A step that has been launched, and whose results have not been collected."""

    batch: Prefill | Decode
    output: StepOutput
    launched_at: float
    is_timed: bool  # False if its duration includes other work, such as a compile, and would mislead adaptive depth.


class Loop:
    """Schedules, launches and collects steps. It has no locks, so only one thread at a time may use it."""

    def __init__(self, runner: Runner, policy: Policy) -> None:
        self.runner, self.policy, self.limits = runner, policy, runner.limits
        self.depth = self._depth_policy()
        self.stand_ins = StandIns(runner, self.depth, lambda: self.scheduler)
        self.scheduler = self._new_scheduler()
        self.counters = Counters()
        self._in_flight: deque[_PendingStep] = deque()
        self._last_result_at = 0.0
        self._pacer = Pacer()
        self._sinks: dict[Request, Sink] = {}  # Has an entry for each unfinished request.
        self.why_paused: str | None = None  # If it is set, open requests wait and new ones are refused with it.

    @property
    def open_requests(self) -> Collection[Request]:
        return self._sinks.keys()

    @property
    def has_work(self) -> bool:
        return self.why_paused is None and bool(self._sinks or self._in_flight)

    def add(self, requests: Iterable[Request], sink: Sink) -> None:
        if self.why_paused is not None:
            sink(ValueError(self.why_paused))
            return
        for request in requests:
            if not request.finished:  # An abort from another thread may have arrived first.
                self._sinks[request] = sink
                self.scheduler.waiting.append(request)

    def abort(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if not request.finished:
                request.finish("abort")
                self._sinks.pop(request, None)
                self.scheduler.release(request)
                self.counters.timings.finished["abort"] += 1

    def end(self, requests: Iterable[Request]) -> None:
        """Aborts the requests that are open, and gives each a last update that says so."""
        for request in list(requests):
            if sink := self._sinks.get(request):
                self.abort([request])
                sink(request.take_update())

    def forget_cache(self) -> None:
        """Empties the prefix cache. Running requests are computed again from their tokens. No step may be in flight."""
        self.runner.forget_images()
        old = self._renew_scheduler()
        self.scheduler.waiting.extend([*old.running, *old.waiting])

    def step(self) -> None:
        """Launches steps until enough are in flight, then waits for the oldest and delivers its results."""
        while self._can_launch() and (batch := self.scheduler.schedule()):
            self._launch(batch)
        if self._in_flight:
            self._collect(self._in_flight.popleft())

    def finish_pending_steps(self) -> None:
        while self._in_flight:
            self._collect(self._in_flight.popleft())

    def shapes(self, with_grammars: bool = False) -> list[Shape]:
        """Returns the shape of every program that this engine may use, with or without those for grammars."""
        limits = self.limits
        kinds: list[Kind] = ["prefill", "score_prompts"]
        kinds += ["prefill_drafter"] if self.policy.drafter.has_cache else []
        shapes = [SAVE_SNAPSHOT, RESTORE_SNAPSHOT] if limits.num_snapshots else []
        shapes += [STORE_OUTPUTS] if self.policy.drafter.store_tokens else []
        for width in limits.page_buckets:
            shapes += [Shape(kind, size, width) for kind in kinds for size in limits.segment_buckets]
            shapes += [Shape("decode", rows, width, k) for rows in limits.row_buckets for k in self.depth.depths(rows)]
        shapes += [self.runner.mixed_shape()] if limits.mixed_segments else []
        if (rounds := self.policy.rounds_per_launch) > 1:  # Those for more rows are compiled in the background.
            shapes += [shape._replace(rounds=rounds) for shape in shapes if (shape.kind, shape.size) == ("decode", 1)]
        if with_grammars:
            shapes += [shape._replace(has_grammars=True) for shape in shapes if shape.kind in EMITTING_KINDS]
        # They are traced one after another, so a warm-up ends soonest if those that compile quickly come last.
        return sorted(shapes, key=lambda shape: (shape.kind != "decode", shape.kind not in EMITTING_KINDS, shape.size))

    def warm_up(self, is_cancelled: Callable[[], bool], with_grammars: bool, with_images: bool) -> None:
        self.stand_ins.compiler.cancel()
        self.runner.warm_up(self.shapes(with_grammars), is_cancelled)
        if with_images and not is_cancelled():
            self.runner.warm_up_images()

    def abort_all(self, error: BaseException) -> None:
        """Sends `error` to the open requests, ends them, and waits for the device. It is called at exit."""
        open_requests = list(self._sinks)
        self._fail_open_requests(error)
        self.abort(open_requests)
        self.discard_pending_steps()
        self.stand_ins.is_enabled = False  # Python cannot start a thread at exit.
        self.stand_ins.compiler.cancel()

    def reset_after_error(self, error: BaseException) -> None:
        """Fails every open request and starts from an empty state, because a failed step may have lost the old one."""
        self._fail_open_requests(error)
        self._renew_scheduler()
        self.discard_pending_steps()
        self.runner.reset()

    def close(self, error: BaseException) -> None:
        """Sends `error` to the open requests, and frees the device's memory once the device is idle."""
        self._fail_open_requests(error)
        self.discard_pending_steps()
        self.stand_ins.compiler.cancel()
        self.runner.close()

    def _can_launch(self) -> bool:
        """Two programs of several rounds keep the device busy. A third would only delay the next new request."""
        repeated = sum(isinstance(pending.batch, Decode) and pending.batch.rounds > 1 for pending in self._in_flight)
        return len(self._in_flight) < self.policy.steps_in_flight and repeated < 2

    def _repeated(self, batch: Decode) -> Decode:
        """The step with several rounds if it can have them. No request waits for that program to compile."""
        rounds, rows = self.policy.rounds_per_launch, len(batch.leases)
        if rounds == 1 or rows > MAX_REPEATED_ROWS or batch.stand_in:
            return batch
        context = batch.context + (rounds - 1) * (batch.depth + 1)
        shape = self.runner.decode_shape(rows, batch.depth, context, batch.has_grammars)._replace(rounds=rounds)
        if shape in self.runner.programs.compiled:
            return self.scheduler.repeat(batch, rounds)
        is_worth_it = min(lease.room for lease in batch.leases) >= MIN_TOKENS_LEFT_TO_COMPILE
        if is_worth_it and self.stand_ins.is_enabled and not self.stand_ins.compiler.is_busy:
            self.stand_ins.compiler.ask(shape)
        return batch

    def _launch(self, batch: Prefill | Decode) -> None:
        programs = self.runner.programs.compiled
        num_programs, now = len(programs), time.perf_counter()
        for lease in batch.admitted if isinstance(batch, Prefill) else ():
            lease.request.admitted_at = lease.request.admitted_at or now
        batch = self.stand_ins.assign(batch)
        batch = self._repeated(batch) if isinstance(batch, Decode) else batch
        output = self.runner.launch(batch)
        self._in_flight.append(_PendingStep(batch, output, now, isinstance(batch, Decode) and not batch.catch_up))
        if len(programs) > num_programs or self.stand_ins.compiler.is_busy:
            for pending in self._in_flight:
                pending.is_timed = False

    def _collect(self, pending: _PendingStep) -> None:
        batch, results = pending.batch, Results(pending.output, self.scheduler, self.counters)
        started, self._last_result_at = max(pending.launched_at, self._last_result_at), time.perf_counter()
        if isinstance(batch, Prefill):
            results.deliver_prefill(batch)
            if self._in_flight and self.policy.drafter.has_cache:
                self._in_flight[0].is_timed = False  # That step also waits for the drafter's prefill.
        else:
            results.deliver_decode(batch, self.policy.max_depth if self.runner.config.drafter else None)
            # If no row continues, the step may have run only finished rows, which is faster than a real step.
            seconds = (self._last_result_at - started) / batch.rounds if pending.is_timed and results.accepted else None
            self.depth.record(len(batch.leases), batch.context, batch.depth, results.accepted, seconds, batch.rounds)
        if self.policy.drafter.store_tokens:
            finished = [request for request in results.to_report if request.finish_reason in ("stop", "length")]
            # An output is stored with the end of its prompt, so that its first tokens can be found too.
            self.runner.store_outputs([each.tokens[max(0, each.prompt_length - MAX_MATCH) :] for each in finished])
        for request in results.to_report:
            if self._pacer.take_turn(request, self._last_result_at):
                update = request.take_update()
                sink = self._sinks.pop(request) if request.finished else self._sinks[request]
                sink(update)

    def _fail_open_requests(self, error: BaseException) -> None:
        sinks, self._sinks = self._sinks, {}
        for sink in set(sinks.values()):
            sink(error)

    def discard_pending_steps(self) -> None:
        """Waits until the device is idle. The arrays of a failed step raise when awaited, which no longer matters."""
        outputs = [pending.output for pending in self._in_flight]
        for array in jax.tree.leaves((outputs, self.runner.state, self.runner.snapshots, self.runner.grammars)):
            with contextlib.suppress(Exception):
                array.block_until_ready()
        self._in_flight.clear()

    def _renew_scheduler(self) -> Scheduler:
        """Returns the old one."""
        old, self.scheduler = self.scheduler, self._new_scheduler()
        self.scheduler.num_preemptions = old.num_preemptions
        return old

    def _new_scheduler(self) -> Scheduler:
        policy, sizes = self.policy, self.stand_ins
        return Scheduler(
            self.limits,
            policy.drafter,
            sizes.choose_depth,
            policy.caches_prefixes,
            sizes.choose_segments,
            sizes.may_mix,
        )

    def _depth_policy(self) -> FixedDepth:
        runner, programs = self.runner, self.runner.programs

        def is_compiled(rows: int, depth: int, context: int) -> bool:
            shape = runner.decode_shape(rows, depth, context + depth, self.scheduler.grammars.in_use)
            return shape in programs.compiled

        if self.policy.adapts_depth:
            max_depth, drafter = self.policy.max_depth, self.policy.drafter
            return AdaptiveDepth(max_depth, is_compiled, self.limits, programs.mean_compile_seconds, drafter)
        return FixedDepth(self.policy.max_depth, is_compiled)
