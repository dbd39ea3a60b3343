"""Verification hides a drafter's mistakes, so these tests look at the drafts themselves."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import pytest

from jaxspec.drafters.base import Drafter
from jaxspec.engine.device.runner import Runner
from jaxspec.engine.loop import Loop
from jaxspec.engine.thread import Engine
from jaxspec.sampling.verifiers import Drafts
from jaxspec.specs.caches import ArraySpec
from tests.engine.harness import (
    MAX_LEN,
    SLOTS,
    SMALL_CHUNKS,
    Job,
    Recorder,
    generate,
    loop_of,
    metrics_of,
    mixed_jobs,
    script_depths,
    text,
    tighten,
    tokens_of,
)
from tests.tiny import VOCAB, write_model, write_tokenizer

# Each fits one prefill pass whole, output included. They share a beginning, and part at and beside a page's edge.
JOBS = [Job(text(shared) + text(3, seed=shared), 27 - shared, seed=shared % 2 or None) for shared in (8, 9, 11, 12)]
JOBS += [job._replace(seed=5, allowed_ids=(1, 2, 3)) for job in JOBS[:3]]  # repetitive, so that a lookup has drafts


@pytest.mark.parametrize("event", ["chunks", "cache hits", "preemption", "depth 0", "hits after depth 0"])
def test_drafts_equal_those_of_a_cold_unchunked_run(make_llm, single_drafter, event):
    llm, jobs = make_llm(single_drafter, **(SMALL_CHUNKS if event == "chunks" else {})), JOBS
    if event == "preemption":
        tighten(llm)
    if "depth 0" in event:
        script_depths(llm, [0, 0, 0, 0, 0, 3, 3, 3, 0, 3])
    if "hits" in event:
        outputs = tokens_of(generate(llm, jobs))
        longer = [job._replace(tokens=(*job.tokens, *outputs[i][:9]), max_tokens=6) for i, job in enumerate(jobs)]
        generate(llm, [Job(text(14, seed=5), 1)])  # its pages hold nothing of the drafter's
        jobs = [*jobs, *longer, Job(text(14, seed=5), 8)]
    recorder = Recorder(llm)
    outputs = generate(llm, jobs)
    assert "hits" not in event or all(output.num_cached_tokens for output in outputs[:-1])
    assert (metrics_of(llm)["num_preemptions"] > 0) == (event == "preemption")

    cold = make_llm(single_drafter, enable_prefix_caching=False, async_scheduling=False)
    cold_recorder, rounds = Recorder(cold), [round for round in recorder.rounds() if round[2]]
    assert len(rounds) >= 4
    for request, length, drafts in rounds:
        cold_recorder.steps.clear()
        params = replace(request.params, max_tokens=len(drafts) + 2)
        cold.generate({"prompt_token_ids": request.tokens[: length - 1]}, params)
        assert next(cold_recorder.rounds())[1:] == (length, drafts)


@pytest.mark.parametrize("depths", [[3], [3, 0, 0, 0, 1, 0]], ids=["fixed", "changing"])
@pytest.mark.installed
def test_a_twin_is_always_accepted(make_llm, tiny_model, depths):
    llm = script_depths(tighten(make_llm({"model": tiny_model}, **SMALL_CHUNKS)), depths)
    generate(llm, 2 * mixed_jobs())
    metrics = metrics_of(llm)
    assert metrics["spec_decode_num_accepted_tokens"] == metrics["spec_decode_num_draft_tokens"] > 50


@dataclass(frozen=True)
class Scripted(Drafter):
    """Its state is the true text and the one draft of each round to get wrong."""

    def state_arrays(self, page_size):
        return ArraySpec("slot", (MAX_LEN,), dtype="int32"), ArraySpec("slot", (), dtype="int32")

    def propose(self, weights, state, rows, usable, depth, choose):
        truth, wrong = (array[0] for array in state)
        return Drafts(truth[rows.next_positions(depth)] ^ (jnp.arange(depth) == wrong)), state


@pytest.mark.parametrize("right", range(4))
def test_a_drafter_that_is_right_j_times_gains_j_tokens_a_round(make_llm, alone, right):
    llm, job = make_llm({"method": "ngram"}), Job(text(6), 1 + 24, seed=1)
    engine, (expected,) = loop_of(llm), alone([job])
    old = engine.runner
    runner = Runner(replace(old.config, drafter=Scripted()), old.weights, old.limits, old.dtype)
    truth = jnp.array([*job.tokens, *expected, *[0] * MAX_LEN][:MAX_LEN], jnp.int32)
    runner.state = runner.state._replace(drafter=(jnp.tile(truth, (SLOTS, 1)), jnp.full(SLOTS, right, jnp.int32)))
    _owner_of_weights, llm._frontend._engine = llm._frontend.engine, Engine(Loop(runner, engine.policy))

    (output,) = generate(llm, [job])
    assert output.outputs[0].token_ids == expected
    histogram = output.metrics.speculative_decoding.acceptance_histogram
    assert histogram == [24 // (right + 1) * (accepted == right) for accepted in range(4)]


@pytest.mark.parametrize("padded", ["target", "drafter"])
def test_one_tokenizer_may_be_padded_to_different_sizes(make_llm, tiny_model, alone, tmp_path, padded):
    """The padded model favours its extra ids after some tokens, and otherwise is the other's twin."""

    def favour_padding(tensors):
        tensors["lm_head"][VOCAB:] = 1.01 * tensors["lm_head"][:60]

    wide = write_model(tmp_path, vocab=VOCAB + 60, edit=favour_padding)
    target, draft = (wide, tiny_model) if padded == "target" else (tiny_model, wide)
    llm, job = make_llm({"model": draft}, model=target), Job(text(5), 30)
    (output,) = generate(llm, [job])
    tokens, speculation = output.outputs[0].token_ids, output.metrics.speculative_decoding
    if padded == "target":
        assert max(tokens) >= VOCAB
        assert speculation.num_accepted_draft_tokens > 0
        assert [tokens] == tokens_of(generate(script_depths(llm, [0]), [job]))
    else:
        assert [tokens] == alone([job])
        assert speculation.draft_acceptance_rate == 1


