"""A NaN harms only the request that produced it."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxspec.engine.scheduling.limits import SEGMENT_WIDTH
from tests.engine.harness import (
    PAGE,
    PAGES,
    Job,
    Recorder,
    generate,
    is_idle,
    loop_of,
    mixed_jobs,
    text,
    tokens_of,
)
from tests.tiny import write_model

POISON = 255


def test_nan_in_free_pages_and_tails_changes_no_token_and_no_draft(make_llm, alone, drafter):
    def spoil(array):
        is_pool = array.ndim == 5 and len(array) == PAGES
        return jax.device_put(np.full(array.shape, np.nan, array.dtype), may_alias=False) if is_pool else array

    traces, clean, dirty = [], make_llm(drafter), make_llm(drafter)
    runner = loop_of(dirty).runner
    runner.state = jax.tree.map(spoil, runner.state)
    assert np.isnan(runner.state.caches[0]).all()
    for llm in (clean, dirty):
        recorder = Recorder(llm)
        assert tokens_of(generate(llm, mixed_jobs())) == alone(mixed_jobs())
        traces.append([(length, drafts) for _, length, drafts in recorder.rounds()])
    assert traces[0] == traces[1]


def poisoned(folder, token):
    return write_model(folder, edit=lambda tensors: tensors["model.embed_tokens"][token].fill(np.nan))


def test_a_prompt_that_gives_nan_fails_alone(make_llm, alone, drafter, tmp_path):
    jobs = [job for job in mixed_jobs() if POISON not in alone([job])[0]]
    llm = make_llm(drafter, model=poisoned(tmp_path, POISON))
    first, failed, *rest = generate(llm, [jobs[0], Job((*text(10), POISON, 1)), *jobs[1:]])
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
    assert tokens_of([first, *rest]) == alone(jobs)
    assert is_idle(llm)


def test_a_rejected_draft_that_gives_nan_changes_nothing(make_llm, alone, tmp_path):
    job = Job(text(6), 8)
    (expected,) = alone([job])
    assert POISON not in expected
    llm = make_llm({"method": "ngram", "prompt_lookup_min": 1}, model=poisoned(tmp_path, POISON))
    llm._frontend._encode_prediction = lambda _: [*expected[:3], POISON]
    recorder = Recorder(llm)
    assert tokens_of(llm.generate(job.prompt, replace(job.params, prediction="replaced"))) == [expected]
    assert any(POISON in drafts for _, _, drafts in recorder.rounds())


def test_a_request_that_meets_nan_while_decoding_keeps_its_earlier_tokens(make_llm, alone, tmp_path):
    job, other = Job(text(6), 20, seed=3), Job(text(7), 6, seed=4)
    (expected,) = alone([job])
    llm = make_llm(model=poisoned(tmp_path, expected[9]))
    failed, spared = generate(llm, [job, other])
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", expected[:10])
    assert tokens_of([spared]) == alone([other])


@pytest.mark.parametrize("position", [2 * PAGE + 1, 30, 35])
def test_a_failed_prompt_leaves_no_nan_in_the_prefix_cache(make_llm, alone, tmp_path, position):
    """Within one segment on the Pallas path, a NaN also reaches the positions before it."""
    llm, job = make_llm(model=poisoned(tmp_path, POISON)), Job(text(position), 4)
    (failed,) = generate(llm, [Job((*job.tokens, POISON, *text(40 - position)))])
    assert failed.outputs[0].finish_reason == "error"
    (spared,) = generate(llm, [job])
    assert tokens_of([spared]) == alone([job])
    assert spared.num_cached_tokens <= position // SEGMENT_WIDTH * SEGMENT_WIDTH
