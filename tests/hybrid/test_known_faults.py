"""Faults that other engines have had with recurrent layers. test_images.py has one more, about drafts after images."""

import itertools

import jax
import numpy as np
import pytest

from jaxspec import SamplingParams
from jaxspec.bench.models import loop_of
from jaxspec.engine.device.transfer import PackedArrays
from jaxspec.engine.scheduling.snapshots import SnapshotPool
from jaxspec.step.state import Plan
from tests.engine.harness import SLOTS, Recorder, generate, metrics_of, script_depths, text
from tests.hybrid.harness import (
    DEPTH,
    MTP,
    Job,
    acceptance_histogram,
    assert_same,
    drafts_by_length,
    logprobs_of,
    make_llm,
    with_pages,
)

# There are more than slots. Some end on a stop token, which the host hears of only some steps later.
JOBS = [
    Job(text(length, seed), max_tokens, seed, stop_ids=() if seed % 3 else tuple(range(11)))
    for seed, (length, max_tokens) in enumerate(
        [(9, 30), (3, 40), (41, 7), (17, 30), (26, 50), (30, 2), (5, 9), (50, 44)]
    )
]
# These start small and end large, so a small pool admits them all and then cannot keep them.
GROWING = [Job(text(5, seed), 95, seed) for seed in (11, 12, 14)]


def test_plain_decoding_agrees_with_a_prefill_of_its_text(tiny_hybrid, plain):
    """The other tests trust plain decoding. A prefill computes the recurrence in another form."""
    (output,) = plain([JOBS[4]])
    sample, llm = output.outputs[0], make_llm(tiny_hybrid)
    (scored,) = llm.generate(output.prompt_token_ids + sample.token_ids, SamplingParams(prompt_logprobs=0))
    scores = [entry[token].logprob for token, entry in zip(sample.token_ids, scored.prompt_logprobs[26:], strict=True)]
    np.testing.assert_allclose(scores, logprobs_of(sample), atol=1e-3)


def test_a_step_without_drafts_follows_one_that_accepted_some(tiny_hybrid, plain, drafter):
    outputs = generate(script_depths(make_llm(tiny_hybrid, drafter), [DEPTH, 0]), JOBS + GROWING)
    assert_same(outputs, plain(JOBS + GROWING))
    assert acceptance_histogram(outputs)[:3].all()


@pytest.mark.parametrize("chunk", [32, DEPTH + 1, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 2, 3))])
def test_a_prompt_or_its_last_chunk_is_as_long_as_a_verification(tiny_hybrid, plain, chunk):
    jobs = [Job(text(length), 8) for length in (1, DEPTH + 1, 32 + 1, 32 + DEPTH + 1)]
    llm = make_llm(tiny_hybrid, MTP, max_num_batched_tokens=chunk, enable_prefix_caching=False)
    assert_same([generate(llm, [job])[0] for job in jobs], plain(jobs))


def test_a_reused_slot_keeps_nothing_of_its_last_request_not_even_nan(tiny_hybrid, plain, drafter):
    llm = make_llm(tiny_hybrid, drafter)
    runner = loop_of(llm).runner
    caches, runner.snapshots = jax.tree.map(lambda x: x * np.nan, (runner.state.caches, runner.snapshots))
    runner.state = runner.state._replace(caches=caches)
    assert_same(generate(llm, JOBS * 2), plain(JOBS * 2))


@pytest.mark.parametrize("caches_prefixes", [False, True])
def test_a_preempted_request_is_not_recomputed_on_top_of_its_old_state(tiny_hybrid, plain, drafter, caches_prefixes):
    llm = with_pages(make_llm(tiny_hybrid, drafter, enable_prefix_caching=caches_prefixes), 26)
    assert_same(generate(llm, GROWING + JOBS), plain(GROWING + JOBS))
    assert metrics_of(llm)["num_preemptions"] > 0


def test_a_request_keeps_its_own_accepted_count_when_it_moves_to_another_row(tiny_hybrid, plain):
    llm = make_llm(tiny_hybrid, MTP)
    recorder = Recorder(llm)
    outputs = generate(llm, JOBS)
    assert_same(outputs, plain(JOBS))
    assert acceptance_histogram(outputs).all()
    steps = itertools.pairwise(batch.leases for batch in recorder.decodes)
    assert any(
        lease in after and after.index(lease) != row for before, after in steps for row, lease in enumerate(before)
    )


@pytest.mark.parametrize("depth", [0, DEPTH])
def test_a_row_that_commits_no_token_changes_no_state(tiny_hybrid, depth):
    llm = make_llm(tiny_hybrid, MTP)
    generate(llm, JOBS)
    engine, runner = llm._frontend.engine, loop_of(llm).runner
    engine.call(engine.loop.finish_pending_steps).result()
    before = [np.array(x) for x in jax.tree.leaves(runner.state.caches)]
    shape = runner.decode_shape(SLOTS, depth, context=1)
    two_finished_rows_and_padding = Plan(np.array([2, 0, SLOTS, SLOTS], np.int32), shape.table_width)
    runner.run_step(shape, PackedArrays.pack(two_finished_rows_and_padding))
    for old, new in zip(before, jax.tree.leaves(runner.state.caches), strict=True):
        assert old.any()
        np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("num_snapshots", [4, 16])
def test_a_hit_restores_the_state_of_its_own_prefix(tiny_hybrid, plain, drafter, num_snapshots):
    """The prompts branch just before, at and after a snapshot, from two stems that end alike."""
    stems = [(first, *text(70)) for first in (1, 2)]
    jobs = [Job(stem[:cut] + text(12, seed=cut), 10, cut) for cut in (49, 48, 47, 33, 32, 64, 65, 31) for stem in stems]
    llm, uncached = make_llm(tiny_hybrid, drafter), make_llm(tiny_hybrid, drafter, enable_prefix_caching=False)
    loop_of(llm).scheduler.snapshots = SnapshotPool(num_snapshots)
    outputs, drafts = zip(*(drafts_by_length(llm, job) for job in jobs), strict=True)
    assert_same(outputs, plain(jobs))
    assert list(drafts) == [drafts_by_length(uncached, job)[1] for job in jobs]
    assert sum(output.num_cached_tokens > 0 for output in outputs) >= 4
    assert_same(generate(llm, jobs), plain(jobs))


def test_a_drafter_does_not_shorten_a_hit(tiny_hybrid, drafter):
    llm, jobs = make_llm(tiny_hybrid, drafter), [Job(text(length, seed=length), 5) for length in (40, 55, 56, 100)]
    generate(llm, jobs)
    assert [output.num_cached_tokens for output in generate(llm, jobs)] == [32, 32, 48, 80]
