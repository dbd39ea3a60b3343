"""Bad requests, the limits and the API key."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec.protocol.fields import OPTION_FIELDS, STRUCTURE_FIELDS, TOOL_FIELDS, UNSUPPORTED_OPTIONS
from tests.engine.harness import is_idle, metrics_of, stalled_after
from tests.server.harness import HELLO, LONG, NAME, sdk_for, serving, wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def error_of(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["code"] == response.status_code
    return response.status_code, error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (TEXT, {}, "must have prompt"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": "a" * 256}, "max_model_len=256"),
        (TEXT, {"prompt": ["a", "a" * 256]}, "max_model_len=256"),
        (TEXT, {"prompt": [10**30]}, "prompt_token_ids"),
        (TEXT, {"prompt": ["a"] * 1025}, "limit is 1024"),
        (TEXT, {"prompt": ["a"] * 64, "n": 128}, "limit of 4096 samples"),
        (TEXT, {"prompt": "a", "n": 129}, "n must be an integer from 1 to 128"),
        (TEXT, {"prompt": "a", "stop": ["b"] * 65}, "limit is 64"),
        (TEXT, {"prompt": "a", "stop": "b" * 257}, "at most 256"),
        (TEXT, {"prompt": "a", "temperatur": 1}, "did you mean 'temperature'"),
        (TEXT, {"prompt": "a", "cache_salt": "mine"}, "cache_salt"),
        (TEXT, {"prompt": "a", "guided_regex": "("}, "regex"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, r"messages[0].content"),
        (CHAT, {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema"}}, "json_schema"),
    ],
)
def test_a_bad_request_gets_400_before_any_stream_starts(served, path, body, cause, stream):
    status, message = error_of(served.http.post(path, json=body | {"stream": stream}))
    assert status == 400 and cause in message


@pytest.mark.parametrize(
    ("path", "field", "cause"),
    [
        (TEXT, "prompt", "max_model_len=256"),
        (CHAT, "messages", "max_model_len=256"),
        (TEXT, "bad_words", "bad_words"),
        ("/tokenize", "prompt", "limit of 524288"),
    ],
)
def test_a_huge_text_is_refused_without_being_encoded_whole(served, monkeypatch, path, field, cause):
    tokenizer, lengths, huge = served.llm.get_tokenizer(), [], "word " * 600_000
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **more: lengths.append(len(text)) or encode(text, **more))
    value = {"prompt": huge, "messages": [{"role": "user", "content": huge}], "bad_words": [huge]}[field]
    status, message = error_of(served.http.post(path, json=({} if path == CHAT else {"prompt": "a"}) | {field: value}))
    assert status == 400 and cause in message and sum(lengths) < len(huge) / 5


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"\xff", b'{"prompt": NaN}', b'{"prompt": "\\ud800"}', b"[" * 100_000, b"1" * 5000]
)
def test_a_body_that_is_no_json_object_gets_400(served, content):
    assert {error_of(served.http.post(path, content=content))[0] for path in (CHAT, "/tokenize")} == {400}


WORDS = ["type", "text", "function", "name", "role", "content", "json_schema", "schema", "json", "parameters", "auto"]
WORDS += ["tool_calls", "arguments", "required", "include_usage", "tools", "user", "5", ""]
VALUES = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 1, 2, 0.5, 1e308, 2**63, 10**40, *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=5,
)
FIELDS = [*OPTION_FIELDS, *STRUCTURE_FIELDS, *TOOL_FIELDS, *UNSUPPORTED_OPTIONS, "prompt", "messages", "tokens"]
FIELDS += ["model", "stream", "stream_options", "add_special_tokens", "prompt_token_ids", "output_kind"]
VALID = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    TEXT: {"prompt": "a", "max_tokens": 2},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [1]},
}


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    path=st.sampled_from(list(VALID)), fields=st.dictionaries(st.sampled_from(FIELDS), VALUES, min_size=1, max_size=2)
)
def test_no_value_of_any_field_gets_500(served, path, fields):
    response = served.http.post(path, json=VALID[path] | fields)
    assert response.status_code in (200, 400, 404) and 'data: {"error"' not in response.text, response.text


def test_an_unknown_route_or_method_gets_a_json_error(served):
    assert [error_of(served.http.get(path))[0] for path in ("/v1/other", TEXT)] == [404, 405]


def test_a_large_body_gets_413_with_or_without_a_length(llm):
    data = json.dumps({"prompt": "a", "user": "b" * 2000}).encode()
    with serving(llm, max_body_bytes=1000) as served:
        for content in (data, iter([data[:900], data[900:]])):
            assert error_of(served.http.post(TEXT, content=content))[0] == 413
        assert served.http.post(TEXT, json={"prompt": "a"}).status_code == 200


def test_a_full_queue_gets_429_until_a_client_leaves(llm):
    with serving(llm, max_open_requests=6) as served:
        with stalled_after(llm, 1), served.send(LONG | {"n": 5}):
            wait_until(lambda: metrics_of(llm)["num_requests_waiting"] == 1)
            with pytest.raises(openai.RateLimitError, match="limit of 6") as refusal:
                served.sdk.completions.create(model=NAME, prompt="a", n=2)
            assert refusal.value.response.headers["retry-after"] == "1"
            assert served.http.get("/health").status_code == 200
        wait_until(lambda: is_idle(llm))
        assert len(served.sdk.completions.create(model=NAME, prompt="a", n=6).choices) == 6


def test_the_key_guards_everything_but_health(llm):
    with serving(llm, api_keys=["one", "two"]) as served:
        paths = [CHAT, TEXT, "/v1/models", "/tokenize", "/detokenize", "/tokenizer_info", "/metrics", "/version", "/x"]
        for header in (b"", b"Bearer", b"Bearer on", b"Basic one", b"Bearer \xe9"):
            assert {error_of(served.http.post(path, headers={"authorization": header}))[0] for path in paths} == {401}
        assert served.http.get("/health").status_code == 200
        with sdk_for(served.url, "two") as sdk:
            assert sdk.completions.create(model=NAME, prompt="a").choices
