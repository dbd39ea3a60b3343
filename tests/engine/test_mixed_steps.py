"""Decoding rows that share a prefill's pass get the tokens that they would get alone."""

import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import folder_of, loop_of
from jaxspec.drafters.needs import DrafterNeeds
from jaxspec.engine import build
from jaxspec.engine.request import Request
from jaxspec.engine.scheduling.batches import Chunk, Decode, Lease
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.engine.scheduling.scheduler import Scheduler
from jaxspec.engine.scheduling.turns import MAX_HELD_STEPS, next_turn
from jaxspec.specs.caches import PagedKV
from tests.engine.harness import Job, Recorder, generate, is_idle, mixed_jobs, text, tighten, tokens_of
from tests.engine.simulation import Row, deliver
from tests.engine.test_stand_ins import compiler_held
from tests.families.fixtures import MODELS, OPTIONS, every_family, job
from tests.models.test_logits import FIXTURES

GPU_LIMITS = Limits(8192, 256, 2048, 64, 4096, padding_is_cheap=True, has_mixed_steps=True)


@pytest.fixture
def mixing(make_llm, monkeypatch):
    """Builds an engine that mixes as it would on a GPU, and returns it with a function that counts its mixed steps."""

    def make(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(build, "mixing_pays", lambda limits: True)
            llm = make_llm(*arguments, **options)
        return llm, count_mixed_steps(llm)

    return make


def count_mixed_steps(llm):
    recorder = Recorder(llm)
    return lambda: sum(bool(getattr(batch, "decoding", ())) for batch, _ in recorder.steps)


def turn(prompts, rows, waiting=0, free=0, held=0, streams=False, follows_prefill=False, may_mix=True, **fields):
    def lease(length, **fields):
        return Lease(Request([1] * length, SamplingParams(), 8192, **fields), 0, length, 0, False)

    chunks, ready = [Chunk(lease(n, **fields), 0, n) for n in prompts], [lease(1, streams=streams)] * rows
    options = {"num_waiting": waiting, "num_free_slots": free, "follows_prefill": follows_prefill}
    return next_turn(chunks, ready, GPU_LIMITS, **options, steps_since_admission=held, may_mix=lambda: may_mix)


@pytest.mark.parametrize(
    ("expected", "state"),
    [
        ("mixed", {"prompts": [400, 400], "rows": 254, "waiting": 9}),
        ("mixed", {"prompts": [5000], "rows": 1, "free": 254, "streams": True, "follows_prefill": True}),
        ("decode", {"prompts": [400], "rows": 255, "waiting": 9}),
        ("decode", {"prompts": [5000], "rows": 1, "streams": True, "follows_prefill": True, "may_mix": False}),
        ("decode", {"prompts": [900, 900], "rows": 254, "waiting": 9, "may_mix": False}),
        ("prefill", {"prompts": [900, 900, 900], "rows": 253, "waiting": 9, "may_mix": False}),
        ("prefill", {"prompts": [8] * 16, "rows": 240, "waiting": 9}),  # Too many slots would stay idle.
        ("prefill", {"prompts": [400], "rows": 255, "waiting": 9, "held": MAX_HELD_STEPS}),
        ("prefill", {"prompts": [400], "rows": 255}),  # No request is left to fill the pass.
        ("prefill", {"prompts": [400], "rows": 10, "waiting": 9, "free": 245}),  # The others wait for pages.
        ("prefill", {"prompts": [100], "rows": 1, "free": 254, "streams": True}),
        ("prefill", {"prompts": [5000], "rows": 200, "waiting": 9, "free": 55}),
        ("prefill", {"prompts": [5000], "rows": 100, "waiting": 900, "free": 155}),
        ("prefill", {"prompts": [5000], "rows": 255, "waiting": 9, "wants_prompt_logprobs": True}),
    ],
)
def test_the_kind_of_the_next_step(expected, state):
    assert turn(**state) == expected


@pytest.mark.parametrize(
    ("slots", "tokens", "expected"), [(8, 2048, 1024), (256, 2048, 1024), (512, 8192, 2048), (256, 256, 0)]
)
def test_the_size_of_a_mixed_step(slots, tokens, expected):
    limits = replace(GPU_LIMITS, num_slots=slots, max_prefill_tokens=tokens)
    assert 16 * limits.mixed_segments == expected


@pytest.mark.parametrize(("slots", "prompt_length"), [(32, 300), (64, 200), (256, 100)])
def test_a_held_prompt_does_not_wait_for_the_end_of_equally_long_answers(slots, prompt_length):
    """If it did, twice as many requests as slots would take the time of three answers."""
    limits, max_tokens = replace(GPU_LIMITS, num_slots=slots), 200
    scheduler = Scheduler(limits, DrafterNeeds(), lambda rows, *_: (0, rows), caches_prefixes=False)
    params, steps = SamplingParams(), Counter()
    scheduler.waiting += [Request([1] * prompt_length, params, prompt_length + max_tokens) for _ in range(2 * slots)]

    def row(lease):
        return Row([1], "length" if len(lease.request.tokens) + 1 == lease.request.max_length else None)

    while batch := scheduler.schedule():
        steps[type(batch)] += 1
        leases, chunks = (batch.leases, []) if isinstance(batch, Decode) else (batch.decoding, batch.chunks)
        rows = [*map(row, leases), *(row(chunk.lease) if chunk.ends_prompt else Row([]) for chunk in chunks)]
        deliver(scheduler, batch, rows)
    assert not scheduler.waiting and not scheduler.running
    assert steps[Decode] <= 2 * (max_tokens + MAX_HELD_STEPS)


def test_the_text_is_that_of_each_request_alone(mixing, alone):
    llm, mixed_steps = mixing()
    assert tokens_of(generate(llm, mixed_jobs())) == alone(mixed_jobs())
    assert mixed_steps() > 3 and is_idle(llm)
    assert tokens_of(generate(tighten(llm), mixed_jobs())) == alone(mixed_jobs())
    assert loop_of(llm).scheduler.num_preemptions and is_idle(llm)


def test_logprobs_and_grammars_are_those_of_separate_steps(mixing, make_llm):
    (llm, mixed_steps), prompts = mixing(), [list(text(2 + 3 * seed, seed)) for seed in range(10)]
    kinds = [{"regex": r"(ab|c){3,6}-\d{2}"}, None, {"choice": ["yes, indeed", "no"]}]
    params = [SamplingParams(structured_outputs=kinds[seed % 3], seed=seed, logprobs=0) for seed in range(10)]
    ours, theirs = ([out.outputs[0] for out in each.generate(prompts, params)] for each in (llm, make_llm()))
    assert [sample.token_ids for sample in ours] == [sample.token_ids for sample in theirs]
    assert [x.cumulative_logprob for x in ours] == pytest.approx([x.cumulative_logprob for x in theirs], abs=1e-3)
    assert mixed_steps() > 3


@pytest.mark.parametrize("resets", [False, True])
def test_a_held_request_brings_the_first_grammar(make_llm, monkeypatch, resets):
    """Steps with grammars then run before the device has received any."""
    prompts = [list(text(3, seed)) for seed in range(7)]
    params = [SamplingParams(seed=seed, max_tokens=4 + 5 * seed, ignore_eos=True) for seed in range(4)]
    params += [SamplingParams(seed=seed, structured_outputs={"regex": r"(ab|c){3,6}"}) for seed in range(3)]
    expected = tokens_of(make_llm().generate(prompts, params))
    monkeypatch.setattr("jaxspec.engine.scheduling.turns.SLOTS_PER_HELD_PROMPT", 1)
    llm, held = make_llm(), []
    loop, step = loop_of(llm), loop_of(llm).step

    def step_and_look():
        step()
        if not held and loop.scheduler._unsent_leases:
            held.extend(loop.scheduler._unsent_leases)
            if resets:
                loop.finish_pending_steps()
                loop.forget_cache()

    loop.step = step_and_look
    assert tokens_of(llm.generate(prompts, params)) == expected
    assert held[0].request.grammar is not None and is_idle(llm)


def test_a_stream_never_waits_for_the_mixed_program(mixing, alone):
    (llm, mixed_steps), streaming, arriving = mixing(), Job(text(3), 40, seed=1), Job(text(30, seed=2), 2)

    def stream_while_a_prompt_arrives():
        loop, step = loop_of(llm), loop_of(llm).step
        request, start = Request(list(arriving.tokens), arriving.params, 32), loop.counters.generated_tokens

        def step_and_add():
            step()
            if loop.counters.generated_tokens == start + 3:
                loop.add([request], lambda update: None)

        loop.step = step_and_add
        tokens = [x for output in llm.stream(streaming.prompt, streaming.params) for x in output.outputs[0].token_ids]
        del loop.step
        assert [tokens, request.tokens[30:]] == alone([streaming, arriving])

    generate(llm, [streaming, arriving])
    with compiler_held(llm) as waited_for:
        stream_while_a_prompt_arrives()
    assert not mixed_steps() and not waited_for
    llm.reset_prefix_cache()
    stream_while_a_prompt_arrives()
    assert mixed_steps()


@every_family("gemma4-small")
def test_a_family_mixes_if_it_has_only_paged_attention(mixing, make_llm, name):
    jobs = [job(length, 3 + 5 * (seed % 4), seed) for seed, length in enumerate([21, 25, 9, 28, 17, 3, 26, 22, 11])]
    options = {"model": FIXTURES / name, "enable_prefix_caching": False, **OPTIONS}
    llm, mixed_steps = mixing(**options)
    assert tokens_of(generate(llm, jobs)) == tokens_of(generate(make_llm(**options), jobs))
    assert bool(mixed_steps()) == all(isinstance(cache, PagedKV) for cache in MODELS[name].caches())


def test_an_engine_with_a_drafter_does_not_mix(mixing, configs):
    assert not loop_of(mixing(configs["ngram"])[0]).limits.mixed_segments


def mixed_steps_return_before_their_work_ends(llm, prompts):
    """Each is queued behind a long computation. The first rounds may wait for the graphs that compiling discarded."""
    loop, square = loop_of(llm), jnp.ones((8192, 8192), jnp.bfloat16)
    long_work = jax.jit(lambda x: lax.fori_loop(0, 300, lambda _, y: jnp.tanh(y @ x), x))
    for _ in range(3):
        llm.reset_prefix_cache()
        requests = [Request(list(prompt), SamplingParams(), 1024, streams=True) for prompt in prompts[:8]]
        loop.add(requests, lambda update: None)
        ahead = long_work(square)
        for _ in range(3):
            loop._launch(batch := loop.scheduler.schedule())
        is_early = not ahead.is_ready()
        loop.abort(requests)
        loop.finish_pending_steps()
    return is_early and bool(batch.decoding)


@pytest.mark.gpu
@pytest.mark.parametrize("is_invariant", [True, False])
def test_mixed_steps_with_the_kernels(tmp_path, is_invariant):
    config = json.loads((Path(folder_of("llama-3.1-8b")) / "config.json").read_text())
    small = {"num_hidden_layers": 2, "vocab_size": 4096, "bos_token_id": 1, "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | small))
    sizes = {"max_model_len": 1024, "max_num_seqs": 32, "num_gpu_blocks_override": 512, "max_num_batched_tokens": 1024}
    llm = LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True, batch_invariant=is_invariant, **sizes)
    mixed_steps, draw = count_mixed_steps(llm), random.Random(0).randrange
    prompts = [list(text(draw(300, 900), seed)) for seed in range(64)]
    options = {"logprobs": 0, "ignore_eos": True, "detokenize": False}
    params = [SamplingParams(seed=seed, max_tokens=draw(20, 60), **options) for seed in range(64)]
    outputs = [output.outputs[0] for output in llm.generate(prompts, params)]
    assert mixed_steps() > 10

    assert mixed_steps_return_before_their_work_ends(llm, prompts)

    texts = [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
    scored = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False))
    for output, whole in zip(outputs, scored, strict=True):
        ours, want = (
            [at[token].logprob for at, token in zip(scores, output.token_ids, strict=True)]
            for scores in (output.logprobs, whole.prompt_logprobs[-len(output.token_ids) :])
        )
        np.testing.assert_allclose(ours, want, rtol=0, atol=0 if is_invariant else 0.1)
