"""The engine's features, on a model with recurrent layers that drafts with its MTP head."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxspec import SamplingParams, StructuredOutputsParams
from tests.engine.harness import generate, metrics_of, text
from tests.hybrid.harness import MTP, Job, assert_same, make_llm

SAMPLED = {"seed": 1, "max_tokens": 12, "logprobs": 0, "ignore_eos": True}
SYSTEM = {"role": "system", "content": "Answer in as few words as you possibly can."}


@pytest.fixture
def llm(tiny_hybrid):
    return make_llm(tiny_hybrid, MTP)


@pytest.fixture(scope="module")
def uncached(tiny_hybrid):
    return make_llm(tiny_hybrid, enable_prefix_caching=False)


def user(content):
    return {"role": "user", "content": content}


def test_the_second_turn_of_a_chat_hits(llm, uncached):
    params, first = SamplingParams(**SAMPLED), [user("Which river is the longest in Europe?")]
    (reply,) = llm.chat(first, params)
    second = [*first, {"role": "assistant", "content": reply.outputs[0].text[:6]}, user("And in Asia?")]
    outputs = llm.chat(second, params)
    assert_same(outputs, uncached.chat(second, params))
    assert (len(reply.prompt_token_ids), outputs[0].num_cached_tokens) == (55, 32)


def test_a_system_prompt_hits_at_its_second_use(llm, uncached):
    params = SamplingParams(**SAMPLED)
    chats = [[SYSTEM, user(question)] for question in ("Which river is the longest in Europe?", "Answer: why?")]
    outputs = [llm.chat(chat, params)[0] for chat in chats]
    assert_same(outputs, uncached.chat(chats, params))
    assert [output.num_cached_tokens for output in outputs] == [0, 48]  # The first question starts at 59.


def test_each_of_n_samples_has_a_state_of_its_own(llm, uncached):
    params, prompt = SamplingParams(n=6, **SAMPLED), list(text(45))
    outputs = llm.generate(prompt, params)
    assert_same(outputs, uncached.generate(prompt, params))
    assert len({tuple(sample.token_ids) for sample in outputs[0].outputs}) == 6
    assert metrics_of(llm)["prefix_cache_hits"] == 5 * 32  # All but the first start from its snapshot.


def test_prompt_logprobs_cover_a_prompt_that_has_a_snapshot(llm, uncached):
    params, prompt = SamplingParams(prompt_logprobs=0, **SAMPLED), list(text(45))
    llm.generate(prompt, SamplingParams(**SAMPLED))
    ours, theirs = (
        [entry[token].logprob for token, entry in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)]
        for (output,) in (llm.generate(prompt, params), uncached.generate(prompt, params))
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_a_stream_gives_the_same_tokens_and_closing_one_harms_nothing(llm, plain):
    job = Job(text(45), 60)
    stream = llm.stream(job.prompt, job.params)
    next(stream)
    stream.close()
    streamed = [token for output in llm.stream(job.prompt, job.params) for token in output.outputs[0].token_ids]
    assert streamed == plain([job])[0].outputs[0].token_ids
    assert_same(generate(llm, [job]), plain([job]))


def test_no_snapshot_outlives_an_update_of_the_weights(llm, tiny_hybrid, plain):
    jobs, tensors = [Job(text(45), 8)], load_file(tiny_hybrid / "model.safetensors")
    llm.update_weights({name: -tensor for name, tensor in tensors.items()})
    generate(llm, jobs)
    llm.update_weights(tensors)
    outputs = generate(llm, jobs) + generate(llm, jobs)
    assert_same(outputs, plain(jobs * 2))
    assert [output.num_cached_tokens for output in outputs] == [0, 32]


@pytest.mark.slow
def test_structured_outputs_are_those_of_plain_decoding(tiny_hybrid, uncached, drafter):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
    kinds = [
        StructuredOutputsParams(json=schema | {"additionalProperties": False}),
        StructuredOutputsParams(regex="[ab]{30}"),
    ]
    params = [SamplingParams(seed=1, max_tokens=80, logprobs=0, structured_outputs=kind) for kind in kinds]
    document, letters = outputs = make_llm(tiny_hybrid, drafter).generate(["A city:"] * 2, params)
    assert_same(outputs, uncached.generate(["A city:"] * 2, params))
    assert json.loads(document.outputs[0].text)["city"] in ("Oslo", "Rome")
    assert re.fullmatch("[ab]{30}", letters.outputs[0].text)
    assert document.metrics.speculative_decoding.num_accepted_draft_tokens > 0
