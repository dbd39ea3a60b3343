"""Standard and synthetic verification through the whole engine. One slot keeps the programs few."""

import numpy as np
import pytest
from scipy.stats import chisquare

from tests.sampling.engines import complete, generate, make_llm, tokens

PROMPT = "the cat sat on the mat, the cat"


def engine_with(model, speculative_config):
    return make_llm(model, {"num_speculative_tokens": 3} | speculative_config, max_num_seqs=1)


@pytest.fixture(scope="module", params=["sampled", "lookup"])
def standard(request, tiny_model, tiny_draft):
    drafter = {"sampled": {"model": tiny_draft, "draft_sample_method": "probabilistic"}, "lookup": {"method": "ngram"}}
    return engine_with(tiny_model, drafter[request.param] | {"rejection_sample_method": "standard"})


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}], ids=str)
def test_standard_equals_plain_where_there_is_no_choice(plain, standard, options):
    options = options | {
        "max_tokens": 60,
        "frequency_penalty": 0.2,
        "logit_bias": dict.fromkeys(tokens("the cat"), 6),
        "ignore_eos": True,
    }
    result = generate(standard, PROMPT, **options)
    assert result.outputs[0] == complete(plain, PROMPT, **options)
    assert 0 < result.metrics.speculative_decoding.draft_acceptance_rate < 1


def test_standard_keeps_to_the_filters(standard):
    options = {"seed": 0, "max_tokens": 60, "ignore_eos": True}
    output = complete(standard, PROMPT, top_k=3, logprobs=0, **options)
    assert {scores[each].rank for scores, each in zip(output.logprobs, output.token_ids, strict=True)} == {1, 2, 3}
    assert set(complete(standard, PROMPT, allowed_token_ids=tokens("cat"), **options).text) <= set("cat")


def test_standard_repeats_itself_for_a_seed(standard):
    assert (
        complete(standard, PROMPT, seed=1) == complete(standard, PROMPT, seed=1) != complete(standard, PROMPT, seed=2)
    )


def test_standard_accepts_all_of_a_twins_sampled_drafts(tiny_model):
    config = {"model": tiny_model, "rejection_sample_method": "standard", "draft_sample_method": "probabilistic"}
    result = generate(engine_with(tiny_model, config), PROMPT, seed=0, temperature=1.3, max_tokens=60)
    assert result.metrics.speculative_decoding.draft_acceptance_rate == 1


@pytest.mark.parametrize(
    ("setting", "shares"),
    [
        ({"synthetic_acceptance_length": 1}, [1, 0, 0, 0]),
        ({"synthetic_acceptance_length": 2.6}, [0, 0.4, 0.6, 0]),
        ({"synthetic_acceptance_length": 4}, [0, 0, 0, 1]),
        ({"synthetic_acceptance_rates": [0.8, 0.5, 0.1]}, [0.2, 0.3, 0.4, 0.1]),
    ],
    ids=str,
)
def test_synthetic_rounds_accept_as_many_drafts_as_they_are_told(tiny_model, setting, shares):
    llm = engine_with(tiny_model, {"method": "ngram", "rejection_sample_method": "synthetic"} | setting)
    result = generate(llm, "a", n=8, seed=0, max_tokens=93, ignore_eos=True)
    assert {len(sample.token_ids) for sample in result.outputs} == {93}
    rounds = np.array(result.metrics.speculative_decoding.acceptance_histogram)
    possible = np.flatnonzero(shares)
    assert not rounds[possible[-1] + 1 :].any()
    assert rounds[: possible[0]].sum() <= 8  # the limit may cut each sample's last round short
    if len(possible) > 1:
        assert chisquare(rounds[possible], rounds[possible].sum() * np.array(shares)[possible]).pvalue > 1e-4
