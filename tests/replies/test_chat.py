"""Replies through `chat`, `stream` and the commands, on a random model whose delimiters are special tokens."""

import json

import jsonschema
import pytest
from pydantic import BaseModel, Field

from jaxspec import LLM, SamplingParams, StructuredOutputsParams
from tests.replies.formats import STRICT_TOOLS, TOOLS, WEATHER
from tests.replies.model import CALL, END_OF_THOUGHT, write_replying_model
from tests.tiny import EOS

HELLO = [{"role": "user", "content": "Hi"}]
THINK = {"chat_template_kwargs": {"think": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_replying_model(tmp_path_factory.mktemp("replies"))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, speculative_config={"method": "ngram", "num_speculative_tokens": 4}, max_num_seqs=1) as llm:
        yield llm


def params(seed=0, **options):
    return SamplingParams(**{"seed": seed, "max_tokens": None, "logit_bias": {END_OF_THOUGHT: 7}} | options)


def chat_and_check_stream(llm, params, **options):
    (whole,) = llm.chat(HELLO, params, **options)[0].outputs
    deltas = [output.outputs[0] for output in llm.stream(HELLO, params, **options)]
    for part in ("text", "content", "reasoning"):
        assert "".join(getattr(delta, part) or "" for delta in deltas) == (getattr(whole, part) or "")
    pieces = [piece for delta in deltas for piece in delta.tool_calls]
    for part in ("id", "name", "arguments"):
        assert "".join(getattr(p, part) or "" for p in pieces) == "".join(getattr(c, part) for c in whole.tool_calls)
    return whole


class Weather(BaseModel):
    city: str = Field(max_length=4)
    is_warm: bool


def test_a_model_reasons_freely_and_then_keeps_to_the_schema(llm):
    structured = StructuredOutputsParams(json=Weather, disable_any_whitespace=True)
    replies = [chat_and_check_stream(llm, params(seed, structured_outputs=structured), **THINK) for seed in range(6)]
    assert any(reply.reasoning for reply in replies)
    for reply in replies:
        Weather.model_validate_json(reply.content)
        assert reply.text.endswith(reply.content) and END_OF_THOUGHT in reply.token_ids and "</think>" not in reply.text


@pytest.mark.parametrize(
    "options",
    [
        {"tools": TOOLS[:1], "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"tools": STRICT_TOOLS[:1]},
    ],
)
def test_an_enforced_call_is_valid_and_can_join_the_conversation(llm, options):
    bias = {END_OF_THOUGHT: 9, CALL: 9, EOS: -20} | dict.fromkeys(llm.get_tokenizer().encode(" \n\t"), -9)
    reply = chat_and_check_stream(llm, params(logit_bias=bias), **options, **THINK)
    (call,) = reply.tool_calls
    jsonschema.validate(json.loads(call.arguments), WEATHER)
    message = reply.as_message()
    function = {"name": "weather", "arguments": call.arguments}
    assert message["tool_calls"] == [{"id": call.id, "type": "function", "function": function}]
    history = "{{ messages[-1].tool_calls[0].function.arguments.city }}"
    rendered = llm.get_tokenizer().apply_chat_template([*HELLO, message], chat_template=history, tokenize=False)
    assert rendered == json.loads(call.arguments)["city"]


def test_a_call_is_text_if_tool_choice_is_none(llm):
    text = '<call>{"name": "time"}'
    for choice in ("none", "auto"):  # A structured answer that begins like a call would be read as one under "auto".
        forced = params(
            structured_outputs={"choice": [text]}, logit_bias={CALL: -99, llm.get_tokenizer().encode("t")[0]: -99}
        )
        reply = chat_and_check_stream(llm, forced, tools=TOOLS, tool_choice=choice)
        assert (reply.content, len(reply.tool_calls)) == ((text, 0) if choice == "none" else ("", 1))


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_cuts_the_parts_as_it_cuts_the_text(llm, include):
    options = {
        "structured_outputs": {"choice": ["one two three"]},
        "stop": " tw",
        "include_stop_str_in_output": include,
    }
    assert chat_and_check_stream(llm, params(**options), **THINK).content == ("one tw" if include else "one")


def test_a_plain_prompt_has_no_parts_and_takes_no_chat_options(llm):
    (reply,) = llm.generate("assistant:<think>", params(max_tokens=5))[0].outputs
    assert (reply.content, reply.reasoning, reply.tool_calls) == (None, None, [])
    with pytest.raises(ValueError, match="'tools' only with a conversation"):
        llm.stream("Hi", tools=TOOLS)
