"""Logprobs are those of the target's raw logits, however the tokens came about."""

import gc
import pickle

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax

from jaxspec import SamplingParams
from jaxspec.sampling.logprobs import score
from tests.sampling.engines import SCRIPTS, complete, counter, generate, make_llm, token, tokens
from tests.tiny import BOS

PROMPT = "a prompt that is long enough to take two chunks of prefill"
OPTIONS = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs": 3, "prompt_logprobs": 3}
DISTORTING = {"temperature": 1.7, "top_k": 30, "repetition_penalty": 1.4, "logit_bias": {token("a"): 6}}


@pytest.mark.parametrize("vocab", [7, 3001])
@pytest.mark.parametrize("kind", ["smooth", "tied", "rising", "large"])
def test_scores_match_numpy(vocab, kind):
    random = np.random.default_rng(0)
    noise = random.standard_normal((3, 2, vocab), np.float32)
    logits = {"smooth": noise, "tied": noise.round(), "rising": np.sort(noise), "large": 100 * noise}[kind]
    chosen = random.integers(vocab, size=(3, 2), dtype=np.int32)
    scores, expected = jax.jit(score)(logits, chosen), log_softmax(logits.astype(np.float64), axis=-1)

    own = np.take_along_axis(expected, chosen[..., None], -1)
    np.testing.assert_allclose(scores.chosen, own[..., 0], atol=1e-4)
    np.testing.assert_array_equal(scores.rank, 1 + (expected > own).sum(axis=-1))
    np.testing.assert_allclose(scores.top, -np.sort(-expected)[..., :20], atol=1e-4)
    np.testing.assert_allclose(scores.top, np.take_along_axis(expected, scores.top_ids, -1), atol=1e-4)
    assert np.diff(np.sort(scores.top_ids)).all()


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert [(each, entry.rank) for each, entry in ours.items()] == [(e, x.rank) for e, x in theirs.items()]
        assert [x.logprob for x in ours.values()] == pytest.approx([x.logprob for x in theirs.values()], abs=1e-4)


def all_logprobs(result):
    assert result.prompt_logprobs[0] is None
    return result.prompt_logprobs[1:] + result.outputs[0].logprobs


def test_logprobs_match_a_model_that_numpy_can_state(reciter, reciting):
    weights, script = load_file(reciter / "model.safetensors"), SCRIPTS[0][:11]
    hidden = weights["model.embed_tokens.weight"][script[:-1]]
    expected = log_softmax(hidden / np.sqrt((hidden**2).mean(-1, keepdims=True)) @ weights["lm_head.weight"].T, -1)
    options = {"temperature": 0.01, "frequency_penalty": 1, "logprobs": 20, "prompt_logprobs": 20, "max_tokens": 7}
    result = generate(reciting, {"prompt_token_ids": script[:4]}, seed=0, **options)
    for scores, row in zip(all_logprobs(result), expected, strict=True):
        assert list(scores) == np.argsort(-row)[:20].tolist()
        assert [entry.rank for entry in scores.values()] == list(range(1, 21))
        assert [entry.logprob for entry in scores.values()] == pytest.approx(row[list(scores)], abs=1e-4)


def test_sampled_logprobs_are_raw_and_equal_those_of_the_same_text_as_a_prompt(plain):
    result = generate(plain, PROMPT, **OPTIONS, **DISTORTING)
    whole = {"prompt_token_ids": result.prompt_token_ids + result.outputs[0].token_ids}
    assert_same(generate(plain, whole, prompt_logprobs=3, max_tokens=1).prompt_logprobs[1:], all_logprobs(result))
    assert {len(scores) for scores in result.outputs[0].logprobs} == {3, 4}  # the sampled token is always there


def test_the_garbage_collector_does_not_track_logprobs(plain):
    logprobs = all_logprobs(generate(plain, PROMPT, **OPTIONS))
    assert not any(gc.is_tracked(entry) for scores in logprobs for entry in (scores, *scores.values()))
    gc.collect()
    assert pickle.loads(pickle.dumps(logprobs)) == logprobs


def test_a_drafter_changes_no_logprob(plain, drafting):
    options = OPTIONS | DISTORTING | {"prompt_logprobs": None}
    assert_same(complete(drafting, PROMPT, **options).logprobs, complete(plain, PROMPT, **options).logprobs)


def test_a_warm_prefix_cache_loses_no_prompt_logprob(plain):
    prompt = PROMPT[::-1]
    cold = generate(plain, prompt, **OPTIONS)
    assert generate(plain, prompt).num_cached_tokens > 0
    assert_same(all_logprobs(generate(plain, prompt, **OPTIONS)), all_logprobs(cold))


def test_logprobs_survive_a_crowd_and_preemption(plain, engine):
    prompts = [PROMPT[start:stop] for start, stop in [(0, 1), (1, 18), (2, 35), (3, 51), (4, 36)]]
    params = [SamplingParams(**OPTIONS | {"max_tokens": 45, "logprobs": count}) for count in (0, 1, 5, 20, 2)]
    expected = [plain.generate(prompt, each)[0] for prompt, each in zip(prompts, params, strict=True)]
    for llm in (plain, engine("draft", 3)):
        preemptions = counter(llm, "num_preemptions")
        for result, alone in zip(llm.generate(prompts, params), expected, strict=True):
            assert_same(all_logprobs(result), all_logprobs(alone))
        assert counter(llm, "num_preemptions") > preemptions


def test_only_what_was_asked_for_is_reported(plain):
    quiet, asking = plain.generate(["ab", "ab"], [SamplingParams(), SamplingParams(n=2, prompt_logprobs=0)])
    assert (quiet.prompt_logprobs, quiet.outputs[0].logprobs, quiet.outputs[0].cumulative_logprob) == (None,) * 3
    assert [scores and list(scores) for scores in asking.prompt_logprobs] == [None, tokens("b")]


def test_each_entry_names_its_token(reciting):
    first, second = complete(reciting, "A", temperature=0, max_tokens=2, logprobs=0).logprobs
    assert (first[token("B")].decoded_token, second[BOS].decoded_token) == ("B", "<s>")


@pytest.mark.parametrize("method", ["coupled", pytest.param("standard", marks=pytest.mark.slow)])
def test_processed_logprobs_are_those_of_the_distribution_that_was_sampled(tiny_model, tiny_draft, plain, method):
    speculative = {"model": tiny_draft, "num_speculative_tokens": 3, "rejection_sample_method": method}
    llm = make_llm(tiny_model, speculative, logprobs_mode="processed_logprobs")
    result = generate(llm, PROMPT, **OPTIONS | {"temperature": 1.7, "top_k": 5, "logprobs": 20})
    sample, ids = result.outputs[0], result.prompt_token_ids
    raw = generate(plain, ids + sample.token_ids, max_tokens=1, prompt_logprobs=5).prompt_logprobs
    assert result.metrics.speculative_decoding.num_accepted_draft_tokens > 0
    for ours, theirs in zip(sample.logprobs, raw[len(ids) :], strict=True):
        expected = log_softmax([entry.logprob / 1.7 for entry in theirs.values()])
        assert {each: x.logprob for each, x in ours.items()} == pytest.approx(
            dict(zip(theirs, expected, strict=True)), abs=1e-4
        )
    assert_same(result.prompt_logprobs[1:], generate(plain, PROMPT, **OPTIONS).prompt_logprobs[1:])
