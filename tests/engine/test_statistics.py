"""What `get_metrics()` and each output count."""

import pytest

from tests.engine.harness import PAGE, Job, generate, metrics_of, mixed_jobs, text, tighten, tokens_of


def test_a_twins_counts_are_exact(make_llm, tiny_model):
    llm, job = make_llm({"model": tiny_model}), Job(text(2 * PAGE + 1), 1 + 4 + 4 + 2)
    generate(llm, [job])
    generate(llm, [job])
    metrics = metrics_of(llm)
    assert metrics.pop("compiled_programs") > 0
    expected = {
        "spec_decode_num_drafts": 6,
        "spec_decode_num_draft_tokens": 14,
        "spec_decode_num_accepted_tokens": 14,
        "spec_decode_num_accepted_tokens_per_pos": [6, 4, 4],
        "prompt_tokens": 18,
        "generation_tokens": 22,
        "prefix_cache_queries": 18,
        "prefix_cache_hits": 2 * PAGE,
        "num_preemptions": 0,
    }
    assert {name: metrics[name] for name in expected} == expected


@pytest.mark.parametrize("last", range(9))
def test_drafts_after_a_stop_are_not_counted(make_llm, tiny_model, alone, last):
    job = Job(text(5), 20, seed=3)
    (tokens,) = alone([job])
    (output,) = generate(make_llm({"model": tiny_model}), [job._replace(stop_ids=(tokens[last],))])
    speculation = output.metrics.speculative_decoding
    assert output.outputs[0].token_ids == tokens[: last + 1]
    assert speculation.num_accepted_draft_tokens == speculation.num_draft_tokens == last - -(-last // 4)


def test_totals_are_the_sums_over_outputs_despite_preemption(make_llm, drafter):
    llm, jobs = tighten(make_llm(drafter)), mixed_jobs()
    outputs, metrics = generate(llm, jobs), metrics_of(llm)
    each = [output.metrics.speculative_decoding for output in outputs]
    assert metrics["num_preemptions"] > 0
    assert metrics["prompt_tokens"] == sum(len(job.tokens) for job in jobs)
    assert metrics["generation_tokens"] == sum(map(len, tokens_of(outputs)))
    assert metrics["prefix_cache_hits"] == sum(output.num_cached_tokens for output in outputs)
    assert metrics["spec_decode_num_drafts"] == sum(one.num_spec_steps for one in each)
    assert metrics["spec_decode_num_draft_tokens"] == sum(one.num_draft_tokens for one in each)
    assert metrics["spec_decode_num_accepted_tokens"] == sum(one.num_accepted_draft_tokens for one in each)


def test_plain_decoding_counts_no_speculation(make_llm):
    llm = make_llm()
    (output,) = generate(llm, [Job(text(5))])
    assert output.metrics.speculative_decoding.num_spec_steps == 0
    assert not any(value for name, value in metrics_of(llm).items() if name.startswith("spec_decode"))
