"""The host stays ahead of the device, and its work does not pile up."""

import random
import sys

import jax
import pytest

from jaxspec import SamplingParams
from jaxspec.engine.results import Results
from jaxspec.engine.scheduling.batches import Decode, Prefill
from tests.engine.harness import MAX_LEN, Job, Recorder, generate, is_idle, loop_of, metrics_of, text, tighten


@pytest.mark.parametrize(("runs_ahead", "expected"), [(True, {True}), (False, {False})])
def test_another_step_is_queued_whenever_the_host_waits(make_llm, drafter, monkeypatch, runs_ahead, expected):
    llm, queued = make_llm(drafter, async_scheduling=runs_ahead), []
    recorder, wait = Recorder(llm), Results.__init__

    def watch(results, emitted, *others):
        queued.append(recorder.steps[-1][1] is not emitted)
        wait(results, emitted, *others)

    monkeypatch.setattr(Results, "__init__", watch)
    generate(llm, [Job(text(3 + 5 * seed % 34, seed), 1 + 7 * seed % 12) for seed in range(30)])
    kinds = [type(batch) for batch, _ in recorder.steps]
    last_admission = max(i for i, kind in enumerate(kinds) if kind is Prefill)
    assert kinds[:last_admission].count(Decode) > 10
    assert set(queued[:last_admission]) == expected


def test_every_page_is_free_after_1000_requests_that_end_by_every_route(make_llm, tiny_draft):
    llm, pick = tighten(make_llm({"model": tiny_draft})), random.Random(0)
    routes = [
        {"max_tokens": 1},
        {"max_tokens": 5},
        {"max_tokens": None, "stop_token_ids": range(100)},
        {"max_tokens": None, "stop": list("abcdefghijklmnopqrstuvwxyz")},
        {"logit_bias": {257: 6.0}},
    ]
    endings = set()
    for _ in range(40):
        stream = llm.stream("abandoned", SamplingParams(n=5, max_tokens=None))  # some running, some waiting
        next(stream)
        stream.close()
        prompts = [Job(text(pick.choice([2, 9, 20, MAX_LEN - 2]), pick.randrange(4))).prompt for _ in range(20)]
        params = [SamplingParams(seed=pick.randrange(10**6), **pick.choice(routes)) for _ in prompts]
        for output in llm.generate(prompts, params):
            endings.add((output.outputs[0].finish_reason, type(output.outputs[0].stop_reason)))
        assert is_idle(llm)
    assert endings == {("length", type(None)), ("stop", type(None)), ("stop", int), ("stop", str)}
    assert metrics_of(llm)["num_preemptions"] > 0


def test_host_work_per_step_does_not_grow_with_the_queue(make_llm):
    def lines_run(num_waiting):
        llm, job, lines = make_llm(), Job(text(9), 4), []
        generate(llm, [job] * 5)  # compiles
        engine = loop_of(llm)
        requests = [llm._frontend.prepare(job.prompt, job.params).requests[0] for _ in range(num_waiting)]
        engine.add(requests, lambda update: None)

        def trace(frame, event, argument):
            lines.append("jaxspec" in frame.f_code.co_filename)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(20):
                engine.step()
        finally:
            sys.settrace(before)
        return sum(lines)

    assert lines_run(100) == lines_run(3000) > 0


@pytest.fixture
def compiles():
    """Every program that XLA is asked for, be it ours or one of `jax.numpy`'s, in the disk cache or not."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda: 1)()
    assert seen, "the listener hears nothing"
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def test_200_varied_calls_after_warmup_compile_nothing(make_llm, drafter, compiles):
    llm, pick = tighten(make_llm(drafter, depth=None)), random.Random(0)
    llm.warmup()
    compiles.clear()
    programs = metrics_of(llm)["compiled_programs"]
    options = {
        "temperature": [0.3, 1.7],
        "top_k": [1, 50],
        "top_p": [0.5],
        "min_p": [0.1],
        "n": [2, 5],
        "repetition_penalty": [1.3],
        "frequency_penalty": [0.5],
        "logit_bias": [{3: 2.0}, dict.fromkeys(range(100), -1.0)],
        "allowed_token_ids": [[1, 2, 3], range(200)],
        "stop": ["a"],
        "stop_token_ids": [[5], range(50, 90)],
        "min_tokens": [1],
        "logprobs": [0, 20],
        "prompt_logprobs": [0, 3],
    }
    for call in range(200):
        chosen = {name: pick.choice(options[name]) for name in pick.sample(list(options), 3)}
        params = SamplingParams(seed=call, max_tokens=pick.choice([1, 2, 3, 5, 12]), **chosen)
        prompts = [Job(text(pick.randrange(1, MAX_LEN), call)).prompt for _ in range(pick.choice([1, 1, 2, 5]))]
        if call % 10:
            llm.generate(prompts, params if call % 3 else SamplingParams(temperature=0, max_tokens=4))
        else:
            list(llm.stream(prompts[0], params))
    assert compiles == []
    assert metrics_of(llm)["compiled_programs"] == programs
