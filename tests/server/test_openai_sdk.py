"""Each feature through OpenAI's SDK, over a socket. The offline interface is the reference."""

import json

import jsonschema
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, Field

from jaxspec import LLM, SamplingParams
from tests.replies.formats import STRICT_TOOLS, TOOLS, WEATHER
from tests.replies.model import CALL, END_OF_THOUGHT
from tests.server.harness import HELLO, NAME, SIZES, events_of, serving
from tests.tiny import EOS, write_model

THINK = {"chat_template_kwargs": {"think": True}}


class Weather(BaseModel):
    city: str = Field(max_length=4)
    is_warm: bool


def chat(served, **options):
    return served.sdk.chat.completions.create(model=NAME, messages=HELLO, **options)


def complete(served, **options):
    return served.sdk.completions.create(model=NAME, **options)


def streamed_chat(served, **options):
    with served.sdk.chat.completions.stream(model=NAME, messages=HELLO, **options) as stream:
        return stream.get_final_completion()


def without_whitespace(served):
    return dict.fromkeys(served.llm.get_tokenizer().encode(" \n\t"), -9)


def test_a_chat_has_the_samples_and_logprobs_of_the_offline_call(served):
    (offline,) = served.llm.chat(HELLO, SamplingParams(seed=1, n=2, max_tokens=12, logprobs=2))
    reply = chat(served, seed=1, n=2, max_completion_tokens=12, logprobs=True, top_logprobs=2)
    for choice, sample in zip(reply.choices, offline.outputs, strict=True):
        assert (choice.message.content, choice.finish_reason) == (sample.content, sample.finish_reason)
        assert sum(token.logprob for token in choice.logprobs.content) == pytest.approx(sample.cumulative_logprob)
        assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}
    counts = len(offline.prompt_token_ids), sum(len(sample.token_ids) for sample in offline.outputs)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        *counts,
        sum(counts),
    )
    assert reply.usage.prompt_tokens_details.cached_tokens > 0 and reply.model == NAME


def test_a_streamed_chat_joins_to_the_whole_one(served):
    options = {"seed": 2, "n": 3, "max_tokens": 200, "logprobs": True, "top_logprobs": 1, "logit_bias": {EOS: 4}}
    whole, joined = chat(served, **options), streamed_chat(served, **options, stream_options={"include_usage": True})
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, theirs.finish_reason)
        assert [token.bytes for token in ours.logprobs.content] == [token.bytes for token in theirs.logprobs.content]
    assert joined.usage.total_tokens == whole.usage.total_tokens


def test_the_events_have_the_form_that_clients_rely_on(served):
    body = {"messages": HELLO, "n": 2, "max_tokens": 20, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events_of(served.http.post("/v1/chat/completions", json=body | {"ignore_eos": True}))
    assert len({(chunk["id"], chunk["created"], chunk["object"]) for chunk in [*chunks, last]}) == 1
    assert (last["choices"], last["usage"]["completion_tokens"], last["object"]) == ([], 40, "chat.completion.chunk")
    for index in range(2):
        first, *middle, final = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert first["delta"] == {"role": "assistant", "content": ""} and final["finish_reason"] == "length"
        assert not any("role" in choice["delta"] or choice["finish_reason"] for choice in middle)


@pytest.mark.parametrize("prompt", [["abc", "de"], [[5, 6, 7], [8]]])
def test_each_prompt_has_n_choices_streamed_or_not(served, prompt):
    offline = served.llm.generate(prompt, SamplingParams(seed=3, n=2, stop="e"))
    expected = [sample.text for output in offline for sample in output.outputs]
    assert [choice.text for choice in complete(served, prompt=prompt, seed=3, n=2, stop="e").choices] == expected
    texts = [""] * 4
    for chunk in complete(served, prompt=prompt, seed=3, n=2, stop="e", stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(served, max_tokens):
    (offline,) = served.llm.generate("abcd", SamplingParams(max_tokens=1, prompt_logprobs=1))
    scores = [
        at[token].logprob for at, token in zip(offline.prompt_logprobs[1:], offline.prompt_token_ids[1:], strict=True)
    ]
    options = {"prompt": "abcd", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    reply = complete(served, **options)
    (choice,) = reply.choices
    assert choice.text.startswith("abcd") and reply.usage.completion_tokens == max_tokens
    assert choice.logprobs.token_logprobs[:4] == [None, *map(pytest.approx, scores)]
    assert choice.logprobs.text_offset[:4] == [0, 1, 2, 3] and len(choice.logprobs.tokens) == 4 + max_tokens
    # lm-eval calls a token greedy only if these are equal to the last bit.
    assert choice.logprobs.token_logprobs[4:] == [max(top.values()) for top in choice.logprobs.top_logprobs[4:]]
    pieces = [chunk.choices[0] for chunk in complete(served, **options, stream=True)]
    assert "".join(piece.text for piece in pieces) == choice.text
    assert [offset for piece in pieces for offset in piece.logprobs.text_offset] == choice.logprobs.text_offset


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_under_a_grammar_are_valid_json(served, stream):
    """All but three tokens have a logprob of -inf here, which JSON cannot hold."""
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "guided_choice": ["a", "b"], "stream": stream}
    response = served.http.post("/v1/chat/completions", json=body)
    replies = events_of(response) if stream else [response.json()]
    tokens = [token for reply in replies for token in (reply["choices"][0]["logprobs"] or {"content": []})["content"]]
    assert {top["token"] for top in tokens[0]["top_logprobs"]} == {"a", "b", "<"}  # The last opens "<think>".
    assert all(-9999 <= top["logprob"] <= 0 for token in tokens for top in token["top_logprobs"])


def test_parse_returns_the_model_after_reasoning_streamed_or_not(served):
    bias = {END_OF_THOUGHT: 7} | without_whitespace(served)
    replies = []
    for seed in range(5):
        options = {"response_format": Weather, "seed": seed, "logit_bias": bias, "extra_body": THINK}
        whole = served.sdk.chat.completions.parse(model=NAME, messages=HELLO, **options).choices[0].message
        joined = streamed_chat(served, **options).choices[0].message
        assert isinstance(whole.parsed, Weather) and joined.parsed == whole.parsed
        assert joined.model_extra == whole.model_extra
        replies.append(whole.model_extra)
    assert any(reply.get("reasoning") and reply["reasoning"] == reply["reasoning_content"] for reply in replies)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tools": STRICT_TOOLS[:1]}, "tool_calls"),
        ({"tools": TOOLS[:1], "tool_choice": "required"}, "tool_calls"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}, "stop"),
    ],
)
def test_the_streaming_helper_joins_a_call_and_its_result_continues_the_chat(served, options, reason):
    bias = {END_OF_THOUGHT: 9, CALL: 9, EOS: -20} | without_whitespace(served)
    options = options | {"seed": 0, "logit_bias": bias, "extra_body": THINK}
    (whole,), (joined,) = chat(served, **options).choices, streamed_chat(served, **options).choices
    (call,), (same,) = whole.message.tool_calls, joined.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)
    assert (same.id, same.function.name, same.function.arguments) == (call.id, "weather", call.function.arguments)
    assert whole.finish_reason == joined.finish_reason == reason
    history = [*HELLO, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "warm"}]
    assert served.sdk.chat.completions.create(model=NAME, messages=history, max_tokens=1).usage.completion_tokens == 1


