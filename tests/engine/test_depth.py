"""The depth policies against simulated costs and acceptance."""

import random
from collections import Counter, deque

import pytest

from jaxspec.drafters.needs import DrafterNeeds
from jaxspec.engine.scheduling.depth import DEPTHS, LOOKUP_DEPTH, STEPS_BETWEEN_PROBES, AdaptiveDepth, FixedDepth
from jaxspec.engine.scheduling.limits import Limits

LIMITS = Limits(4096, 256, 2048, 64, 10**4, padding_is_cheap=True)
CONTEXT, COMPILE_SECONDS = 500, 5.0


def step_seconds(rows, depth):
    """A pass is bound by memory up to 256 tokens and by arithmetic after. A draft costs a tenth of a pass."""
    return 0.006 * (max(1, rows * (depth + 1) / 256) + 0.1 * depth)


def step_seconds_with_experts(rows, depth):
    """As in Qwen3-30B-A3B, each token chooses 8 of 128 experts, and a pass reads those that any token chose."""
    touched = 128 * (1 - (1 - 8 / 128) ** (rows * (depth + 1)))
    return 0.001 * (0.8 + 0.145 * touched + 0.2 * depth)


def fixed_speed(rows, depth, rate, cost=step_seconds):
    return rows * sum(rate**i for i in range(depth + 1)) / cost(rows, depth)


class Simulation:
    def __init__(self, rows, compiled=DEPTHS, compile_seconds=COMPILE_SECONDS, cost=step_seconds):
        self.cost = cost
        self.rows, self.compiled, self.random, self.late = rows, set(compiled), random.Random(0), deque()
        self.policy = AdaptiveDepth(
            DEPTHS[-1],
            lambda _, k, __: k in self.compiled,
            LIMITS,
            lambda: compile_seconds,
            DrafterNeeds(has_cache=True),
        )

    def run(self, rate, steps=1000):
        """Tokens per second. Times are noisy, and results arrive two steps late."""
        tokens = seconds = 0
        for _ in range(steps):
            depth, rows = self.policy.choose(self.rows, CONTEXT, 100)
            self.compiled.add(depth)
            accepted = [next((i for i in range(depth) if self.random.random() >= rate), depth) for _ in range(rows)]
            tokens, seconds = tokens + rows + sum(accepted), seconds + self.cost(rows, depth)
            self.late.append((rows, CONTEXT, depth, accepted, self.cost(rows, depth) * self.random.gauss(1, 0.03)))
            if len(self.late) > 2:
                self.policy.record(*self.late.popleft())
        return tokens / seconds


def best_speed(rows, rate, cost=step_seconds):
    return max(fixed_speed(rows, depth, rate, cost) for depth in range(8))


@pytest.mark.parametrize("rows", [1, 32, 256])
class TestAdaptiveDepth:
    def test_a_useless_drafter_costs_under_5_percent(self, rows):
        assert Simulation(rows).run(rate=0) >= 0.95 * fixed_speed(rows, 0, 0)

    @pytest.mark.parametrize("rate", [0.3, 0.6, 0.9])
    def test_a_good_drafter_gets_90_percent_of_the_best_fixed_depth(self, rows, rate):
        assert Simulation(rows).run(rate) >= 0.9 * best_speed(rows, rate)

    def test_it_follows_a_drafter_that_turns_good_and_then_bad(self, rows):
        simulation = Simulation(rows)
        for rate in (0, 0.9, 0):
            simulation.run(rate, steps=300)
            assert simulation.run(rate, steps=500) >= 0.9 * best_speed(rows, rate)


@pytest.mark.parametrize("rows", [1, 4, 32])  # These costs leave out arithmetic, which larger batches feel.
@pytest.mark.parametrize("rate", [0.3, 0.6, 0.9])
def test_it_learns_that_drafts_touch_more_experts(rows, rate):
    cost = step_seconds_with_experts
    assert Simulation(rows, cost=cost).run(rate) >= 0.9 * best_speed(rows, rate, cost)


@pytest.mark.parametrize("rate", [0, 0.9])
def test_it_keeps_to_compiled_programs_while_compiling_costs_more_than_it_saves(rate):
    simulation = Simulation(rows=1, compiled=[3])
    simulation.run(rate, steps=500)
    assert simulation.compiled == {3}


