"""A seed means one text, whatever the drafter, the depth or the rest of the batch."""

import pytest

from jaxspec import SamplingParams
from tests.sampling.engines import MAX_LENGTH, complete, counter, generate, make_llm, token, tokens

pytestmark = pytest.mark.installed

PROMPT = "the cat sat on the mat, the cat sat on it"
# Short texts agree by chance: 3% of this prompt's end at their first token.
LONG = {"max_tokens": 40, "ignore_eos": True}
BASE = LONG | {"seed": 7}
# A small alphabet repeats itself, which gives the penalties and the lookup something to do.
NARROW = {"allowed_token_ids": tokens("the cat sits on my lap"), "temperature": 1.6}
STOPS = {"stop_token_ids": list(range(0, 256, 4))}
OPTIONS = {  # each with the option that it is told apart from
    "none": ({}, "greedy"),
    "greedy": ({"temperature": 0}, "none"),
    "temperature": ({"temperature": 1.6}, "none"),
    "top_k": ({"top_k": 3}, "none"),
    "top_p": ({"top_p": 0.6}, "none"),
    "min_p": ({"min_p": 0.3}, "none"),
    "logit_bias": ({"logit_bias": {token("a"): 8, token("b"): 7.5}}, "none"),
    "allowed_token_ids": (NARROW, "temperature"),
    "presence_penalty": (NARROW | {"presence_penalty": 2}, "allowed_token_ids"),
    "frequency_penalty": (NARROW | {"frequency_penalty": 0.5}, "allowed_token_ids"),
    "repetition_penalty": (NARROW | {"repetition_penalty": 2}, "allowed_token_ids"),
    "stop": (
        NARROW | {"stop": [f"{first}{second}" for first in "the c" for second in "sionmylp"]},
        "allowed_token_ids",
    ),
    "stop_token_ids": (STOPS, "none"),
    "min_tokens": (STOPS | {"min_tokens": 22}, "stop_token_ids"),
    "no_max_tokens": ({"max_tokens": None}, "none"),
    "n": ({"n": 3}, "none"),
    "all": (STOPS | {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "frequency_penalty": -1, "min_tokens": 30}, "none"),
}
PARAMS = {name: SamplingParams(**BASE | options) for name, (options, _) in OPTIONS.items()}


def alone(llm):
    return {name: llm.generate(PROMPT, params)[0].outputs for name, params in PARAMS.items()}


def in_a_crowd(llm):
    results = llm.generate([PROMPT] * len(PARAMS), list(PARAMS.values()))
    return {name: result.outputs for name, result in zip(PARAMS, results, strict=True)}


@pytest.fixture(scope="module")
def expected(plain):
    return alone(plain)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_changes_the_output(expected, name):
    assert expected[name] != expected[OPTIONS[name][1]]


def test_no_max_tokens_runs_to_the_limit(expected):
    assert len(PROMPT) + len(expected["no_max_tokens"][0].token_ids) == MAX_LENGTH


def test_a_crowd_changes_nothing(plain, expected):
    assert in_a_crowd(plain) == expected


def test_a_drafter_changes_nothing(drafting, expected):
    accepted = counter(drafting, "spec_decode_num_accepted_tokens")
    assert alone(drafting) == expected
    assert in_a_crowd(drafting) == expected
    assert counter(drafting, "spec_decode_num_accepted_tokens") > accepted


def check_preemption(llm, expected):
    # Three older requests grow to fill the pool exactly, so only the youngest can be the one to make way.
    older = SamplingParams(seed=0, max_tokens=44, ignore_eos=True)
    for name in ("none", "all", "presence_penalty", "repetition_penalty"):
        preemptions = counter(llm, "num_preemptions")
        prompts = ["x" * 20, "y" * 20, "z" * 20, PROMPT]
        assert llm.generate(prompts, [older] * 3 + [PARAMS[name]])[-1].outputs == expected[name]
        assert counter(llm, "num_preemptions") > preemptions


def test_preemption_changes_nothing(plain, expected):
    check_preemption(plain, expected)


def test_preemption_changes_nothing_with_a_drafter(drafting, expected):
    check_preemption(drafting, expected)


@pytest.mark.parametrize("temperature", [0, 0.5, 1.5])
def test_a_twin_shares_the_noise_and_is_always_right(engine, temperature):
    metrics = generate(engine("twin", 3), PROMPT, **BASE, temperature=temperature).metrics.speculative_decoding
    assert metrics.draft_acceptance_rate == 1


def distinct(completions):
    return len({tuple(completion.token_ids) for completion in completions})


def test_unseeded_requests_differ(plain):
    unseeded = [SamplingParams(**LONG), SamplingParams(**LONG, seed=-1)]
    results = [result for params in unseeded for result in plain.generate([PROMPT] * 3, params)]
    assert distinct(result.outputs[0] for result in results) == 6
    assert distinct(result.outputs[0] for result in plain.generate([PROMPT] * 6)) > 1  # these may end early


def test_samples_differ_from_each_other_and_from_those_of_the_next_seed(plain):
    first, second = (generate(plain, PROMPT, n=3, seed=seed).outputs for seed in (1, 2))
    assert [completion.index for completion in first] == [0, 1, 2]
    assert distinct(first + second) == 6
    assert first[0] == complete(plain, PROMPT, seed=1)


def test_every_bit_of_a_seed_counts(plain):
    seeds = [0, 5, -5, *(5 + 2**bit for bit in (31, 32, 63, 64, 200, 20_000))]
    assert distinct(complete(plain, PROMPT, seed=seed) for seed in seeds) == len(seeds)


def test_the_engine_seed_makes_unseeded_requests_repeatable(tiny_model):
    def run(seed):
        with make_llm(tiny_model, seed=seed) as llm:
            return [complete(llm, PROMPT, **LONG) for _ in range(2)]

    assert run(0) == run(0)
    assert distinct(run(0) + run(3) + run(-3) + run(None) + run(None)) == 10