def test_a_prediction_is_drafted_from(model):
    with LLM(model, speculative_config={"method": "ngram", "num_speculative_tokens": 4}, **SIZES) as llm:
        letters = llm.get_tokenizer().encode("abcdefghijklmnopqrstuvwxyz")
        options = {"seed": 0, "max_tokens": 30, "extra_body": {"allowed_token_ids": letters}}
        with serving(llm) as served:
            text, before = chat(served, **options).choices[0].message.content, llm._frontend.counters.accepted_drafts
            predicted = chat(served, **options, prediction={"type": "content", "content": text})
        assert predicted.choices[0].message.content == text
        assert llm._frontend.counters.accepted_drafts - before > before + 10


@pytest.mark.parametrize(("source", "lengths"), [("auto", [3, 5]), ("vllm", [16, 5])])
def test_the_server_applies_the_generation_config_and_offline_calls_do_not(tmp_path, source, lengths):
    (write_model(tmp_path) / "generation_config.json").write_text(
        '{"max_new_tokens": 3, "top_k": 1, "do_sample": true}'
    )
    with LLM(tmp_path, generation_config=source, **SIZES) as llm, serving(llm) as served:
        replies = [complete(served, prompt="a", seed=1, **options) for options in ({}, {"max_tokens": 5})]
        greedy = complete(served, prompt="a", temperature=0, max_tokens=5)
        assert [reply.usage.completion_tokens for reply in replies] == lengths
        assert (replies[1].choices[0].text == greedy.choices[0].text) == (source == "auto")
        assert len(llm.generate("a", SamplingParams(seed=1))[0].outputs[0].token_ids) == 16
        recommended = SamplingParams(max_tokens=3, top_k=1) if source == "auto" else SamplingParams()
        assert llm.get_default_sampling_params() == recommended


def test_the_model_is_listed_and_no_other_is_served(served):
    assert [(model.id, model.max_model_len) for model in served.sdk.models.list()] == [(NAME, 256)]
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        served.sdk.completions.create(model="other", prompt="a")


def test_a_client_can_use_the_tokenizer(served):
    tokenizer, post = served.llm.get_tokenizer(), served.http.post
    ids = post("/tokenize", json={"model": NAME, "prompt": "héllo", "add_special_tokens": False}).json()["tokens"]
    assert ids == tokenizer.encode("héllo") and post("/detokenize", json={"tokens": ids}).json() == {"prompt": "héllo"}
    assert post("/tokenize", json={"messages": HELLO}).json()["count"] == chat(served, max_tokens=1).usage.prompt_tokens
    assert served.http.get("/tokenizer_info").json()["eos_token"] == "</s>"


def test_the_metrics_count_a_request_under_vllms_names(served):
    def scrape():
        families = text_string_to_metric_families(served.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name.startswith("vllm:")]
        assert all((s.labels.pop("model_name"), s.labels.pop("engine")) == (NAME, "0") for s in samples)
        return {(sample.name.removeprefix("vllm:"), *sample.labels.values()): sample.value for sample in samples}

    before = scrape()
    complete(served, prompt="abc", max_tokens=11, extra_body={"ignore_eos": True})
    after = scrape()
    expected = {
        ("prompt_tokens_total",): 3,
        ("generation_tokens_total",): 11,
        ("request_success_total", "length"): 1,
        ("spec_decode_num_accepted_tokens_total",): 8,
        ("spec_decode_num_accepted_tokens_per_pos_total", "3"): 2,
        ("time_to_first_token_seconds_count",): 1,
        ("inter_token_latency_seconds_bucket", "+Inf"): 2,
        ("request_generation_tokens_bucket", "10.0"): 0,
        ("request_generation_tokens_bucket", "20.0"): 1,
    }
    grown = {key: after[key] - before[key] for key in after}
    assert {key: grown[key] for key in expected} == expected
    phases = sum(grown[f"request_{phase}_time_seconds_sum",] for phase in ("queue", "prefill", "decode"))
    assert 0 < phases == pytest.approx(grown["e2e_request_latency_seconds_sum",])
    assert after["num_requests_running",] == after["num_requests_waiting",] == after["kv_cache_usage_perc",] == 0
