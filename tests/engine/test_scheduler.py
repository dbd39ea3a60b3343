"""The scheduler and its pages against a simulated device, under any order of events."""

import random
from collections import Counter, deque
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from jaxspec import SamplingParams
from jaxspec.drafters.needs import DrafterNeeds
from jaxspec.engine.request import Request
from jaxspec.engine.scheduling.limits import Limits, WindowLimits
from jaxspec.engine.scheduling.scheduler import Scheduler
from tests.engine.simulation import STOP, Device, deliver, run_alone

NEEDS = {
    "no cache": DrafterNeeds(),
    "draft model": DrafterNeeds(has_cache=True),
    "block head": DrafterNeeds(has_cache=True, observes_every_step=True),
    "eagle head": DrafterNeeds(has_cache=True, observes_every_step=True, reads_next_token=True),
}
MAX_LEN = 24
PARAMS = SamplingParams()


class Machine(RuleBasedStateMachine):
    def __init__(self, needs, window=0, mixes=False):
        super().__init__()
        self.window, self.mixes = window, mixes
        self.needs, self.requests, self.in_flight = needs, [], deque()
        self.depth, self.most_rows = 3, None

    @initialize(
        slots=st.sampled_from([3, 1, 32]),
        chunk=st.sampled_from([64, 1, 5]),
        page_size=st.sampled_from([2, 1, 4]),
        spare_pages=st.sampled_from([0, 3, 40]),
        caches=st.sampled_from([True, True, False]),
        snapshots=st.sampled_from([0, 1, 0, 3, 20]),
        segments=st.sampled_from([None, None, 1]),
        seed=st.integers(0, 1000),
    )
    def start(self, slots, chunk, page_size, spare_pages, caches, snapshots, segments, seed):
        num_pages = MAX_LEN // page_size + spare_pages
        limits = Limits(MAX_LEN, slots, chunk, page_size, num_pages, num_snapshots=snapshots * caches)
        limits = replace(limits, has_slot_state=snapshots > 0)
        if self.window:  # The pool has room for one to three windows, with one step of the greatest depth each.
            share = limits.pages_for(self.window + 8) + 2
            windows = WindowLimits(self.window, share, share * (1 + seed % 3), limits.pages_for(chunk))
            limits = replace(limits, windows=windows, num_snapshots=0, has_slot_state=False)
        if self.mixes:
            limits = replace(limits, has_mixed_steps=True, max_prefill_tokens=64, num_snapshots=0, has_slot_state=False)
            limits = replace(
                limits, windows=replace(limits.windows, prefill_pages=limits.pages_for(64) * bool(self.window))
            )
        self.scheduler = Scheduler(limits, self.needs, self.choose_depth, caches, lambda chunks: segments)
        self.device = Device(self.scheduler, random.Random(seed))

    def choose_depth(self, rows, context, usable):
        prefilled = [lease for lease in self.scheduler.running.values() if lease.prefilled == lease.prefill_end]
        for lease in (lease for lease in prefilled if self.device.live[lease.slot]):
            assert usable >= lease.request.max_length - len(self.device.tokens[lease.slot]) - 1
        return 0 if self.mixes else self.depth, min(rows, self.most_rows or rows)

    @rule(
        like=st.integers(0, 7),
        shared=st.integers(0, MAX_LEN),
        own=st.lists(st.integers(1, 2), max_size=4),
        max_tokens=st.sampled_from([MAX_LEN, 1, 2, 3, 8]),
        stops=st.booleans(),
        copies=st.integers(1, 3),
        are_samples=st.booleans(),
        streams=st.booleans(),
    )
    def arrive(self, like, shared, own, max_tokens, stops, copies, are_samples, streams):
        """A prompt begins as an earlier request's prompt and output did."""
        earlier = run_alone(self.requests[like % len(self.requests)]) if self.requests else []
        prompt = (earlier[:shared] + own or [1])[: MAX_LEN - 1]
        for copy in range(copies):
            max_length = min(MAX_LEN, len(prompt) + max_tokens)
            self.requests.append(Request(list(prompt), PARAMS, max_length, stop_ids=frozenset([STOP] * stops)))
            self.requests[-1].streams = streams
            if are_samples:
                self.requests[-1].prompt_id = self.requests[-1 - copy].prompt_id
            self.scheduler.waiting.append(self.requests[-1])

    @rule(which=st.integers(0, 7))
    def abort(self, which):
        if unfinished := [request for request in self.requests if not request.finished]:
            request = unfinished[which % len(unfinished)]
            request.finish("abort")
            self.scheduler.release(request)

    @rule(depths=st.lists(st.sampled_from([0, 0, 1, 3, 7]), min_size=1, max_size=8), ahead=st.integers(1, 4))
    def run(self, depths, ahead):
        for self.depth in depths:
            self.launch()
            while len(self.in_flight) >= ahead:
                self.collect()

    @rule(rows=st.integers(1, 2))
    def probe(self, rows):
        self.depth, self.most_rows = 1, rows
        self.launch()
        self.most_rows = None

    @rule()
    def collect(self):
        if self.in_flight:
            deliver(self.scheduler, *self.in_flight.popleft())
            self.check()

    def launch(self):
        if batch := self.scheduler.schedule():
            self.in_flight.append((batch, self.device.launch(batch)))
            self.check()

    @invariant()
    def check(self):
        scheduler, leases = self.scheduler, self.scheduler.running.values()
        for lease in (lease for lease in leases if lease not in scheduler._unsent_leases):
            assert len(lease.request.tokens) <= len(self.device.tokens[lease.slot]) <= lease.length_bound
        assert sorted(scheduler.free_slots + [lease.slot for lease in leases]) == [*range(scheduler.limits.num_slots)]
        users = Counter(page for lease in leases for page in lease.pages)
        for page in range(scheduler.limits.num_pages):
            assert scheduler.pool._users[page] == users[page]
            assert scheduler.pool.is_free(page) == (users[page] == 0)
        assert scheduler.limits.windows.num_pages - scheduler.windows.pool.num_free <= scheduler.windows.promised

    def teardown(self):
        for _ in range(4 * MAX_LEN * len(self.requests)):
            if all(request.finished for request in self.requests):
                break
            self.launch()
            assert self.in_flight, "requests are waiting, and nothing runs"
            self.collect()
        for request in self.requests:
            expected = run_alone(request)
            assert request.finished
            assert request.tokens == (expected[: len(request.tokens)] if request.finish_reason == "abort" else expected)
        if self.requests:
            assert self.scheduler.pool.num_free == self.scheduler.limits.num_pages
            assert self.scheduler.windows.promised == 0


