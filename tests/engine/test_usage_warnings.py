"""Valid but suspicious uses of an engine get one warning, and ordinary uses get none."""

import pytest

from jaxspec import SamplingParams
from tests.engine.harness import Job, generate, loop_of, text
from tests.tiny import write_model

PROMPTS = [f"Flip coin {number}" for number in range(10)]


@pytest.mark.parametrize(
    ("prompts", "params", "warnings"),
    [
        (PROMPTS, SamplingParams(seed=1, max_tokens=1), 1),
        (PROMPTS, SamplingParams(seed=1, max_tokens=1, temperature=0), 0),
        (PROMPTS, SamplingParams(max_tokens=1), 0),
        (PROMPTS, [SamplingParams(seed=seed, max_tokens=1) for seed in range(10)], 0),
        (PROMPTS[:2] * 5, SamplingParams(seed=1, max_tokens=1), 0),
    ],
    ids=["one seed", "greedy", "only the engine's seed", "a seed for each", "few distinct prompts"],
)
def test_one_seed_over_many_sampled_prompts(make_llm, caplog, prompts, params, warnings):
    llm = make_llm(seed=0)
    for _ in range(2):
        llm.generate(prompts, params)
    assert caplog.text.count("LLM(seed=...)") == warnings


@pytest.fixture(scope="module")
def unrelated_draft(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("unrelated"), noise=10.0)


def count_acceptance_warnings(llm, caplog, streams=False):
    jobs = [Job(text(5, seed), 40) for seed in range(16)]
    if streams:
        for job in jobs:
            list(llm.stream(job.prompt, job.params))
    else:
        generate(llm, jobs)
    assert loop_of(llm).counters.rounds_with_drafts > 200
    return caplog.text.count("trained for another model")


@pytest.mark.parametrize("streams", [False, True])
def test_a_drafter_for_another_model_is_reported_once(make_llm, unrelated_draft, caplog, streams):
    assert count_acceptance_warnings(make_llm({"model": unrelated_draft}), caplog, streams) == 1


def test_a_useful_drafter_is_not_reported(make_llm, tiny_draft, caplog):
    assert count_acceptance_warnings(make_llm({"model": tiny_draft}), caplog) == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["synthetic acceptance", "random weights"])
def test_low_acceptance_is_not_reported_in_a_timing_run(make_llm, tiny_heads, caplog, kind):
    drafter = {"model": tiny_heads["eagle3"]}
    if kind == "synthetic acceptance":
        llm = make_llm(drafter | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1})
    else:
        llm = make_llm(drafter, load_format="dummy")
    assert count_acceptance_warnings(llm, caplog) == 0
    counters = loop_of(llm).counters
    assert counters.rounds_with_accepted < 0.05 * counters.rounds_with_drafts
