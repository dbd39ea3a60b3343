"""Which prompts hit the prefix cache when the model keeps state in its slot, on the simulated device."""

import random

import pytest

from jaxspec import SamplingParams
from jaxspec.engine.request import Request
from jaxspec.engine.scheduling.batches import Prefill
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.engine.scheduling.scheduler import Scheduler
from tests.engine.harness import text
from tests.engine.simulation import Device, deliver, run_alone
from tests.engine.test_scheduler import NEEDS

SYSTEM = text(100)


class Simulation:
    def __init__(self, needs, page_size=16, num_snapshots=8):
        limits = Limits(1024, 4, 128, page_size, 1000, num_snapshots=num_snapshots, has_slot_state=True)
        self.scheduler = Scheduler(limits, needs, lambda rows, context, usable: (3, rows), caches_prefixes=True)
        self.device, self.chunks = Device(self.scheduler, random.Random(0)), []

    def run(self, *prompts, system_length=0):
        """Submits the prompts together, and returns their requests once they have finished."""
        requests = [Request(list(p), SamplingParams(), len(p) + 20, system_length=system_length) for p in prompts]
        self.scheduler.waiting += requests
        while batch := self.scheduler.schedule():
            self.chunks += batch.chunks if isinstance(batch, Prefill) else []
            deliver(self.scheduler, batch, self.device.launch(batch))
        assert [request.tokens for request in requests] == [run_alone(request) for request in requests]
        return requests

    def hit(self, prompt, **options):
        return self.run(prompt, **options)[0].num_cached_tokens


@pytest.fixture(params=["no cache", "eagle head"])
def needs(request):
    return NEEDS[request.param]


@pytest.mark.parametrize("dropped", [0, 4], ids=["whole history", "the template drops the prompt's end"])
def test_each_turn_of_a_chat_hits_near_the_end_of_the_last_prompt(needs, dropped):
    engine, prompt, hits = Simulation(needs), text(98), []
    for turn in range(3):
        (request,) = engine.run(prompt)
        hits.append(request.num_cached_tokens)
        prompt = (*prompt[: len(prompt) - dropped], *request.tokens[len(prompt) :], *text(30 + dropped, seed=turn))
    assert hits == [0, 80, 128]


@pytest.mark.parametrize(("length", "hit"), [(100, 96), (97, 96), (96, 80)])
def test_a_chat_s_system_prompt_hits_at_its_second_use(needs, length, hit):
    engine = Simulation(needs)
    assert [engine.hit(SYSTEM[:length] + text(50, seed), system_length=length) for seed in (1, 2)] == [0, hit]


def test_a_prefix_of_plain_prompts_hits_once_two_prompts_have_had_it(needs):
    engine = Simulation(needs)
    assert [engine.hit(SYSTEM + text(50, seed)) for seed in (1, 2, 3)] == [0, 0, 96]


def test_prompts_that_wait_together_find_their_shared_prefix_at_once(needs):
    requests = Simulation(needs).run(*[SYSTEM + text(50, seed) for seed in (1, 2, 3, 4)])
    assert [request.num_cached_tokens for request in requests] == [0, 0, 96, 96]  # two fit in the first pass


def test_a_second_question_about_a_long_document_hits(needs):
    engine = Simulation(needs)
    assert [engine.hit(text(600) + text(90, seed)) for seed in (1, 2)] == [0, 384]


def test_unrelated_prompts_do_not_evict_a_shared_prefix(needs):
    engine = Simulation(needs, num_snapshots=3)
    for seed in (1, 2):
        engine.hit(SYSTEM + text(50, seed), system_length=100)
    engine.run(*[text(40, seed) for seed in range(10, 20)])
    assert engine.hit(SYSTEM + text(50, seed=3)) == 96
    assert engine.hit(text(40, seed=10)) == 0


@pytest.mark.parametrize("page_size", [4, 24, 64])
def test_chunks_start_at_multiples_of_16_whatever_hits(needs, page_size):
    engine = Simulation(needs, page_size)
    for _ in range(2):
        requests = engine.run(*[text(length) + text(13, seed=length) for length in (170, 61, 333, 205)])
    assert all(request.num_cached_tokens for request in requests)
    assert not [chunk for chunk in engine.chunks if chunk.start % 16]