class BusyMachine(Machine):
    """Counts what happens to the leases that have been admitted, but not yet sent to the device."""

    def __init__(self, seen, *arguments):
        super().__init__(*arguments)
        self.seen = seen

    @property
    def held(self):
        return [lease for lease in self.scheduler._unsent_leases if lease.active]

    def launch(self):
        held = self.held
        super().launch()
        self.seen["held"] += bool(self.held)
        self.seen["preempted"] += any(not lease.active for lease in held)
        self.seen["mixed"] += any(getattr(batch, "decoding", ()) for batch, _ in self.in_flight)

    def abort_held(self):
        for lease in self.held[:1]:
            self.seen["aborted"] += 1
            lease.request.finish("abort")
            self.scheduler.release(lease.request)


every_engine = pytest.mark.parametrize(
    ("needs", "window", "mixes"),
    [
        *((name, 0, False) for name in NEEDS),
        *[("no cache", 3, False), ("eagle head", 6, False), ("no cache", 0, True), ("no cache", 3, True)],
    ],
)


@every_engine
def test_any_order_of_events_keeps_bounds_pages_and_outputs_right(needs, window, mixes, monkeypatch):
    monkeypatch.setattr("jaxspec.engine.scheduling.snapshots.UNREPEATED_TOKENS", 1)  # These prompts are short.
    seeded = settings(
        max_examples=150,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(NEEDS[needs], window, mixes), settings=seeded)


@every_engine
def test_held_requests_survive_aborts_and_preemptions(needs, window, mixes, monkeypatch):
    """Hypothesis rarely keeps every slot busy while more requests wait, and only then is a pass held."""
    monkeypatch.setattr("jaxspec.engine.scheduling.snapshots.UNREPEATED_TOKENS", 1)
    monkeypatch.setattr("jaxspec.engine.scheduling.turns.SLOTS_PER_HELD_PROMPT", 1)
    seen = Counter()
    for seed in range(2, 122, 3):  # With these, there is room for three windows.
        machine, draw = BusyMachine(seen, NEEDS[needs], window, mixes), random.Random(seed).choice
        machine.start(3, 64, draw([1, 2, 4]), draw([0, 3, 8, 40]), draw([True, False]), draw([0, 1, 3]), None, seed)
        for _ in range(12):
            lengths = draw(range(12)), [draw([1, 2]) for _ in range(draw(range(4)))], draw([2, 8, MAX_LEN])
            machine.arrive(draw(range(8)), *lengths, False, draw([1, 2]), draw([True, False]), draw([True, False]))
            machine.run([draw([0, 1, 3]) for _ in range(4)], ahead=draw([1, 3]))
            if draw(range(4)) == 0:
                machine.abort_held()
        machine.teardown()
    assert min(seen["held"], seen["aborted"], seen["preempted"]) > 0 and bool(seen["mixed"]) == mixes
