"""The samples of a prompt, and equal prompts, are prefilled once. A prefill does not stall a stream."""

import random

import pytest

from jaxspec import SamplingParams
from jaxspec.engine.request import Request
from jaxspec.engine.scheduling.batches import Prefill
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.engine.scheduling.scheduler import Scheduler
from tests.engine.harness import PAGE, Job, Recorder, generate, metrics_of, text, tighten, tokens_of
from tests.engine.simulation import Device, deliver, run_alone
from tests.engine.test_scheduler import NEEDS


class Simulation:
    def __init__(self, needs="no cache", caches=True, **limits):
        limits = Limits(1024, 16, 128, 16, 1000, **limits)
        self.scheduler = Scheduler(limits, NEEDS[needs], lambda rows, context, usable: (3, rows), caches)
        self.device, self.batches, self.requests = Device(self.scheduler, random.Random(0)), [], []

    def add(self, prompt, n=1, max_tokens=20, **fields):
        fields["prompt_id"] = object()
        new = [Request(list(prompt), SamplingParams(), len(prompt) + max_tokens, **fields) for _ in range(n)]
        self.scheduler.waiting += new
        self.requests += new
        return new

    def step(self):
        if batch := self.scheduler.schedule():
            self.batches.append(batch)
            deliver(self.scheduler, batch, self.device.launch(batch))
        return batch

    def finish(self):
        """Returns how many tokens were prefilled."""
        while self.step():
            pass
        assert all(each.finish_reason == "abort" or each.tokens == run_alone(each) for each in self.requests)
        return prefilled(self.batches)


def prefilled(batches):
    return sum(end - start for batch in batches if isinstance(batch, Prefill) for _, start, end in batch.chunks)


@pytest.mark.parametrize("caches", [True, False])
@pytest.mark.parametrize("needs", NEEDS)
def test_samples_compute_only_the_last_page_again(needs, caches):
    engine = Simulation(needs, caches)
    for seed, length in enumerate([37, 200, 64]):
        engine.add(text(length, seed), n=4)
    assert engine.finish() == (37 + 3 * 5) + (200 + 3 * 8) + (64 + 3 * 16)


def test_samples_share_the_pass_that_computes_their_pages():
    engine = Simulation()
    engine.add(text(37), n=4)
    assert [chunk.ends_prompt for chunk in engine.step().chunks] == [True] * 4


@pytest.mark.parametrize(("caches", "tokens"), [(True, 37 + 20 + 5), (False, 37 + 20 + 37)])
def test_equal_prompts_share_only_with_prefix_caching(caches, tokens):
    engine = Simulation(caches=caches)
    for prompt in (text(37), text(20, seed=1), text(37)):
        engine.add(prompt)
    assert engine.finish() == tokens


def test_the_others_go_on_if_the_first_sample_is_aborted_in_its_prefill():
    engine = Simulation(caches=False)
    for seed in range(7):  # Each pads a segment, so the pass has room for only one more.
        engine.add(text(1, seed))
    first, second, _ = engine.add(text(40), n=3)
    assert engine.step().chunks[-1].end == 16 and second in engine.scheduler.running
    first.finish("abort")
    engine.scheduler.release(first)
    assert engine.finish() == 7 + 16 + 40 + 8


@pytest.mark.parametrize(("snapshots", "tokens"), [(4, 200 + 3 * 8), (0, 4 * 200)])
def test_with_recurrent_state_samples_start_from_a_snapshot(snapshots, tokens):
    engine = Simulation(caches=snapshots > 0, num_snapshots=snapshots, has_slot_state=True)
    engine.add(text(200), n=4)
    assert engine.finish() == tokens


@pytest.mark.parametrize(("streams", "order"), [(True, "PDPDPDPD"), (False, "PPPPDDDD")])
def test_a_step_decodes_between_the_chunks_of_a_prompt_only_for_a_stream(streams, order):
    engine = Simulation()
    engine.add(text(5), max_tokens=100, streams=streams)
    for _ in range(2):
        engine.step()
    engine.add(text(4 * 128, seed=1))
    assert "".join(type(engine.step()).__name__[0] for _ in order) == order
    engine.finish()


@pytest.mark.parametrize("is_tight", [False, True], ids=["roomy", "preempting"])
def test_a_seed_keeps_its_samples(make_llm, drafter, is_tight, monkeypatch):
    prompt, params = Job(text(3 * PAGE + 2)).prompt, SamplingParams(n=4, seed=3, max_tokens=24, ignore_eos=True)
    llm = make_llm(drafter, enable_prefix_caching=False)
    recorder = Recorder(tighten(llm) if is_tight else llm)
    (shared,) = llm.generate(prompt, params)
    metrics, tokens = metrics_of(llm), prefilled(batch for batch, _ in recorder.steps)
    assert metrics["num_preemptions"] > 0 if is_tight else tokens == 3 * PAGE + 4 * 2
    assert metrics["prefix_cache_hits"] == 0
    monkeypatch.setattr(Scheduler, "_pages_of_twin", lambda *_: [])
    assert shared.outputs == llm.generate(prompt, params)[0].outputs
    assert len({tuple(sample.token_ids) for sample in shared.outputs}) == 4


def test_equal_prompts_keep_their_own_options(make_llm, alone):
    jobs = [Job(text(14)), Job(text(14), seed=1), Job(text(14), max_tokens=2, seed=2)]
    outputs = generate(make_llm(), jobs)
    assert tokens_of(outputs) == alone(jobs)
    assert [output.num_cached_tokens for output in outputs] == [0, 12, 12]