def test_a_drafter_with_another_tokenizer_is_refused(make_llm, tmp_path):
    write_tokenizer(write_model(tmp_path), reverse=True)
    with pytest.raises(ValueError, match=r"cannot draft for .* tokenizer differs: \w+"):
        make_llm({"model": tmp_path})


def test_a_drafters_shorter_limit_caps_nothing(make_llm, alone, tmp_path):
    llm, job = make_llm({"model": write_model(tmp_path, max_positions=8)}), Job(text(12), 25)
    assert tokens_of(generate(llm, [job])) == alone([job])


def test_requests_for_one_token_give_the_drafter_no_work(make_llm, drafter):
    llm = make_llm(drafter)
    recorder = Recorder(llm)
    generate(llm, [Job(text(40, seed), 1) for seed in range(6)])
    assert not any(chunk.lease.feeds_drafter for batch, _ in recorder.steps for chunk in batch.chunks)
    assert {shape.kind for shape in loop_of(llm).runner.programs.compiled} == {"admit", "assign_pages", "prefill"}


@pytest.mark.parametrize(("max_tokens", "depth"), [(2, 0), (3, 1), (5, 3)])
def test_a_step_is_no_deeper_than_some_request_can_use(make_llm, drafter, max_tokens, depth):
    llm = make_llm(drafter, depth=7)
    recorder = Recorder(llm)
    generate(llm, [Job(text(5), 2), Job(text(6), max_tokens)])
    assert max(batch.depth for batch in recorder.decodes) == depth


def test_a_running_request_keeps_its_drafts_among_short_ones(make_llm, tiny_model):
    llm = make_llm({"model": tiny_model})
    long, *_ = generate(llm, [Job(text(5), 1 + 40), *(Job(text(9, seed), 1 + seed % 2) for seed in range(30))])
    assert long.metrics.speculative_decoding.acceptance_histogram == [0, 0, 0, 10]