@pytest.mark.parametrize("has_network", [True, False])
def test_a_network_whose_drafts_all_fail_stops_even_if_the_times_hide_its_cost(has_network):
    policy = AdaptiveDepth(DEPTHS[-1], lambda *_: True, LIMITS, lambda: 0, DrafterNeeds(has_cache=has_network))
    drafting_steps = 0
    for _ in range(1000):
        depth, _ = policy.choose(1, CONTEXT, 100)
        policy.record(1, CONTEXT, depth, [0], seconds=0.006)
        drafting_steps += depth > 0
    assert (drafting_steps < 40) == has_network


def test_probes_are_as_many_tokens_apart_when_a_launch_has_several_rounds():
    policy = AdaptiveDepth(DEPTHS[-1], lambda *_: True, LIMITS, lambda: 0, DrafterNeeds(has_cache=True))
    depths = []
    for _ in range(200):
        depths.append(policy.choose(1, CONTEXT, 100)[0])
        policy.record(1, CONTEXT, depths[-1], [0] * 4, seconds=None, rounds=4)
    first, second = [launch for launch, depth in enumerate(depths) if depth][-2:]
    assert 4 * (second - first - 1) == pytest.approx(STEPS_BETWEEN_PROBES, abs=4)


def test_it_probes_among_compiled_programs():
    simulation = Simulation(rows=1, compiled=[0, 3], compile_seconds=1e9)
    assert simulation.run(rate=0) >= 0.95 * fixed_speed(1, 0, 0)
    simulation.run(rate=0.9, steps=300)
    assert (simulation.policy.depth, simulation.compiled) == (3, {0, 3})


def test_it_compiles_a_better_depth_once_that_pays():
    simulation = Simulation(rows=1, compiled=[3], compile_seconds=0.5)
    simulation.run(rate=0)
    assert simulation.run(rate=0) >= 0.95 * fixed_speed(1, 0, 0)


@pytest.mark.parametrize(
    ("compiled", "usable", "depth"), [(DEPTHS, 0, 0), (DEPTHS, 2, 3), (DEPTHS, 4, 5), ([5], 1, 5), ([], 1, 1)]
)
def test_a_fixed_depth_is_trimmed_but_never_below_what_a_row_can_use(compiled, usable, depth):
    assert FixedDepth(5, lambda rows, k, context: k in compiled).choose(4, CONTEXT, usable) == (depth, 4)


class BudgetSimulation:
    """Half of the rows accept at each of two rates, and the budget goes to the likeliest drafts."""

    def __init__(self, rows, rates):
        self.rows, self.rates, self.budget = rows, rates * (rows // 2), DrafterNeeds(rates_drafts=True).token_budget
        self.random = random.Random(0)

    def step(self, depth, rows):
        tokens = self.budget(rows, depth)
        chances = sorted((-(rate ** (i + 1)), row) for row, rate in enumerate(self.rates[:rows]) for i in range(depth))
        granted = Counter(row for _, row in chances[: tokens - rows])
        accepted = [
            next((i for i in range(granted[row]) if self.random.random() >= self.rates[row]), granted[row])
            for row in range(rows)
        ]
        return accepted, 0.006 * (max(1, tokens / 256) + rows / 128 + 0.1 * min(depth, 3))

    def speed(self, policy, steps):
        tokens = seconds = 0
        for _ in range(steps):
            depth, rows = policy.choose(self.rows, CONTEXT, 100)
            accepted, duration = self.step(depth, rows)
            policy.record(rows, CONTEXT, depth, accepted, duration * self.random.gauss(1, 0.03))
            tokens, seconds = tokens + rows + sum(accepted), seconds + duration
        return tokens / seconds


@pytest.mark.parametrize("rows", [32, 128])
@pytest.mark.parametrize("rates", [(0, 0), (0, 0.95), (0.6, 0.6), (0.95, 0.95)], ids=str)
def test_with_a_budget_it_gets_90_percent_of_the_best_fixed_depth(rows, rates):
    simulation = BudgetSimulation(rows, rates)
    policy = AdaptiveDepth(
        LOOKUP_DEPTH, lambda *_: True, LIMITS, lambda: 0, DrafterNeeds(has_cache=True, rates_drafts=True)
    )
    best = max(simulation.speed(FixedDepth(depth, lambda *_: True), 30) for depth in policy.depths(rows))
    assert simulation.speed(policy, 300) >= 0.9 * best
