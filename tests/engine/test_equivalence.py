"""However requests are scheduled, each gives what it gives alone and plain."""

import pytest

from tests.engine.harness import (
    MAX_LEN,
    PAGE,
    SMALL_CHUNKS,
    Job,
    generate,
    is_idle,
    loop_of,
    metrics_of,
    mixed_jobs,
    script_depths,
    text,
    tighten,
    tokens_of,
)


def check_cold_then_cached(llm, alone, tight):
    jobs = mixed_jobs()
    if tight:
        tighten(llm)
    for _ in range(2):
        outputs = generate(llm, jobs)
        assert tokens_of(outputs) == alone(jobs)
    assert any(output.num_cached_tokens for output in outputs)
    assert (metrics_of(llm)["num_preemptions"] > 0) == tight
    assert is_idle(llm)


@pytest.mark.parametrize("runs_ahead", [True, False], ids=["ahead", "in step"])
@pytest.mark.parametrize("tight", [False, True], ids=["roomy", "tight"])
@pytest.mark.parametrize("chunks", [{}, SMALL_CHUNKS], ids=["large chunks", "small chunks"])
class TestEveryMix:
    def test_plain(self, make_llm, alone, chunks, tight, runs_ahead):
        check_cold_then_cached(make_llm(async_scheduling=runs_ahead, **chunks), alone, tight)

    @pytest.mark.parametrize("depth", [3, None, "changing"], ids=["fixed", "adaptive", "changing"])
    def test_speculative(self, make_llm, alone, drafter, depth, chunks, tight, runs_ahead):
        llm = make_llm(drafter, 3 if depth == "changing" else depth, async_scheduling=runs_ahead, **chunks)
        if depth == "changing":
            script_depths(llm, [3, 0, 0, 0, 0, 0, 1, 3, 0, 3, 1])
        check_cold_then_cached(llm, alone, tight)
        assert metrics_of(llm)["spec_decode_num_draft_tokens"] > 0


@pytest.mark.parametrize("room", range(1, 7))
def test_prompts_near_max_model_len_run_to_the_limit(make_llm, alone, drafter, room):
    jobs = [Job(text(MAX_LEN - room, seed), 100, seed or None) for seed in range(3)]
    outputs = generate(make_llm(drafter), jobs)
    assert tokens_of(outputs) == alone(jobs)
    assert {(len(out.outputs[0].token_ids), out.outputs[0].finish_reason) for out in outputs} == {(room, "length")}


def test_requests_that_each_need_the_whole_pool_finish(make_llm, alone, drafter):
    jobs = [Job(text(length, seed=length), None) for length in (1, MAX_LEN - 1, 20, 2)]
    llm = tighten(make_llm(drafter))
    assert tokens_of(generate(llm, jobs)) == alone(jobs)
    assert is_idle(llm)


@pytest.mark.parametrize(("length", "cached"), [(PAGE, 0), (3 * PAGE, 2 * PAGE), (3 * PAGE + 1, 3 * PAGE)])
def test_a_hit_takes_whole_pages_and_leaves_the_last_token(make_llm, alone, drafter, length, cached):
    llm, job = make_llm(drafter), Job(text(length))
    (cold,), (warm,) = generate(llm, [job]), generate(llm, [job])
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, cached)
    assert tokens_of([cold, warm]) == alone([job, job])


def test_a_second_turn_hits_the_first_turns_output(make_llm, alone, drafter):
    llm, first = make_llm(drafter), Job(text(6), 17)
    second = Job(first.tokens + tuple(tokens_of(generate(llm, [first]))[0]) + text(3))
    (output,) = generate(llm, [second])
    assert output.num_cached_tokens >= 4 * PAGE
    assert tokens_of([output]) == alone([second])


def test_equal_pages_after_different_beginnings_are_no_hit(make_llm):
    llm = make_llm()
    generate(llm, [Job(text(PAGE, seed=1) + text(9)), Job(text(PAGE + 1, seed=2))])
    assert generate(llm, [Job(text(PAGE, seed=2) + text(9))])[0].num_cached_tokens == PAGE


def test_nothing_is_cached_when_caching_is_off(make_llm):
    llm = make_llm(enable_prefix_caching=False)
    assert [generate(llm, [Job(text(20))])[0].num_cached_tokens for _ in range(2)] == [0, 0]


def test_requests_cross_from_one_page_table_width_to_the_next(make_llm, alone, monkeypatch):
    jobs = [Job(text(length), 20) for length in (9, 10, 11, 12, 16, 17)]
    expected = alone(jobs)
    monkeypatch.setattr("jaxspec.engine.scheduling.limits.MIN_CONTEXT", 16)
    llm = make_llm({"method": "ngram", "prompt_lookup_min": 1})
    assert [tokens_of(generate(llm, [job]))[0] for job in jobs] == expected
    programs = loop_of(llm).runner.programs.compiled
    assert {shape.table_width for shape in programs if shape.kind == "decode"} == {16 // PAGE, MAX_LEN // PAGE}
